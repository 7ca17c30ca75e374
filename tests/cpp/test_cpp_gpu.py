"""Device pointers and CUDA tensors from C++, on two ranks that share a GPU."""

import consumers
import pytest

pytestmark = pytest.mark.gpu


def _busy_stream():
    """A stream with work queued, so that a call on any other would run too soon."""
    import torch

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
    return stream


def _pointers(world, path):
    import torch

    count = 5000
    ramp = torch.arange(count, dtype=torch.float32, device="cuda")
    # The first round sets up, in Python. The second runs while this thread keeps the GIL.
    with world.split(0) as group:
        for how in ("free_thread", "thread"):
            mine, received, gathered = (ramp.new_zeros(n * count) for n in (1, 1, 2))
            torch.cuda.synchronize()
            with torch.cuda.stream(stream := _busy_stream()):
                mine += ramp * (group.rank + 1)
                addresses = [tensor.data_ptr() for tensor in (mine, gathered, received)]
                place = [0, stream.cuda_stream, count]
                consumers.load(path).run("on_device", group, *place, *addresses, how=how)
                assert torch.equal(mine, 3 * ramp)
                assert torch.equal(gathered, torch.cat([ramp, 2 * ramp]))
                assert torch.equal(received, ramp * (2 - group.rank))
            group.synchronize()


def test_device_pointers_follow_their_stream(pool, consumer):
    pool(2).run(_pointers, consumer, timeout=120)


def _tensors(world, path):
    import torch

    with world.split(0) as group:
        for _ in range(2):
            x = torch.zeros(4, 1024, dtype=torch.bfloat16, device="cuda")
            torch.cuda.synchronize()
            with torch.cuda.stream(_busy_stream()):
                x += group.rank + 1
                if group.rank == 0:
                    consumers.module(path).allreduce(group, x)
                else:
                    group.allreduce(x)
                assert x.eq(3).all()
        group.synchronize()
        with pytest.raises(ValueError, match="contiguous"):
            consumers.module(path).allreduce(group, x.t())


def test_cuda_tensors_follow_the_current_stream(pool, torch_consumer):
    pool(2).run(_tensors, torch_consumer, timeout=120)
