"""The fused epilogue in torch operations, for when no kernel of ours can run."""

import math
from typing import NamedTuple

from .borrowed import Bytes, stream_of

_CANONICAL_NAN = {
    "float32": 0x7FC00000,
    "float16": 0x7E00,
    "bfloat16": 0x7FC0,
    "float8_e4m3fn": 0x7F,
}


class Epilogue(NamedTuple):
    """Addresses, 0 where absent. `inter` holds the sum at the start."""

    device: int
    stream: int
    dtype: str
    rows: int
    hidden: int
    inter: int
    bias: int
    residual: int
    weight: int
    scale: int
    normed: int
    eps: float

    def apply(self) -> None:
        import torch

        dtype = getattr(torch, self.dtype)
        shape = (self.rows, self.hidden)

        def wrap(address: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
            nbytes = math.prod(shape) * dtype.itemsize
            return Bytes(address, nbytes).tensor(self.device, dtype, shape)

        def store(target: torch.Tensor, values: torch.Tensor) -> None:
            bits = getattr(torch, f"int{8 * target.itemsize}")
            nan = _CANONICAL_NAN[str(target.dtype).removeprefix("torch.")]
            target.copy_(values).view(bits).masked_fill_(values.isnan(), nan)

        with stream_of(self.device, self.stream):
            inter = wrap(self.inter, dtype, *shape)
            if self.bias:
                inter += wrap(self.bias, dtype, self.hidden)
            store(inter, inter + wrap(self.residual, dtype, *shape))
            values = inter.float()
            values = values * torch.rsqrt(values.square().mean(1, keepdim=True) + self.eps)
            if self.weight:
                values *= wrap(self.weight, dtype, self.hidden)
            if self.scale:
                dtype = torch.float8_e4m3fn
                most = torch.finfo(dtype).max
                values = (values / wrap(self.scale, torch.float32, 1)).clamp(-most, most)
            store(wrap(self.normed, dtype, *shape), values)
