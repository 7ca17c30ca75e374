"""The calls against plain torch, bit for bit."""

import itertools
import os
from unittest import mock

import pytest
import torch
from tp_reference import (
    FLOATS,
    Flag,
    Strategy,
    assert_equal_on_all_ranks,
    assert_fused,
    assert_same,
    config_of,
    fused_params,
    inputs,
    total,
    ways,
)

import pgutils
from pgutils import testing, tp

SHAPES = [(1, 576), (3, 2880), (2, 5, 4096), (33, 7168), (7, 1001), (2, 32768), (0, 64), (5,)]


def every_way(group, device):
    config = config_of(group)
    operands = itertools.cycle(itertools.product((True, False), repeat=3))
    for seed, shape in enumerate(SHAPES):
        dtype = FLOATS[seed % 3]
        parts = inputs(group.size, shape, dtype, device, seed)
        x, summed = parts[group.rank].clone(), total(parts)
        for strategy, flag in ways(device):
            note = f"{shape} {dtype} {strategy.name} {flag!r}"
            assert_same(tp.allreduce(x, None, config, strategy, flag), summed, note)
            params = fused_params(shape, dtype, device, seed, *next(operands))
            result = tp.allreduce(x, None, config, strategy, flag, params)
            assert_fused(result, summed, params, note)
            assert_equal_on_all_ranks(group, result[0])
        assert_same(x, parts[group.rank], "the input")


def test_every_strategy_and_flag_plain_and_fused(ranks):
    ranks.run(every_way)


def every_epilogue(group, device):
    layer = tp.AllReduce(config_of(group))
    combinations = itertools.product(FLOATS, itertools.product((True, False), repeat=3))
    for seed, (dtype, operands) in enumerate(combinations):
        shape = (2, (576, 2880, 4096, 7168, 1001)[seed % 5])
        parts = inputs(group.size, shape, dtype, device, seed)
        params = fused_params(shape, dtype, device, seed, *operands)
        result = layer(parts[group.rank], all_reduce_params=params)
        assert_fused(result, layer(parts[group.rank]), params, f"{dtype} {operands}")
        assert_equal_on_all_ranks(group, result[0])


def test_every_combination_of_operands(ranks):
    ranks.run(every_epilogue)


def odd_layouts(group, device):
    config = config_of(group)
    parts = [part.t() for part in inputs(group.size, (130, 6), torch.float16, device)]
    params = fused_params((6, 130), torch.float16, device)
    params.residual = params.residual.t().contiguous().t()
    params.norm_weight = torch.nn.Parameter(params.norm_weight.repeat_interleave(2)[::2])
    x = parts[group.rank].detach().requires_grad_()
    for way, mode in itertools.product(ways(device), (torch.inference_mode, torch.enable_grad)):
        with mode():
            result = tp.allreduce(x, None, config, *way, params)
        assert_fused(result, total(parts), params)
        assert all(r.is_contiguous() and not r.requires_grad for r in result)
    kept = tp.allreduce(x, None, config)
    assert_same(kept.resize_(100, 130)[:6], total(parts), "an ordinary tensor can grow")


def test_strided_operands_and_grad_modes(four):
    four.run(odd_layouts)


def every_dim(group, device):
    config, size = config_of(group), group.size
    for dtype, dim in itertools.product(FLOATS, range(-3, 3)):
        parts = inputs(size, (size, 3 * size, 5 * size), dtype, device)
        x = parts[group.rank]
        assert_same(tp.allgather(x, config, dim), torch.cat(parts, dim))
        assert_same(tp.reducescatter(x, config, dim), total(parts).chunk(size, dim)[group.rank])
    assert_same(tp.allgather(x, config), torch.cat(parts, -1))
    assert_same(tp.reducescatter(x, config), total(parts).chunk(size, -1)[group.rank])


def test_allgather_and_reducescatter_along_every_dim(ranks):
    ranks.run(every_dim)


def user_buffers(group, device):
    config, shape = config_of(group), (9, 1001)
    buffer = group.empty((2, *shape), torch.bfloat16, device)
    params = fused_params(shape, torch.bfloat16, device)
    for seed in range(4):
        parts = inputs(group.size, shape, torch.bfloat16, device, seed)
        # At one place on all ranks, at different places, and in the buffer on some ranks only.
        x = buffer[group.rank % 2 if seed == 2 else seed % 2].copy_(parts[group.rank])
        if seed == 3 and group.rank == 0:
            x = x.clone()
        result = tp.allreduce(x, None, config, Strategy.UB)
        pair = tp.allreduce(x, None, config, Strategy.UB, all_reduce_params=params)
        kept = tp.userbuffers_allreduce_finalize(x)
        assert (kept is x) == (seed == 3 and group.rank == 0)
        buffer.zero_()
        assert tp.userbuffers_allreduce_finalize(result) is result
        assert_same(kept, parts[group.rank])
        assert_same(result, total(parts))
        assert_fused(pair, total(parts), params)
    parts = inputs(group.size, (700_001,), torch.float32, device)
    assert_same(tp.allreduce(parts[group.rank], None, config, "ub"), total(parts), "past 1 MiB")


def test_user_buffers(ranks):
    ranks.run(user_buffers)


