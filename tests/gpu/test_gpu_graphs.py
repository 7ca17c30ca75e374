"""CUDA graphs, streams, several groups, and long mixed runs."""

import random
import time

import pytest
import torch
from gpu_reference import WAYS, assert_fused, assert_same, capture, draw, inputs, total

import pgutils

SLEEP_CYCLES = 20_000_000  # about 10 ms


def replays(world):
    rank, size = world.rank, world.size
    sizes = list(range(size))
    for dtype, shape in (
        (torch.bfloat16, (size, 576)),
        (torch.float16, (3 * size, 1001)),
        (torch.bfloat16, (8 * size, 2880)),
        (torch.float32, (8 * size, 4096)),
        (torch.bfloat16, (200 * size, 7168)),
    ):
        x = torch.zeros(shape, dtype=dtype, device="cuda")
        fusion = (
            draw(shape[1:], dtype, 1),
            draw(shape, dtype, 2),
            draw(shape[1:], dtype, 3),
            None,
            1e-6,
        )

        def step(x=x, fusion=fusion):
            return (
                [world._allreduce_tp(x, *way) for way in WAYS] + [world.allreduce(x.clone())],
                [world._allreduce_tp(x, *way, fusion) for way in WAYS],
                world.allgather(x, dim=1),
                world.allgatherv(x[:rank], sizes).data,
                world.reduce_scatter(x),
            )

        graph, (sums, fused, gathered, ragged, scattered) = capture(step)
        for seed in range(3):
            parts = inputs(world, shape, dtype, seed)
            x.copy_(parts[rank])
            graph.replay()
            summed = total(parts)
            for _ in range(seed):
                assert_same(world.allreduce(x.clone()), summed, "between replays")
            for result in sums:
                assert_same(result, summed)
            for result in fused:
                assert_fused(result, summed, fusion)
            assert_same(gathered, torch.cat(parts, 1))
            assert_same(ragged, torch.cat([part[:r] for r, part in enumerate(parts)]))
            assert_same(scattered, summed.chunk(size)[rank])
    world.synchronize()


def test_replays_with_eager_calls_between(gpus):
    gpus.run(replays)


def uncapturable(world):
    x = torch.ones(8, device="cuda")
    with world.split(0) as group:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            y = x + 1
            with pytest.raises(pgutils.Error, match="once outside"):
                group.allreduce(y)
            with pytest.raises(pgutils.Error, match="once outside"):
                group.allreduce(y, "max")
            with pytest.raises(pgutils.Error, match=r"cannot be captured.*sizes"):
                group.allgatherv(y)
            with pytest.raises(pgutils.Error, match="cannot be captured"):
                group.send(y, group.rank)
        assert group.allreduce(x).tolist() == [group.size] * 8
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            with pytest.raises(pgutils.Error, match=r"synchronize\(\) cannot be captured"):
                group.synchronize()
            group.allreduce(x)
        graph.replay()
        assert x.tolist() == [group.size**2] * 8


def test_a_call_that_cannot_be_captured_says_why(two_gpus):
    two_gpus.run(uncapturable)


def wrong_sizes(world, excess):
    x = torch.ones(4, dtype=torch.uint8, device="cuda")
    with world.split(0) as group:
        group.alltoallv(x, [2, 2], [2, 2])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            group.alltoallv(x, [2, 2], [2 + excess * world.rank, 2])
        graph.replay()
        with pytest.raises(pgutils.MismatchError, match=r"send_sizes\[1\] of rank 0"):
            group.synchronize()
        world.barrier()


@pytest.mark.parametrize("excess", [1, 1 << 32])
def test_a_replay_checks_the_sizes_of_each_pair(two_gpus, excess):
    two_gpus.run(wrong_sizes, excess)


def close_under_a_graph(world):
    x = torch.ones(4096, device="cuda")
    with world.split(0) as group:
        graph, result = capture(lambda: group._allreduce_tp(x))
    world.split(0).close()
    x.fill_(3)
    graph.replay()
    assert (result == 3 * world.size).all()


def test_a_graph_outlives_its_group(two_gpus):
    two_gpus.run(close_under_a_graph)


def two_streams(world):
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()]
    cases = [inputs(world, (50_000 + seed,), torch.float32, seed) for seed in range(12)]
    xs = [parts[world.rank].clone() for parts in cases]
    torch.cuda.synchronize()
    for turn, x in enumerate(xs):
        with torch.cuda.stream(streams[(turn + world.rank) % 3]):
            if turn % world.size == world.rank:
                torch.cuda._sleep(SLEEP_CYCLES)
            world.allreduce(x)
    world.synchronize()
    for x, parts in zip(xs, cases, strict=True):
        assert_same(x, total(parts))


