"""Graphs that torch traces and lowers, on a fake process group of eight ranks."""

import logging

import pytest
import sympy
import torch
import torch.distributed as dist
from torch._inductor import config, ir
from torch._inductor.fx_passes import overlap_scheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore

from pgutils import cost, testing
from pgutils.cost import NCCL_COLL
from pgutils.integrations import inductor

ops = torch.ops._c10d_functional
INPUT = 64 * 1024 * 2  # bytes of example()


def example():
    return torch.ones(64, 1024, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def groups():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield {8: dist.group.WORLD.group_name, 4: dist.new_group([0, 2, 4, 6]).group_name}
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def h100(cache, monkeypatch):
    monkeypatch.setenv("PGUTILS_PROFILE", "h100_sxm")


def milliseconds(collective, nbytes, ranks):
    return cost.estimate(collective, nbytes, ranks, algorithm="nccl").microseconds / 1000


def gather_into(x, n, group):
    return ops.all_gather_into_tensor_out(x, n, group, out=x.new_empty(n * x.shape[0], 1024))


# The call, its kind, and its input, output and largest buffer in units of INPUT, at four ranks.
CASES = {
    "all_reduce": (lambda x, n, g: ops.all_reduce(x, "sum", g), "all_reduce", 1, 1, 1),
    "all_gather": (lambda x, n, g: ops.all_gather_into_tensor(x, n, g), "all_gather", 1, 4, 4),
    "all_gather_out": (gather_into, "all_gather", 1, 4, 4),
    "reduce_scatter": (
        lambda x, n, g: ops.reduce_scatter_tensor(x, "sum", n, g),
        "reduce_scatter",
        1,
        0.25,
        1,
    ),
    "all_to_all": (
        lambda x, n, g: ops.all_to_all_single(x, [x.shape[0] // n] * n, [x.shape[0] // n] * n, g),
        "all_to_all",
        1,
        1,
        1,
    ),
    "coalesced": (
        lambda x, n, g: ops.all_gather_into_tensor_coalesced([x, torch.cat([x, x])], n, g)[0],
        "all_gather",
        3,
        12,
        12,
    ),
}


def trace(call, group, mode):
    return make_fx(lambda x: ops.wait_tensor(call(x, 4, group)), tracing_mode=mode)(example())


def collective_in(module):
    (node,) = [
        node
        for node in module.graph.nodes
        if "c10d" in str(node.target) and "wait" not in str(node.target)
    ]
    return node


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("case", CASES)
def test_fx_nodes(groups, case, mode):
    call, kind, given, result, largest = CASES[case]
    node = collective_in(trace(call, groups[4], mode))
    first = next(iter(node.graph.nodes)).meta["val"]
    guards = first.fake_mode.shape_env.guards if mode == "symbolic" else []
    before = len(guards)

    size = (given + result) * INPUT
    assert cost.estimate_fx_collective_size(node) == size
    footprint = size // 2 if kind == "all_reduce" else size
    assert cost.estimate_fx_collective_memory_footprint(node) == footprint
    runtime = cost.estimate_nccl_collective_runtime_from_fx_node
    assert runtime(node) == milliseconds(kind, largest * INPUT, 4)
    assert runtime(node, 1 << 24) == milliseconds(kind, (1 << 24) * largest // given, 4)
    assert runtime(node, 0) == milliseconds(kind, 0, 4)
    assert isinstance(first.shape[0], torch.SymInt) == (mode == "symbolic")
    assert len(guards) == before


def lowered(module):
    """Yields the IR of each collective, with Inductor's state as its scheduler would see it."""
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = inputs[0].fake_mode
    graph = GraphLowering(module, inputs, shape_env=mode.shape_env)
    with V.set_fake_mode(mode), V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
        graph.run(*inputs)
        yield from (op for op in graph.operations if isinstance(op, ir._CollectiveKernel))


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("case", CASES)
def test_ir_nodes(groups, case, mode):
    call, kind, given, _, largest = CASES[case]
    seen = []
    for node in lowered(trace(call, groups[4], mode)):
        seen.append(cost.get_collective_type(node))
        if isinstance(node, ir._WaitKernel):
            with pytest.raises(TypeError, match="IR node of a collective"):
                cost.get_collective_group_size(node)
            continue
        assert cost.get_collective_input_size_bytes(node) == given * INPUT
        assert cost.get_collective_group_size(node) == 4
        assert cost.estimate_nccl_collective_runtime(node) == milliseconds(kind, largest * INPUT, 4)
    assert seen == [NCCL_COLL[kind.upper()], NCCL_COLL.UNSUPPORTED]


def test_a_size_without_a_hint_takes_the_fallback(groups):
    module = trace(lambda x, n, g: ops.all_reduce(x.nonzero(), "sum", g), groups[4], "symbolic")
    node = collective_in(module)
    assert cost.get_fx_node_size_numel(node.meta["val"].shape, fallback=7) == 7
    assert cost.estimate_fx_collective_size(node) == 2 * 4096 * 4096 * 8
    sizes = [
        cost.get_collective_input_size_bytes(node)
        for node in lowered(module)
        if not isinstance(node, ir._WaitKernel)
    ]
    assert sizes == [4096 * 4096 * 8]
    assert cost.get_ir_node_size_numel([sympy.Symbol("s"), 2], fallback=7) == 7
    assert cost.get_ir_node_size_numel([sympy.Integer(3), 2]) == 6
    assert cost.get_ir_node_size_numel([]) == cost.get_fx_node_size_numel(torch.Size()) == 1


def test_the_model_answers_where_nccl_cannot_and_says_why(groups, caplog):
    node = collective_in(trace(CASES["all_reduce"][0], groups[8], "fake"))
    with caplog.at_level(logging.INFO, "pgutils"):
        cost.estimate_nccl_collective_runtime_from_fx_node(node, use_nccl_estimator=False)
        assert "NCCL" not in caplog.text
        runtime = cost.estimate_nccl_collective_runtime_from_fx_node(node)
    assert runtime == milliseconds("all_reduce", INPUT, 8)
    assert "no NCCL backend" in caplog.text


def ask_nccl(world):
    import os

    torch.cuda.set_device(world.rank % torch.cuda.device_count())
    os.environ["NCCL_HOSTID"] = f"rank-{world.rank}"  # lets ranks share a GPU
    group = dist.new_group(backend="nccl")
    x = torch.ones(1 << 20, device="cuda")
    dist.all_reduce(x, group=group)
    reduce = torch.ops._c10d_functional.all_reduce
    traced = make_fx(lambda x: reduce(x, "sum", group.group_name), tracing_mode="fake")(x)
    runtime = cost.estimate_nccl_collective_runtime_from_fx_node
    node = list(traced.graph.nodes)[1]
    times = runtime(node), runtime(node, 1 << 26), runtime(node, use_nccl_estimator=False)
    dist.all_reduce(x, group=group)
    return *times, x.unique().tolist()


@pytest.mark.gpu
def test_a_real_nccl_group_answers_for_itself():
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "PGUTILS_LOG": "info"}
    for small, large, model, values in testing.run(ask_nccl, 2, env=env, timeout=120):
        assert 0 < small < large and small != model and values == [4]


def test_what_cannot_be_estimated(groups):
    runtime = cost.estimate_nccl_collective_runtime_from_fx_node
    module = trace(lambda x, n, g: ops.broadcast(x, 0, g), groups[4], "fake")
    for node in module.graph.nodes:
        with pytest.raises(ValueError, match="cannot estimate"):
            runtime(node)
    node = collective_in(trace(CASES["all_reduce"][0], "gone", "fake"))
    with pytest.raises(ValueError, match="'gone' does not exist"):
        runtime(node)
    with pytest.raises(ValueError, match="override_size must be at least 0"):
        runtime(node, -1)
    with pytest.raises(ValueError, match="IR node of a collective"):
        cost.get_collective_type(node)
    for arguments in ((8, 2, NCCL_COLL.UNSUPPORTED), (-8, 2, 0), (8, 0, 0)):
        with pytest.raises(ValueError):
            cost.estimate_nccl_collective_runtime_impl(*arguments)
    assert cost.estimate_nccl_collective_runtime_impl(8, 1, NCCL_COLL.ALL_GATHER) == 0


def test_the_enums_have_inductors_numbers():
    kinds = ["ALL_REDUCE", "ALL_GATHER", "REDUCE_SCATTER", "ALL_TO_ALL", "UNSUPPORTED"]
    assert [NCCL_COLL(number).name for number in range(5)] == kinds
    generations = [cost.NVIDIA_GPU_TYPE(number).name for number in range(4)]
    assert generations == ["VOLTA", "AMPERE", "HOPPER", "BLACKWELL"]


def test_kernel_names():
    names = [
        "c10d.allreduce_",
        "all_gather_into_tensor",
        "reduce_scatter",
        "shard_dim_alltoall",
        "send",
    ]
    assert [cost.get_collective_type_from_kernel_name(name) for name in names] == list(range(5))


class Scheduled(Exception):
    """Ends a compile before it generates code, which takes long and is not ours."""


@pytest.mark.skipif(
    not hasattr(overlap_scheduling, "estimate_roofline_runtime_ms"),
    reason="this torch's scheduler times computations on a GPU, and has no analytical estimate",
)
def test_inductors_scheduler_uses_our_estimate(groups, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    options = config.aten_distributed_optimizations
    monkeypatch.setattr(options, "custom_runtime_estimation", None)
    monkeypatch.setattr(options, "enable_overlap_scheduling", True)
    monkeypatch.setattr(options, "compute_estimator", "analytical")
    # torch asks Triton and a GPU how fast a computation is.
    monkeypatch.setattr(overlap_scheduling, "estimate_roofline_runtime_ms", lambda node: 0.125)
    inductor.install()
    seen = {}
    schedule = overlap_scheduling.OverlapScheduler.run

    def watch(scheduler):
        result = schedule(scheduler)
        seen["collectives"] = [
            info.estimated_time_ms for info in scheduler.collective_info.values()
        ]
        (relu,) = [node for node in scheduler.nodes if node.name == "relu"]
        seen["relu"] = options.custom_runtime_estimation(relu, None)
        return result

    def stop(nodes):
        (snode,) = [n for n in nodes if type(n.node) is ir._CollectiveKernel]
        seen["nccl"] = cost.estimate_nccl_collective_runtime_nccl_estimator(snode)
        seen["lowered"] = cost.estimate_nccl_collective_runtime(snode.node)
        raise Scheduled

    monkeypatch.setattr(overlap_scheduling.OverlapScheduler, "run", watch)
    monkeypatch.setattr(config, "_pre_fusion_custom_pass", stop)

    def model(x):
        return ops.wait_tensor(ops.all_gather_into_tensor(x, 4, groups[4])).relu(), x @ x.T

    with pytest.raises(Exception, match="Scheduled"):
        torch.compile(model, fullgraph=True, dynamic=True)(example())
    expected = milliseconds("all_gather", 4 * INPUT, 4)
    assert seen == {"collectives": [expected], "relu": 0.125, "nccl": None, "lowered": expected}
