import pytest

from tests.torch.distributed import ranks


@pytest.fixture(scope="module", autouse=True)
def _stop_after_the_last_module(request):
    yield
    here = [item.path for item in request.session.items if item.path.parent == request.path.parent]
    if request.path == here[-1]:
        ranks.stop()


def pytest_unconfigure():
    ranks.stop()
