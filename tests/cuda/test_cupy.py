"""CuPy arrays. Each test runs on a simulated GPU, and on a real one if there is one."""

import numpy as np
import pytest

import stepwell as sw
from stepwell import dialects, ops
from stepwell.backends.triton import keys
from tests.cuda.rigs import SimulatedCuPy, interpreted
from tests.engine.strategies import BUILT_IN
from tests.helpers import assert_ran_on, planned_steps, skips_steps

pytestmark = pytest.mark.slow
SHAPES = [(6, 8), (2100,), (3,)]


class Twins:
    """An optimizer on some devices, where ``None`` is the host, beside the reference."""

    def __init__(self, rig, recipe, devices=(0, 0, 0), **options):
        self.cupy, self.devices, self.rng = rig.cupy, devices, np.random.default_rng(0)
        if max(d or 0 for d in devices) >= self.cupy.cuda.runtime.getDeviceCount():
            pytest.skip("needs two GPUs")
        self.plain = list(map(self.normal, SHAPES))
        self.params = list(map(self.put, self.plain, devices))
        self.ours = sw.Optimizer(self.params, recipe, **options)
        self.reference = sw.Optimizer(self.plain, recipe, **{**options, "backend": "interpret"})

    def normal(self, shape):
        """Draw eighths, whose squares a GPU's float32 tiles sum exactly."""
        return np.round(8 * self.rng.normal(size=shape)).astype(np.float32) / 8

    def put(self, array, device=0):
        if device is None:
            return array.copy()
        with self.cupy.cuda.Device(device):
            return self.cupy.asarray(array)

    def grads(self, ids=None, absent=()):
        """Make gradients for both. With ``ids``, the first is sparse."""
        plain = list(map(self.normal, SHAPES if ids is None else [(len(ids), 8), *SHAPES[1:]]))
        ours = list(map(self.put, plain, self.devices))
        if ids is not None:
            ours[0] = sw.Rows(self.put(np.int32(ids), self.devices[0]), ours[0])
            plain[0] = sw.Rows(ids, plain[0])
        return ([None if i in absent else g for i, g in enumerate(x)] for x in (ours, plain))

    def run(self, backends=("cuda",), **kwargs):
        ours, plain = self.grads(**kwargs)
        self.ours.step(ours)
        self.reference.step(plain)
        assert sw.explain(self.ours).backends == set(backends)
        self.check()

    def check(self):
        for i, expected in enumerate(self.plain):
            assert_close(self.params[i], expected)
            assert self.ours.state[i].keys() == self.reference.state[i].keys()
            for name, slot in self.reference.state[i].items():
                assert_close(self.ours.state[i][name], slot)


def assert_close(actual, expected):
    actual = actual.get() if hasattr(actual, "get") else actual
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "recipe",
    [BUILT_IN[1], BUILT_IN[4], sw.rowwise_adagrad(), dialects.chainer.Adam()],
    ids=lambda recipe: recipe.name,
)
def test_updates_in_place(cupy_gpu, recipe):
    twins = Twins(cupy_gpu, recipe, lazy=True)
    for kwargs in ({}, {}, {"absent": [1]}, {"ids": [5, 0, 5]}, {"ids": [2]}, {"absent": [0]}):
        twins.run(**kwargs)
    slots = [slot for name, slot in twins.ours.state[0].items() if name != "step"]
    assert {type(slot) for slot in slots} == {cupy_gpu.cupy.ndarray}


def test_a_step_is_repeated_until_an_array_changes(cupy_gpu):
    twins = Twins(cupy_gpu, sw.adam(lr=0.1))
    twins.run()
    twins.run()
    twins.run(absent=[0])
    assert planned_steps(twins.ours) == 1
    for optimizer in (twins.ours, twins.reference):
        optimizer.state[1]["exp_avg"] = np.ones(2100, np.float32)
        optimizer.state[2]["step"] = 7
    twins.run()
    grads, _ = twins.grads()
    with pytest.raises(ValueError, match=r"has shape \(2100,\), expected \(3,\)"):
        twins.ours.step([*grads[:2], grads[1]])
    with pytest.raises(ValueError, match="gradient of parameter 2 is on cpu, expected cuda:0"):
        twins.ours.step([*grads[:2], np.ones(3, np.float32)])
    with pytest.raises(TypeError, match="must be a list or a dict"):
        twins.ours.step(grads[2])
    twins.check()


def test_a_step_is_ordered_with_the_current_stream_and_never_waits(cupy_gpu):
    twins = Twins(cupy_gpu, sw.adam(lr=0.5), clip_norm=1.0, skip_nonfinite=True, lazy=True)
    twins.ours.hyperparams["lr"] = lr = twins.put(np.array(0.5))
    assert twins.ours.hyperparams["lr"] is lr
    with cupy_gpu.side_stream():
        twins.run(ids=[1, 1])
        ours, plain = twins.grads(ids=[3, 1])
        lr += 0.25  # The first use of an op compiles it.
        with cupy_gpu.never_waiting():
            lr += 0.25
            twins.ours.step(ours)
    twins.reference.hyperparams["lr"] = 1.0
    twins.reference.step(plain)
    twins.check()
    assert twins.ours.grad_norm == pytest.approx(twins.reference.grad_norm, rel=1e-13)


