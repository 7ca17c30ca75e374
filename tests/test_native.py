"""Builds and runs each tests/native/test_*.cpp, as shipped and under sanitizers."""

import functools
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
FLAGS = ["-std=c++17", "-ffp-contract=off", "-pthread", "-I.", "-Isrc", "-Ipgutils/include"]
BUILDS = {
    "plain": ["-O3", "-Wall", "-Wextra"],
    "asan": ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    # It cannot see the fences of the sleep protocol, which order no data.
    "tsan": ["-O1", "-g1", "-fsanitize=thread", "-w"],
}
# For each program: the folders of src/ that it needs, and its builds.
PROGRAMS = {
    "test_reduce": (["reduce"], ["plain", "asan"]),
    "test_core": (["core", "cuda", "hosts", "messages", "reduce", "shm"], ["asan", "tsan"]),
}


def run(command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def compile_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")

    @functools.cache
    def compile_once(source, build):
        flags = FLAGS + BUILDS[build]
        if build != "plain" and (
            source.parent.name == "reduce" or source.stem in ("cuda", "test_core")
        ):
            flags += ["-O0"]  # instrumented, these take far longer to optimise than to run
        target = folder / f"{build}-{source.parent.name}-{source.stem}.o"
        run([*COMPILER, *flags, "-c", source, "-o", target])
        return target

    return compile_once


def test_every_program_is_listed():
    assert {path.stem for path in ROOT.glob("tests/native/test_*.cpp")} == set(PROGRAMS)


@pytest.mark.parametrize(
    ("program", "build"),
    [(program, build) for program, (_, builds) in PROGRAMS.items() for build in builds],
)
def test_program(program, build, compile_once, tmp_path):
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
    run([*COMPILER, *FLAGS, *BUILDS[build], *objects, "-ldl", "-o", tmp_path / program])
    print(run([tmp_path / program]))