def test_calls_from_several_streams_keep_their_order(gpus):
    gpus.run(two_streams)


def racing_replay(world):
    """Rank 1 never comes, so a replay is still waiting when an eager call starts beside it."""
    x = torch.ones(4096, device="cuda")
    errors = []
    # Streams that share a hardware queue cannot overlap, and the calls time out in turn.
    for priority in (0, 0, -1, -1):
        with world.split(0) as group:
            group.allreduce(x)
            group.timeout = 0.3
            graph, _ = capture(lambda group=group: group._allreduce_tp(x))
            world.barrier()
            if world.rank == 0:
                with pytest.raises(pgutils.Error) as caught:
                    with torch.cuda.stream(torch.cuda.Stream()):
                        graph.replay()
                    with torch.cuda.stream(torch.cuda.Stream(priority=priority)):
                        group.allreduce(x)
                    group.synchronize()
                errors.append(str(caught.value))
            world.barrier()
    assert world.rank or any("at the same time" in error for error in errors), errors


def test_a_replay_that_races_an_eager_call_is_an_error(two_gpus):
    two_gpus.run(racing_replay)


def late_rank(world):
    """The early ranks wait in full grids, while the late one still needs multiprocessors."""
    a = draw((2048, 2048), torch.bfloat16, 0)
    for count in (1 << 19, 1 << 23):
        parts = inputs(world, (count,), torch.bfloat16)
        x = world.allreduce(parts[world.rank].clone())
        x.copy_(parts[world.rank])
        world.synchronize()
        if world.rank == 0:
            time.sleep(0.1)
            (a @ a).sort()
        assert_same(world.allreduce(x), total(parts))
    world.synchronize()


def test_waiting_ranks_leave_room_for_a_late_one(gpus):
    gpus.run(late_rank)


def pairs(world):
    with world.split(world.rank // 2) as group:
        for count in (4096, 1 << 19, 1 << 23):
            parts = inputs(group, (count,), torch.bfloat16, world.rank // 2)
            results = [group._allreduce_tp(parts[group.rank]) for _ in range(50)]
            world.allreduce(results[0].clone())
            for result in results:
                assert_same(result, total(parts))
        group.synchronize()


def test_two_groups_work_at_once(four_gpus):
    four_gpus.run(pairs)


def soak(world, calls):
    """Epochs start just before their wrap-around, and their tags wrap every 32,768 launches."""
    rank, size = world.rank, world.size
    shared, own = random.Random(5), random.Random(rank)
    pool = {}
    for dtype in (torch.bfloat16, torch.float32):
        parts = inputs(world, (1 << 22,), dtype)
        pool[dtype] = torch.stack(parts), total(parts)
    wrong = torch.zeros((), dtype=torch.bool, device="cuda")
    with world.split(0) as group:
        for _ in range(calls):
            parts, summed = pool[shared.choice(list(pool))]
            count = size * (1 + int(2 ** shared.uniform(0, 18 if shared.random() < 0.05 else 12)))
            start = shared.randrange(1 << 20)
            span = slice(start, start + count)
            x, kind = parts[rank, span], shared.randrange(len(WAYS) + 3)
            if own.random() < 0.01:
                torch.cuda._sleep(own.randrange(SLEEP_CYCLES // 100))
            if kind < len(WAYS):
                result, expected = group._allreduce_tp(x, *WAYS[kind]), summed[span]
            elif kind == len(WAYS):
                result, expected = group.allgather(x).view(size, -1), parts[:, span]
            elif kind == len(WAYS) + 1:
                result, expected = group.reduce_scatter(x), summed[span].view(size, -1)[rank]
            else:
                residual = parts[0, span].view(size, -1)
                fusion = (None, residual, None, None, 1e-6)
                result = group._allreduce_tp(x.view(size, -1), None, 0, fusion)[1]
                expected = summed[span].view(size, -1) + residual
            wrong |= (result != expected).any()
        group.synchronize()
    assert not wrong


@pytest.mark.usefixtures("concurrent_kernels")
def test_mixed_calls(gpus):
    gpus.run(soak, 2000)


@pytest.mark.slow
@pytest.mark.usefixtures("concurrent_kernels")
def test_a_hundred_thousand_mixed_calls(four_gpus):
    four_gpus.run(soak, 100_000)
