"""Linear against the unsplit layer. Small integers make every order of summing exact."""

import copy
import itertools

import pytest
import torch
from tp_reference import (
    Strategy,
    assert_fused,
    assert_refused,
    assert_same,
    config_of,
    draw,
    fused_params,
)

from pgutils import tp
from pgutils.tp import _modules, _strategies


def integers(shape, device, seed):
    return (draw(shape, torch.float32, device, seed) * 2).round()


def whole_layer(inputs, outputs, bias, device):
    layer = torch.nn.Linear(inputs, outputs, bias, device=device).requires_grad_(False)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.copy_(integers(parameter.shape, device, seed))
    return layer


def splits(group, device):
    size, rank = group.size, group.rank
    for bias, lead in itertools.product((True, False), ((), (2, 3))):
        whole = whole_layer(8 * size, 5 * size, bias, device)
        x = integers((*lead, 8 * size), device, 7)
        expected, mine = whole(x), x.chunk(size, -1)[rank]

        def split(mode, whole=whole, strategy="auto", **options):
            config = config_of(group, tensor_parallel_mode=mode, **options)
            return tp.Linear.from_linear(whole, config, strategy=strategy)

        assert torch.equal(split("column")(x), expected.chunk(size, -1)[rank])
        assert torch.equal(split("column", gather_output=True)(x), expected)
        assert torch.equal(split(None)(x), expected)
        for strategy, own_bias in itertools.product(("auto", "ub"), (True, False)):
            row = copy.deepcopy(split("row", strategy=strategy))
            assert row.weight.shape == (5 * size, 8)
            first = row(mine)
            part = row(mine, all_reduce_params=tp.AllReduceParams(enable_allreduce=False))
            params = fused_params(expected.shape, torch.float32, device, bias=own_bias)
            assert_fused(row(mine, all_reduce_params=params), expected, params)
            assert_fused(split(None)(x, all_reduce_params=params), expected, params)
            assert params.has_bias() == own_bias
            assert torch.equal(first, expected)
            assert torch.equal(group.allreduce(part), expected)


def test_split_layers_equal_the_whole(ranks):
    ranks.run(splits)


def product_in_place(group, device):
    whole = whole_layer(64, 1024, False, device)
    config = config_of(group, tensor_parallel_mode="row")
    row = tp.Linear.from_linear(whole, config, strategy=Strategy.UB)
    x = integers((6, 64), device, 1)
    mine = x.chunk(group.size, -1)[group.rank].clone()
    summed = []

    def spy(product, *args):
        summed.append(_strategies.in_user_buffer(product))
        return tp.allreduce(product, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_modules, "allreduce", spy)
        assert torch.equal(row(mine), whole(x))
    assert summed == [True]
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = row(mine)
        row(mine.repeat(100, 1))  # outgrows the buffer that the graph uses
        mine *= 2
        graph.replay()
        assert torch.equal(result, whole(2 * x))


def test_with_user_buffers_the_product_is_not_copied(four):
    four.run(product_in_place)


def wrong_width(group, device):
    for options in ({"strategy": "auto"}, {"strategy": "ub"}):
        config = config_of(group, tensor_parallel_mode="row")
        row = tp.Linear(8, 6, parallel_config=config, device=device, **options)
        good, wide = torch.ones(3, 2, device=device), torch.ones(3, 8, device=device)
        expected = row(good).cpu()
        if device == "cpu":  # a GPU call has returned before its peers' refusal can reach it
            call = lambda bad: row(wide if bad else good)  # noqa: B023, E731
            assert_refused(group, call, RuntimeError, "cannot be multiplied")
        assert_same(row(good).cpu(), expected)


def test_an_input_of_the_wrong_width_stops_the_peers(four):
    four.run(wrong_width)


def test_bad_layers_are_refused():
    def config(mode):
        return tp.ParallelConfig(tensor_parallel_size=4, tensor_parallel_mode=mode)

    with pytest.raises(ValueError, match="in_features=6 does not divide among 4"):
        tp.Linear(6, 8, parallel_config=config("row"))
    with pytest.raises(ValueError, match="out_features=6 does not divide among 4"):
        tp.Linear(8, 6, parallel_config=config("column"))
    with pytest.raises(ValueError, match="split by row"):
        tp.Linear(8, 8, parallel_config=config("column"), strategy="ub")
    with pytest.raises(TypeError, match=r"nn\.Linear"):
        tp.Linear.from_linear(torch.nn.ReLU(), config("row"))
    column = tp.Linear(8, 8, parallel_config=config("column"), dtype=torch.float16)
    assert (column.weight.shape, column.bias.dtype) == ((2, 8), torch.float16)
    with pytest.raises(ValueError, match="no all-reduce to fuse"):
        column(torch.ones(8), all_reduce_params=fused_params((2,), torch.float16, "cpu"))
