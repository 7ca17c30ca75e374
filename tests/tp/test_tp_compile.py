"""torch.ops.pgutils under torch.compile and torch.export."""

import io
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from tp_reference import FUSED, assert_refused, assert_same, config_of, draw, fused_params

from pgutils import tp
from pgutils.tp import _ops

HIDDEN, SECONDS = 16, 200


class Block(torch.nn.Module):
    """Uses every call. Its weights and inputs are small integers, so its sums are exact."""

    def __init__(self, place, device):
        super().__init__()
        self.config = tp.ParallelConfig(**place)
        for seed, (name, mode) in enumerate((("up", "column"), ("down", "row"))):
            whole = torch.nn.Linear(HIDDEN, HIDDEN, device=device)
            for parameter in whole.parameters():
                parameter.data = draw(parameter.shape, torch.float32, device, seed).round()
            config = tp.ParallelConfig(**place, tensor_parallel_mode=mode)
            self.add_module(
                name, tp.Linear.from_linear(whole, config, strategy=("auto", "ub")[seed])
            )
        self.norm_weight = torch.nn.Parameter(draw((HIDDEN,), torch.float32, device, 2))
        self.sum = tp.AllReduce(self.config, "oneshot")

    def forward(self, x):
        params = tp.AllReduceParams(FUSED, residual=x, norm_weight=self.norm_weight, eps=1e-5)
        final, inter = self.down(self.up(x), all_reduce_params=params)
        part = tp.reducescatter(inter, self.config)
        whole = tp.allreduce(part, None, self.config, "twoshot", tp.AllReduceConfig.PUSH_MODE)
        kept = tp.userbuffers_allreduce_finalize(self.sum(final))
        return kept, tp.allgather(whole, self.config, 0)


def place_of(group):
    return {"tensor_parallel_size": group.size, "tensor_parallel_rank": group.rank}


def assert_like_eager(traced, block, device):
    for tokens in (5, 2, 33):
        x = draw((tokens, HIDDEN), torch.float32, device, tokens).round()
        for actual, expected in zip(traced(x), block(x), strict=True):
            assert_same(actual, expected)


def opchecks(group, device, alone):
    ops, x = torch.ops.pgutils, draw((4, 8), torch.float32, device, group.rank)
    config = config_of(group)
    place = (1, 0, "") if alone else (group.size, group.rank, config._group_name)
    torch.library.opcheck(ops.allreduce, (x.t(), *place, "AUTO", 0))
    torch.library.opcheck(ops.allgather, (x, 0, *place))
    torch.library.opcheck(ops.reducescatter, (x, -1, *place))
    p = fused_params(x.shape, x.dtype, device)
    operands = p.bias, p.residual, p.norm_weight, None, p.eps
    torch.library.opcheck(ops.allreduce_rms_norm, (x, *operands, *place, "UB", 0))
    operands = None, p.residual, None, torch.ones(1, device=device), p.eps
    torch.library.opcheck(ops.allreduce_rms_norm, (x, *operands, *place, "AUTO", 0))
    torch.library.opcheck(ops.userbuffers_allreduce_finalize, (x,))


@pytest.mark.parametrize("alone", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_opcheck(pool, alone):
    pool(2).run(opchecks, "cpu", alone, timeout=SECONDS)


def compiles(group, device, backend):
    for place in (place_of(group), {"group": group}):
        torch.compiler.reset()
        block, counter = Block(place, device), CompileCounterWithBackend(backend)
        compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
        assert_like_eager(compiled, block, device)
        assert counter.frame_count == 1


INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_one_full_graph_serves_every_token_count(pool, backend):
    pool(2).run(compiles, "cpu", backend, timeout=SECONDS)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [(2, "cuda")], ids=["cuda-2"], indirect=True)
def test_a_full_graph_on_cuda(ranks):
    ranks.run(compiles, "aot_eager")


def exports(group, device):
    block, tokens = Block(place_of(group), device), torch.export.Dim("tokens", min=2)
    for strict in (False, True):
        example = (torch.ones(3, HIDDEN, device=device),)
        program = torch.export.export(block, example, dynamic_shapes=({0: tokens},), strict=strict)
        file = io.BytesIO()
        torch.export.save(program if strict else program.run_decompositions(), file)
        assert_like_eager(torch.export.load(file).module(), block, device)


def test_export_save_and_load(pool):
    pool(2).run(exports, "cpu", timeout=SECONDS)


class Independent(torch.nn.Module):
    """Nothing but their effect keeps these calls, or orders them. Lengths tell them apart."""

    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, a, b, c, d, e):
        tp.allreduce(a, None, self.config)
        late = tp.allgather(b, self.config)
        tp.allreduce(a, None, self.config)
        tp.reducescatter(c, self.config)
        tp.allreduce(d, None, self.config, all_reduce_params=tp.AllReduceParams(FUSED, residual=d))
        return tp.allreduce(e, None, self.config), late


def keeps_order(group, device, how):
    torch.compiler.reset()
    model = Independent(tp.ParallelConfig(**place_of(group)))
    inputs = tuple(torch.ones(n, device=device) for n in (2, 1000, 6, 8, 10))
    if how == "export":
        traced = torch.export.export(model, inputs).run_decompositions().module()
    else:
        traced = torch.compile(model, backend=how, fullgraph=True)
    with torch._inductor.config.patch(fx_graph_cache=False):
        traced(*inputs)
    with mock.patch.object(_ops, "_group", wraps=_ops._group) as calls:
        # The peer runs eagerly, so a call that is dropped or moved is also a mismatch.
        total, late = (model if group.rank else traced)(*inputs)
    assert total.tolist() == [2] * 10 and late.tolist() == [1] * 2000
    return [call.args[-1] for call in calls.call_args_list]


@pytest.mark.parametrize("how", ["aot_eager", "export", "inductor"])
def test_calls_are_neither_dropped_nor_merged_nor_reordered(pool, how):
    calls = ["allreduce", "allgather", "allreduce", "reduce_scatter", "allreduce", "allreduce"]
    assert pool(2).run(keeps_order, "cpu", how, timeout=SECONDS) == [calls, []]


def errs_when_compiled(group):
    layer, x = tp.AllReduce(config_of(group)), torch.ones(2, 8)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(residual):
        return layer(x, all_reduce_params=tp.AllReduceParams(FUSED, residual=residual))

    assert_refused(group, lambda bad: step(None if bad else x), ValueError, "needs a residual")
    assert step(x)[1].unique() == 3


def test_a_compiled_call_refuses_like_an_eager_one(pool):
    pool(2).run(errs_when_compiled)
