"""Installs torch into this Python's environment.

With no GPU it takes the CPU build, which is gigabytes smaller, if pip's indexes have one.
"""

import importlib.util
import os
import subprocess
import sys

TORCH = "torch==2.13.0"


def install(requirement: str, quiet: bool = False) -> bool:
    output = subprocess.DEVNULL if quiet else None
    command = [sys.executable, "-m", "pip", "install", "-q", requirement]
    return subprocess.run(command, stdout=output, stderr=output).returncode == 0


def main() -> bool:
    if importlib.util.find_spec("torch"):
        return True
    has_gpu = os.path.exists("/dev/nvidiactl")
    return (not has_gpu and install(f"{TORCH}+cpu", quiet=True)) or install(TORCH)


if __name__ == "__main__":
    sys.exit(not main())
