"""Building the consumers, as their authors would."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pgutils

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
COMPILE = [
    *shlex.split(os.environ.get("CXX", "c++")),
    *["-std=c++17", "-O0", "-Wall", "-Wextra", "-Werror", "-pthread"],
    *["-I", pgutils.get_include(), "-isystem", sysconfig.get_path("include")],
]
SHARED = [*COMPILE, "-shared", "-fPIC"]


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


def torch_consumer(folder):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    target = folder / "torch_consumer.so"
    headers = ["-std=c++20", "-fvisibility=hidden", "-isystem", torch / "include"]
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl"]
    run([*SHARED, *headers, HERE / "torch_consumer.cpp", *libraries, "-o", target])
    return target


def consumer(folder):
    run([*SHARED, HERE / "consumer.cpp", "-o", folder / "consumer.so"])
    return folder / "consumer.so"


def cython_consumer(folder):
    source, target = folder / "cython_consumer.cpp", folder / "cython_consumer.so"
    packages = Path(pgutils.get_include()).parents[1]
    cython = [sys.executable, "-m", "cython", "--cplus", "-Werror", "-I", packages]
    run([*cython, HERE / "cython_consumer.pyx", "-o", source])
    run([*SHARED, source, "-o", target])
    return target


def hybrid(folder):
    source = shutil.copytree(ROOT / "examples/hybrid", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-index"]
    flags = "-O0 -Wall -Wextra -Werror"
    variables = {**os.environ, "CFLAGS": flags, "CXXFLAGS": flags}
    run([*pip, "--no-deps", "--target", folder / "site", source], env=variables)
    return folder / "site"


# The slowest first.
BUILDS = [torch_consumer, consumer, cython_consumer, hybrid]
