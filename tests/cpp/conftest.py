from concurrent.futures import ThreadPoolExecutor

import pytest
import toolchain


@pytest.fixture(scope="session")
def builds(request, tmp_path_factory):
    """Starts, side by side, every build that a selected test needs."""
    needed = {name for item in request.session.items for name in item.fixturenames}
    with ThreadPoolExecutor(2) as threads:
        yield {
            build.__name__: threads.submit(build, tmp_path_factory.mktemp(build.__name__))
            for build in toolchain.BUILDS
            if build.__name__ in needed
        }


def built(name):
    @pytest.fixture(scope="session", name=name)
    def path(builds):
        return str(builds[name].result())

    return path


consumer = built("consumer")
cython_consumer = built("cython_consumer")
hybrid = built("hybrid")
torch_consumer = built("torch_consumer")
