import pytest

from tests.cuda import rigs


@pytest.fixture(params=[*rigs.BOTH, pytest.param(None, id="separate", marks=rigs.interpreted)])
def gpu(request, monkeypatch):
    """A GPU for torch."""
    if request.param is None:
        return rigs.SeparateTorch(monkeypatch)
    return rigs.RealTorch() if request.param else rigs.SimulatedTorch(monkeypatch)


@pytest.fixture(params=rigs.BOTH)
def cupy_gpu(request, monkeypatch):
    """A GPU for CuPy."""
    return rigs.RealCuPy() if request.param else rigs.SimulatedCuPy(monkeypatch)
