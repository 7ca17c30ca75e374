"""Every kernel under compute-sanitizer's memcheck."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from gpu_reference import WAYS, assert_fused, assert_same, capture, draw, inputs, take_gpu, total

from pgutils import ep, testing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sums(world):
    rank, size, dtype = world.rank, world.size, torch.bfloat16
    for shape in ((size, 1001), (size, 8200), (size * 250, 2881)):
        parts = inputs(world, shape, dtype)
        x, summed, row = parts[rank], total(parts), draw(shape[1:], dtype, 1)
        scale = torch.ones(1, device="cuda") if shape[1] % 2 else None
        fusion = (row, draw(shape, dtype, 2), row, scale, 1e-6)
        for way in WAYS[1:]:
            assert_same(world._allreduce_tp(x, *way), summed)
            assert_fused(world._allreduce_tp(x, *way, fusion), summed, fusion)
        assert_same(world.allgather(x, dim=1), torch.cat(parts, 1))
        assert_same(world.reduce_scatter(x), summed.chunk(size)[rank])
    assert_same(world.allreduce(world.empty(shape, dtype, "cuda").copy_(x)), summed)
    with world.split(rank) as alone:
        assert_fused(alone._allreduce_tp(x, None, 0, fusion), x, fusion)


def ragged_parts(world):
    for length in (1, 21, 50, 70_001):
        sizes = [length + 3 * rank for rank in range(world.size)]
        wholes = inputs(world, (sum(sizes),), torch.uint8)
        parts = [whole.split(sizes)[world.rank] for whole in wholes]
        assert_same(world.alltoallv(wholes[world.rank], sizes).data, torch.cat(parts))
        result = world.reduce_scatter(wholes[world.rank], "max", sizes=sizes)
        assert_same(result, torch.stack(parts).amax(0))


def messages(world):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for length in (1, 70_001):
        parts = inputs(world, (length,), torch.uint8)
        out = torch.empty_like(parts[0])

        def turn(x=parts[world.rank], out=out):
            world.send(x, after)
            world.recv(out, before)

        graph, _ = capture(turn)
        assert_same(out, parts[before])
        out.zero_()
        graph.replay()
        assert_same(out, parts[before])


def experts(world):
    layer = ep.Experts(world, 7, align=4)
    for tokens, hidden in ((3, 13), (700, 2056)):
        x = draw((tokens, hidden), torch.bfloat16, world.rank)
        route = layer.route(draw((tokens, 2), torch.int64, world.rank) % 7)
        assert_same(route.combine(route.dispatch(x)), x + x)


def every_kernel(world):
    take_gpu(world)
    for calls in (sums, ragged_parts, messages, experts):
        calls(world)
    world.synchronize()


def past_the_end(world):
    from pgutils._cuda.borrowed import Bytes

    x = torch.ones(1000, dtype=torch.bfloat16, device="cuda")
    world._allreduce_tp(Bytes(x.data_ptr(), 2002).tensor(0, x.dtype, (1001,)))
    torch.cuda.synchronize()


def memcheck_errors(function, ranks):
    command = ["compute-sanitizer", "--target-processes", "all", "--report-api-errors", "no"]
    command += ["--kernel-name", "kns=pg_", sys.executable, __file__, function.__name__, str(ranks)]
    # Without its cache, torch gives each tensor an allocation of its exact size.
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_MPS")}
    env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    env["PGUTILS_TIMEOUT"] = "40"  # ends every kernel before its rank is ended
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    output = done.stdout + done.stderr
    return int(re.findall(r"ERROR SUMMARY: (\d+)", output)[-1]), done.returncode, output


def test_the_kernels_stay_inside_their_buffers():
    errors, status, output = memcheck_errors(every_kernel, 3)
    assert (errors, status) == (0, 0), output


def test_memcheck_sees_a_read_past_the_end():
    errors, _, output = memcheck_errors(past_the_end, 1)
    assert errors > 0 and "pg_local" in output, output


if __name__ == "__main__":
    testing.run(globals()[sys.argv[1]], int(sys.argv[2]), timeout=180)
