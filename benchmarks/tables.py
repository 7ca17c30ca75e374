"""Measures the tables of the performance page, and prints them as Markdown.

    python benchmarks/tables.py allreduce parts --ranks 2,4,8 --out results
    python benchmarks/tables.py allreduce --out results --stored

Flags after `--` go to `pgutils bench`, and win over the table's own. To stand beside the fastest of
several MPIs, measure `mpi`, `whole` and `parts` in the environment of each, with the same `--out`.
"""

import argparse
import contextlib
import functools
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import limits
import render

from pgutils._cli.bench import mps, plot
from pgutils._cli.bench.report import Report

CPU_SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20]
GPU_SIZES = [8 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20]
NETWORK_CALLS = "allreduce allgather reduce_scatter alltoall broadcast pingpong barrier"
GPU_MOVES = "alltoall alltoallv allgather allgatherv pingpong"
GPU_CALLS = f"reduce reduce_scatter gather scatter broadcast {GPU_MOVES}"
PART_SIZES = [64, 4 << 10, 64 << 10, 1 << 20]
# A large call's first dozen try each way to move its data.
WARM = "-w 12"
GPU = "--device cuda -d bfloat16"


@dataclass(frozen=True)
class Table:
    title: str
    flags: str
    sizes: Sequence[int]
    peers: str = ""
    per_rank: bool = False  # the sizes are one rank's part
    ranks_per_core: int = 1
    ranks_per_host: int = 0  # on pretend hosts
    fills_cores: bool = False  # the ranks divide all of the machine's cores among them
    each_mpi: bool = False  # runs beside other MPIs are kept, and shown together
    render: Callable[[Sequence[Report]], str] | None = None


