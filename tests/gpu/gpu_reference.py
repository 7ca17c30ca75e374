"""Inputs that every rank can make for all ranks, and plain references."""

import os

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The arguments of Group._allreduce_tp that pick each kernel.
PUSH, USER_BUFFER, COPY_ENGINE, MNNVL = 1, 2, 3, 4
WAYS = [
    (None, 0),
    ("oneshot", 0),
    ("twoshot", PUSH),
    (None, USER_BUFFER),
    (None, COPY_ENGINE),
    (None, MNNVL),
]


def take_gpu(world):
    torch.cuda.set_device(world.local_rank % torch.cuda.device_count())


def go_apart(world):
    """NCCL accepts ranks that share a GPU only if it takes each for a host."""
    take_gpu(world)
    os.environ.update(NCCL_HOSTID=f"rank-{world.rank}", PGUTILS_HOST_ID=str(world.rank % 2))


def ready(world, timeout=10):
    """A new group whose outboxes exist, for messages of up to 8 MiB."""
    group = world.split(0)
    x = group.broadcast(torch.ones(1, device="cuda"), 0)
    for peer in set(range(group.size)) - {group.rank}:
        group.send(x, peer)
    for _ in range(group.size - 1):
        group.recv(out=x.clone())
    group.synchronize()
    group.timeout = timeout
    world.barrier()
    return group


def is_busy():
    return not torch.cuda.current_stream().query()


def draw(shape, dtype, seed):
    generator = torch.Generator("cuda").manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, device="cuda").to(dtype)
    return torch.randint(0, 256, shape, generator=generator, device="cuda").to(dtype)


def inputs(group, shape, dtype, seed=0):
    return [draw(shape, dtype, 1000 * seed + rank) for rank in range(group.size)]


def bits(x):
    return x.contiguous().view(_BITS[x.itemsize])


def canonical(x):
    nan = dict(zip(FLOATS, (0x7FC00000, 0x7E00, 0x7FC0), strict=True))[x.dtype]
    return bits(x).masked_fill(x.isnan(), nan).view(x.dtype)


def total(parts, op="sum"):
    result = parts[0].float()
    for part in parts[1:]:
        result = result + part.float()
    if op == "avg":
        # torch divides by a Python number through its reciprocal.
        result = result / torch.full_like(result, len(parts))
    return canonical(result.to(parts[0].dtype))


def assert_same(actual, expected, note=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    wrong = (bits(actual) != bits(expected)).flatten().nonzero().flatten()
    assert len(wrong) == 0, f"{note}: {len(wrong)} wrong, the first at {wrong[:4].tolist()}"


def shifted(x, offset):
    """A copy of `x`, `offset` elements into a guarded buffer, and a check of the guards."""
    whole = torch.full((x.numel() + offset + 32,), 77, dtype=x.dtype, device=x.device)
    view = whole[offset : offset + x.numel()].view(x.shape).copy_(x)

    def intact():
        return bool((whole[:offset] == 77).all() and (whole[offset + x.numel() :] == 77).all())

    return view, intact


def assert_fused(result, summed, fusion, note=""):
    normed, inter = result
    bias, residual, weight, scale, eps = fusion
    expected = (summed if bias is None else summed + bias) + residual
    assert_same(inter, expected, f"inter of {note}")
    exact = expected.double()
    exact = exact / (exact.square().mean(-1, keepdim=True) + eps).sqrt()
    if weight is not None:
        exact = exact * weight.double()
    dtype = inter.dtype
    if scale is not None:
        exact, dtype = (exact / scale.double()).clamp(-448, 448), torch.float8_e4m3fn
    assert (normed.shape, normed.dtype) == (inter.shape, dtype), note
    if normed.numel():
        steps = (bits(normed).long() - bits(exact.float().to(dtype)).long()).abs()
        assert steps.max() <= (8 if dtype == torch.float32 else 1), note
        if dtype != torch.float32:
            # Only values within fp32's error of a tie may round the other way.
            assert steps.sum() <= 2 + normed.numel() // 100, note


def capture(function):
    """Runs `function` once, then captures it. Returns the graph and the captured result."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
