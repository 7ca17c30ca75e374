"""Builds and runs each tests/native/test_*.cpp, as shipped, under sanitizers, and for aarch64."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

ROOT = Path(__file__).resolve().parents[2]
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
FLAGS = ["-std=c++17", "-ffp-contract=off", "-pthread", "-I.", "-Isrc", "-Ipgutils/include"]
BUILDS = {
    "plain": ["-O3", "-Wall", "-Wextra"],
    # Instrumented code takes longer to optimise than to run.
    "asan": ["-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    # It cannot see the fences of the sleep protocol, which order no data.
    "tsan": ["-O0", "-g1", "-fsanitize=thread", "-w"],
    "aarch64": ["-O3", "-Wall", "-Wextra", "-static"],
}
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
# For each program: the folders of src/ that it needs, and its builds.
CORE = sorted(path.name for path in ROOT.glob("src/*/"))
PROGRAMS = {
    "test_reduce": (["base", "reduce"], ["plain", "asan", "aarch64"]),
    "test_core": (CORE, ["asan", "tsan", "aarch64"]),
    "test_net": (CORE, ["asan", "tsan"]),
    "test_ferry": (CORE, ["asan", "tsan"]),
}


def run(command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


def compiler(build):
    return [CROSS_COMPILER] if build == "aarch64" else COMPILER


def needs(*programs):
    reason = f"needs {' and '.join(programs)}: Debian's g++-aarch64-linux-gnu and qemu-user"
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=reason)


def case(program, build):
    marks = [pytest.mark.slow, needs(CROSS_COMPILER, EMULATOR)] if build == "aarch64" else []
    marks += [pytest.mark.slow] * (
        program == "test_ferry" or (program, build) == ("test_net", "asan")
    )
    return pytest.param(program, build, marks=marks)


@pytest.fixture(scope="module")
def compile_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")

    @functools.cache
    def compile_once(source, build):
        target = folder / f"{build}-{source.parent.name}-{source.stem}.o"
        run([*compiler(build), *FLAGS, *BUILDS[build], "-c", source, "-o", target])
        return target

    return compile_once


def test_every_program_is_listed():
    assert {path.stem for path in ROOT.glob("tests/native/test_*.cpp")} == set(PROGRAMS)


@pytest.mark.parametrize(
    ("program", "build"),
    [case(program, build) for program, (_, builds) in PROGRAMS.items() for build in builds],
)
def test_program(program, build, compile_once, tmp_path, arguments=()):
    sources = [Path(f"tests/native/{program}.cpp")]
    for folder in PROGRAMS[program][0]:
        files = sorted(path.relative_to(ROOT) for path in ROOT.glob(f"src/{folder}/**/*.cpp"))
        if folder != "reduce":  # whose files each choose an instruction set
            # As one unit, a folder compiles in half the time.
            (tmp_path / f"{folder}.cpp").write_text("".join(f'#include "{f}"\n' for f in files))
            files = [tmp_path / f"{folder}.cpp"]
        sources += files
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        objects = list(threads.map(lambda source: compile_once(source, build), sources))
    linking = ["-ldl", *["-rdynamic"] * (program == "test_ferry")]  # it is its own CUDA driver
    run([*compiler(build), *FLAGS, *BUILDS[build], *objects, *linking, "-o", tmp_path / program])
    # Grace hosts often have pages of this size.
    emulator = ["env", "QEMU_PAGESIZE=65536", EMULATOR] if build == "aarch64" else []
    print(run([*emulator, tmp_path / program, *arguments]))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_rounds_and_bytes_grow_as_designed_up_to_256_hosts(compile_once, tmp_path, pool):
    pool.close()  # this takes 17 GB of memory
    test_program("test_net", "tsan", compile_once, tmp_path, ["256"])


@pytest.mark.slow
@needs(CROSS_COMPILER)
def test_the_binding_and_the_public_headers_compile_for_aarch64(tmp_path):
    binding = tmp_path / "core.cpp"
    run([sys.executable, "-m", "cython", "--cplus", "pgutils/_native/core.pyx", "-o", binding])
    # Debian keeps a pyconfig.h for each processor. This one's stands in: the types are the same.
    python = Path(sysconfig.get_path("include"))
    (tmp_path / "aarch64-linux-gnu").mkdir()
    own = python.parent / (sysconfig.get_config_var("MULTIARCH") or "") / python.name
    (tmp_path / "aarch64-linux-gnu" / python.name).symlink_to(own)
    folders = [f"-I{path}" for path in (tmp_path, python, numpy.get_include(), "pgutils/_native")]
    sources = [binding, *ROOT.glob("pgutils/_native/**/*.cpp"), "tests/cpp/consumer.cpp"]
    run([CROSS_COMPILER, *FLAGS, *folders, "-fsyntax-only", *sources])


@pytest.mark.parametrize("library", ["dlpack", "cuda"])
def test_our_declarations_match_the_librarys_header(library):
    if library == "dlpack":
        folder = Path(importlib.util.find_spec("torch").origin).parent / "include"
    else:
        homes = os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"
        found = [path for home in homes if (path := Path(home, "include", "cuda.h")).exists()]
        if not found:
            pytest.skip("needs the CUDA toolkit's cuda.h: set CUDA_HOME")
        folder = found[0].parent
    folders = [f"-I{path}" for path in (folder, sysconfig.get_path("include"), "pgutils/_native")]
    run([*COMPILER, *FLAGS, *folders, "-fsyntax-only", f"tests/native/matches_{library}.cpp"])
