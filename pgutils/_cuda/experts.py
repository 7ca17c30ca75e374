"""What `pgutils.ep` keeps on a group's GPU: its kernels, and the way that faults reach the host."""

import ctypes
import itertools
from typing import TYPE_CHECKING

from .. import _config
from .._errors import Error
from .._native import core
from .state import CudaState
from .steps import Unavailable

if TYPE_CHECKING:
    import torch

_FAULT_WORDS = 4
# Never freed: a graph may write one after its group is closed.
_spare_statuses: list["torch.Tensor"] = []


class ExpertState:
    """One group's. Making it is collective."""

    def __init__(self, group: core.Group, state: CudaState, device: "torch.device") -> None:
        import torch

        state.set_up_on(device)
        self.device = device
        self.serials = itertools.count(1)
        self._alone = group.size == 1
        self._kernels: dict[tuple[str, str | None], int | None] = {}
        with torch.inference_mode(False):
            size = core.CUDA_LIMITS["status_bytes"]
            spare = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            _spare_statuses.append(spare)
            address = core.expert_fault_address(group, spare.data_ptr())
            words = (ctypes.c_int64 * _FAULT_WORDS).from_address(address)
            self._shown_fault = torch.frombuffer(words, dtype=torch.int64)
            self._first_fault = torch.zeros(_FAULT_WORDS, dtype=torch.int64, device=device)

    def kernel(self, state: CudaState, name: str, dtype: str | None = None) -> int | None:
        """None if kernels cannot serve. The first call for each is collective."""
        if (name, dtype) not in self._kernels:
            self._kernels[name, dtype] = self._load(state, name, dtype)
        return self._kernels[name, dtype]

    def _load(self, state: CudaState, name: str, dtype: str | None) -> int | None:
        import torch

        if self._alone or state.no_kernels:
            return None
        if torch.cuda.is_current_stream_capturing():
            raise Error(
                f"the kernel for {name} cannot be loaded in a CUDA graph: "
                "run the same call once outside the graph first"
            )
        try:
            return state.kernel("experts.cu", f"pg_{name}", dtype)
        except Unavailable as why:
            _config.log.warning("the experts' %s runs without its kernel: %s", name, why)
            return None

    def report(self, fault: "torch.Tensor") -> None:
        """Breaks the group once the GPU gets here, if the ExpertFault's kind is not 0."""
        first = self._first_fault
        first.copy_(first.where(first[-1:] != 0, fault))
        self._shown_fault[:-1].copy_(first[:-1], non_blocking=True)
        self._shown_fault[-1:].copy_(first[-1:], non_blocking=True)
