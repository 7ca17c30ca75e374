"""Messages from GPU to GPU."""

import asyncio
import itertools
import runpy
import time
from pathlib import Path

import pytest
import torch
from gpu_reference import assert_same, capture, draw, is_busy, ready, shifted

import pgutils

SLEEP_CYCLES = 400_000_000  # about 0.2 s


def data(count, seed, dtype=torch.uint8):
    return draw((count,), dtype, seed)


def parcels(group):
    return group._cuda.native.parcels()


def everyone_sends_first(world):
    counts = (0, 1, 17, 8192, 100_003, 9_000_001, 70_000_001)
    with ready(world) as group:
        rank, others = group.rank, [r for r in range(group.size) if r != group.rank]
        for tag, count in enumerate(counts):
            for peer in others:
                x, _ = shifted(data(count, 100 * rank + 10 * peer + tag), tag % 2)
                group.send(x, peer, tag)
                x.zero_()
        for tag, count in reversed(list(enumerate(counts))):
            for peer in others:
                out, intact = shifted(data(count, 0), (tag + rank) % 2)
                group.recv(out, peer, tag)
                assert_same(out, data(count, 100 * peer + 10 * rank + tag), f"{count} from {peer}")
                assert intact()
        group.synchronize()


def test_ranks_that_all_send_first_and_receive_in_reverse(carried):
    carried(4).run(everyone_sends_first)


def nobody_waits(world):
    with ready(world) as group:
        x, out = data(1 << 20, 1), data(1 << 20, 2)
        torch.cuda.synchronize()
        world.barrier()
        if group.rank == 0:
            torch.cuda._sleep(SLEEP_CYCLES)
            group.send(x, 1)
            assert is_busy()
        else:
            group.recv(out, 0, timeout=0.1)
            assert is_busy()
            assert_same(out, x)


def test_neither_end_waits_for_the_gpu(two_gpus):
    two_gpus.run(nobody_waits)


def unreceived(world):
    """The sender's whole GPU comes to rest, and its next kernel loads, with no receive posted."""
    with ready(world) as group:
        x, out = data(8 << 20, 1), data(8 << 20, 2)
        before = parcels(group)
        for _ in range(3):
            group.send(x, 1 - group.rank)
        assert parcels(group) > before
        group.synchronize()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        world.barrier()
        for _ in range(3):
            assert_same(group.recv(out.zero_(), 1 - group.rank).data, x)


def test_a_send_leaves_nothing_on_the_gpu_that_waits_for_its_receive(carried):
    carried(2).run(unreceived)


def around_a_collective(world):
    """The sum waits on the GPU, with work and a wait for the whole device behind it."""
    with ready(world) as group:
        x, ones = data(8 << 20, 1), group.allreduce(torch.zeros(8, device="cuda"))
        for sender, sums_first in itertools.product((0, 1), (False, True)):
            torch.cuda.synchronize()
            world.barrier()
            if group.rank == sender:
                time.sleep(0.05)
                group.send(x, 1 - sender)
            elif not sums_first:
                assert_same(group.recv(src=sender).data, x)
            group.allreduce(ones.fill_(1)).add_(1)
            spare = torch.empty(64 << 20, device="cuda")
            del spare
            torch.cuda.empty_cache()
            if group.rank != sender and sums_first:
                assert_same(group.recv(src=sender).data, x)
            assert ones.tolist() == [3] * 8


def test_a_message_and_a_collective_pass_each_other(carried):
    carried(2).run(around_a_collective)


def waits_in_slices(world):
    with ready(world) as group:
        x, out = data(1 << 20, 1), torch.zeros(1 << 20, dtype=torch.uint8)
        if group.rank == 0:
            torch.cuda._sleep(5 * SLEEP_CYCLES)
            group.send(x, 1)
        world.barrier()
        if group.rank == 1:
            work = group.recv(out, 0, async_op=True)
            with pytest.raises(pgutils.TimeoutError, match="still usable"):
                work.wait(0.1)
            assert not out.any()
            assert_same(work.wait().data.cuda(), x)
        group.barrier()


def test_a_wait_for_a_busy_senders_data_keeps_its_timeout(two_gpus):
    two_gpus.run(waits_in_slices)


def beyond_capacity(world):
    with ready(world) as group:
        for count, messages in ((5, 2500), (3 << 20, 30)):
            parts = data(count * messages, 3).view(messages, count)
            out = torch.zeros_like(parts)
            for lap in range(2):
                for part in parts if group.rank == 0 else ():
                    group.send(part, 1)
                if lap == 0:
                    group.barrier()
                for place in out.zero_() if group.rank == 1 else ():
                    group.recv(place, 0)
                assert group.rank == 0 or torch.equal(out, parts)


def test_messages_past_the_outbox_keep_their_order(carried):
    carried(2).run(beyond_capacity)