def test_graph_replay(cupy_gpu):
    twins = Twins(cupy_gpu, sw.adam(lr=0.1), clip_norm=1.0)
    twins.run()
    ours, plain = twins.grads()
    replay = cupy_gpu.capture(lambda: twins.ours.step(ours))
    for _ in range(3):
        replay()
        twins.reference.step(plain)
    twins.check()


@pytest.mark.parametrize("devices", [(0, 1, 0), (1, 1, 1), (0, None, 1), (None, 0, 0)], ids=str)
@skips_steps
def test_devices_reach_one_verdict(cupy_gpu, devices):
    twins = Twins(cupy_gpu, BUILT_IN[1], devices, clip_norm=1.0, skip_nonfinite=True, lazy=True)
    backends = {"cpu" if device is None else "cuda" for device in devices}
    twins.ours.hyperparams["lr"] = twins.put(np.array(0.1))
    ours, _ = twins.grads()
    twins.ours.step([*ours[:2], twins.put(np.float32([0, np.nan, 0]), devices[2])])
    assert np.isnan(twins.ours.grad_norm)
    assert not any(twins.ours.state_dict()["state"].values())
    for _ in range(2):
        twins.run(backends, ids=[1, 5, 1])
        assert twins.ours.grad_norm == pytest.approx(twins.reference.grad_norm, rel=1e-13)

    def step_badly():
        twins.ours.step(next(twins.grads(ids=[6])))
        twins.check()
        twins.ours.step(ours)

    with pytest.raises(IndexError, match="parameter 0 lists row 6"):
        step_badly()
    twins.check()


def test_a_fault_that_two_devices_find_raises_one_error(cupy_gpu):
    twins = Twins(cupy_gpu, sw.sgd(lr=0.5), (0, 1, 0))
    ours, _ = twins.grads()
    twins.ours.hyperparams["lr"] = twins.put(np.array(-1.0))
    twins.ours.step(ours)
    twins.ours.hyperparams["lr"] = twins.put(np.array(0.5))
    with pytest.raises(ValueError, match=r"lr must be.*earlier step"):
        twins.ours.step(ours)
    twins.run()


@interpreted
def test_amd_gpus_get_the_kernels_on_any_stream(monkeypatch):
    rig = SimulatedCuPy(monkeypatch)
    rig.cupy.cuda.runtime.is_hip = True
    with rig.side_stream():
        Twins(rig, sw.sgd(lr=0.5)).run()


def test_what_the_host_can_see_is_refused_at_once(cupy_gpu):
    twins = Twins(cupy_gpu, sw.adam(), lazy=True)
    twins.run(ids=[0])
    ours, plain = twins.grads(ids=[1])
    with pytest.raises(ValueError, match="gradient of parameter 0 is on cpu"):
        twins.ours.step([sw.Rows(ours[0].ids, plain[0].values), *ours[1:]])
    with pytest.raises(TypeError, match="float32, not integers"):
        twins.ours.step([sw.Rows(twins.put(np.float32([1])), ours[0].values), *ours[1:]])
    with pytest.raises(RuntimeError, match="cannot capture a step with sparse CuPy gradients"):
        cupy_gpu.capture(lambda: twins.ours.step(ours))
    for name, value in (("lr", [0.1, 0.2]), ("betas", 0.5)):
        with pytest.raises(ValueError, match=f"{name} must"):
            twins.ours.hyperparams[name] = twins.put(np.array(value))
    twins.check()


@skips_steps
def test_a_slot_that_is_set_after_a_skipped_first_step_is_not_new(cupy_gpu):
    twins = Twins(cupy_gpu, BUILT_IN[1], skip_nonfinite=True)
    ours, _ = twins.grads()
    twins.ours.step([*ours[:2], twins.put(np.float32([0, np.inf, 0]))])
    for optimizer in (twins.ours, twins.reference):
        optimizer.state[0]["momentum_buffer"] = 2.0
    twins.run()


def test_a_saved_run_resumes(cupy_gpu, tmp_path):
    twins = Twins(cupy_gpu, sw.adam(lr=0.5))
    twins.ours.hyperparams["lr"] = twins.put(np.array(0.5))
    twins.run()
    twins.ours.save(tmp_path / "state")
    twins.reference.load(tmp_path / "state")
    twins.ours.load_state_dict(twins.reference.state_dict())
    twins.run()
    twins.reference.load_state_dict(twins.ours.state_dict())
    twins.ours.load_state_dict(twins.ours.state_dict())
    twins.run()


