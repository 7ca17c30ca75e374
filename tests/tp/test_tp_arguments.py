"""Configurations, and what a mistake in one does to this rank and to its peers."""

import dataclasses
import enum
import pickle

import pytest
import torch
from tp_reference import (
    CONTRADICTIONS,
    Flag,
    Strategy,
    assert_refused,
    assert_same,
    config_of,
    fused_params,
)

import pgutils
from pgutils import testing, tp


def test_the_enums_have_their_numbers():
    assert [s.name for s in sorted(Strategy)] == "NCCL ONESHOT TWOSHOT AUTO UB MNNVL".split()  # noqa: SIM905
    assert list(map(int, sorted(Strategy))) == list(range(6))
    assert (Flag.USE_MEMCPY, Flag.PUSH_MODE) == (1, 2)
    assert (tp.AllReduceFusionOp.NONE, tp.AllReduceFusionOp.RESIDUAL_RMS_NORM) == (0, 1)
    mode = tp.TensorParallelMode
    assert [mode.split_dim(m) for m in (mode.ROW, "row", mode.COLUMN, None)] == [1, 1, 0, 0]


def test_a_mapping_places_its_rank():
    mapping = tp.Mapping(world_size=16, rank=13, gpus_per_node=8, tp_size=4)
    assert (mapping.tp_rank, mapping.tp_group) == (1, [12, 13, 14, 15])
    assert (mapping.local_rank, mapping.node_rank, mapping.is_multi_node()) == (5, 1, True)
    assert not tp.Mapping(8).is_multi_node()
    assert len({mapping, tp.Mapping(16, 13, 8, 4), tp.Mapping()}) == 2


def test_a_config_is_a_plain_value():
    config = tp.ParallelConfig(tensor_parallel_size=2, tensor_parallel_mode="row")
    assert config.tensor_parallel_mode is tp.TensorParallelMode.ROW
    assert type(config.tensor_parallel_rank) is int
    assert pickle.loads(pickle.dumps(config)) == config
    assert dataclasses.replace(config, tensor_parallel_rank=1).tensor_parallel_rank == 1


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"tensor_parallel_size": 0}, pgutils.ConfigError, "1 or more"),
        ({"tensor_parallel_size": 2.0}, TypeError, "integer"),
        ({"tensor_parallel_rank": 1}, pgutils.ConfigError, "outside a group of 1"),
        ({"tensor_parallel_mode": "diagonal"}, ValueError, "'column', 'row'"),
        ({"group": [0, 1]}, TypeError, "communicator"),
    ],
)
def test_a_bad_config_is_refused(options, kind, text):
    with pytest.raises(kind, match=text):
        tp.ParallelConfig(**options)


def test_other_libraries_strategies_are_read_by_name():
    theirs = enum.IntEnum("AllReduceStrategy", {"UB": 2, "MIN_LATENCY": 1})
    config = tp.ParallelConfig()
    assert tp.AllReduce(config, theirs.UB).strategy is Strategy.UB
    layer = tp.Linear(4, 4, parallel_config=(row := tp.ParallelConfig(tensor_parallel_mode="row")))
    assert (layer.parallel_config, layer.all_reduce.parallel_config, layer.mode) == (
        row,
        row,
        "row",
    )
    assert tp.AllReduce(config, "TwoShot").strategy is Strategy.TWOSHOT
    with pytest.raises(ValueError, match="'MIN_LATENCY' is not known"):
        tp.AllReduce(config, theirs.MIN_LATENCY)
    with pytest.raises(TypeError, match="number these differently"):
        tp.allreduce(torch.ones(1), None, config, 3)


