"""`pgutils bench`: the flags, and starting the ranks."""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Collection
from pathlib import Path

from ..._native.arguments import NCCL_SPELLINGS
from ..._native.core import ALGORITHMS, DTYPES, OPS
from .. import _ranks
from .._flags import integer, seconds, size
from . import hosts
from .case import COLLECTIVES, KINDS, Case, Method
from .output import STDOUT, Output
from .report import Report

_PEERS = ("mpi", "gloo", "dist", "nccl", "symm")
# As nccl-tests and NCCL spell them.
_ALIASES = {
    **NCCL_SPELLINGS,
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    method, case = Method(), Case("allreduce", 0)
    add = parser.add_argument
    add("collectives", nargs="*", type=_names([*KINDS, "all"]), metavar="COLLECTIVE",
        help=f"{', '.join(KINDS)}, or all (default: allreduce)")  # fmt: skip

    add = parser.add_argument_group("what to time").add_argument
    add("-b", "--minbytes", type=size, metavar="SIZE", help="first size, as in 64K (default: 8)")
    add("-e", "--maxbytes", type=size, metavar="SIZE", help="last size (default: 16M)")
    add("-f", "--stepfactor", type=integer(2), default=8, help="between sizes (default: 8)")
    add("--sizes", type=_sizes, help="a list such as 8,4K,1M, in place of -b, -e and -f")
    add("-d", "--datatype", type=_names(DTYPES), help="(default: float32; experts: bfloat16)")
    add("-o", "--op", type=_names(OPS), default=case.op, help="(default: sum)")
    add("-r", "--root", type=integer(0), default=case.root, help="(default: 0)")
    add("--hidden", type=integer(1), help="a row of fused (default: 4096), or experts (7168)")
    add("--tokens", type=_sizes, default=[1, 32, 128, 2048], help="experts: a list, for each rank")
    add("--experts", type=integer(1), default=case.experts, metavar="N", help="(default: 256)")
    add("--topk", type=integer(1), default=case.topk, metavar="K", help="(default: 8)")
    add("--device", choices=("cpu", "cuda"), default=case.device)

    add = parser.add_argument_group("contenders; each takes a list with commas").add_argument
    add("--against", type=_names(_PEERS), action="extend", default=[], help=", ".join(_PEERS))
    add("--input", type=_names(("numpy", "torch", "shared")), help="numpy, torch, shared")
    add("--algorithm", type=_names(ALGORITHMS), help=", ".join(ALGORITHMS))

    add = parser.add_argument_group("method").add_argument
    add("--ranks", type=integer(1), metavar="N", help="start N ranks on this host")
    hosts.add_flags(add)
    add("--cores", type=integer(1), default=1, metavar="N", help="of each rank (default: 1)")
    add("--rewrite", action="store_true", help="write the input again before each call")
    add("--matmul", action="store_true", help="multiply matrices before each call")
    add("--mps", action="store_true", help="with --ranks: start MPS, for ranks that share a GPU")
    add("-n", "--iters", type=integer(1), help="calls in a batch (default: to fit --time)")
    add("-w", "--warmup_iters", type=integer(0), default=method.warmup, metavar="N")
    add("-c", "--check", type=integer(0), default=method.checks, metavar="N", help="0: no check")
    add("-G", "--cudagraph", type=integer(0), default=0, metavar="N", help="graph launches a batch")
    add("--batches", type=integer(1), default=method.batches, metavar="N")
    add("--time", type=seconds, default=method.seconds, help="seconds a contender and size")
    add("--timeout", type=seconds, default=60.0, help="seconds that a call may wait (default: 60)")
    add("--out-of-place", action="store_true", help="give our allreduce and reduce an `out`")
    add("--learn-sizes", action="store_true", help="our ragged calls are not told what comes")
    add("--no-pin", action="store_true", help="leave each rank's CPU to the system")
    add("--launched", action="store_true", help=argparse.SUPPRESS)

    add = parser.add_argument_group("output").add_argument
    add("-J", "--json", type=Path, nargs="?", const=STDOUT, metavar="FILE", help="no FILE: stdout")
    add("--plot", type=Path, metavar="FILE", help="draw the curves, as .png, .svg or .pdf")
    add("--from", type=Path, dest="stored", metavar="FILE", help="show a stored run instead")


def run(args: argparse.Namespace) -> int:
    cases, pretend = _cases(args), hosts.from_flags(args)
    output = Output(args.json, args.plot)
    if args.stored:
        output.check()
        report = Report.load(args.stored)
        for _, results in itertools.groupby(report.results, lambda result: result.case):
            output.add(report, list(results))
        output.finish(report)
    elif args.ranks and not args.launched:
        output.check()
        backend = "mpi" if "mpi" in args.against else "c10d"
        with pretend.variables() if pretend else contextlib.nullcontext(None) as env:
            return _ranks.start_again(args, args.ranks, backend, env)
    else:
        report = _measure(args, cases, pretend, output)
    return int(any(result.failed for result in report.results))


def _cases(args: argparse.Namespace) -> list[Case]:
    if args.device != "cuda" and (args.cudagraph or args.mps or {"nccl", "symm"} & {*args.against}):
        raise ValueError("-G, --mps and the peers nccl and symm need --device cuda")
    if args.device != "cpu" and (args.rewrite or args.matmul or args.cores > 1):
        raise ValueError("--cores, --rewrite and --matmul need --device cpu")
    if args.mps and not args.ranks:
        raise ValueError("--mps needs --ranks; under a launcher, start MPS before the job")
    sizes = args.sizes
    if sizes and (args.minbytes, args.maxbytes) != (None, None):
        raise ValueError("give either --sizes or -b and -e")
    if not sizes:
        sizes = [8 if args.minbytes is None else args.minbytes]
        last = max(sizes[0], 16 << 20) if args.maxbytes is None else args.maxbytes
        if sizes[0] > last:
            raise ValueError(f"the first size, {sizes[0]}, is above the last, {last}: lower -b")
        while (following := max(1, sizes[-1] * args.stepfactor)) <= last:
            sizes.append(following)
    names = [name for names in args.collectives for name in names] or ["allreduce"]
    if names == ["experts"] and (unused := [peer for peer in args.against if peer != "mpi"]):
        raise ValueError(f"experts are not timed against {unused[0]}: use --against mpi, or none")
    layers = _expert_cases(args) if "experts" in names else []
    names = list(COLLECTIVES) if "all" in names else [name for name in names if name != "experts"]
    return [
        Case(name, nbytes, dtype, op, args.root, args.device, args.hidden or Case.hidden)
        for name, nbytes, dtype in itertools.product(names, sizes, args.datatype or [Case.dtype])
        for op in (args.op if COLLECTIVES[name].reduces else ["sum"])
    ] + layers


def _expert_cases(args: argparse.Namespace) -> list[Case]:
    import torch

    if args.topk > args.experts:
        raise ValueError(f"--topk must not be above --experts, {args.experts}")
    hidden = args.hidden or 7168
    shape = {"device": args.device, "hidden": hidden, "experts": args.experts, "topk": args.topk}
    return [
        Case("experts", tokens * hidden * getattr(torch, dtype).itemsize, dtype, **shape)
        for tokens, dtype in itertools.product(args.tokens, args.datatype or ["bfloat16"])
    ]


def _measure(
    args: argparse.Namespace, cases: list[Case], pretend: hosts.Pretend | None, output: Output
) -> Report:
    from . import session

    method = Method(
        seconds=args.time,
        batches=args.batches,
        iterations=args.iters,
        warmup=args.warmup_iters,
        checks=args.check,
        graph_launches=args.cudagraph,
        rewrite=args.rewrite,
        matmul=args.matmul,
        kill_after=2 * args.timeout,
    )
    settings = session.Settings(
        cases,
        method,
        command=["pgutils", *(word for word in args.argv if word != "--launched")],
        buffers=args.input or [None],
        algorithms=[None if name == "auto" else name for name in args.algorithm or ["auto"]],
        against=list(dict.fromkeys(args.against)),
        in_place=not args.out_of_place,
        learn_sizes=args.learn_sizes,
        pin=not args.no_pin,
        cores=args.cores,
        pretend=pretend,
        timeout=args.timeout,
    )
    return session.run(settings, output)


def _sizes(words: str) -> list[int]:
    return [size(word) for word in words.split(",")]


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(words: str) -> list[str]:
        names = [_ALIASES.get(word, word) for word in map(str.strip, words.lower().split(","))]
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(names))

    return parse
