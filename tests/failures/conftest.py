import contextlib
import functools
import tempfile

import doomed
import pytest


@pytest.fixture(scope="session")
def rank_server():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda: stack.enter_context(doomed.start_server()))


@pytest.fixture
def start(rank_server, tmp_path):
    """`start(route, fn)` gives a new `doomed.Job`, which ends with the test."""
    with contextlib.ExitStack() as stack:

        def start(route, fn):
            job = doomed.Job(tempfile.mkdtemp(dir=tmp_path), rank_server, route, fn)
            stack.callback(job.end)
            return job

        yield start
