"""Large calls on one host give one result, on any number of threads and by every passage."""

import contextlib
import ctypes
import os
import struct
import threading

import numpy as np
import pytest
import torch

import pgutils
from pgutils import tp
from pgutils._bootstrap import cores
from pgutils._native import core

CALLS = 13  # a trial of four ways, and a call by the one that won


@contextlib.contextmanager
def fresh_group(world, threads):
    """One that has tried no way yet."""
    group = world.split(0)
    cores.force_threads(threads)
    try:
        yield group
    finally:
        cores.force_threads(None)
        group.close()


def noise(rank, call, count):
    return np.random.default_rng([rank, call]).standard_normal(count, np.float32)


def check_every_call(group, empty, part, calls=CALLS):
    """Parts of `part` floats, and uneven ones of about that length."""
    me, size = group.rank, group.size
    x, y = empty(size * part), empty(size * part)
    uneven = [part + (rank - size // 2) * 1001 * (2 * rank != size - 1) for rank in range(size)]
    uneven[-1] += size * part - sum(uneven)
    starts = np.cumsum([0, *uneven])
    own, equal = slice(starts[me], starts[me + 1]), slice(me * part, (me + 1) * part)
    for call in range(calls):
        inputs = [noise(rank, call, size * part) for rank in range(size)]
        total = sum(inputs[1:], inputs[0])  # in the order of the ranks, which fixes the bits
        root = call % size

        def check(name, result, expected):
            assert np.array_equal(result, expected), f"{name}, call {call}"  # noqa: B023
            x[:], y[:] = inputs[me], -1  # noqa: B023

        x[:] = inputs[me]
        check("allreduce", group.allreduce(x), total)
        check("allreduce, out", group.allreduce(x, out=y), total)
        check("allreduce, private out", group.allreduce(x, out=np.empty_like(total)), total)
        check("oneshot", group.allreduce(x, algorithm="oneshot"), total)
        group.reduce(x, root=root)
        check("reduce", x, total if me == root else inputs[me])
        check("reduce_scatter", group.reduce_scatter(x, sizes=uneven, out=x[own]), total[own])
        firsts = np.concatenate([each[:part] for each in inputs])
        check("allgather", group.allgather(x[:part], out=y), firsts)
        slices = np.concatenate([inputs[r][starts[r] : starts[r + 1]] for r in range(size)])
        check("allgatherv, in place", group.allgatherv(x[own], uneven, out=x).data, slices)
        check("broadcast", group.broadcast(x, root), inputs[root])
        turned = np.concatenate([each[equal] for each in inputs])
        check("alltoall", group.alltoall(x, out=y), turned)
        check("alltoall, in place", group.alltoall(x, out=x), turned)
        ragged = np.concatenate([each[own] for each in inputs])
        check("alltoallv", group.alltoallv(x, uneven).data, ragged)
        check("gather", group.gather(x[:part], root), firsts if me == root else None)
        check("scatter", group.scatter(x if me == root else None, root), inputs[root][equal])


def every_call(world, threads, shared, part):
    with fresh_group(world, threads[world.rank]) as group:
        make = group.empty if shared[world.rank] else np.empty
        if any(shared) and not shared[world.rank]:
            kept = [group.empty(world.size * part, np.float32) for _ in "xy"]  # noqa: F841
        check_every_call(group, lambda count: make(count, np.float32), part)


@pytest.mark.parametrize(
    ("threads", "shared", "part"),
    [
        ([1, 1, 1], [False] * 3, 30_001),
        ([1, 1, 1], [True] * 3, 30_001),
        ([1, 1, 1], [False] * 3, 5_001),
        ([3, 2, 4], [False, True, True], 30_001),
        ([3, 3, 3], [True] * 3, 100_003),
        ([2, 2], [False] * 2, 5_001),
        ([3, 3], [True] * 2, 30_001),
    ],
)
def test_every_call_is_right_by_every_passage(pool, threads, shared, part):
    pool(len(threads)).run(every_call, threads, shared, part)


def fused(world, dtype, scale):
    torch.manual_seed(world.rank)
    x, residual = torch.randn(2, 67, 1030).to(dtype)
    results = []
    for threads in (1, 3):
        with fresh_group(world, threads) as group:
            config = tp.ParallelConfig(
                tensor_parallel_size=group.size, tensor_parallel_rank=group.rank, group=group
            )
            params = tp.AllReduceParams(
                fusion_op=tp.AllReduceFusionOp.RESIDUAL_RMS_NORM,
                residual=residual,
                norm_weight=residual[0],
                bias=residual[1],
                scale=torch.tensor(scale) if scale else None,
            )
            outputs = tp.allreduce(x, None, config, all_reduce_params=params)
            results.append([each.view(torch.uint8) for each in outputs])
    return [torch.equal(*pair) for pair in zip(*results, strict=True)]


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, None), (torch.float32, 0.5)])
def test_threads_leave_the_fused_norm_its_bits(pool, dtype, scale):
    assert pool(2).run(fused, dtype, scale) == [[True, True]] * 2