def test_operators(cupy_gpu):
    cupy, rng = cupy_gpu.cupy, np.random.default_rng(0)
    param, grad, moment = rng.random((3, 6, 8), np.float32)
    w, g, h = map(cupy.asarray, (param, grad, moment))
    for actual, expected in zip(
        ops.adagrad(w, g, h, cupy.asarray(np.float32(0.5))),
        ops.adagrad(param, grad, moment, 0.5),
        strict=True,
    ):
        assert_close(actual, expected)
    ids = [0, 2, 2, 5, 0, 0]
    ops.adagrad(w, sw.Rows(ids, g), h, 0.5, out=(w, h))
    ops.adagrad(param, sw.Rows(ids, grad), moment, 0.5, out=(param, moment))
    ops.adagrad(w, sw.Rows([*ids[1:], 6], g), h, 0.5, out=(w, h))
    assert_close(w, param)
    with pytest.raises(IndexError, match=r"grad lists row 6.*earlier step"):
        ops.adagrad(w, g, h, 0.5)
    ours, theirs = {}, {}
    for step in (1, 2):
        w, ours = ops.apply(BUILT_IN[1], w, g, ours, step=step)
        param, theirs = ops.apply(BUILT_IN[1], param, grad, theirs, step=step)
    assert_close(w, param)


def test_without_triton_the_interpreter_takes_over_with_one_warning(cupy_gpu, monkeypatch):
    monkeypatch.setattr(keys, "missing", lambda device: "Triton cannot be imported")
    twins = Twins(cupy_gpu, sw.rowwise_adagrad(0.5), clip_norm=1.0)
    twins.ours.hyperparams["lr"] = twins.put(np.array(0.5))
    with pytest.warns(UserWarning, match="slow interpreter: Triton cannot") as caught:
        twins.run(["interpret"])
    assert len([w for w in caught if "stepwell" in str(w.message)]) == 1
    twins.run(["interpret"], ids=[4, 0, 4])
    with pytest.raises(IndexError, match="lists row 6"):
        twins.run(ids=[6])


def test_the_cpu_kernels_refuse_device_memory(cupy_gpu):
    with pytest.raises(ValueError, match=r"backend='cpu' cannot update .*: it is on cuda:0"):
        Twins(cupy_gpu, sw.sgd(), backend="cpu").run()


@interpreted
def test_a_fault_is_reported_once_a_lagging_device_has_reached_it(monkeypatch):
    rig = SimulatedCuPy(monkeypatch)
    twins, lr = Twins(rig, sw.sgd(lr=0.5)), rig.cupy.asarray(-1.0)
    twins.run()
    ours, plain = twins.grads()
    twins.ours.hyperparams["lr"] = good = rig.cupy.asarray(0.5)
    twins.ours.step(ours)
    with rig.machine.setting(backlog=[]):
        with rig.never_waiting():
            for twins.ours.hyperparams["lr"] in (lr, good):
                twins.ours.step(ours)
        rig.machine.wait()
    with pytest.raises(ValueError, match="lr must be"):
        twins.ours.step(ours)
    assert_ran_on(twins.ours, "cuda")
    twins.reference.step(plain)
    twins.reference.step(plain)
    twins.check()


@pytest.mark.parametrize("backend", [None, "interpret"])
@skips_steps
def test_state_goes_to_8_bits_after_a_skipped_first_step(cupy_gpu, backend):
    recipe = sw.sgd(lr=0.1, momentum=0.9, dampening=0.5)
    twins = Twins(cupy_gpu, recipe, skip_nonfinite=True, ema_decay=0.5, backend=backend)
    ours, _ = twins.grads()
    twins.ours.step([ours[0] * np.inf, *ours[1:]])
    for optimizer in (twins.ours, twins.reference):
        optimizer.hyperparams["state_dtype"] = "int8"
    for _ in range(2):
        twins.run([backend or "cuda"])
    assert "momentum_buffer:codes" in list(twins.ours.state[1])


# Muon's bfloat16 products magnify the order in which a library adds up their terms.
@pytest.mark.parametrize(
    ("recipe", "error"),
    [(sw.muon(lr=0.1, momentum=0.75), 2**-7), (sw.adafactor(lr=0.1), 1e-5)],
    ids=["muon", "adafactor"],
)
def test_rules_with_axes_agree_with_numpy(cupy_gpu, recipe, error):
    cupy, rng = cupy_gpu.cupy, np.random.default_rng(0)
    starts, *grads = (
        [rng.normal(size=x).astype(np.float32) for x in [(9, 5), (6, 20), (9, 5)]] for _ in range(3)
    )
    there, here = list(map(cupy.asarray, starts)), [start.copy() for start in starts]
    ours, reference = sw.Optimizer(there, recipe), sw.Optimizer(here, recipe)
    for step in grads:
        ours.step(list(map(cupy.asarray, step)))
        reference.step(step)
    assert_ran_on(ours, "cuda")
    for start, found, expected in zip(starts, there, here, strict=True):
        assert np.linalg.norm(found.get() - expected) <= error * np.linalg.norm(expected - start)
