"""The kernels against plain torch, bit for bit."""

import ctypes
import itertools
import re

import pytest
import torch
from gpu_reference import FLOATS, assert_same, bits, draw, inputs, shifted, total

import pgutils
from pgutils._native import core

# Around a pack, a warp's run, and each kernel's capacity.
COUNTS = (0, 1, 7, 8, 255, 257, 4096, 100_003, 1_500_001, 9_000_005)


def allreduce_sizes(world):
    for seed, (dtype, count) in enumerate(itertools.product(FLOATS, COUNTS)):
        parts = inputs(world, (count,), dtype, seed)
        for turn, (op, algorithm) in enumerate(
            itertools.product(("sum", "avg"), (None, "oneshot", "twoshot"))
        ):
            note = f"{op} of {count} {dtype} by {algorithm}"
            # Ranks differ in alignment, and in whether they work in place.
            x, intact = shifted(parts[world.rank], (world.rank + seed) % 3 == 0)
            if (world.rank + turn) % 2:
                out = world.allreduce(x, op, algorithm=algorithm)
            else:
                out, intact = shifted(torch.zeros_like(x), turn // 2 % 2)
                world.allreduce(x, op, out=out, algorithm=algorithm)
                assert_same(x, parts[world.rank], note)
            assert_same(out, total(parts, op), note)
            assert intact(), note
    world.synchronize()
    return world.explain("allreduce", torch.ones(8, device="cuda"))


def test_allreduce_at_every_size_and_alignment(gpus):
    assert all("CUDA kernel" in route for route in gpus.run(allreduce_sizes))


class Producer:
    """CUDA memory from a library that offers only DLPack."""

    def __init__(self, tensor, read_only):
        self.tensor, self.read_only = tensor, read_only
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self.tensor.__dlpack__(**options)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        flags = pointer(capsule, b"dltensor_versioned") + 24
        ctypes.c_uint64.from_address(flags).value = self.read_only
        return capsule


def foreign_memory(world):
    x = torch.ones(6, device="cuda")
    with pytest.raises(ValueError, match="read-only"):
        world.allreduce(Producer(x, read_only=True))
    assert world.allgather(Producer(x, read_only=True)).tolist() == [1] * 12
    with torch.cuda.stream(side := torch.cuda.Stream()):
        world.allreduce(Producer(x[::2], read_only=False))
    side.synchronize()
    assert x.tolist() == [2, 1] * 3


def test_a_dlpack_producer_is_written_unless_it_is_read_only(two_gpus):
    two_gpus.run(foreign_memory)


def special_values(world):
    patterns = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16)
    ones = torch.full((4096,), -1, dtype=torch.int16, device="cuda")  # the sentinel
    for dtype in FLOATS:
        edge = torch.tensor([-0.0, 0.0, torch.inf, -torch.finfo(dtype).tiny / 2], dtype=dtype)
        parts = []
        for rank in range(world.size):
            edge[2] *= -1
            noise = patterns.roll(rank * 12345).repeat_interleave(2)
            same = torch.cat([patterns, patterns.repeat_interleave(2), ones])
            parts.append(torch.cat([edge.cuda(), noise.view(dtype), same.view(dtype)]))
        for repeats, algorithm, op in itertools.product(
            (1, 8), ("oneshot", "twoshot"), ("sum", "avg")
        ):
            x = parts[world.rank].repeat(repeats)
            on_cpu = world.allreduce(x.cpu(), op)
            world.allreduce(x, op, algorithm=algorithm)
            assert_same(x, total(parts, op).repeat(repeats), f"{dtype} {algorithm} {op}")
            assert_same(x.cpu(), on_cpu, "against the CPU")
        assert_same(world.allgather(parts[world.rank]), torch.cat(parts), "moved bits")
    world.synchronize()


def test_every_bit_pattern_gives_the_bits_of_the_cpu(gpus):
    gpus.run(special_values)


def uneven(size, seed):
    return [[0, 1, 5, 1000, 2][(rank + seed) % 5] for rank in range(size)]


