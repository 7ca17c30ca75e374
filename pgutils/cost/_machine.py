"""What this machine is, found without importing torch or starting CUDA."""

import ctypes
import functools
import os
import platform
import sys

from .. import _config

_NVML_NAME_BYTES = 96  # NVML_DEVICE_NAME_V2_BUFFER_SIZE


@functools.cache
def cpu_name() -> str:
    """Names the hardware rather than the host, so that like hosts can share a home directory."""
    model = platform.machine()
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if line.startswith(("model name", "CPU part")):
                    model = line.partition(":")[2].strip()
                    break
    except OSError:
        pass
    return f"cpu {model} x{os.cpu_count()}"


@functools.cache
def gpu_name() -> str | None:
    """The driver's name for the GPU in use, or for the first visible one."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return torch.cuda.get_device_name()
    # NVML rather than the CUDA driver: after cuInit, a forked child cannot use CUDA.
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2() != 0:
        return None
    try:
        wanted, device = _config.first_visible_gpu(), ctypes.c_void_p()
        if wanted.isdecimal():
            failed = nvml.nvmlDeviceGetHandleByIndex_v2(int(wanted), ctypes.byref(device))
        else:
            failed = nvml.nvmlDeviceGetHandleByUUID(wanted.encode(), ctypes.byref(device))
        name = ctypes.create_string_buffer(_NVML_NAME_BYTES)
        if failed or nvml.nvmlDeviceGetName(device, name, _NVML_NAME_BYTES) != 0:
            return None
        return name.value.decode(errors="replace")
    finally:
        nvml.nvmlShutdown()
