"""The pgutils backend on CUDA tensors, with two ranks on one GPU."""

import os

import dist_calls
import dist_models
import pytest
import torch
import torch.distributed as dist

import pgutils

pytestmark = pytest.mark.gpu


@pytest.fixture
def two_ranks(pool):
    return pool(2, "c10d", {"PGUTILS_TIMEOUT": "40"})  # those of tests/gpu


# Each dtype would compile a kernel, and tests/gpu has them all.
@pytest.mark.parametrize("name", [name for name in dist_calls.CALLS if name != "all_reduce_dtypes"])
def test_calls_give_what_gloo_gives_on_the_cpu(two_ranks, name):
    two_ranks.run(dist_calls.compare, name, None, "cuda", timeout=120)


def over_nccl(world):
    """NCCL accepts ranks that share a GPU only if it takes each for a host."""
    os.environ.update(NCCL_HOSTID=f"rank-{world.rank}", PGUTILS_HOST_ID=str(world.rank))
    for name in ("reduce", "gather", "scatter", "all_to_all_single", "all_to_all", "messages"):
        dist_calls.compare(world, name, None, "cuda")
    group, x = dist_calls.standing("pgutils")._group, torch.ones(4, device="cuda")
    return [group.explain(name, x) for name in ("reduce", "gather", "scatter", "alltoallv")]


def test_ragged_and_rooted_calls_and_messages_between_hosts(pool):
    ranks = pool(2, "c10d", {"PGUTILS_TIMEOUT": "40", "NCCL_SOCKET_IFNAME": "lo"})
    assert all(": NCCL" in route for route in ranks.run(over_nccl, timeout=120)[0])


@pytest.mark.parametrize("name", ["ddp", "ddp_with_options", "ddp_with_hook"])
def test_ddp_trains_as_on_gloo(two_ranks, name):
    first, second = two_ranks.run(dist_models.compare, getattr(dist_models, name), "cuda")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def streams(world):
    group = dist_calls.standing("pgutils")
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    dist.all_reduce(torch.zeros(1 << 16, device="cuda"), group=group)
    for how in ("wait", "future", "then"):
        with torch.cuda.stream(producer):
            x = torch.zeros(1 << 16, device="cuda")
            torch.cuda._sleep(50_000_000 * (1 + world.rank))  # cycles: the input comes late
            x += world.rank + 1
            work = dist.all_reduce(x, group=group, async_op=True)
        with torch.cuda.stream(consumer):
            if how == "wait":
                work.wait()
                y = x * 2
            elif how == "future":
                y = work.get_future().wait()[0] * 2
            else:
                y = work.get_future().then(lambda done: done.value()[0] * 2).wait()
            assert y.unique().tolist() == [6], how
        torch.cuda.synchronize()


def test_waits_and_futures_order_streams(two_ranks):
    two_ranks.run(streams)


def test_premul_sum(two_ranks):
    two_ranks.run(dist_calls.premultiplies, "cuda", timeout=120)


def exchange(group, sent, received):
    peer = 1 - group.rank()
    return dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, received, group=group, group_peer=peer),
            dist.P2POp(dist.isend, sent, group=group, group_peer=peer),
        ]
    )


def waits_for_no_gpu(world):
    group, rank = dist_calls.standing("pgutils"), world.rank
    x = torch.zeros(4, device="cuda")
    outs = [torch.zeros(4, device="cuda") for _ in range(6)]
    ragged, listed, reduced, gathered, scattered, received = outs
    rows, options = [1, 3][:: 1 - 2 * rank], {"group": group, "async_op": True}
    for turn in range(3):  # the first ones load kernels, and allocate, which do wait for the GPU
        torch.cuda.synchronize()
        world.barrier()
        torch.cuda._sleep(2_000_000_000 if turn == 2 else 1)  # cycles: about a second
        reduced.copy_(x.fill_(rank + 1 + turn))
        busy = torch.cuda.current_stream().record_event()
        works = [
            dist.all_to_all_single(ragged, x, rows, rows, **options),
            dist.all_to_all(list(listed.split(rows)), list(x.split(rows)), **options),
            dist.reduce(reduced, 0, **options),
            dist.gather(x[:2], None if rank else list(gathered.split(2)), 0, **options),
            dist.scatter(scattered, None if rank else [x, x], 0, **options),
            *exchange(group, x, received),
        ]
        for work in works:
            work.wait()
        ahead = not busy.query()
    own, other = rank + 3, 4 - rank
    mixed = [3] * rows[0] + [4] * rows[1]
    assert ragged.tolist() == listed.tolist() == mixed
    assert (scattered.tolist(), received.tolist()) == ([3] * 4, [other] * 4)
    assert reduced.tolist() == [own if rank else 7] * 4
    assert rank or gathered.tolist() == [3, 3, 4, 4]
    return ahead


