"""pgutils.ep on the CPU, against the unsplit layer."""

import weakref

import ep_checks
import pytest
import torch
from ep_reference import Batch, check_batch, same_bits, sorted_rows
from hypothesis import given
from routes import Route, run_on

import pgutils
from pgutils import ep
from pgutils.ep import _by_collectives
from pgutils.ep._plan import Plan

SECONDS = 200
ROUTES = [
    Route("c10d", "a"),
    Route("c10d", "aaa"),
    Route("c10d", "aba"),
    pytest.param(Route("mpi", "aabb"), marks=pytest.mark.slow),
    pytest.param(Route("mpi", "aa", shm=False), marks=pytest.mark.slow),
]
TWO = Route("c10d", "aa")


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_rows_sums_and_gradients(pool, route):
    run_on(pool, route, ep_checks.everything, "cpu", timeout=SECONDS)


@pytest.mark.parametrize("route", ROUTES[1:], ids=str)
def test_many_steps(pool, route):
    run_on(pool, route, ep_checks.many_steps, "cpu", 48, timeout=SECONDS)


@pytest.mark.slow
def test_many_steps_on_threads(pool):
    ranks = pool(2, "c10d", {"PGUTILS_NUM_THREADS": "3"})
    ranks.run(ep_checks.many_steps, "cpu", 200, timeout=SECONDS)


@ep_checks.seeded(60)
@given(batch=ep_checks.batches(4))
def test_any_batch(pool, batch):
    pool(4).run(check_batch, batch, timeout=SECONDS)


def test_bits_do_not_depend_on_the_ranks_or_the_batch(pool):
    routes = [Route("c10d", "a" * size) for size in (1, 2, 3, 8)]
    first, *others = [torch.cat(run_on(pool, r, ep_checks.whole_batch, "cpu")) for r in routes]
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile(pool, backend, bounded):
    pool(2).run(ep_checks.compiled, "cpu", backend, bounded, timeout=SECONDS)


def with_dynamic_shapes(group, max_tokens):
    experts = ep.Experts(group, 5, max_tokens=max_tokens)

    def step(x, ids):
        route = experts.route(ids)
        rows, factors = route.dispatch(x, x[:, :1])
        return route.combine(rows * factors)

    torch.compiler.reset()
    graph = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.inference_mode():
        for tokens in (5 + group.rank, 8, 2):
            x = torch.arange(tokens * 4.0).view(tokens, 4).clone()
            ids = torch.arange(tokens * 3).view(tokens, 3) % 5
            assert torch.equal(graph(x, ids), 3 * x * x[:, :1])


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", [None, 9])
def test_one_graph_serves_every_number_of_tokens(pool, max_tokens):
    pool(2).run(with_dynamic_shapes, max_tokens, timeout=SECONDS)


def test_only_what_requires_grad_gets_it(pool):
    def check(group):
        route = ep.Experts(group, 2).route(torch.tensor([[0, 1]]))
        dtypes = torch.float8_e4m3fn, torch.complex64, torch.float32, torch.int32
        tensors = [torch.ones(1, 2).to(dtype) for dtype in dtypes]
        leaves = [x.requires_grad_() for x in tensors[:2]]
        rows = route.dispatch(*tensors)
        assert [x.requires_grad for x in rows] == [True, True, False, False]
        torch.autograd.backward(rows[:2], [x.detach() for x in rows[:2]])
        assert [x.grad.tolist() for x in leaves] == [[[2, 2]]] * 2

    pool(2).run(check)


def by_collectives(group, batch):
    """The operations that serve CUDA tensors without kernels work on any device."""
    whole = batch.whole()
    x, ids, weights = batch.own(whole, group.rank, "cpu")
    experts = batch.make_experts(group)
    native = experts.route(ids)
    plan = native._plan
    if batch.bounded:
        options = experts._options.with_capacity(group.size, batch.slots)
        routed, fault = _by_collectives.route(group, ids, options, 1)
        plan = Plan(routed.head, routed.places, *plan[2:])
        assert fault[-1] == 0 == _by_collectives.compare_routes(group, plan)[-1]
        assert same_bits(routed.counts, native.counts) and same_bits(routed.offsets, native.offsets)
    rows, out = x.new_empty(plan.rows, batch.hidden), torch.empty_like(x)
    _by_collectives.dispatch(group, plan, [(x, rows)])
    expected = sorted_rows(*whole[:2], experts.local, batch.align)[0]
    assert same_bits(rows[: len(expected)], expected)
    if weights is not None:
        weights = weights.to(torch.promote_types(x.dtype, torch.float32))
    _by_collectives.combine(group, plan, rows, weights, out)
    assert same_bits(out, native.combine(rows, weights))


@ep_checks.seeded(40)
@given(batch=ep_checks.batches(4))
def test_the_gpus_general_route(pool, batch):
    pool(4).run(by_collectives, batch, timeout=SECONDS)


