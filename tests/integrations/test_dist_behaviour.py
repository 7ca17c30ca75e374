"""Where the pgutils backend does more than gloo, or differs on purpose."""

import contextlib
import datetime
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import dist_models
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from dist_calls import Caller, new_group, premultiplies, standing
from torch.distributed.distributed_c10d import _coalescing_manager

import pgutils
from pgutils._os.polling import poll

MOMENT = datetime.timedelta(milliseconds=50)


def on(ranks):
    """Makes a test of a function that every rank runs."""

    def decorate(function):
        def test(pool):
            pool(ranks).run(function)  # pickled by value, since its name is now this test's

        return test

    return decorate


def assert_usable(group):
    x = torch.ones(3)
    dist.all_reduce(x, group=group)
    assert x.tolist() == [group.size()] * 3


@contextlib.contextmanager
def own_group(seconds=60):
    group = new_group()
    group.set_timeout(datetime.timedelta(seconds=seconds))
    yield group
    dist.destroy_process_group(group)


@on(4)
def test_calls_that_gloo_lacks(world):
    group, rank, ranks = standing("pgutils"), world.rank, range(world.size)
    for mode in ("blocking", "async", "future"):
        call = Caller(group, mode)
        parts = [torch.empty(r, 2) for r in ranks]
        call(dist.all_gather, parts, torch.full((rank, 2), float(rank)))
        assert [x.tolist() for x in parts] == [[[r, r]] * r for r in ranks]

        parts = [torch.empty(r + rank, dtype=torch.int16) for r in ranks]
        sent = [torch.full((r + rank,), 10 * rank + r, dtype=torch.int16) for r in ranks]
        call(dist.all_to_all, parts, sent)
        assert [x.tolist() for x in parts] == [[10 * r + rank] * (r + rank) for r in ranks]

        for stacked in (torch.empty(4, 2), torch.empty(1, 8), torch.empty(2, 4).t()):
            call(
                dist.all_gather_into_tensor, stacked, torch.tensor([rank, -rank], dtype=torch.float)
            )
            assert stacked.flatten().tolist() == [0, 0, 1, -1, 2, -2, 3, -3]

        out = torch.empty(2)
        call(
            dist.reduce_scatter_tensor, out, torch.arange(8.0).view(4, 2) + rank, dist.ReduceOp.AVG
        )
        assert out.tolist() == [2 * rank + 1.5, 2 * rank + 2.5]

        x = torch.ones(4)
        call(dist.all_reduce, x[::2])
        assert x.tolist() == [4, 1, 4, 1]

        x = torch.ones(2)
        call(dist.reduce, x, 1)
        assert x.tolist() == [4 if rank == 1 else 1] * 2

    x, y = torch.ones(2), torch.full((2,), float(rank))
    with _coalescing_manager(group, torch.device("cpu"), async_ops=True) as manager:
        dist.broadcast(y, 3, group, async_op=True)
        dist.all_reduce(x, group=group)
    manager.wait()
    assert (x.tolist(), y.tolist()) == ([4, 4], [3, 3])


def test_premul_sum(pool):
    pool(2).run(premultiplies, "cpu")


@on(2)
def test_sparse_tensors_that_differ_are_a_mismatch(world):
    group = standing("pgutils")
    for mode in ("blocking", "async"):
        x = torch.ones(3 + world.rank).to_sparse()
        with pytest.raises(pgutils.MismatchError, match=r"rank 1: .*sparse float32\[4\]"):
            Caller(group, mode)(dist.all_reduce, x)
        assert x.to_dense().eq(1).all()
    with pytest.raises(pgutils.MismatchError):
        dist.all_reduce(x if world.rank else x.to_dense(), group=group)
    assert_usable(group)