def test_ragged_and_rooted_calls_and_messages_wait_for_no_gpu(two_ranks):
    assert two_ranks.run(waits_for_no_gpu, timeout=120) == [True, True]


def ragged_and_rooted(group, x, outs, async_op):
    rank, options = group.rank(), {"group": group, "async_op": async_op}
    ragged, listed, reduced, gathered, scattered = outs
    rows = [1, 3][:: 1 - 2 * rank]
    return [
        dist.all_to_all_single(ragged, x, rows, rows, **options),
        dist.all_to_all(list(listed.split(rows)), list(x.split(rows)), **options),
        dist.reduce(reduced.copy_(x), 0, **options),
        dist.gather(x[:2], None if rank else list(gathered.split(2)), 0, **options),
        dist.scatter(scattered, None if rank else [x, x], 0, **options),
        dist.all_reduce(reduced, dist.ReduceOp.MAX, **options),
    ]


def waits_for_no_peer(world):
    """One rank is through with its calls before the other makes them, in either way."""
    group, rank = dist_calls.standing("pgutils"), world.rank
    x = torch.full((4,), rank + 3.0, device="cuda")
    outs = [torch.zeros(4, device="cuda") for _ in range(5)]
    for early, peer_async in [
        (None, True),
        (None, False),
        (0, True),
        (1, True),
        (0, False),
        (1, False),
    ]:
        for out in outs:
            out.zero_()
        torch.cuda.synchronize()
        if early == 1 - rank:
            world.barrier(timeout=10)
        for work in ragged_and_rooted(group, x, outs, peer_async or early == rank):
            assert work is None or work.wait()
        if early == rank:
            world.barrier(timeout=10)
        assert outs[0].tolist() == outs[1].tolist() == [3] * (1 + 2 * rank) + [4] * (3 - 2 * rank)
        assert (outs[2].tolist(), outs[4].tolist()) == ([7] * 4, [3] * 4)
        assert rank or outs[3].tolist() == [3, 3, 4, 4]


def test_asynchronous_ragged_and_rooted_calls_wait_for_no_peer(two_ranks):
    two_ranks.run(waits_for_no_peer, timeout=120)


def wrong_splits(world):
    group, x = dist_calls.new_group(seconds=10), torch.ones(4, device="cuda")
    out, wrong = torch.zeros_like(x), [[2, 2], [1, 3]][world.rank]
    dist.all_to_all_single(x.clone(), x, [2, 2], [2, 2], group)
    with pytest.raises(pgutils.MismatchError, match="still usable"):
        dist.all_to_all_single(out, x, [2, 2], wrong, group)
    assert not out.any()
    dist.all_to_all_single(out, x, [2, 2], wrong, group, async_op=True).wait()
    with pytest.raises(pgutils.MismatchError):
        group._group.synchronize()
        dist.barrier(group)
    world.barrier()
    dist.destroy_process_group(group)


def test_wrong_splits_raise_at_once_if_the_call_blocks_and_else_later(two_ranks):
    two_ranks.run(wrong_splits, timeout=120)


def captures(world):
    group, graph = dist_calls.standing("pgutils"), torch.cuda.CUDAGraph()
    x, received = torch.zeros(256, device="cuda"), torch.zeros(256, device="cuda")

    def step():
        for work in exchange(group, x, received):
            work.wait()
        total = received + 10 * x
        dist.all_reduce(total, group=group, async_op=True).wait()
        return total

    dist.all_reduce(x, group=group)
    step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        total = step()
    for value in (1, 2):
        x.fill_(value * (world.rank + 1))
        graph.replay()
        assert received.unique().tolist() == [value * (2 - world.rank)]
        assert total.unique().tolist() == [33 * value]
    group._group.synchronize()


def test_a_batch_that_receives_first_can_be_captured(two_ranks):
    two_ranks.run(captures, timeout=120)
