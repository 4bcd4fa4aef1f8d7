"""A job's arrays as the array library's own, at the rows that its step visits."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from stepwell.backends.library.evaluation import Evaluation
from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM, Node
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Buffer, Framework, computing
from stepwell.jobs.job import Job
from stepwell.plan.settings import look_up


def computing_on(
    framework: Framework, job: Job, *, grad: bool = False
) -> AbstractContextManager[None]:
    return computing(framework, job.live.arrays[PARAM], job.buffers[PARAM], differentiable=grad)


def is_small(buffer: Buffer) -> bool:
    """Tell whether an op on an array takes little longer than calling it does."""
    return math.prod(buffer.shape) <= 1 << 16


class HostViews:
    """NumPy's views of a job's small arrays, since its ops have the least overhead.

    There are none unless the arrays are plain ones on the host, and the rule makes no call.
    """

    def __init__(self, framework: Framework, job: Job) -> None:
        param, pairs = job.buffers[PARAM], enumerate(zip(job.buffers, job.specs, strict=True))
        small = {k: buffer for k, (buffer, spec) in pairs if spec.level is not Level.ELEMENT}
        plain = param.device == "cpu" and 0 not in param.shape and not job.fallback_reason
        usable = (
            plain
            and not job.setting.plan.calls
            and all(
                b.dtype != "bfloat16" and (job.live.sparse or is_small(b)) for b in small.values()
            )
        )
        self._framework, self._job, self._buffers = framework, job, small if usable else {}
        self._views: dict[int, np.ndarray] = {}

    def now(self) -> Mapping[int, np.ndarray]:
        """Return them by position, wherever the job's arrays have moved to."""
        if not self._buffers:
            return {}
        arrays, host = self._job.live.arrays, self._framework.device(self._job.live.arrays[PARAM])
        for k, buffer in self._buffers.items():
            if (address := host.address(arrays[k])) != buffer.address or k not in self._views:
                self._buffers[k] = moved = buffer._replace(address=address)
                self._views[k] = moved.as_numpy()
        return self._views


class View:
    """``rows`` indexes the parameter's leading axes, and is empty if the step visits them all.

    Args:
        in_numpy: NumPy's views of the job's small arrays, if only those will be used.

    Attributes:
        like: An array with the shape and device of the visited elements.
    """

    def __init__(
        self,
        framework: Framework,
        job: Job,
        rows: tuple[Any, ...] = (),
        in_numpy: Mapping[int, np.ndarray] | None = None,
    ) -> None:
        self._framework, self.job, self.rows, self._in_numpy = framework, job, rows, in_numpy
        shape = job.buffers[PARAM].shape
        shape = (len(rows[0]), *shape[len(rows) :]) if rows else shape
        if in_numpy:
            self.like = np.ndarray(shape, np.uint8, b"0", strides=[0] * len(shape))
        else:
            self.like = param = framework.real(job.live.arrays[PARAM])
            if rows:
                self.like = namespace.broadcast(namespace.convert(0, job.compute, param), shape)

    def _find(self, k: int) -> tuple[Any, Any]:
        """Return an array, with all of the parameter's axes, and the index of its visited part."""
        spec = self.job.specs[k]
        array = (
            self._in_numpy[k] if self._in_numpy else self._framework.real(self.job.live.arrays[k])
        )
        missing = len(self.job.buffers[PARAM].shape) - array.ndim
        if spec.follows_shards and missing and not spec.block:
            array = array[(..., *[None] * missing)]
        return array, self.rows if self.rows and 0 in spec.level.axes else ...

    def get(self, k: int) -> Any:
        array, index = self._find(k)
        return array[index]

    def put(self, k: int, value: Any) -> None:
        array, index = self._find(k)
        value = namespace.convert(value, self.job.buffers[k].dtype, array)
        if self.job.outputs[PARAM] == k:  # The array that was found may be a copy.
            self._framework.assign(self.job.live.arrays[k], index, value)
        else:
            array[index] = value

    def step(self) -> Any:
        job = self.job
        return (
            job.live.step if job.live.count is None else self._framework.scalar(job.live.count) + 1
        )

    def evaluation(
        self, nodes: Sequence[Node], scale: float, load: Callable[[int], Any]
    ) -> Evaluation:
        """Prepare to evaluate some of the job's graph. ``load`` gives an operand that has axes."""
        job, framework = self.job, self._framework

        def read(node: Node) -> Any:
            if node.op == "fact":
                return self.step() if node.detail == "step" else scale
            if node.op == "property":
                return float(job.properties[node.index])
            if node.op == "new":
                return bool(job.live.new >> node.index & 1)
            if node.op == "load":
                return (
                    load(node.index)
                    if node.level.axes
                    else framework.scalar(job.live.arrays[node.index])
                )
            if job.setting.differentiable:
                given = look_up(job.setting.given, job.setting.plan.sources[node.index])
                if isinstance(given, framework.array_type):
                    return framework.scalar(given)
            on_device = job.setting.on_device.get(node.index)
            return job.setting.numbers[node.index] if on_device is None else float(on_device.item())

        evaluation = Evaluation(nodes, read, self.like, job.compute)
        evaluation.whole = job.placement.shape
        return evaluation
