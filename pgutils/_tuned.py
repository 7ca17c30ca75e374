"""The thresholds for this machine, from its profile if it has been tuned."""

import os
from typing import TYPE_CHECKING

from . import _config
from ._thresholds import CudaThresholds, for_gpus, for_host

if TYPE_CHECKING:
    from .cost._profile import Profile


def host_oneshot_max(local_size: int) -> int:
    """The most bytes for which an all-reduce in this machine's shared memory is one-shot."""
    return for_host(local_size, _own_profile("cpu"))


def cuda(ranks: int, shared_gpu: bool, device_name: str) -> CudaThresholds:
    """The thresholds of a group on this machine's GPUs of that name."""
    return for_gpus(ranks, shared_gpu, _own_profile(device_name))


def _own_profile(device: str) -> "Profile | None":
    # Most machines are never tuned. They do not even import the model.
    if _config.profile() is None and not os.path.isdir(_config.profile_dir()):
        return None
    from .cost import _hardware

    return _hardware.of_group(device).own