@on(2)
def test_disagreement_raises_and_writes_nothing(world):
    group = standing("pgutils")
    x = torch.ones(4 + 2 * world.rank)
    with pytest.raises(pgutils.MismatchError, match=r"float32\[6\]"):
        dist.all_reduce(x, group=group)
    parts = [torch.zeros_like(x), torch.zeros_like(x)]
    work = dist.all_gather(parts, x, group, async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError: ranks disagree"):
        work.get_future().wait()
    with pytest.raises(pgutils.MismatchError):
        work.wait()
    assert isinstance(work.exception(), pgutils.MismatchError)
    assert not work.is_success()
    with pytest.raises(pgutils.MismatchError):
        funcol.all_reduce(x, "sum", group).wait()
    swapped = [torch.ones(2 + world.rank), torch.ones(3 - world.rank)]
    with pytest.raises(pgutils.MismatchError):
        dist.all_reduce_coalesced(swapped, group=group)
    assert torch.cat([x, *swapped]).eq(1).all() and not torch.cat(parts).any()
    assert_usable(group)


@on(2)
def test_bad_arguments_raise_on_both_ranks(world):
    group, x = standing("pgutils"), torch.ones(2)
    good = {
        dist.all_reduce: (x,),
        dist.all_gather: ([x.clone(), x.clone()], x),
        dist.reduce_scatter_tensor: (x, torch.ones(4)),
        dist.all_to_all_single: (x.clone(), x, [1, 1], [1, 1]),
    }
    bad = [
        (dist.all_reduce, (x[None].to_sparse_csr(),), "sparse"),
        (dist.all_reduce, (x.to_sparse(), dist.ReduceOp.MAX), "can only be summed"),
        (dist.all_reduce, (x.long(), dist._make_nccl_premul_sum(2.0)), "floating-point"),
        (dist.all_reduce, (x.long(), dist.ReduceOp.AVG), "not defined for int64"),
        (dist.all_gather, ([x.clone()], x), "one for each of 2 ranks"),
        (dist.all_gather, ([x.clone(), torch.ones(3)], x), "must have 2 elements"),
        (dist.reduce_scatter_tensor, (x, torch.ones(6)), "must have 4 elements"),
        (dist.all_to_all_single, (x.clone(), x, [1, 1], [1, 2]), "input_split_sizes"),
    ]
    for function, args, words in bad:
        for mode in ("blocking", "async"):
            error = (TypeError, ValueError) if world.rank else pgutils.MismatchError
            with pytest.raises(error, match=words):
                Caller(group, mode)(function, *(args if world.rank else good[function]))
    assert x.tolist() == [1, 1]
    assert_usable(group)


@on(2)
def test_calls_end_without_a_wait(world):
    group, x = standing("pgutils"), torch.full((3,), world.rank + 1.0)
    parts, called = [torch.zeros(3), torch.zeros(3)], threading.Event()
    if world.rank == 1:
        world.barrier()  # rank 0 has to get through its calls before this rank starts
    dist.all_gather(parts, x.clone(), group, async_op=True)
    work = dist.all_reduce(x, group=group, async_op=True)
    future = work.get_future()
    future.add_done_callback(lambda _: called.set())
    if world.rank == 0:
        assert not work.is_completed() and not future.done()
        with pytest.raises(pgutils.TimeoutError):
            work.wait(MOMENT)
        world.barrier()
    assert called.wait(30)
    assert future.value()[0] is x and x.tolist() == [3] * 3
    assert [part.tolist() for part in parts] == [[1] * 3, [2] * 3]
    assert work.is_completed() and work.is_success() and work.result()[0] is x


@on(2)
def test_a_callback_can_wait_for_another_future(world):
    group = standing("pgutils")

    def again(done):
        return dist.all_reduce(done.value()[0], group=group, async_op=True).get_future().wait()

    # A wait competes with the group's own thread to complete the future.
    for wait_too in [False, True] * 20:
        if world.rank == 1:
            world.barrier()
        work = dist.all_reduce(torch.ones(2), group=group, async_op=True)
        future = work.get_future().then(again)
        if world.rank == 0:
            world.barrier()
        if wait_too:
            work.wait()
            assert work.get_future().done()
        assert future.wait()[0].tolist() == [4, 4]


@on(2)
def test_an_eager_call_can_be_awaited_by_a_graph(world):
    group, x = standing("pgutils"), torch.ones(2)
    time.sleep(0.1 * world.rank)
    with funcol.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x, group=group, async_op=True)
        assert funcol.wait_tensor(x).tolist() == [2, 2]


@on(2)
def test_an_error_reaches_ddp(world):
    with own_group() as group:
        net = torch.nn.parallel.DistributedDataParallel(dist_models.model(), process_group=group)
        with pytest.raises(RuntimeError, match="ranks disagree"):
            if world.rank == 0:
                net(torch.ones(8)).sum().backward()
            else:
                dist.barrier(group)


@on(2)
def test_futures_of_messages_share_threads_and_keep_their_deadlines(world):
    group, peer = new_group(seconds=20), 1 - world.rank
    threads = threading.active_count()
    futures = [dist.irecv(torch.zeros(1), peer, group, tag).get_future() for tag in range(50)]
    assert threading.active_count() <= threads + 2
    chained = futures[0].then(lambda _: futures[1].wait())
    world.barrier()
    for tag in range(50):
        dist.send(torch.full((1,), float(tag)), peer, group, tag)
    assert [x.item() for (x,) in torch.futures.wait_all([chained, *futures])] == [1, *range(50)]

    group.set_timeout(MOMENT)
    with pytest.raises(RuntimeError, match="still usable"):
        dist.irecv(torch.zeros(1), peer, group).get_future().wait()
    world.barrier()
    dist.destroy_process_group(group)


