"""Installs, from pip's own indexes, a torch that can use this machine's GPUs.

With no GPU it takes the CPU build, which is gigabytes smaller, if the indexes have one.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys

TORCH = "torch==2.13.0"
CPU = f"{TORCH}+cpu"
# The build with no suffix is for CUDA 13. With `==`, pip would prefer any build that has one.
CUDA_13 = [f"{TORCH}+cu130", TORCH.replace("==", "===")]

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def ask_driver() -> tuple[int, list[int]] | None:
    """The driver's CUDA version, as in 12080, and the GPUs' architectures, as in 90."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # hidden now, they may be used later
    # The library, not /dev/nvidiactl: WSL has no such file, nor has a server before its first job.
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count, major, minor = (ctypes.c_int() for _ in range(4))
    if cuda.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None  # the toolkit's stub
    if cuda.cuInit(0) == 0:  # it fails on a login node, whose compute nodes have the GPUs
        cuda.cuDeviceGetCount(ctypes.byref(count))
    architectures = []
    for device in range(count.value):
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        architectures.append(10 * major.value + minor.value)
    return version.value, architectures


def install(*choices: str, quiet: bool = False) -> bool:
    """Installs the first that pip finds. Only the last one's failure is shown."""
    for choice in choices:
        output = subprocess.DEVNULL if quiet or choice != choices[-1] else None
        command = [sys.executable, "-m", "pip", "install", "-q", choice]
        if subprocess.run(command, stdout=output, stderr=output).returncode == 0:
            return True
    return False


def main() -> bool:
    if importlib.util.find_spec("torch"):
        return True
    if (driver := ask_driver()) is None:
        return install(CPU, TORCH)
    version, architectures = driver
    # From PyTorch's table of builds: CUDA 13 starts at sm_75, and CUDA 12.6 ends at sm_90.
    if version >= 13000 and all(arch >= 75 for arch in architectures):
        return install(*CUDA_13)
    blackwell = any(arch >= 100 for arch in architectures)
    wanted = "torch==2.11.0+cu128" if blackwell else f"{TORCH}+cu126"
    if version < 12000:
        fix = "torch needs a driver for CUDA 12 or newer. Update it"
    elif install(wanted, quiet=True):
        return True
    else:
        fix = (
            f"they need {wanted}, which pip could not install. Set PIP_EXTRA_INDEX_URL to "
            f"PyTorch's index of {wanted.partition('+')[2]} builds"
        )
    print(
        f"WARNING: this torch will not use the GPUs, whose driver has CUDA {version // 1000}."
        f"{version % 1000 // 10}: {fix}, delete {sys.prefix}, and run this again.",
        file=sys.stderr,
    )
    return install(CPU, TORCH)


if __name__ == "__main__":
    sys.exit(not main())
