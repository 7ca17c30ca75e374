"""Many calls and many groups: no wrong bit, and nothing that grows."""

import os

import pytest
import soak
from doomed import ROUTES, variables_of
from routes import Route, run_on

import pgutils

HOURS = 4 * 3600
slow = [pytest.mark.slow, pytest.mark.timeout(HOURS)]


def short_and_long(routes, short, long):
    return [pytest.param(route, short, id=f"{route}-short") for route in routes] + [
        pytest.param(route, long, id=f"{route}-{long}", marks=slow) for route in routes
    ]


def assert_flat(marks, megabytes):
    """The slack is for the allocator, and for helper threads that come and go."""
    for early, late in marks:
        print(early, late)
        assert late["descriptors"] <= early["descriptors"]
        assert late["bytes"] - early["bytes"] < megabytes << 20
        assert late["threads"] - early["threads"] <= 8
        assert late["mappings"] - early["mappings"] <= 64


@pytest.mark.parametrize(("route", "calls"), short_and_long(ROUTES, 200, 100_000))
def test_changing_calls_with_a_slowed_rank(pool, route, calls):
    assert run_on(pool, route, soak.alternate, calls, timeout=HOURS) == [calls] * route.size


@pytest.mark.parametrize(
    ("route", "calls"),
    [
        pytest.param(Route("c10d", "aaa"), 10_000, id="3-short"),
        pytest.param(Route("mpi", "a" * 8), 3_000, id="8-short"),
        pytest.param(Route("c10d", "aaa"), 1_000_000, id="3-million", marks=slow),
        pytest.param(Route("c10d", "a" * 8), 1_000_000, id="8-million", marks=slow),
        *short_and_long(ROUTES[3:], 300, 20_000),
    ],
)
def test_mixed_calls(pool, route, calls):
    marks = run_on(pool, route, soak.mix, calls, timeout=HOURS)
    # Rings touch new pages for long, and a new group's thread may get a new arena from malloc.
    assert_flat(marks, 64)
    if calls > 100_000:
        assert all(late["allocated"] - early["allocated"] < 1 << 20 for early, late in marks)


@pytest.mark.parametrize(("route", "count"), short_and_long(ROUTES, 10, 1000))
def test_groups_made_and_closed(pool, route, count):
    def rank(group):
        with variables_of(route, group.rank):
            return soak.churn(group, count)

    assert_flat(run_on(pool, route, rank, timeout=HOURS), 16)


@pytest.mark.parametrize("ranks", [12, pytest.param(32, marks=pytest.mark.slow)])
def test_many_ranks_on_two_cores_finish(start, ranks):
    def rank(notes):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        return soak.alternate(pgutils.init(), 20 * ranks)

    assert start(Route("c10d", "a" * ranks), rank).results(timeout=200) == [20 * ranks] * ranks