def two_groups(world, device):
    mapping = tp.Mapping(world.size, world.rank, tp_size=2)
    config = tp.ParallelConfig(tensor_parallel_size=2, tensor_parallel_rank=mapping.tp_rank)
    pair = world.rank // 2
    # The first pair makes its group, and works, while the second is still waiting to hear from it.
    if pair == 1:
        world.recv(src=world.rank - 2)
    workspace = tp.get_allreduce_workspace(mapping)
    assert workspace is tp.get_allreduce_workspace(tp.Mapping(2, mapping.tp_rank, tp_size=2))
    shape = (3 + pair, 576)
    params = fused_params(shape, torch.bfloat16, device)
    for step in range(30 + 7 * pair):
        parts = inputs(2, shape, torch.bfloat16, device, 2 * step + pair)
        result = tp.allreduce(parts[mapping.tp_rank], workspace, config, all_reduce_params=params)
        assert_fused(result, total(parts), params)
        if step == 0 and pair == 0:
            world.send(0, world.rank + 2)
    whole = tp.ParallelConfig(tensor_parallel_size=4, tensor_parallel_rank=world.rank)
    me = torch.tensor([world.rank], device=device)
    return tp.allgather(me, config).tolist(), tp.allgather(me, whole).tolist()


def test_two_groups_work_at_the_same_time(four):
    everyone = [0, 1, 2, 3]
    assert four.run(two_groups) == [([0, 1], everyone)] * 2 + [([2, 3], everyone)] * 2


def size_one(world, device):
    config = tp.ParallelConfig()
    (x,) = inputs(1, (3, 577), torch.bfloat16, device, world.rank)
    assert tp.allreduce(x, tp.get_allreduce_workspace(tp.Mapping()), config) is x
    assert tp.allgather(x, config) is x and tp.reducescatter(x, config) is x
    off = tp.AllReduceParams(enable_allreduce=False)
    assert tp.allreduce(x, None, config_of(world), all_reduce_params=off) is x
    params = fused_params(x.shape, x.dtype, device)
    for strategy in list(Strategy)[world.rank :]:  # no rank depends on another
        assert_fused(tp.allreduce(x, None, config, strategy, all_reduce_params=params), x, params)


def test_one_rank_needs_no_peer(four):
    four.run(size_one)


def in_graphs(group, device, chosen=None):
    config, size = config_of(group), group.size
    shapes = [(1, 576), (3, 2880), (8, 4096), (33, 7168), (7, 1001)]
    sources = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    params = [fused_params(s, torch.bfloat16, device, scale=s[0] == 3) for s in shapes]
    cube = torch.zeros(size, size, 8 * size, device=device)

    def step():
        sums = [
            (i, tp.allreduce(x, None, config, *way), tp.allreduce(x, None, config, *way, params[i]))
            for way in chosen or ways(device)
            for i, x in enumerate(sources)
        ]
        return sums, tp.allgather(cube, config, 1), tp.reducescatter(cube, config, 1)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums, gathered, scattered = step()
    for seed in range(2):
        # Small integers, whose sum is the same in any order.
        everyone = [inputs(size, shape, torch.bfloat16, device, seed) for shape in shapes]
        if chosen:
            everyone = [[(part * 4).round() + 0 for part in parts] for parts in everyone]
        for x, parts in zip(sources, everyone, strict=True):
            x.copy_(parts[group.rank])
        cubes = inputs(size, cube.shape, cube.dtype, device, seed)
        cube.copy_(cubes[group.rank])
        graph.replay()
        assert_same(tp.allreduce(cube, None, config), total(cubes), "between replays")
        totals = [total(parts) for parts in everyone]
        for i, plain, pair in sums:
            assert_same(plain, totals[i])
            assert_fused(pair, totals[i], params[i])
        assert_equal_on_all_ranks(group, torch.cat([p[0].view(torch.uint8)[0] for *_, p in sums]))
        assert_same(gathered, torch.cat(cubes, 1))
        assert_same(scattered, total(cubes).chunk(size, 1)[group.rank])


@pytest.mark.parametrize(
    "ranks", [(size, "cuda") for size in (2, 3, 4, 8)], ids=lambda p: f"cuda-{p[0]}", indirect=True
)
@pytest.mark.gpu
def test_every_strategy_and_flag_in_a_cuda_graph(ranks):
    ranks.run(in_graphs)


def over_nccl(world):
    torch.cuda.set_device(world.local_rank % torch.cuda.device_count())
    os.environ["NCCL_HOSTID"] = f"rank-{world.rank}"  # lets ranks share a GPU
    in_graphs(world, "cuda", [(Strategy.NCCL, Flag(0))])
    world.synchronize()


@pytest.mark.gpu
def test_strategy_nccl_on_cuda():
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "PGUTILS_TIMEOUT": "30"}
    testing.run(over_nccl, 2, env=env, timeout=90)


def over_backend(world):
    handle = pgutils.get_world_pg()
    parts = inputs(world.size, (5, 576), torch.bfloat16, "cpu")
    x, params = parts[world.rank], fused_params((5, 576), torch.bfloat16, "cpu")
    assert_same(tp.allreduce(x, None, config_of(handle)), total(parts))
    with world.split(0) as group:
        result = tp.allreduce(x, None, config_of(group), Strategy.NCCL, all_reduce_params=params)
        assert_fused(result, total(parts), params)
        unshared = group._unshared
        assert unshared.explain("allreduce", x).startswith("allreduce: the backend")
        with pytest.raises(pgutils.MismatchError):
            tp.allreduce(x, None, config_of(group), "nccl" if world.rank else "auto")
    assert unshared._closed
    with mock.patch.dict(os.environ, PGUTILS_SHM="0"), world.split(0) as group:
        for strategy in ("auto", "nccl", "oneshot", "twoshot"):
            assert_same(tp.allreduce(x, None, config_of(group), strategy), total(parts))
        with pytest.raises(ValueError, match="memory that all ranks share"):
            tp.allreduce(x, None, config_of(group), Strategy.UB)


@pytest.mark.parametrize("backend", ["c10d", "mpi"])
def test_strategy_nccl_takes_cpu_tensors_over_the_backend(pool, backend):
    pool(4, backend).run(over_backend)
