"""Reads and writes a job's arrays with library ops, at the rows that its step visits."""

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
from stepwell.types import Array


def computing_on(
    framework: Framework, job: Job, *, grad: bool = False
) -> AbstractContextManager[None]:
    """Return the context for library ops on a job's arrays. ``grad`` enables autograd."""
    return computing(framework, job.live.arrays[PARAM], job.buffers[PARAM], differentiable=grad)


def is_small(buffer: Buffer) -> bool:
    """Return True if an op on this array costs little more than the overhead of calling it."""
    return math.prod(buffer.shape) <= 1 << 16


class HostViews:
    """NumPy views of a job's small arrays, since NumPy's ops have less overhead than torch's.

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
        """Return the views by operand, remade for any array that has moved."""
        if not self._buffers:
            return {}
        arrays, host = self._job.live.arrays, self._framework.device(self._job.live.arrays[PARAM])
        for k, buffer in self._buffers.items():
            if (address := host.address(arrays[k])) != buffer.address or k not in self._views:
                self._buffers[k] = moved = buffer._replace(address=address)
                self._views[k] = moved.as_numpy()
        return self._views


class View:
    """Gives access to the part of each of a job's arrays that the step visits.

    Args:
        rows: An index into the parameter's leading axes. Empty if the step visits every element.
        in_numpy: NumPy views of the job's small arrays, if no other array will be accessed.

    Attributes:
        like: An array with the shape and device of the visited elements.
    """

    def __init__(
        self,
        framework: Framework,
        job: Job,
        rows: tuple[Array, ...] = (),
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

    def _find(self, k: int) -> tuple[Array, Any]:
        """Return the job's array ``k``, and the index that selects the part that the step visits.

        A slot that lacks some of the parameter's last axes gets them with length 1, to broadcast.
        """
        spec = self.job.specs[k]
        array = (
            self._in_numpy[k] if self._in_numpy else self._framework.real(self.job.live.arrays[k])
        )
        missing = len(self.job.buffers[PARAM].shape) - array.ndim
        if spec.follows_shards and missing and not spec.block:
            array = array[(..., *[None] * missing)]
        return array, self.rows if self.rows and 0 in spec.level.axes else ...

    def get(self, k: int) -> Array:
        """Return the visited part of operand ``k``."""
        array, index = self._find(k)
        return array[index]

    def put(self, k: int, value: Array) -> None:
        """Write the visited part of operand ``k``, cast to its type."""
        array, index = self._find(k)
        value = namespace.convert(value, self.job.buffers[k].dtype, array)
        if self.job.outputs[PARAM] == k:  # For the weights, _find() may return a copy.
            self._framework.assign(self.job.live.arrays[k], index, value)
        else:
            array[index] = value

    def step(self) -> Array:
        """Return the number of this step, from 1. It is an array if the count is on a device."""
        job = self.job
        return (
            job.live.step if job.live.count is None else self._framework.scalar(job.live.count) + 1
        )

    def evaluation(
        self, nodes: Sequence[Node], scale: float, load: Callable[[int], Array]
    ) -> Evaluation:
        """Return an evaluation of the job's graph that reads its leaves from the job.

        ``scale`` is the clipping factor. ``load`` returns the values of an operand that is not a
        scalar.
        """
        job, framework = self.job, self._framework

        def read(node: Node) -> Array:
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
        evaluation.is_owner = not job.placement.is_owned_elsewhere
        return evaluation
