"""Peers that stall or leave under NCCL, and a NCCL that does not start."""

import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gpu_reference import SOCKETS, capture, is_busy, ready

import pgutils
from pgutils._cuda import communicator, gpus


def warm(group):
    x = torch.ones(8, device="cuda")
    assert group.allreduce(x).tolist() == [2] * 8
    assert "NCCL" in group.explain("allreduce", x)
    return x


def peer_fails(world, how):
    with world.split(0) as group, world.split(0) as other:
        x = warm(group)
        warm(other)
        group.timeout = 2 if how == "stalls" else 20
        world.barrier()
        start = time.monotonic()
        if world.rank == 0:
            group.allreduce(x)
            if how == "stalls":
                spare = torch.empty(64 << 20, device="cuda")
                del spare
                torch.cuda.empty_cache()  # it holds the driver while it waits for the kernel
            x.sum().item()  # only the watcher can end this wait
            with pytest.raises(pgutils.TimeoutError if how == "stalls" else pgutils.PeerError):
                group.synchronize()
        elif how == "aborts":
            time.sleep(0.2)
            group.abort("enough")
        world.barrier()
        assert time.monotonic() - start < 8
        warm(other)


@pytest.mark.parametrize("how", ["stalls", "aborts"])
def test_a_stuck_call_ends_and_the_process_lives(two_hosts, how):
    two_hosts.run(peer_fails, how)


def message_fails(world, how):
    """Rank 1 has no kernel in flight when it stops or goes."""
    with ready(world, timeout=1 if how == "stalls" else 20) as group:
        x, pids = torch.ones(1 << 20, device="cuda"), world.allgather_object(os.getpid())
        start = time.monotonic()
        if world.rank == 1 and how == "aborts":
            group.send(x, 0)
            time.sleep(0.1)
            group.abort("enough")
        elif world.rank == 0 and how == "aborts":
            with pytest.raises(pgutils.PeerError, match="enough"):
                for _ in range(2):
                    group.recv(x.zero_(), 1)
            assert not x.any()
        elif world.rank == 0:
            os.kill(pids[1], signal.SIGSTOP)
            try:
                time.sleep(0.1)
                with pytest.raises(pgutils.TimeoutError) as caught:
                    for _ in range(100):
                        group.send(x, 1)
                torch.cuda.synchronize()
            finally:
                os.kill(pids[1], signal.SIGCONT)
            assert caught.value.ranks == [1]
        world.barrier()
        assert time.monotonic() - start < 8


@pytest.mark.parametrize("how", ["stalls", "aborts"])
def test_a_message_whose_peer_fails_ends(two_hosts, how):
    two_hosts.run(message_fails, how)


def replay_fails(world, how):
    with ready(world, timeout=1 if how == "stalls" else 20) as group:
        x = torch.ones(1 << 20, device="cuda")
        graph, _ = capture(lambda: group.send(x, 0) if group.rank else group.recv(x, 1))
        world.barrier()
        start = time.monotonic()
        if world.rank == 0:
            graph.replay()
            torch.cuda.synchronize()  # only the watcher can end this wait
            with pytest.raises(pgutils.TimeoutError if how == "stalls" else pgutils.PeerError):
                group.synchronize()
        del graph
        if world.rank == 1 and how == "closes":
            group.close()
        world.barrier()
        assert time.monotonic() - start < 8


@pytest.mark.parametrize("how", ["stalls", "closes"])
def test_a_replayed_receive_whose_peer_fails_ends(two_hosts, how):
    two_hosts.run(replay_fails, how)


def stays_on_the_gpu(world):
    """A call that went through the host would wait for the stream."""
    with pgutils.Group(dist.new_group(backend="gloo"), reproducible=True) as group:
        x = torch.ones(2, 3, device="cuda")
        calls = {
            "allreduce": lambda: group.allreduce(x.clone()),
            "reduce_scatter": lambda: group.reduce_scatter(x),
            "reduce": lambda: group.reduce(x.clone(), root=1),
            "gather": lambda: group.gather(x, 1),
            "scatter": lambda: group.scatter(x if group.rank else None, 1),
            "allgatherv": lambda: group.allgatherv(x[: group.rank + 1]),
            "alltoallv": lambda: group.alltoallv(x, [0, 2]),
        }
        for name, call in calls.items():
            call()
            assert group.explain(name, x).startswith(f"{name}: NCCL")
        group.synchronize()
        torch.cuda._sleep(2_000_000_000)
        results = [call() for call in calls.values()]
        assert is_busy()
        assert results[0].tolist() == [[2] * 3] * 2
        assert results[-1].data.shape == (4 * group.rank, 3)
        group.synchronize()


def test_ragged_calls_and_reproducible_sums_stay_on_the_gpu(two_hosts):
    two_hosts.run(stays_on_the_gpu)


def does_not_start(world):
    def refuse(*_):
        if world.rank == 1:
            raise pgutils.BackendError("made to fail")
        time.sleep(5)

    refusing = mock.Mock(wraps=communicator.NcclCommunicator, side_effect=refuse)
    with world.split(0) as group, mock.patch.object(communicator, "NcclCommunicator", refusing):
        x = torch.ones(8, device="cuda")
        assert group.allreduce(x).tolist() == [2] * 8
        return group.explain("allreduce", x)


def test_the_host_serves_if_nccl_does_not_start(two_hosts):
    assert all("staged" in text for text in two_hosts.run(does_not_start))


def preferred_but_does_not_start(world):
    def prefer_nccl(limits, *_):
        return limits._replace(nccl_min=1)

    with (
        mock.patch.object(gpus, "for_link", prefer_nccl),
        mock.patch.dict(os.environ, NCCL_HOSTID=f"rank-{world.rank}"),
    ):
        route = does_not_start(world)
        with world.split(0) as group:
            group.broadcast(torch.ones(0, device="cuda"), 0)
            assert "NCCL" in group.explain("allreduce", torch.ones(8, device="cuda"))
    return route


def test_kernels_serve_if_nccl_is_preferred_and_does_not_start(two_gpus):
    assert all("CUDA kernel" in text for text in two_gpus.run(preferred_but_does_not_start))


def raises_beside_stuck_calls(rank, address):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", PGUTILS_HOST_ID=str(rank))
    first = pgutils.connect(address, rank, 2, timeout=40)
    calls = [(group, warm(group)) for group in (first, first.split(0))]
    if rank == 1:
        return sys.stdin.read()
    for group, x in calls:
        with torch.cuda.stream(torch.cuda.Stream()):
            group.allreduce(x)
            assert is_busy()
    print(time.time())
    raise RuntimeError("the program's own")


@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" in os.environ, reason="MPS clients share their fate")
def test_a_process_exits_beside_stuck_calls_of_two_groups(tmp_path):
    env = {**os.environ, **SOCKETS}
    command = [sys.executable, __file__, f"file://{tmp_path}/store"]
    with subprocess.Popen([*command, "1"], env=env, stdin=subprocess.PIPE):
        done = subprocess.run([*command, "0"], env=env, capture_output=True, text=True, timeout=150)
        ended = time.time()
    assert done.returncode == 1 and "RuntimeError: the program's own" in done.stderr, done.stderr
    assert ended - float(done.stdout.split()[-1]) < 15  # well before the calls' timeout


if __name__ == "__main__":
    raises_beside_stuck_calls(int(sys.argv[2]), sys.argv[1])
