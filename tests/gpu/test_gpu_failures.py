"""Ranks that disagree, stall or die, and routes that are missing."""

import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest
import torch
from gpu_reference import (
    FLOATS,
    SOCKETS,
    assert_fused,
    assert_same,
    capture,
    draw,
    inputs,
    take_gpu,
    total,
)

import pgutils
from pgutils import testing
from pgutils._cuda import driver, links, memory
from pgutils._cuda.communicator import WrappedCommunicator


def warm(world, timeout=10):
    """A new group whose next calls go straight to kernels."""
    group = world.split(0)
    for dtype in FLOATS:
        group.allreduce(torch.ones(8, dtype=dtype, device="cuda"))
    group.allgather(torch.ones(8, device="cuda"))
    group.synchronize()
    group.timeout = timeout
    world.barrier()
    return group


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


MISTAKES = {
    "count": lambda group, odd: group.allreduce(ones(6 if odd else 4)),
    "shape": lambda group, odd: group.allreduce(ones(2, 3) if odd else ones(3, 2)),
    "kernel": lambda group, odd: group.allreduce(ones(1 << 23 if odd else 4)),
    "empty": lambda group, odd: group.allreduce(ones(0 if odd else 1 << 23)),
    "dtype": lambda group, odd: group.allreduce(ones(8, dtype=FLOATS[1 + odd])),
    "op": lambda group, odd: group.allreduce(ones(8), "avg" if odd else "sum"),
    "staged op": lambda group, odd: group.allreduce(ones(8), "max" if odd else "sum"),
    "collective": lambda group, odd: (group.allgather if odd else group.allreduce)(ones(8)),
    "barrier": lambda group, odd: group.barrier() if odd else group.allreduce(ones(8)),
    "device": lambda group, odd: group.allreduce(ones(8).cpu() if odd else ones(8)),
}


def disagree(world):
    errors = {}
    for name, mistake in MISTAKES.items():
        with warm(world) as group:
            start = time.monotonic()
            with pytest.raises(pgutils.MismatchError) as caught:
                mistake(group, world.rank == 1)
                group.synchronize()
            assert time.monotonic() - start < 5, name
            with pytest.raises(pgutils.MismatchError):
                group.allreduce(ones(8))
            errors[name] = caught.value
            world.barrier()
    return errors


def test_ranks_that_disagree_all_raise(four_gpus):
    for errors in four_gpus.run(disagree):
        for name in ("count", "shape", "kernel", "empty", "dtype", "op", "collective"):
            assert errors[name].ranks == [1], name
        assert "rank 1: allreduce(sum, 6 x float32 on cuda)" in str(errors["count"])


def first_call_disagrees(world):
    with world.split(0) as group:
        x = ones(4 + world.rank)
        with pytest.raises(pgutils.MismatchError):
            group.allreduce(x)
        assert (x == 1).all()
        assert group.allreduce(ones(2)).tolist() == [world.size] * 2


def test_a_first_call_is_checked_on_the_host(two_gpus):
    two_gpus.run(first_call_disagrees)


def strided_and_failed(world):
    with world.split(0) as group:
        x = ones(8 + 2 * world.rank)
        with pytest.raises(pgutils.MismatchError):
            group.allreduce(x[::2], "max", async_op=True)
        x.fill_(5)
        group.allreduce(ones(2), async_op=True).wait()
        assert (x == 5).all()


def test_a_failed_asynchronous_call_writes_nothing_later(two_gpus):
    two_gpus.run(strided_and_failed)


def bad_argument(world):
    with warm(world) as group:
        x = ones(8)
        with pytest.raises(ValueError if world.rank == 0 else pgutils.MismatchError):
            group.allreduce(x, out=ones(9 if world.rank == 0 else 8))
            group.synchronize()
        assert (x == 1).all()
        world.barrier()


def test_a_bad_argument_stops_the_peers(two_gpus):
    two_gpus.run(bad_argument)


def never_calls(world):
    for count in (8, 1 << 18, 1 << 23):
        with warm(world, timeout=0.5) as group:
            if world.rank != 2:
                x = ones(count)
                with pytest.raises(pgutils.TimeoutError) as caught:
                    for _ in range(20):  # the later ones must not wait again
                        group.allreduce(x)
                    start = time.monotonic()
                    torch.cuda.synchronize()
                    assert time.monotonic() - start < 4
                    group.synchronize()
                assert caught.value.ranks == [2]
                assert (x == 1).all()
            world.barrier()


def test_a_rank_that_never_calls_is_named(four_gpus):
    four_gpus.run(never_calls)


