"""A self-test of two small steps, which each GPU must pass before it gets a user's arrays.

The steps use all that any step relies on: uploads, addresses read from tables, float64 scalars, a
sum across warps, whole and ragged tiles, the decision to skip, and a write to the host's memory.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from stepwell.backends.library.evaluation import Evaluation
from stepwell.backends.triton.batch import DeviceBatch
from stepwell.backends.triton.feedback import Feedback
from stepwell.backends.triton.launcher import Launcher, in_brief
from stepwell.backends.triton.table import DENSE_TILE
from stepwell.formats.format import Format
from stepwell.graph.nodes import GRAD, Node
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Device, Framework
from stepwell.jobs.batch import Refused
from stepwell.jobs.job import Job, StepArrays, describe_arrays, operand_specs
from stepwell.jobs.placement import Placement
from stepwell.jobs.skips import Skips
from stepwell.jobs.spans import Spans
from stepwell.plan.options import NORM_EPS
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.adam import adamw
from stepwell.types import Array

_SIZE, _STEP, _LIMIT = DENSE_TILE + 37, 3.0, 20.0
_RTOL, _ATOL = 1e-5, 1e-6  # The tolerance that the foreach fallback promises.


@functools.cache
def failure(framework: Framework, device: Device) -> str | None:
    """Run the self-test once for a device, waiting for it. Returns why it failed, or ``None``."""
    if device.name == "cpu":
        return None
    recipe = adamw(lr=0.5, betas=(0.5, 0.75), eps=0.125, weight_decay=0.25)
    setting = SettingReader(recipe).read({**recipe.hyperparams, "clip_norm": _LIMIT})
    waves = np.arange(1.0, len(setting.plan.program.levels) + 1)[:, None] * np.arange(_SIZE)
    values = (1.5 + np.sin(waves)).astype(np.float32)
    values[GRAD] -= 1.5
    with device.current():
        Launcher(device).refuse_first_step()
        arrays = [namespace.convert(one, "float32", device.empty(1)) for one in values.copy()]
        # Raise any error from earlier work now, so that the kernels are not blamed for it.
        device.wait()
        try:
            skipped = _step_twice(framework, device, setting, arrays)
            found = np.stack([device.read(array) for array in arrays])
        except Refused as refusal:
            return str(refusal)
        except Exception as error:
            # Out of memory is not cached, so the next step tries again.
            if "Memory" in type(error).__name__:
                raise
            return f"a self-test of the kernels failed on {device.name} ({in_brief(error)})"
    expected = _interpret(setting, values)
    expected[GRAD] = math.inf
    if skipped != 1 or not np.allclose(found, expected, _RTOL, _ATOL):
        return f"a self-test of the kernels on {device.name} did not give the interpreter's result"
    return None


def _step_twice(
    framework: Framework, device: Device, setting: Setting, arrays: Sequence[Array]
) -> int:
    """Take a step, and then one with an infinite gradient. Returns how many were skipped."""
    count, shape = len(arrays), (_SIZE,)
    specs, names = operand_specs(setting, shape), ["the self-test"] * count
    job = Job(
        setting,
        StepArrays(list(arrays), step=_STEP),
        describe_arrays(framework, setting.plan.program, arrays, specs, names),
        specs,
        names,
        tuple(range(count)),
        (Format(),) * count,
        Placement(0, shape),
    )
    feedback = Feedback(Skips())
    batch = DeviceBatch(framework, feedback, [job], Spans(), skippable=True)
    for _ in range(2):
        if batch.check():
            batch.start()
            batch.decide([batch.report.array], _LIMIT, True, None, counts=True)
            batch.commit()
        arrays[GRAD][...] = math.inf
    return feedback.skipped_steps()


@np.errstate(all="ignore")
def _interpret(setting: Setting, values: np.ndarray) -> np.ndarray:
    """Return each operand after one step, as the interpreter computes it."""
    program, results = setting.plan.program, values.copy()
    scale = _LIMIT / (math.hypot(*values[GRAD].tolist()) + NORM_EPS)

    def read(node: Node) -> Array:
        if node.op == "fact":
            return _STEP if node.detail == "step" else scale
        return values[node.index] if node.op == "load" else setting.numbers[node.index]

    evaluation = Evaluation(program.nodes, read, values[GRAD], "float32")
    for operand, node in program.stores:
        results[operand] = evaluation.value(node)
    return results