def mistakes(device):
    """The arguments of allreduce to change, or of its params; then the error and its words."""
    ones = lambda *shape, **options: torch.ones(shape, **{"device": device, **options})  # noqa: E731
    elsewhere = "meta" if device == "cpu" else "cpu"
    yield from [
        ({"residual": None}, ValueError, "needs a residual"),
        ({"residual": ones(3, 8)}, ValueError, r"residual has shape \(3, 8\)"),
        ({"residual": ones(4, 8, dtype=torch.half)}, TypeError, "residual is torch.float16"),
        ({"residual": ones(4, 8, device=elsewhere)}, (TypeError, ValueError), f"on {elsewhere}"),
        ({"norm_weight": ones(9)}, ValueError, "norm_weight has shape"),
        ({"bias": ones(8, dtype=torch.half)}, TypeError, "bias is torch.float16"),
        ({"scale": ones(2)}, ValueError, "one float32 element"),
        ({"eps": -1.0}, ValueError, "eps=-1"),
        ({"fusion_op": "LAYER_NORM"}, ValueError, "fusion_op 'LAYER_NORM'"),
        ({"input": ones(4, 8, dtype=torch.int32)}, TypeError, "float32, float16 or bfloat16"),
        ({"input": [1.0], "strategy": "ub"}, TypeError, "must be a torch tensor"),
        ({"strategy": 1}, TypeError, "number these differently"),
        ({"config": Flag.USE_MEMCPY | Flag.PUSH_MODE}, ValueError, "both"),
        ({"workspace": ones(1)}, TypeError, "get_allreduce_workspace"),
        ({"workspace": tp.get_allreduce_workspace(tp.Mapping())}, ValueError, "group of 1"),
        ({"all_reduce_params": "fused"}, TypeError, "AllReduceParams"),
    ]
    for strategy, flag in CONTRADICTIONS:
        yield {"strategy": strategy, "config": flag}, ValueError, "contradicts"
    if device == "cpu":
        yield {"strategy": Strategy.MNNVL}, ValueError, "needs a CUDA tensor"


def one_rank_errs(world, device):
    # Until a group has run a GPU call, it meets on the host, and so stays usable after a refusal.
    with world.split(0) as group:
        config, x = config_of(group), torch.ones(4, 8, device=device)

        def call(changes):
            params = fused_params((4, 8), torch.float32, device)
            arguments = {"input": x, "workspace": None, "all_reduce_params": params}
            for name, value in changes.items():
                if hasattr(params, name):
                    setattr(params, name, value)
                else:
                    arguments[name] = value
            tp.allreduce(parallel_config=config, **arguments)

        for changes, kind, text in mistakes(device):
            assert_refused(group, lambda bad, c=changes: call(c if bad else {}), kind, text)
        odd = x[:, :7].contiguous()
        scatter = lambda bad: tp.reducescatter(odd if bad else x, config)  # noqa: E731
        assert_refused(group, scatter, ValueError, "does not divide among 4")
        assert_refused(group, lambda bad: tp.allgather(x, config, 2 * bad), ValueError, "range")
        wrong = config_of(group, tensor_parallel_rank=0)
        gather = lambda bad: tp.allgather(x, wrong if bad else config)  # noqa: E731
        assert_refused(group, gather, pgutils.ConfigError, "rank 3 of a tensor-parallel group")
        assert_same(tp.allreduce(x, None, config), 4 * x)


def test_a_bad_argument_raises_on_its_rank_and_on_the_peers(four):
    four.run(one_rank_errs)


def contradicts_the_job(world):
    x = torch.ones(2)
    for size in (3, 8):
        with pytest.raises(pgutils.ConfigError, match=f"{size} does not divide the job's 4"):
            tp.allreduce(x, None, tp.ParallelConfig(tensor_parallel_size=size))
    with pytest.raises(pgutils.ConfigError, match="says rank 0 of 1"):
        tp.allreduce(x, None, config_of(world, tensor_parallel_size=1, tensor_parallel_rank=0))

    def call(bad):
        rank = 0 if bad else world.rank
        tp.allreduce(x, None, tp.ParallelConfig(tensor_parallel_size=4, tensor_parallel_rank=rank))

    assert_refused(world, call, pgutils.ConfigError, "says rank 0 of 4")


def test_a_size_or_rank_that_contradicts_the_job(pool):
    pool(4).run(contradicts_the_job)


def restarts(world):
    layer = tp.AllReduce(tp.ParallelConfig(tensor_parallel_size=2, tensor_parallel_rank=world.rank))
    params = fused_params((2,), torch.float32, "cpu")
    sums = []
    for _ in range(2):
        sums.append(layer(torch.ones(2)).tolist())
        tp.allreduce(torch.ones(2), None, tp.ParallelConfig(), all_reduce_params=params)
        pgutils.shutdown()
    return sums


def test_a_layer_joins_the_job_again_after_shutdown():
    assert testing.run(restarts, 2) == [[[2, 2], [2, 2]]] * 2
