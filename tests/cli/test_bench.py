"""`pgutils bench` and the table script, through real ranks. No test compares speeds."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from pgutils._cli import main
from pgutils._cli.bench.case import COLLECTIVES
from pgutils._cli.bench.report import Report, Result

TABLES = Path(__file__).parents[2] / "benchmarks" / "tables.py"
QUICK = ["-n", "2", "--batches", "3"]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """Every collective at two ranks, beside each CPU peer: the folder, and what was printed."""
    pytest.importorskip("mpi4py")
    folder = tmp_path_factory.mktemp("bench")
    flags = (
        "all --ranks 2 --sizes 24,12K --hidden 6 -r 1 --input torch,shared --against mpi,gloo,dist"
    )
    done = python("-m", "pgutils", "bench", *flags.split(), *QUICK, "-J", folder / "run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    return folder, done.stdout


def test_every_contender_is_right_on_every_collective(everything):
    results = Report.load(everything[0] / "run.json").results
    for name, kind in COLLECTIVES.items():
        ours = ["pgutils/torch", "pgutils/shared"] if kind.sized else ["pgutils"]
        contenders = [*ours, *(["unfused"] if name == "fused" else []), "mpi", "gloo", "dist"]
        assert [
            (r.bytes, r.contender, r.wrong, r.error, r.skipped)
            for r in results
            if r.collective == name
        ] == [
            (size, contender, None if name == "barrier" else 0, None, None)
            for size in ((24, 12288) if kind.sized else (0,))
            for contender in contenders
        ]


def test_json_has_version_hardware_and_consistent_figures(everything):
    stored = json.loads((everything[0] / "run.json").read_text())
    assert (stored["format"], stored["version"], stored["ranks"]) == ("pgutils-bench", 1, 2)
    assert stored["hardware"]["simd"] in ("avx512", "avx2", "portable")
    assert len(stored["hardware"]["pinned"]) == 2
    assert "MULTIPLE" not in stored["software"]["mpi"]  # which would slow MPI down
    for row in stored["results"]:
        assert (len(row["batches_us"]), row["iterations"]) == (3, 2)
        assert row["time_us"] == statistics.median(row["batches_us"])
        if row["collective"] == "allgather":
            assert row["busbw_gbs"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3 / 2)
        if forms := row["details"].get("forms_us"):
            assert row["time_us"] == forms[row["form"]] == min(forms.values())


def test_a_stored_run_prints_the_same_and_plots(everything, capsys):
    pytest.importorskip("matplotlib")
    folder, printed = everything
    assert main(["bench", "--from", f"{folder}/run.json", "--plot", f"{folder}/run.svg"]) == 0
    assert capsys.readouterr().out == printed
    first = next(line for line in printed.splitlines() if not line.startswith("#")).split()
    assert first[:5] + first[8:] == ["24", "6", "float32", "sum", "-1", "0", "pgutils/torch"]
    picture = (folder / "run.svg").read_text()
    assert all(word in picture for word in ("pgutils/shared", "mpi", "gloo", "12 KiB", "barrier"))


def test_format_1_opens_whole(capsys):
    path = Path(__file__).with_name("bench_format_1.json")
    assert json.loads(Report.load(path).to_json()) == json.loads(path.read_text())
    assert main(["bench", "--from", str(path)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line[0] != "#"]
    assert [row[5] for row in rows] == ["7.46", "14.69"]


def test_a_missing_peer_fails_the_run_but_not_the_rest():
    done = python("-m", "pgutils", "bench", "-b8", "-e40", "-f2", "--against=mpi", *QUICK, "-J")
    results = json.loads(done.stdout)["results"]
    assert done.returncode == 1
    assert [(r["bytes"], r["wrong"]) for r in results[::2]] == [(8, 0), (16, 0), (32, 0)]
    assert all("start them with mpiexec" in r["error"] for r in results[1::2])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("allreduse", "'allreduse' is not one of allreduce"),
        ("-b 1.5", "a size such as"),
        ("-e xK", "'xK' is not valid for bytes"),
        ("-b 1M -e 1K", "lower -b"),
        ("--sizes 8 -e 1K", "either --sizes"),
        ("-f 1", "2 or more"),
        ("--ranks 0", "1 or more"),
        ("--time nan", "positive number of seconds"),
        ("-d float24", "not one of"),
        ("-G 2", "need --device cuda"),
        ("--against symm", "need --device cuda"),
        ("--device cuda --mps", "needs --ranks"),
        ("--hosts 2", "needs --ranks"),
        ("--ranks 3 --hosts 2", "a multiple of --hosts"),
        ("--ranks 2 --network shm", "needs --hosts"),
        ("--device cuda --rewrite", "need --device cpu"),
        ("experts --against gloo", "use --against mpi"),
        ("--ranks 2 -J missing/run.json", "a folder that exists"),
        ("--from bad.json", "not the JSON of"),
        ("--from new.json", "upgrade pgutils"),
    ],
)
def test_bad_input_names_the_fix(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("bad.json").write_text("[1]")
    Path("new.json").write_text('{"format": "pgutils-bench", "version": 2}')
    try:
        status = main(["bench", *flags.split()])
    except SystemExit as exit:
        status = exit.code
    assert status != 0
    assert message in capsys.readouterr().err


def store(path, times, wrong=0, mpi="MPICH 5"):
    results = [
        Result("allreduce", name, 2, size, size // 4, "float32", "cpu", "sum", time_us=time)
        for size, column in zip((8, 4096), zip(*times.values(), strict=True), strict=True)
        for name, time in zip(times, column, strict=True)
    ]
    results[0].wrong = wrong
    hardware = {"cpu": "a CPU", "cpus": 2, "simd": "avx2"}
    Report([], 2, "mpi", hardware, {"mpi": mpi}, {}, results=results).save(path)


def test_tables_give_ratios_and_their_geometric_mean(tmp_path):
    command = TABLES, "allreduce", "--ranks", "2", "--stored", "--out", tmp_path
    store(tmp_path / "allreduce-2.json", {"pgutils": [1, 2], "mpi": [2, 16]})
    done = python(*command)
    assert done.returncode == 0
    assert "| mpi / pgutils | **2.00** | **8.00** | **4.00** |" in done.stdout

    store(tmp_path / "allreduce-2.json", {"pgutils": [1, 2], "mpi": [2, 16]}, wrong=1)
    done = python(*command)
    assert done.returncode == 1
    assert "| pgutils | wrong | 2.00 |" in done.stdout
    assert "| mpi / pgutils | n/a | **8.00** | n/a |" in done.stdout


def test_each_cell_stands_beside_its_strongest_peer(tmp_path):
    store(tmp_path / "mpi-2-intel.json", {"pgutils": [1, 2], "mpi": [2, 32]}, mpi="Intel MPI 2021")
    store(tmp_path / "mpi-2.json", {"pgutils": [3, 4], "gloo": [90, 90], "mpi": [9, 32]})
    done = python(TABLES, "mpi", "--ranks", "2", "--stored", "--out", tmp_path)
    assert "| allreduce | 2 | 1.00 **2.00** I | 4.00 **8.00** M | **4.00** |" in done.stdout


def test_a_stored_run_with_times_alone_prints(tmp_path, capsys):
    store(tmp_path / "run.json", {"pgutils": [1, 2]})
    assert main(["bench", "--from", f"{tmp_path}/run.json"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[5:8] == ["2.00", "N/A", "N/A"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "table",
    [
        "allreduce",
        "mpi",
        "whole",
        "parts",
        "shared",
        "cores",
        "matmul",
        "dtypes",
        "fused",
        "hosts-gloo",
        "crowded",
        "limits",
    ],
)
def test_each_table_is_measured(table, tmp_path):
    # MPICH spins, and takes seconds a call where ranks outnumber cores.
    ranks = 4 if table in ("hosts-gloo", "crowded") else 2
    done = python(TABLES, table, "--ranks", ranks, "--out", tmp_path, "--", *QUICK)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("### ")
    assert "failed" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--ranks 2 --hosts 2", "--ranks 2 --hosts 2 --network shm", "--ranks 4 --hosts 2"]
)
def test_pretend_hosts_are_measured_beside_mpi(flags):
    done = python(
        "-m", "pgutils", "bench", *flags.split(), "--sizes=4K", "--against=mpi", *QUICK, "-J"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    stored = json.loads(done.stdout)
    assert stored["hardware"]["pretend_hosts"] == 2
    assert [(r["contender"], r["wrong"]) for r in stored["results"]] == [("pgutils", 0), ("mpi", 0)]
    assert "ranks are on 2 hosts" in stored["results"][0]["details"]["route"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_rank_of_several_cores_is_timed_beside_one_thread():
    flags = "allreduce fused --cores 2 --rewrite --matmul --sizes 256K"
    done = python("-m", "pgutils", "bench", *flags.split(), *QUICK, "-J")
    assert done.returncode == 0, done.stdout + done.stderr
    stored = json.loads(done.stdout)
    assert stored["hardware"]["cores_per_rank"] == 2
    assert [(r["contender"], r["wrong"]) for r in stored["results"]] == [
        (name, 0) for name in ("pgutils", "one-thread", "pgutils", "unfused", "one-thread")
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [0, 2])
def test_gpu_contenders_are_right(graphs):
    flags = (
        "allreduce allgather fused --ranks 2 --device cuda -d bfloat16 --sizes 8K --against symm"
    )
    done = python("-m", "pgutils", "bench", *flags.split(), "-G", graphs, *QUICK, "-J")
    assert done.returncode == 0, done.stdout + done.stderr
    timed = [r for r in json.loads(done.stdout)["results"] if not r["skipped"]]
    assert [(r["wrong"], r["graph"]) for r in timed] == [(0, graphs > 0)] * 8


@pytest.mark.gpu
def test_nccl_and_gloo_are_right_on_a_gpu():
    flags = "allreduce --ranks 2 --device cuda --sizes 8K --against nccl,gloo"
    done = python("-m", "pgutils", "bench", *flags.split(), *QUICK, "-J")
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(done.stdout)["results"]
    assert {r["contender"]: r["wrong"] for r in results} == {"pgutils": 0, "nccl": 0, "gloo": 0}
