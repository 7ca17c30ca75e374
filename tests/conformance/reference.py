"""What each call must give, in plain numpy and torch, with no code of pgutils."""

import functools
import math

import numpy as np
import torch

INTEGERS = [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
CANONICAL_NAN = {
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7E,
    "float16": 0x7E00,
    "bfloat16": 0x7FC0,
    "float32": 0x7FC00000,
    "float64": 0x7FF8 << 48,
}
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *CANONICAL_NAN, *COMPLEX]
_BLOCK = 4099  # a prime, so that no wrong offset within a buffer finds the same data


def ops_of(dtype):
    if dtype in COMPLEX:
        return ["sum", "avg"]
    extra = ["avg"] if dtype in CANONICAL_NAN else ["band", "bor", "bxor"]
    return ["sum", "prod", "min", "max", *extra]


def as_bits(x):
    """A view that compares and copies every bit."""
    if x.dtype.is_complex:
        x = torch.view_as_real(x)
    return x.view(getattr(torch, f"int{8 * x.dtype.itemsize}"))


@functools.cache
def _block(dtype, variant, tame):
    """Floats are ordinary values, among zeros, infinities, NaNs and subnormals unless `tame`."""
    random, kind = np.random.default_rng(variant), getattr(torch, dtype)
    raw = torch.from_numpy(random.integers(0, 256, _BLOCK * kind.itemsize, dtype=np.uint8))
    if dtype == "bool":
        return (raw > 127).view(torch.uint8).numpy()
    if dtype in INTEGERS:
        return raw.numpy()
    real = kind.to_real() if kind.is_complex else kind
    values = random.normal(0, 2, _BLOCK * (1 + kind.is_complex))
    if not tame:
        rare = random.random(len(values)) < 0.04
        values[rare] = random.choice([0.0, -0.0, -0.0, np.inf, -np.inf, np.nan], rare.sum())
    bits = as_bits(torch.from_numpy(values).to(real))
    if not tame:
        wild = torch.from_numpy(random.random(len(values)) < 0.04)
        bits = torch.where(wild, raw.view(bits.dtype), bits)
    return bits.view(torch.uint8).numpy()


def sample(dtype, shape, seed, rank, tame=False):
    """A rank's block, repeated, from a place that depends on the seed."""
    kind = getattr(torch, dtype)
    start, size = seed % _BLOCK * kind.itemsize, math.prod(shape) * kind.itemsize
    if size == 0:
        return torch.empty(shape, dtype=kind)
    block = _block(dtype, rank, tame)
    repeated = np.tile(block, (start + size) // len(block) + 1)
    return torch.from_numpy(repeated[start : start + size]).view(kind).reshape(shape)


def _float_min(a, b):
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _float_max(a, b):
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


_INTEGER_OPS = {
    "sum": np.add,  # which numpy makes "or" on bool, as it makes multiply "and"
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_FLOAT_OPS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": _float_min,
    "max": _float_max,
}


def _fold(op, arrays, layout):
    """In rank order within each host, then across the hosts."""
    with np.errstate(all="ignore"):
        partials = [functools.reduce(op, [arrays[rank] for rank in host]) for host in layout]
        return np.array(functools.reduce(op, partials))


def reduce(inputs, op, layout):
    kind = inputs[0].dtype
    if inputs[0].numel() == 0:
        return inputs[0]
    if kind.is_complex:
        return torch.view_as_complex(reduce([torch.view_as_real(x) for x in inputs], op, layout))
    if not kind.is_floating_point:
        return torch.from_numpy(_fold(_INTEGER_OPS[op], [x.numpy() for x in inputs], layout))
    wide = torch.float64 if kind == torch.float64 else torch.float32
    total = _fold(_FLOAT_OPS[op], [x.to(wide).numpy() for x in inputs], layout)
    if op == "avg":
        with np.errstate(all="ignore"):
            total /= total.dtype.type(len(inputs))
    exact = torch.from_numpy(total)
    result = (exact.clamp(-448, 448) if kind == torch.float8_e4m3fn else exact).to(kind)
    as_bits(result)[exact.isnan()] = CANONICAL_NAN[str(kind).removeprefix("torch.")]
    return result


def join(parts, dim):
    parts = [part.reshape(1) if part.ndim == 0 else part for part in parts]
    joined = torch.cat([as_bits(part) for part in parts], dim % parts[0].ndim)
    kind = parts[0].dtype
    if kind.is_complex and joined.numel() == 0:
        return torch.empty(joined.shape[:-1], dtype=kind)
    return (
        torch.view_as_complex(joined.view(kind.to_real())) if kind.is_complex else joined.view(kind)
    )