def faults(group):
    cases = [(name, True) for name in ep_checks.FAULTS] + [("high id", False), ("low id", False)]
    assert all(ep_checks.fault(group, "cpu", *case) for case in cases)
    number = group.stats().calls + 2  # of the second route
    ep_checks.other_routes(
        group, "cpu", False, rf"rank 1: dispatch.* along the route of call {number}\b"
    )
    with pytest.raises(pgutils.Error, match=f"to expert {2**32}"):
        ep.Experts(group, 4).route(torch.tensor([[2**32]]))
    with pytest.raises(pgutils.Error, match="routed a token to expert"):
        ep.Experts(group, 4).route(torch.tensor([[2**64 - 1]], dtype=torch.uint64))
    check_batch(group, Batch((2, 3)))


@pytest.mark.parametrize("route", [TWO, Route("c10d", "ab")], ids=str)
def test_a_fault_names_its_rank_on_all_ranks(pool, route):
    run_on(pool, route, faults)


IDS, X = torch.tensor([[0, 1]]), torch.ones(1, 4)
# What rank 1 does in place of the first call, the error that it gets, and its words.
WRONG = [
    ("route", lambda e, r: e.route(IDS.float()), TypeError, "pass integers"),
    ("route", lambda e, r: e.route(IDS[0]), ValueError, r"pass \[tokens, k\]"),
    ("route", lambda e, r: e.route([[0, 1]]), TypeError, "must be a torch tensor, not list"),
    ("route", lambda e, r: e.route(IDS.to("meta")), TypeError, "dense CPU or CUDA"),
    ("route", lambda e, r: e.route(IDS[:, :1]), pgutils.MismatchError, r"ids\[\*, 1\]"),
    (
        "route",
        lambda e, r: ep.Experts(e._group, 3, align=2).route(IDS),
        pgutils.MismatchError,
        "num_experts=3, align=2",
    ),
    ("dispatch", lambda e, r: r.dispatch(X.T), ValueError, "the number of tokens, 1"),
    ("dispatch", lambda e, r: r.dispatch(X.half()), pgutils.MismatchError, r"float16\[\*, 4\]"),
    ("dispatch", lambda e, r: r.dispatch(X, X), pgutils.MismatchError, r"4\], float32"),
    ("dispatch", lambda e, r: r.combine(X.repeat(2, 1)), pgutils.MismatchError, "combine"),
    ("combine", lambda e, r: r.combine(X), ValueError, "rows that dispatch gives, 2"),
    ("combine", lambda e, r: r.combine(X.repeat(2, 1).int()), TypeError, "convert it to float16"),
    ("combine", lambda e, r: r.combine(X.repeat(2, 1), X), ValueError, r"ids', \(1, 2\)"),
]


def wrong_calls(group):
    experts = ep.Experts(group, 2)
    route = experts.route(IDS)
    right = {
        "route": lambda: experts.route(IDS),
        "dispatch": lambda: route.dispatch(X),
        "combine": lambda: route.combine(X.repeat(2, 1)),
    }
    for name, wrong, error, words in WRONG:
        with pytest.raises(error if group.rank else pgutils.MismatchError, match=words) as raised:
            wrong(experts, route) if group.rank else right[name]()
        assert error is pgutils.MismatchError or group.rank or raised.value.ranks == [1]
    assert right["combine"]().tolist() == [[2] * 4]


def test_wrong_arguments_reach_the_peers_and_leave_the_group_usable(pool):
    pool(2).run(wrong_calls)


def test_each_call_lets_go_of_dropped_works(pool):
    def check(group):
        experts = ep.Experts(group, 2)
        route = experts.route(IDS)
        for call, argument in [
            (experts.route, IDS),
            (route.dispatch, X),
            (route.combine, X[[0, 0]]),
        ]:
            x = torch.ones(2)
            if group.rank:
                group.recv()  # so that rank 0's call cannot end before it is dropped
            group.allreduce(x, async_op=True)
            if not group.rank:
                group.send(0, 1)
            held, x = weakref.ref(x), None
            call(argument)
            assert held() is None

    pool(2).run(check)


def test_options(pool):
    def check(group):
        for error, words, options in [
            (ValueError, "num_experts=0", {"num_experts": 0}),
            (TypeError, "align must be an integer", {"align": 2.0}),
            (ValueError, "capacity needs max_tokens", {"capacity": 8}),
            (TypeError, "must be a pgutils Group", {"group": None}),
        ]:
            with pytest.raises(error, match=words):
                ep.Experts(**{"group": group, "num_experts": 4, **options})
        # The default capacity is no more than the worst routing needs.
        route = ep.Experts(group, 4, max_tokens=3, align=5).route(IDS.repeat(3, 1))
        assert len(route.dispatch(torch.ones(3))) == 20
        assert route.offsets.tolist() == ([0, 0, 0] if group.rank else [0, 10, 20])

    pool(2).run(check)
