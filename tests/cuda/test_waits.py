"""Which steps make the host wait for a GPU, and which a graph therefore cannot capture."""

import numpy as np
import pytest

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.rigs import SimulatedCuPy, interpreted
from tests.cuda.test_torch import Twins
from tests.helpers import assert_ran_on

pytestmark = pytest.mark.slow
# The recipe, the options, what else is special, and whether a step waits.
STEPS = {
    "storage": (sw.adamw(), {"monitor": True, "ema_decay": 0.9, "state_dtype": "int8"}, "", False),
    "norms": (sw.lamb(), {"clip_norm": 1}, "", False),
    "totals": (sw.prodigy(), {"clip_norm": 1}, "", False),
    "sparse": (sw.adagrad(), {}, "sparse", False),
    "sparse on CuPy 13": (sw.adagrad(), {}, "sparse old", True),
    "deferred": (sw.adamw(), {}, "sparse deferred", False),
    "axes": (sw.adafactor(), {}, "", False),
    "axes, clipped": (sw.adafactor(), {"clip_norm": 1}, "", True),
    "axes, with the rate there": (sw.adafactor(), {}, "rate", True),
    "axes, sparse": (sw.adafactor(), {"lazy": True}, "sparse", True),
    "muon": (sw.muon(), {}, "", False),
}


@interpreted
@pytest.mark.parametrize("name", STEPS)
def test_where_a_step_of_cupy_arrays_waits(name, monkeypatch):
    (recipe, options, special, waits), rig = STEPS[name], SimulatedCuPy(monkeypatch)
    cupy, values = rig.cupy, np.linspace(1, 2, 16, dtype=np.float32).reshape(2, 8)
    optimizer, ids = sw.Optimizer([cupy.asarray(values)], recipe, **options), cupy.asarray([1, 0])
    if "old" in special:
        cupy.__version__ = "13.6.0"
    if "rate" in special:
        optimizer.hyperparams["lr"] = cupy.asarray(0.01)
    if "deferred" in special:
        optimizer.defer(0, always=True)
    for step in range(2):
        rig.machine.waits, grad = 0, cupy.asarray(values)
        optimizer.step([sw.Rows(ids, grad) if "sparse" in special else grad])
        optimizer.gather(0, ids)
        makes_salt = step == 0 and "state_dtype" in options
        may_skip_first = step == 0 and ("clip_norm" in options or "sparse" in special)
        assert bool(rig.machine.waits) == (waits or makes_salt or may_skip_first)
    assert_ran_on(optimizer, "cuda")


@pytest.mark.parametrize("recipe", [sw.muon(), sw.adafactor(), sw.prodigy()], ids=lambda r: r.name)
def test_a_graph_cannot_keep_the_temporaries_of_cupys_ops(cupy_gpu, recipe):
    param, grad = (cupy_gpu.cupy.asarray(np.eye(2, dtype=np.float32)) for _ in range(2))
    optimizer = sw.Optimizer([param], recipe)
    optimizer.step([grad])
    assert_ran_on(optimizer, "cuda")
    with pytest.raises(RuntimeError, match=r"cannot capture .* matrix products, sums over"):
        cupy_gpu.capture(lambda: optimizer.step([grad]))


def test_a_graph_cannot_capture_a_wait(gpu):
    twins = Twins(gpu, [(2, 8)])
    optimizer = optim.RecipeOptimizer(twins.here, sw.adafactor(), clip_norm=1.0)
    twins.feed()
    optimizer.step()
    assert_ran_on(optimizer, "cuda")
    with pytest.raises(RuntimeError, match=r"cannot capture a step that must wait for the GPU"):
        gpu.capture(optimizer.step)