TABLES = {
    "allreduce": Table(
        "All-reduce", f"allreduce --input numpy,torch,shared {WARM}", CPU_SIZES, "mpi,gloo,dist"
    ),
    "mpi": Table(
        "All-reduce, beside the fastest MPI",
        f"allreduce {WARM}",
        CPU_SIZES,
        "mpi",
        each_mpi=True,
        render=render.ratios,
    ),
    "whole": Table(
        "With the input written before each call, beside the fastest MPI",
        f"allreduce reduce broadcast pingpong barrier allgather_object --rewrite {WARM}",
        PART_SIZES,
        "mpi",
        each_mpi=True,
        render=render.ratios,
    ),
    "parts": Table(
        "With the input written before each call, by the size of one rank's part",
        f"allgather allgatherv reduce_scatter alltoall alltoallv gather scatter --rewrite {WARM}",
        PART_SIZES,
        "mpi",
        per_rank=True,
        each_mpi=True,
        render=functools.partial(render.ratios, per_rank=True),
    ),
    "shared": Table(
        "In Group.empty, beside plain memory",
        "allreduce reduce_scatter allgather alltoall broadcast "
        f"--input shared,numpy --rewrite {WARM}",
        CPU_SIZES[1:],
        render=render.ratios,
    ),
    **{
        name: Table(
            title,
            f"allreduce -d bfloat16 {flags} {WARM}",
            [64 << 10, 1 << 20, 16 << 20, 64 << 20],
            fills_cores=True,
            render=render.ratios,
        )
        for name, title, flags in [
            ("cores", "Several cores a rank, beside one thread", ""),
            ("matmul", "The same, with a matrix product before each call", "--matmul"),
        ]
    },
    "dtypes": Table(
        "16-bit floats", f"-d float32,bfloat16,float16 {WARM}", CPU_SIZES, render=render.dtypes
    ),
    "fused": Table("All-reduce, residual and RMSNorm", "fused -d bfloat16", GPU_SIZES),
    "gpu": Table(
        "GPU, in CUDA graphs",
        f"allreduce fused {GPU} --input torch,shared --out-of-place -n 100 -G 2",
        GPU_SIZES,
        "symm",
    ),
    **{
        f"gpu-{name}": Table(title, f"{calls} {GPU} {flags}", [8 << 10, 1 << 20, 16 << 20])
        for name, title, calls, flags in [
            ("calls", "Other calls, in CUDA graphs", GPU_CALLS, "-n 50 -G 2"),
            ("ops", "Other ops and dtypes", "allreduce", "-d bfloat16,int32 -o sum,max -n 50 -G 2"),
            ("learnt", "Called eagerly, with sizes learnt", GPU_MOVES, "--learn-sizes -n 50"),
        ]
    },
    "gpu-eager": Table("GPU, called eagerly", f"allreduce fused {GPU}", GPU_SIZES[:1], "symm"),
    "scaling": Table(
        "Large all-reduces",
        "allreduce --batches 3",
        [16 << 20, 64 << 20, 256 << 20, 1 << 30],
        render=render.scaling,
    ),
    **{
        f"{name}-{peer}": Table(
            f"{title}, over {peer}",
            calls,
            sorted([*CPU_SIZES, 256 << 10]),
            peer,
            ranks_per_host=each,
            render=render.ratios,
        )
        for name, title, calls, each in [
            ("network", "One rank a host", NETWORK_CALLS, 1),
            ("hosts", "Four ranks a host", "allreduce", 4),
        ]
        for peer in ("mpi", "gloo")
    },
    "network-shm": Table(
        "One rank a host, with MPI's shared memory as the network",
        "allreduce pingpong --network shm",
        CPU_SIZES,
        "mpi",
        ranks_per_host=1,
        render=render.ratios,
    ),
    "crowded": Table("Four ranks a core", "allreduce", CPU_SIZES, "gloo", ranks_per_core=4),
}


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def bench_flags(table: Table, ranks: int, against: str | None = None) -> list[str]:
    sizes = ",".join(str(size * ranks if table.per_rank else size) for size in table.sizes)
    flags = [*shlex.split(table.flags), "--sizes", sizes]
    if table.ranks_per_host:
        flags += ["--hosts", str(max(2, ranks // table.ranks_per_host))]
    if table.fills_cores:
        flags += ["--cores", str(max(1, len(os.sched_getaffinity(0)) // ranks))]
    peers = table.peers if against is None else against
    return flags + (["--against", peers] if peers else [])


def measure(
    table: Table, ranks: int, path: Path, extra: list[str], args: argparse.Namespace
) -> int:
    flags = [*bench_flags(table, ranks, args.against), "-J", str(path), *extra]
    # Progress goes to stderr, and leaves stdout to the Markdown.
    command = [sys.executable, "-m", "pgutils", "bench", "--ranks", str(ranks), *flags]
    path.unlink(missing_ok=True)
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(mps.daemon()) if args.mps and GPU in table.flags else {}
        if table.ranks_per_core > 1:
            stack.enter_context(on_cores(ranks // table.ranks_per_core))
        return subprocess.call(command, stdout=sys.stderr, env={**os.environ, **env})


def show(name: str, args: argparse.Namespace, extra: list[str]) -> bool:
    """Prints one table, and says whether all of it was measured and right."""
    if name == "limits":
        path = args.out / "limits.json"
        if not args.stored:
            path.write_text(json.dumps(limits.measure(max(args.ranks)), indent=1) + "\n")
        print(f"### Limits\n\n{render.table(limits.rows(json.loads(path.read_text())))}\n")
        return True
    table, reports, ok = TABLES[name], [], True
    for ranks in (ranks for ranks in args.ranks if ranks % table.ranks_per_core == 0):
        path = args.out / f"{name}-{ranks}.json"
        if not args.stored and measure(table, ranks, path, extra, args) != 0:
            ok = False
        if table.each_mpi and path.exists():
            path.replace(path.with_stem(f"{path.stem}-{render.mpi_name(Report.load(path))}"))
        runs = sorted(args.out.glob(f"{path.stem}{'-*' if table.each_mpi else ''}.json"))
        if not runs:
            print(f"{name}: no result for {ranks} ranks in {args.out}", file=sys.stderr)
            ok = False
        for run in runs:
            reports.append(Report.load(run))
            if args.plot:
                plot.save(reports[-1], run.with_suffix(".svg"))
    if not reports:
        print(f"{name}: nothing to show for --ranks {args.ranks}", file=sys.stderr)
        return False
    body = table.render(reports) if table.render else render.comparison(reports)
    print(f"### {table.title}\n\n{body}\n\n{render.notes(reports)}\n", flush=True)
    return ok and not any(result.failed for report in reports for result in report.results)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("tables", nargs="+", choices=[*TABLES, "limits"])
    add("--ranks", type=lambda words: [int(word) for word in words.split(",")], default="2,4,8")
    add("--out", type=Path, default=Path("build/tables"), help="the folder for the JSON files")
    add("--stored", action="store_true", help="print from that folder, and measure nothing")
    add("--against", help="peers, in place of the table's own")
    add("--mps", action="store_true", help="start MPS, for ranks that share a GPU")
    add("--plot", action="store_true", help="draw each run beside its JSON")
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    args.out.mkdir(parents=True, exist_ok=True)
    complete = [show(name, args, argv[split + 1 :]) for name in args.tables]
    return 0 if all(complete) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