def gathers(world):
    rank = world.rank
    shapes = ((0, 3), (1,), (3, 5, 7), (4, 8, 64), (2, 1_200_001), (6_000_000,))
    for seed, (dtype, shape) in enumerate(itertools.product((torch.uint8, torch.float32), shapes)):
        parts = inputs(world, shape, dtype, seed)
        for dim in range(len(shape)):
            expected = torch.cat(parts, dim)
            out, intact = shifted(torch.zeros_like(expected), (rank + seed) % 2)
            world.allgather(shifted(parts[rank], rank % 2)[0], dim=dim, out=out)
            assert_same(out, expected, f"{shape} along {dim}")
            assert intact()
    for seed, dim in itertools.product(range(3), range(2)):
        sizes = uneven(world.size, seed)
        parts = [
            draw((n, 33) if dim == 0 else (33, n), torch.float16, n + r)
            for r, n in enumerate(sizes)
        ]
        assert_same(world.allgatherv(parts[rank], sizes, dim=dim).data, torch.cat(parts, dim))
    parts = inputs(world, (300_001,), torch.bfloat16)
    whole = torch.zeros(world.size, 300_001, dtype=torch.bfloat16, device="cuda")
    world.allgather(whole[rank].copy_(parts[rank]), out=whole.view(-1))
    assert_same(whole, torch.stack(parts), "from its own slice")
    world.synchronize()


def test_allgather_along_every_dim(gpus):
    gpus.run(gathers)


def shifts(world):
    rank, size = world.rank, world.size
    for shift, length in itertools.product(range(16), (17, 40, 70, 300_001)):
        sizes = [[length + source + 3 * to for to in range(size)] for source in range(size)]
        wholes = [draw((sum(sent),), torch.uint8, source) for source, sent in enumerate(sizes)]
        parts = [whole.split(sent)[rank] for whole, sent in zip(wholes, sizes, strict=True)]
        out, intact = shifted(torch.zeros_like(torch.cat(parts)), (5 * shift + rank) % 16)
        world.alltoallv(shifted(wholes[rank], shift)[0], sizes[rank], out=out)
        assert_same(out, torch.cat(parts), f"{length} bytes from {shift}")
        assert intact()
    world.synchronize()


def test_ragged_parts_at_every_byte(gpus):
    gpus.run(shifts)


def scatters(world):
    rank, size = world.rank, world.size
    shapes = ((0, size), (size, 3 * size, 5 * size), (size, 64 * size), (size * 1_000_003,))
    for seed, (dtype, shape) in enumerate(itertools.product(FLOATS, shapes)):
        parts = inputs(world, shape, dtype, seed)
        for dim, op in itertools.product(range(len(shape)), ("sum", "avg")):
            expected = total(parts, op).tensor_split(size, dim)[rank]
            out, intact = shifted(torch.zeros_like(expected), (rank + seed) % 2)
            world.reduce_scatter(shifted(parts[rank], rank % 2)[0], op, dim=dim, out=out)
            assert_same(out, expected, f"{op} of {shape} along {dim}")
            assert intact()
    for seed in range(3):
        sizes = uneven(size, seed)
        parts = inputs(world, (7, sum(sizes), 3), torch.bfloat16, seed)
        result = world.reduce_scatter(parts[rank], dim=1, sizes=sizes)
        assert_same(result, total(parts).split(sizes, 1)[rank])
    parts = inputs(world, (size, 300_000), torch.float32)
    x = parts[rank].clone()
    world.reduce_scatter(x, out=x[rank : rank + 1])
    assert_same(x[rank], total(parts)[rank], "into its own slice")
    world.synchronize()


def test_reduce_scatter_along_every_dim(gpus):
    gpus.run(scatters)


def exchanges(world):
    rank, size = world.rank, world.size
    for count in (0, 1, 33, 2_000_001):
        parts = inputs(world, (size, count), torch.int16, count)
        expected = torch.stack([part[rank] for part in parts])
        assert_same(world.alltoall(parts[rank]), expected)
        x = parts[rank].clone()
        assert_same(world.alltoall(x, out=x), expected, "in place")
        assert_same(world.broadcast(parts[rank].clone(), size - 1), parts[-1])
    world.synchronize()


def test_alltoall_and_broadcast(gpus):
    gpus.run(exchanges)


def other_calls(world):
    rank = world.rank
    parts = inputs(world, (world.size, 5), torch.int64)
    assert_same(world.allreduce(parts[rank].clone(), "max"), torch.stack(parts).amax(0))
    for name in core.COLLECTIVES:
        if name in ("barrier", "allreduce_coalesced") or name.endswith("_object"):
            continue  # they have no buffer, or become the others
        for dtype in core.DTYPES:
            x = torch.empty(world.size, dtype=getattr(torch, dtype), device="cuda")
            assert "CUDA kernel" in world.explain(name, x), (name, dtype)
    assert re.search("the ranks share a GPU|the slowest link is", world.explain("allreduce", x))
    assert_same(world.allgatherv(parts[rank][: rank + 1]).data[-world.size :], parts[-1])
    floats = inputs(world, (6, 10), torch.float32)
    x = floats[rank].clone()
    world.allreduce(x[:, ::2])
    assert_same(x[:, ::2], total(floats)[:, ::2])
    assert_same(x[:, 1::2], floats[rank][:, 1::2])
    with pytest.raises(ValueError, match="NCCL"):
        world.allreduce(parts[rank], algorithm="nccl")
    assert world.allreduce(x, async_op=True).wait() is x
    world.synchronize()


