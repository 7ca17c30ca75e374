"""Ranks on this machine's GPUs. Where they outnumber the GPUs, run under scripts/with-mps."""

import os
from pathlib import Path

import pytest

SECONDS = 200


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.gpu)


class Ranks:
    """With `apart`, the groups that these ranks make span two pretend hosts."""

    def __init__(self, pool, size, apart=False):
        from gpu_reference import SOCKETS, go_apart, take_gpu

        # The deadline ends every kernel well before the pool would end its rank.
        self.pool = pool(size, "c10d", {"PGUTILS_TIMEOUT": "40", **(SOCKETS if apart else {})})
        self.pool.run(go_apart if apart else take_gpu, timeout=SECONDS)

    def run(self, function, *args):
        return self.pool.run(function, *args, timeout=SECONDS)


@pytest.fixture(params=[2, 3, 4, 8, *(pytest.param(n, marks=pytest.mark.slow) for n in (7, 16))])
def gpus(pool, request):
    return Ranks(pool, request.param)


@pytest.fixture
def two_gpus(pool):
    return Ranks(pool, 2)


@pytest.fixture
def four_gpus(pool):
    return Ranks(pool, 4)


@pytest.fixture
def two_hosts(pool):
    return Ranks(pool, 2, apart=True)


@pytest.fixture(params=["peer memory", "nccl"])
def carried(pool, request):
    """Gives that many ranks, whose messages go one way or the other."""
    return lambda size: Ranks(pool, size, apart=request.param == "nccl")


@pytest.fixture
def concurrent_kernels():
    import torch

    if "CUDA_MPS_PIPE_DIRECTORY" not in os.environ and torch.cuda.device_count() < 8:
        pytest.skip("ranks that take turns on a GPU need milliseconds a call: use scripts/with-mps")
