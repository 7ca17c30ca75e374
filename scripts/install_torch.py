"""Installs torch into this Python's environment: a build for the GPU if there is one.

Without a GPU it prefers the CPU build, which is gigabytes smaller.
"""

import importlib.util
import os
import subprocess
import sys

VERSION = "2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def pip(*arguments: str, quiet: bool = False) -> bool:
    output = subprocess.DEVNULL if quiet else None
    command = [sys.executable, "-m", "pip", "install", "-q", *arguments]
    return subprocess.run(command, stdout=output, stderr=output).returncode == 0


def main() -> bool:
    if importlib.util.find_spec("torch"):
        return True
    if not os.path.exists("/dev/nvidiactl"):
        cpu_build = f"torch=={VERSION}+cpu"
        # The configured index may carry it; PyPI does not.
        if pip(cpu_build, quiet=True) or pip(cpu_build, "--extra-index-url", CPU_INDEX, quiet=True):
            return True
    return pip(f"torch=={VERSION}")


if __name__ == "__main__":
    sys.exit(not main())
