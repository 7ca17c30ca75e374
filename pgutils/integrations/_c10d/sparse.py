"""The all-reduce of a sparse tensor: each rank gets all the entries, and adds them itself.

A rank's entries travel as bytes behind a description of its tensor, so that this is one call.
"""

import functools

import torch
from torch import Tensor

from ..._group.agreement import check_agreement
from ..._results import Gathered
from .options import Options
from .plans import Plan

_DESCRIPTION_BYTES = 256


def _bytes(x: Tensor) -> Tensor:
    return x.new_empty(x.numel()).copy_(x.reshape(-1)).view(torch.uint8)


def allreduce(x: Tensor, options: Options) -> list[Plan]:
    if options.op != "sum" or options.factor is not None:
        raise ValueError("a sparse tensor can only be summed: use ReduceOp.SUM, or to_dense()")
    entries = x.detach().coalesce()
    dtype = str(x.dtype).removeprefix("torch.")
    text = f"allreduce(sum, sparse {dtype}{list(x.shape)}, sparse_dim={x.sparse_dim()})"
    description = bytearray(text.encode().ljust(_DESCRIPTION_BYTES)[:_DESCRIPTION_BYTES])
    parts = torch.frombuffer(description, dtype=torch.uint8), entries.indices(), entries.values()
    packed = torch.cat([_bytes(part).to(x.device) for part in parts])
    return [Plan("allgatherv", packed, unpack=functools.partial(_add_up, x))]


def _add_up(x: Tensor, gathered: Gathered) -> None:
    parts = gathered.split()
    calls = [bytes(part[:_DESCRIPTION_BYTES].tolist()).decode().rstrip() for part in parts]
    check_agreement("a sparse tensor", calls)
    dims, row = x.sparse_dim(), x.shape[x.sparse_dim() :]
    index_bytes = dims * torch.int64.itemsize
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        indices, values = [], []
        for part in parts:
            body = part[_DESCRIPTION_BYTES:]
            count = len(body) // max(index_bytes + row.numel() * x.itemsize, 1)
            # The copies are aligned.
            indices.append(body[: count * index_bytes].clone().view(torch.int64).view(dims, count))
            values.append(body[count * index_bytes :].clone().view(x.dtype).view(count, *row))
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), x.shape, check_invariants=False
        )
        x.copy_(total.coalesce())
