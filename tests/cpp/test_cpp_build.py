"""What compiles, what does not, and what a consumer depends on."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from toolchain import COMPILE, HERE, ROOT, run

import pgutils
from pgutils import _config


def test_misuse_does_not_compile():
    source = HERE / "rejected.cpp"
    done = subprocess.run([*COMPILE, "-fsyntax-only", source], capture_output=True, text=True)
    lines = source.read_text().splitlines()
    marked = {
        n: line.split("// ")[1] for n, line in enumerate(lines, 1) if re.search("; +//", line)
    }
    assert {int(n) for n in re.findall(r"rejected\.cpp:(\d+):\d+:", done.stderr)} == set(marked)
    reasons = re.findall(r"error: static.assert.*pgutils: (.*)", done.stderr)
    for words in marked.values():
        assert sum(words in reason for reason in reasons) >= list(marked.values()).count(words)


def test_the_first_binary_interface_stands():
    run([*COMPILE, "-fsyntax-only", HERE / "abi_1_0.cpp"])


@pytest.fixture(scope="module")
def minimal(tmp_path_factory):
    """A program, linked against nothing, and the CPU seconds that it took to build."""
    program = tmp_path_factory.mktemp("minimal") / "minimal"
    strict = ["-Wpedantic", "-Wshadow", "-Wconversion"]
    command = [*COMPILE, *strict, HERE / "minimal.cpp", "-o", program]
    with subprocess.Popen(command, env={**os.environ, "CCACHE_DISABLE": "1"}) as compiler:
        _, status, usage = os.wait4(compiler.pid, 0)
    assert status == 0
    return program, usage.ru_utime + usage.ru_stime


def test_a_consumer_compiles_quickly(minimal):
    print(f"{minimal[1]:.1f} s")
    assert minimal[1] < 5


def test_use_mpi_reads_the_variables_as_python_does(minimal):
    backends = [None, "", "mpi", " C10D ", "gloo"]
    switches = [None, " ", *_config._BOOLEANS, " TRUE\t", "Off", "2"]
    for backend, switch in itertools.product(backends, switches):
        variables = {"PGUTILS_BACKEND": backend, "TLLM_DISABLE_MPI": switch}
        variables = {name: value for name, value in variables.items() if value is not None}
        with mock.patch.dict(os.environ, variables, clear=True):
            try:
                expected = _config.switch() != "c10d"
            except pgutils.ConfigError as error:
                expected = error
        assert run([minimal[0]], env=variables) == f"{expected}\n"


def test_a_missing_import_is_named(minimal):
    assert "has not called pgutils::import_api()" in run([minimal[0], "schedule"])


def test_a_consumer_links_nothing_of_ours(consumer):
    needed = re.findall(r"NEEDED.*\[(.*?)[.]so", run(["readelf", "-d", consumer]))
    assert "libc" in needed
    assert all(re.match(r"lib(c|m|gcc_s|stdc\+\+|c\+\+|pthread)$|ld-", name) for name in needed)
    undefined = run(["nm", "-DCu", consumer])
    assert "PyCapsule_Import" in undefined
    assert not re.search("pgutils|pgcore", undefined)
    assert "g_api" not in run(["nm", "-DC", consumer])


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_cmake_package(tmp_path):
    found = [f"-Dpgutils_DIR={pgutils.get_cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"]
    run(["cmake", "-S", HERE, "-B", tmp_path, *found])
    run(["cmake", "--build", tmp_path])
    assert run([tmp_path / "minimal"], env={"TLLM_DISABLE_MPI": "1"}) == "False\n"


@pytest.mark.slow
def test_the_benchmark_runs():
    report = run([sys.executable, ROOT / "benchmarks/cpp_allreduce.py", "--batches", "3"])
    assert re.search(r"MPI_Allreduce +\d.*pgutils, GIL held +\d", report, re.DOTALL)