@on(2)
def test_messages_make_progress_and_are_checked(world):
    group, peer = standing("pgutils"), 1 - world.rank
    late, early = torch.zeros(2), torch.zeros(1 << 20)
    pending = dist.irecv(late, peer, group, tag=1).get_future()
    dist.send(torch.ones(1 << 20), peer, group, tag=2)  # both send first
    work = dist.irecv(early, peer, group, tag=2)
    assert poll(work.is_completed, 30) and early.all()
    dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
    dist.isend(torch.ones(2), peer, group, tag=1)
    assert pending.wait()[0].tolist() == [1, 1]

    dist.send(torch.ones(3), peer, group)
    with pytest.raises(pgutils.MismatchError):
        dist.recv(torch.zeros(4), peer, group)
    assert dist.recv(torch.zeros(3), group=group) == peer


@on(2)
def test_a_receive_that_timed_out_takes_no_later_message(world):
    with own_group(0.1) as group:
        first, second, peer = torch.zeros(1), torch.zeros(1), 1 - world.rank
        with pytest.raises(pgutils.TimeoutError):
            dist.recv(first, peer, group)
        group.set_timeout(datetime.timedelta(seconds=30))
        world.barrier()
        dist.send(torch.ones(1), peer, group)
        dist.recv(second, peer, group)
        assert (first.item(), second.item()) == (0, 1)


@on(2)
def test_timeouts_name_the_absent_rank(world):
    calls = [
        (0.1, lambda group: dist.all_reduce(torch.ones(1), group=group)),
        (0.1, lambda group: dist.barrier(group, async_op=True).wait()),
        (600, lambda group: group.allreduce(torch.ones(1), timeout=MOMENT).wait()),
        (600, lambda group: group.monitored_barrier(MOMENT)),
        (600, lambda group: group.monitored_barrier(datetime.timedelta(0))),
    ]
    for seconds, call in calls:
        with own_group(seconds) as group:
            if world.rank == 0:
                with pytest.raises(pgutils.TimeoutError) as caught:
                    call(group)
                assert list(caught.value.ranks) == [1]
            world.barrier()
    group = new_group(seconds=77)
    assert group._group.timeout == 77
    dist.destroy_process_group(group)


@on(2)
def test_a_peer_that_leaves_fails_the_future(world):
    for leave in (dist.destroy_process_group, dist.distributed_c10d._abort_process_group):
        threads = threading.active_count()
        group = new_group()
        world.barrier()
        if world.rank == 1:
            world.barrier()
            leave(group)
            continue
        future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        world.barrier()
        with pytest.raises(RuntimeError, match=r"PeerError: .*rank 1"):
            future.wait()
        dist.destroy_process_group(group)
        assert threading.active_count() == threads


def as_the_default_group(world, path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    rank, size = world.rank, world.size
    pgutils.shutdown()
    pgutils.register_backend()
    store = dist.FileStore(os.path.join(path, "store"), size)
    for _ in range(2):
        dist.init_process_group("pgutils", store=store, rank=rank, world_size=size)
        assert dist.get_backend() == dist.group.WORLD.name() == "pgutils"
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        x = torch.tensor([rank])
        dist.all_reduce(x, group=mesh.get_group("dp"))
        assert x.item() == 2 + 2 * (rank % 2)
        whole = torch.arange(15.0).view(3, 5)
        assert distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).full_tensor().equal(whole)

        ours = pgutils.init()
        assert ours is pgutils.Group(dist.group.WORLD) and ours.timeout == 1800
        assert ours.allreduce(rank) == 6 and pgutils.local().size == 4
        assert pgutils.Group(mesh.get_group("tp")).ranks == [rank // 2 * 2, rank // 2 * 2 + 1]
        pgutils.shutdown()
        assert_usable(dist.group.WORLD)
        dist.destroy_process_group()


def test_as_the_default_group_with_a_mesh_and_a_restart(tmp_path):
    pgutils.testing.run(as_the_default_group, 4, str(tmp_path), timeout=200)


def test_the_example():
    script = Path(__file__).parents[2] / "examples" / "ddp.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", script, "--steps", "5"]
    output = subprocess.run(
        [*torchrun, *options], stdout=subprocess.PIPE, text=True, timeout=200, check=True
    ).stdout
    assert output.count("ms a step") == 2 and "differ by at most 0.0e+00" in output