def test_no_call_is_staged(gpus):
    gpus.run(other_calls)


def busy_stream(world):
    """None of these waits for the stream, and a mismatch raises at once."""
    size, x = world.size, torch.ones(world.size, 3, dtype=torch.int32, device="cuda")
    calls = (
        lambda: world.allreduce(x, "max"),
        lambda: world.reduce(x, "max", 1),
        lambda: world.gather(x, 1),
        lambda: world.scatter(x if world.rank == 1 else None, 1),
        lambda: world.allgatherv(x[: world.rank]),
        lambda: world.alltoallv(x, [1] * size, async_op=True).wait(),
    )
    for call in calls:
        call()
    torch.cuda._sleep(1_000_000_000)
    for call in calls:
        call()
    with pytest.raises(pgutils.MismatchError, match="still usable"):
        world.allreduce(x[world.rank :], "max")
    assert not torch.cuda.current_stream().query()
    world.synchronize()


def test_only_sizes_visit_the_host(two_gpus):
    two_gpus.run(busy_stream)


def sentinels(world):
    """Words that look like the sentinel, or like its stand-in, before and after scrambling."""
    words = torch.tensor([-1, -2, ~0x5A3C96E1, ~0x5A3C96E1 ^ 1, 5], dtype=torch.int32).cuda()
    for count, algorithm in itertools.product((5, 400_000), ("oneshot", "twoshot")):
        x = words.repeat(count // 5)
        for source in range(world.size):
            result = world.allreduce(x * (world.rank == source), algorithm=algorithm)
            assert_same(result, x, f"{count} by {algorithm}")
    world.synchronize()


def test_integers_may_look_like_the_sentinel(gpus):
    gpus.run(sentinels)


def every_float8(world):
    codes = torch.arange(256, dtype=torch.uint8)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        x = (codes.repeat_interleave(256) if world.rank else codes.repeat(256)).view(dtype)
        for op in ("sum", "avg", "prod", "min", "max"):
            assert_same(world.allreduce(x.cuda(), op).cpu(), world.allreduce(x.clone(), op), op)


def test_every_pair_of_float8_gives_the_bits_of_the_cpu(two_gpus):
    two_gpus.run(every_float8)


def mapped_inputs(world):
    """Ranks differ in whether their input is mapped, and in whether they work in place."""
    rank = world.rank
    buffer = world.empty(10_000_000, torch.bfloat16, "cuda")
    forms = itertools.product((1 << 19, 900_001, 2_500_000, 9_000_005), (0, 1), (0, 1, world.size))
    for seed, (count, private, in_place) in enumerate(forms):
        parts = inputs(world, (count,), torch.bfloat16, seed)
        x = parts[rank].clone()
        if rank >= private:
            x = buffer[(seed + rank) % 3 * 4 :][:count].copy_(x)
        out = x if rank < in_place else torch.zeros_like(x)
        result = world.allreduce(x, out=out).clone()
        x.copy_(parts[rank])
        reduced = world.reduce(x, "sum", 1)
        assert_same(result, total(parts), f"{count}, {private}, {in_place}")
        assert_same(x, total(parts) if reduced is not None else parts[rank])
    world.synchronize()


def test_inputs_in_group_empty(gpus):
    gpus.run(mapped_inputs)


def one_gibibyte(world):
    x = torch.ones(2**29, dtype=torch.bfloat16, device="cuda")
    world.allreduce(x[:8].clone())  # loads the module, which all groups share
    world.synchronize()
    world.barrier()
    before, _ = torch.cuda.mem_get_info()
    with world.split(0) as group:
        group.allreduce(x)
        group.synchronize()
        group.barrier()
        during, _ = torch.cuda.mem_get_info()
        group.barrier()
    world.barrier()
    after, _ = torch.cuda.mem_get_info()
    world.barrier()
    assert bits(x).min() == bits(x).max() and x[0] == world.size
    sharers = -(-world.size // torch.cuda.device_count())
    del x
    torch.cuda.empty_cache()
    return (before - during) / sharers, (during - after) / sharers


def test_a_large_call_needs_a_fixed_workspace(two_gpus):
    for taken, change_at_close in two_gpus.run(one_gibibyte):
        assert 0 < taken <= 64 << 20
        assert change_at_close <= -taken / 2