def leaves(world):
    for how in ("abort", "close"):
        with warm(world, timeout=20) as group:
            if world.rank == 1:
                time.sleep(0.2)
                group.abort("enough") if how == "abort" else group.close()
            else:
                start = time.monotonic()
                with pytest.raises(pgutils.PeerError) as caught:
                    group.allreduce(ones(8))
                    torch.cuda.synchronize()  # only the watcher can end this wait
                    group.synchronize()
                assert caught.value.ranks == [1]
                assert time.monotonic() - start < 1.2
            world.barrier()
    # A rank that has done its part may go.
    with warm(world) as group:
        x = group.allreduce(ones(1 << 22))
        if world.rank == 0:
            time.sleep(0.5)
            group.synchronize()
    assert (x == world.size).all()


def test_a_rank_that_leaves_ends_the_wait(two_gpus):
    two_gpus.run(leaves)


def closes_alone(world):
    with world.split(0) as stuck, world.split(0) as group:
        x = stuck.allreduce(torch.ones(8, device="cuda"))
        graph, _ = capture(lambda: group.allreduce(x.clone()))
        del graph  # or closing would wait for the whole GPU
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            stuck.allreduce(x)  # from now on its stream is this one
            stuck.timeout = 10
            if world.rank == 0:
                stuck.allreduce(x)
                start = time.monotonic()
                group.close()
                assert time.monotonic() - start < 4
            world.barrier()
            if world.rank == 1:
                stuck.allreduce(x)
            stuck.synchronize()
            assert x.tolist() == [8] * 8


def test_close_waits_for_neither_a_peer_nor_another_group(carried):
    carried(2).run(closes_alone)


def interrupted(world):
    with warm(world, timeout=20) as group:
        if world.rank == 0:
            previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
            group.allreduce(ones(8))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                group.synchronize()
            signal.signal(signal.SIGALRM, previous)
        world.barrier()
        with pytest.raises(pgutils.PeerError, match="interrupted"):
            group.barrier()


def test_an_interrupt_ends_the_wait(two_gpus):
    two_gpus.run(interrupted)


def killed(world, report):
    take_gpu(world)
    group = warm(world, timeout=20)
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    try:
        group.allreduce(ones(8))
        group.synchronize()
    except pgutils.PeerError as error:
        report.write_text(f"{error.ranks} {time.monotonic() - start < 1}")


@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" in os.environ, reason="MPS clients share their fate")
def test_a_killed_rank_is_named_within_a_second(tmp_path):
    with pytest.raises(pgutils.Error):
        testing.run(killed, 2, tmp_path / "report")
    assert (tmp_path / "report").read_text() == "[1] True"


def shrinks(rank, address, results):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    with pgutils.connect(address, rank, 3, timeout=60) as group:
        group.allreduce(ones(8))
        group.synchronize()
        torch.cuda.synchronize()
        group.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(pgutils.PeerError) as caught:
            group.allreduce(ones(8))
            group.synchronize()
        with group.shrink() as smaller:
            summed = smaller.allreduce(ones(2) * (rank + 1)).tolist()
            by_kernel = "CUDA kernel," in smaller.explain("allreduce", ones(2))
            results.put((caught.value.ranks, smaller.ranks, summed, by_kernel))


