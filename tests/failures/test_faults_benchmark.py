"""benchmarks/faults.py tells the outcomes apart, and finds no bad one in pgutils."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "faults.py"


def verdicts(*arguments):
    command = [sys.executable, SCRIPT, "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return [result["verdict"] for result in json.loads(done.stdout)["results"]]


def test_a_wrong_result_is_told_from_an_error():
    found = verdicts("--libraries", "pgutils-mpi", "mpi4py", "--mistakes", "sum against max")
    assert found == ["clear error", "silently wrong"]


@pytest.mark.slow
def test_a_hang_is_seen():
    assert verdicts("--libraries", "mpi4py", "--mistakes", "a peer never calls") == ["hang"]


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_pgutils_is_right_or_clear_in_every_row():
    found = verdicts("--libraries", "pgutils-c10d", "pgutils-mpi")
    assert found == ["clear error"] * 22 + ["right"] * 2