def every_receiver(world):
    x = draw((6, 100_000), torch.bfloat16, 4)
    with ready(world) as group:
        if group.rank == 0:
            for asynchronous in (False, True):
                for source in (x, x, x, x, x.cpu(), x.t().contiguous().t()):
                    group.send(source, 1, 7, async_op=asynchronous)
            return
        with pytest.raises(pgutils.MismatchError, match="can still be received"):
            group.recv(x[1:].clone(), 0, 7)
        for asynchronous in (False, True):
            strided = x.new_zeros(6, 200_000)[:, ::2]
            on_host = torch.zeros(6, 200_000, dtype=x.dtype)[:, ::2]
            for out in (None, on_host.contiguous(), on_host, strided, x * 0, x * 0):
                got = group.recv(out, None, None, async_op=asynchronous)
                got = got.wait() if asynchronous else got
                assert (got[1:], got.data.is_cuda) == ((0, 7), out is None or out.is_cuda)
                assert_same(got.data.cuda(), x)


def test_any_source_no_out_a_wrong_out_and_the_cpu(carried):
    carried(2).run(every_receiver)


def posted_early(world):
    """A receive that joined the stream on matching would hold up the sum that its send follows."""
    with ready(world) as group:
        ones = group.allreduce(torch.ones(8, device="cuda"))
        for on_gpu, how in ((True, "wait"), (True, "poll"), (True, "await"), (False, "poll")):
            x, out = data(1 << 20, 5), data(1 << 20, 6)
            torch.cuda.synchronize()
            if group.rank == 0:
                source = x if on_gpu else x.cpu()
                world.barrier()
                group.allreduce(ones)
                group.send(source, 1)
                continue
            work = group.recv(out, 0, async_op=True)
            world.barrier()
            time.sleep(0.05)
            assert not (on_gpu and work.is_completed())
            group.allreduce(ones)
            if how == "await":
                asyncio.run(asyncio.wait_for(work, 10))
            while how == "poll" and not work.is_completed():
                time.sleep(0.001)
            with torch.cuda.stream(torch.cuda.Stream()):
                if how == "wait":
                    work.wait()
                assert_same(out, x, how)
        group.synchronize()


def test_an_asynchronous_receive_holds_up_no_stream(carried):
    carried(2).run(posted_early)


def sender_leaves(world):
    x = data(40 << 20, 7)
    with ready(world) as group:
        if group.rank == 0:
            group.send(x, 1)
            group.close()
        world.barrier()
        if group.rank == 1:
            assert_same(group.recv(src=0).data, x)
            group.synchronize()


def test_a_message_outlasts_its_senders_group(carried):
    carried(2).run(sender_leaves)


def in_graphs(world):
    with ready(world) as group:
        rank, size = group.rank, group.size
        for count in (1, 8192, 1_000_003, 5 << 20, 40_000_001):
            x, out = data(count, 0), data(count, 0)
            # Past the ring's capacity a send waits for its receiver, so one rank receives first.
            sends_first = count < 16 << 20 or rank > 0

            def step(x=x, out=out, sends_first=sends_first):
                for sends in (sends_first, not sends_first):
                    if sends:
                        group.send(x, (rank + 1) % size, 3)
                    else:
                        group.recv(out, (rank - 1) % size, 3, async_op=True).wait()

            graph, _ = capture(step)
            for seed in range(1, 5):
                x.copy_(data(count, 10 * seed + rank))
                for _ in range(400 if count == 1 else 1):
                    graph.replay()
                assert_same(out, data(count, 10 * seed + (rank - 1) % size), str(count))
                step()
        group.synchronize()


@pytest.mark.parametrize("size", [2, 4])
def test_replays_with_eager_messages_between(carried, size):
    carried(size).run(in_graphs)


def wrong_in_a_graph(world):
    x = torch.ones(64, device="cuda")
    for sent, error in ((x[1:], pgutils.MismatchError), (None, pgutils.TimeoutError)):
        with ready(world, timeout=0.5) as group:
            out = torch.zeros_like(x)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                x.mul_(1)
                with pytest.raises(pgutils.Error, match="needs src and tag"):
                    group.recv(out, None)
                if group.rank == 1:
                    group.recv(out, 0)
                elif sent is not None:
                    group.send(sent, 1)
            world.barrier()
            graph.replay()
            if group.rank == 1:
                with pytest.raises(error, match="rank 0"):
                    group.synchronize()
                assert not out.any() or group.local_size == 1  # NCCL may have begun
            world.barrier()
            with pytest.raises(error):
                group.barrier()


def test_a_captured_message_that_is_wrong_or_missing_breaks_the_group(carried):
    carried(2).run(wrong_in_a_graph)


def pipeline(world):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pipeline.py"))
    with world.split(0) as group:
        example["main"](group)


def test_the_pipeline_example_matches_the_unsplit_model(carried):
    carried(2).run(pipeline)