@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" in os.environ, reason="MPS clients share their fate")
def test_the_survivors_of_a_killed_rank_go_on_with_kernels(tmp_path):
    context = multiprocessing.get_context("spawn")
    shared = f"file://{tmp_path}/store", context.SimpleQueue()
    ranks = [context.Process(target=shrinks, args=(r, *shared), daemon=True) for r in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(150)
    assert [rank.exitcode for rank in ranks] == [0, -signal.SIGKILL, 0]
    assert shared[1].get() == shared[1].get() == ([1], [0, 2], [4, 4], True)


def check_route(group, route, dtypes=FLOATS):
    """Small integers add exactly, in any order."""
    rank, size = group.rank, group.size
    shape = (2 * size, 3 * size, 16)
    for dtype in dtypes:
        parts = [(part % 8).to(dtype) for part in inputs(group, shape, torch.uint8)]
        summed = sum(parts)
        assert_same(group.allreduce(parts[rank].clone()), summed)
        assert route in group.explain("allreduce", parts[rank])
        assert_same(group.allreduce(parts[rank] * size, "avg"), summed)
        assert_same(group.broadcast(parts[rank].clone(), 1), parts[1])
        assert_same(group.alltoall(parts[rank]), torch.cat([p.chunk(size)[rank] for p in parts]))
        for dim in (0, 1):
            assert_same(group.allgather(parts[rank], dim=dim), torch.cat(parts, dim))
            assert_same(group.reduce_scatter(parts[rank], dim=dim), summed.chunk(size, dim)[rank])
            sizes = [0] * (size - 1) + [shape[dim]]
            result = group.reduce_scatter(parts[rank], dim=dim, sizes=sizes)
            assert_same(result, summed.split(sizes, dim)[rank])
            ragged = [part.narrow(dim, 0, 2 * r) for r, part in enumerate(parts)]
            result = group.allgatherv(ragged[rank], range(0, 2 * size, 2), dim=dim)
            assert_same(result.data, torch.cat(ragged, dim))
        if dtype in FLOATS:
            for scale in (None, torch.tensor([0.02], device="cuda")):
                row = draw(shape[-1:], dtype, 1)
                fusion = (row, draw(shape, dtype, 2), row, scale, 1e-6)
                assert_fused(group._allreduce_tp(parts[rank], None, 0, fusion), summed, fusion)
    group.synchronize()


def falls_back(world):
    def failing(function):
        def call(name, *args):
            if name == function and world.rank == 1:
                raise pgutils.BackendError(f"{name} is made to fail")
            return (
                None
                if (name, function) == ("cuLaunchKernel", "probe")
                else driver.call(name, *args)
            )

        return call

    for function, reason in (
        ("cuMemCreate", "on rank 1, cuMemCreate"),
        ("cuMemImportFromShareableHandle", "on rank 1, cuMemImport"),
        ("probe", "self-test"),
    ):
        with pytest.MonkeyPatch.context() as patch, world.split(0) as group:
            patch.setattr(memory, "call", failing(function))
            group.allreduce(ones(2))
            assert reason in group.explain("allreduce", ones(2))
            check_route(group, "kernels cannot serve")
            with pytest.raises(ValueError, match=reason):
                group.allreduce(ones(2), algorithm="oneshot")
            assert group.empty(3, torch.float32, "cuda").is_cuda
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PGUTILS_KERNELS", str(world.rank))
        with world.split(0) as group:
            check_route(group, "PGUTILS_KERNELS")


def test_all_ranks_take_the_next_route_together(two_gpus):
    two_gpus.run(falls_back)


def cannot_read(world):
    kernel = driver.kernel

    def stores_only(device, variant, name):
        return kernel(device, variant, name.removesuffix("_reads"))

    with mock.patch.object(driver, "kernel", stores_only), world.split(0) as group:
        assert group.allreduce(ones(2)).tolist() == [2, 2]
        return group.explain("allreduce", ones(2))


def test_peer_memory_that_cannot_be_read_is_not_used(two_gpus):
    assert all("could not read the memory" in route for route in two_gpus.run(cannot_read))


def over_a_switch(world):
    found = mock.patch.object(links, "worst", return_value=(links.Link.PCIE_SWITCH, 0, 1))
    with found, world.split(0) as group:
        assert group.allreduce(ones(2)).tolist() == [2, 2]
        return group.explain("allreduce", ones(2))


def test_explain_names_the_slowest_link(two_gpus):
    assert all("slowest link is a PCIe switch" in route for route in two_gpus.run(over_a_switch))


def over_nccl(world):
    import torch.distributed as dist

    take_gpu(world)
    os.environ["NCCL_HOSTID"] = f"rank-{world.rank}"
    parts = inputs(world, (5, 4096), torch.bfloat16)
    x = parts[world.rank]
    fusion = (None, draw(x.shape, x.dtype, 9), None, None, 1e-6)
    summed = world.allreduce(x.clone(), algorithm="nccl")
    torch.testing.assert_close(summed, total(parts), atol=0.05, rtol=0.02)
    graph, result = capture(lambda: world._allreduce_tp(x, "nccl", 0, fusion))
    graph.replay()
    assert_fused(result, summed, fusion)
    del graph
    with pytest.raises(pgutils.MismatchError):
        world.allreduce(ones(4 + world.rank), algorithm="nccl")

    os.environ["PGUTILS_KERNELS"] = "0"
    with world.split(0) as group:
        check_route(group, "NCCL", (*FLOATS, torch.float64))
        graph, result = capture(lambda: group._allreduce_tp(x))
    graph.replay()  # after its group was closed
    torch.testing.assert_close(result, total(parts), atol=0.05, rtol=0.02)
    del graph
    if world.backend == "c10d":
        with pgutils.Group(dist.new_group(backend="gloo"), reproducible=True) as group:
            assert_same(group.allreduce(x.clone()), total(parts))
            with pytest.raises(ValueError, match="reproducible"):
                group.allreduce(x, algorithm="nccl")
        with pgutils.Group(dist.new_group(backend="nccl")) as group:
            check_route(group, "NCCL", FLOATS[:1])
            assert isinstance(group._cuda._nccl.communicator, WrappedCommunicator)


@pytest.mark.parametrize(("backend", "ranks"), [("c10d", 3), ("mpi", 2)])
def test_the_nccl_route(backend, ranks):
    env = {**SOCKETS, "PGUTILS_TIMEOUT": "30"}
    testing.run(over_nccl, ranks, backend=backend, env=env, timeout=90)


def expandable(world):
    take_gpu(world)
    for count in (100, 1 << 23):
        parts = inputs(world, (count,), torch.float32)
        assert_same(world.allreduce(parts[world.rank].clone()), total(parts))
    return world.explain("allreduce", parts[0])


def test_expandable_segments_and_a_forced_nvlink_domain():
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "TRTLLM_FORCE_MNNVL_AR": "1"}
    assert all("CUDA kernel" in route for route in testing.run(expandable, 2, env=env))