def repeated_calls(world):
    """Medium calls move from place to place in the segment, between calls that stay in one."""
    me, size = world.rank, world.size
    with fresh_group(world, 1) as group:
        for call, part in enumerate([4_100] * 12 + [7, 9_000, 70_000, 4_100, 9_000] * 3):
            inputs = [noise(rank, call, size * part) for rank in range(size)]
            x, root, own = inputs[me], call // 5 % size, slice(me * part, (me + 1) * part)
            assert np.array_equal(group.allreduce(x.copy()), sum(inputs[1:], inputs[0]))
            assert np.array_equal(group.broadcast(x[:part].copy(), root), inputs[root][:part])
            if call % 4 == 1:
                with pytest.raises(pgutils.MismatchError):
                    group.broadcast(x.copy(), me) if call % 8 == 1 else group.allreduce(x[me:])
            assert np.array_equal(group.scatter(x if me == root else None, root), inputs[root][own])
            assert np.array_equal(group.alltoall(x), np.concatenate([a[own] for a in inputs]))


@pytest.mark.parametrize("ranks", [2, 3])
def test_repeated_calls_stay_in_step(pool, ranks):
    pool(ranks).run(repeated_calls)


def bursts_both_ways(world):
    """The trays of a pair all end up with one rank, go back, and cross on their way."""
    me, peer, choices = world.rank, 1 - world.rank, np.random.default_rng(0)
    for step in range(60):
        counts = choices.choice([1, 250, 3_000, 8_190, 20_000], choices.integers(1, 7))
        senders = [[0], [1], [0, 1]][choices.integers(3)]
        for count in counts if me in senders else ():
            world.send(noise(me, step, count), peer)
        for count in counts if peer in senders else ():
            assert np.array_equal(world.recv(src=peer).data, noise(peer, step, count))


def test_messages_are_whole_whoever_holds_the_trays(pool):
    pool(2).run(bursts_both_ways)


def mismatches_between_calls(world):
    with fresh_group(world, 2) as group:
        x = np.ones(100_000, np.float32)
        for _ in range(CALLS):
            with pytest.raises(pgutils.MismatchError):
                group.allgather(x[: 10 if group.rank else None])
            assert group.allgather(x).sum() == group.size * len(x)


def test_a_mismatch_leaves_a_trial_in_step(pool):
    pool(2).run(mismatches_between_calls)


def refuse_reads_on_this_thread():
    """A seccomp filter that fails process_vm_readv with EPERM, as a container's may."""
    number = {"x86_64": 310, "aarch64": 270}[os.uname().machine]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    assert prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
    assert prctl(22, ctypes.c_ulong(2), program, zero, zero) == 0  # PR_SET_SECCOMP


def single_copies(world, obstacle):
    """How much this rank read through the kernel. Only the last one has the obstacle."""
    last, read = world.rank == world.size - 1, []

    def gather(group, calls):
        for call in calls:
            result = group.allgather(noise(group.rank, call, 50_000))
            expected = [noise(rank, call, 50_000) for rank in range(group.size)]
            assert np.array_equal(result, np.concatenate(expected))

    def on_a_thread_of_its_own():
        with fresh_group(world, 1) as group:
            before = core.single_copy_bytes()
            core.allow_single_copy(not (last and obstacle == "turned off"))
            gather(group, range(obstacle == "refused later"))
            if last and obstacle.startswith("refused"):
                refuse_reads_on_this_thread()
            gather(group, range(10))  # on one thread, there are three ways to try
            read.append(core.single_copy_bytes() - before)

    thread = threading.Thread(target=on_a_thread_of_its_own)
    thread.start()
    thread.join()
    core.allow_single_copy(True)
    return read[0] // 200_000


def test_all_ranks_fall_back_where_one_cannot_read_the_others(pool):
    free = pool(3).run(single_copies, "none")
    if free == [0, 0, 0]:
        pytest.skip("this kernel lets no rank read another")
    assert all(parts in (6, 8) for parts in free)  # a trial, and the last call if that way won
    assert pool(3).run(single_copies, "turned off") == [0, 0, 0]
    assert pool(3).run(single_copies, "refused") == [0, 0, 0]
    assert pool(3).run(single_copies, "refused later") == [2, 2, 0]


def short_scatters(world):
    me, size = world.rank, world.size
    for part in (1, 7, 341, 342):  # the longest that travels with the first step, and one more
        whole = noise(0, part, size * part).reshape(size, part)
        x, expected = whole.copy() if me == 1 else None, whole[me : me + 1]
        assert np.array_equal(world.scatter(x, 1), expected)
        for shape in ((1, part), (part,)):
            out = world.scatter(x, 1, out=np.zeros(shape, np.float32))
            assert np.array_equal(out.ravel(), expected.ravel())
        for wrong in (1, 2):
            out = np.zeros((1, part + (me == wrong)), np.float32)
            with pytest.raises(ValueError if me == wrong else pgutils.MismatchError):
                world.scatter(x, 1, out=out)
            assert not out.any()
        with pytest.raises(ValueError if me == 1 else pgutils.MismatchError):
            world.scatter(x, 1, out=x[:1] if me == 1 else np.zeros_like(expected))


def test_a_short_scatter_still_checks_every_out(pool):
    pool(3).run(short_scatters)
