"""Inputs that every rank can make for all ranks, and plain references, for any device."""

import itertools

import pytest
import torch

import pgutils
from pgutils import tp

Strategy, Flag = tp.AllReduceStrategy, tp.AllReduceConfig
FUSED = tp.AllReduceFusionOp.RESIDUAL_RMS_NORM
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
CONTRADICTIONS = [
    (Strategy.NCCL, Flag.USE_MEMCPY),
    (Strategy.NCCL, Flag.PUSH_MODE),
    (Strategy.UB, Flag.PUSH_MODE),
    (Strategy.MNNVL, Flag.USE_MEMCPY),
]
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def on_first(world, size, device, fn, args):
    """Runs `fn` on the world's first `size` ranks."""
    if device == "cuda":
        torch.cuda.set_device(world.local_rank % torch.cuda.device_count())
    if size == world.size:
        result = fn(world, device, *args)
        world.synchronize()
        return result
    group = world.split(0 if world.rank < size else None)
    if group is None:
        return None
    with group:
        return fn(group, device, *args)


def ways(device):
    """Every strategy and flag that goes together. NCCL on a GPU needs ranks set up for it."""
    absent = Strategy.MNNVL if device == "cpu" else Strategy.NCCL
    pairs = itertools.product(Strategy, (Flag(0), Flag.USE_MEMCPY, Flag.PUSH_MODE))
    return [pair for pair in pairs if pair not in CONTRADICTIONS and pair[0] is not absent]


def config_of(group, **options):
    return tp.ParallelConfig(group=group, **options)


def draw(shape, dtype, device, seed):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def inputs(size, shape, dtype, device, seed=0):
    return draw((size, *shape), dtype, device, seed).unbind()


def total(parts):
    result = parts[0].float()
    for part in parts[1:]:
        result = result + part.float()
    return result.to(parts[0].dtype)


def bits(x):
    return x.contiguous().view(_BITS[x.itemsize])


def assert_same(actual, expected, note=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    assert actual.device == expected.device, note
    assert torch.equal(bits(actual), bits(expected)), note


def fused_params(shape, dtype, device, seed=0, bias=True, weight=True, scale=False):
    return tp.AllReduceParams(
        FUSED,
        bias=draw(shape[-1:], dtype, device, seed + 101) if bias else None,
        residual=draw(shape, dtype, device, seed + 102),
        norm_weight=draw(shape[-1:], dtype, device, seed + 103) if weight else None,
        scale=torch.full((1,), 0.01, device=device) if scale else None,
        eps=1e-5,
    )


def assert_fused(result, summed, params, note=""):
    final, inter = result
    assert_same(inter, (summed + params.bias if params.has_bias() else summed) + params.residual)
    exact, dtype = inter.double(), inter.dtype
    exact = exact / (exact.square().mean(-1, keepdim=True) + params.eps).sqrt()
    if params.has_affine():
        exact = exact * params.norm_weight.double()
    if params.has_scale():
        exact, dtype = (exact / params.scale.double()).clamp(-448, 448), torch.float8_e4m3fn
    assert (final.shape, final.dtype) == (inter.shape, dtype), note
    if final.numel():
        steps = (bits(final).long() - bits(exact.to(dtype)).long()).abs()
        assert steps.max() <= (8 if dtype == torch.float32 else 1), note


def assert_equal_on_all_ranks(group, x):
    everyone = group.allgather(bits(x).cpu()[None])
    assert (everyone == everyone[0]).all()


def assert_refused(group, call, kind, text):
    """`call(bad)` is bad on the last rank, which gets its own error. The others must not wait."""
    bad = group.rank == group.size - 1
    with pytest.raises(kind if bad else pgutils.MismatchError, match=text) as caught:
        call(bad)
    assert bad or caught.value.ranks == [group.size - 1]
