"""The addresses of device memory and of streams, as torch's objects. None of them owns any."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Bytes:
    """Device memory for torch to wrap. The tensor keeps this object alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }

    def tensor(self, device: int, dtype: "torch.dtype", shape: tuple[int, ...]) -> "torch.Tensor":
        import torch

        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=f"cuda:{device}")
        return torch.as_tensor(self, device=f"cuda:{device}").view(dtype).view(shape)


def stream_of(device: int, address: int) -> Any:
    """A context in which torch works on that stream."""
    import torch

    current = torch.cuda.current_stream(device)
    if current.cuda_stream == address:
        return torch.cuda.stream(current)
    if address == 0:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(address, device))
