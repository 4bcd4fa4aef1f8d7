"""Jobs run one by one on the interpreter."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from stepwell.backends.framework import Framework, computing
from stepwell.backends.interpreter import evaluate as interpret
from stepwell.backends.interpreter.storage import Stored
from stepwell.backends.jobs import Job
from stepwell.backends.protocol import Backend, Batch, Spans
from stepwell.formats.dtypes import compute_type
from stepwell.graph.nodes import GRAD, PARAM, Level, Node
from stepwell.plan.program import Program
from stepwell.plan.settings import look_up


class Interpreter(Backend):
    compiled = False

    def bind(self, framework: Framework, jobs: Sequence[Job], spans: Spans | None) -> Batch:
        return InterpretedBatch(framework, jobs)


class InterpretedBatch:
    """The same steps as a compiled batch, in the framework's own ops."""

    backend, atomic = "interpret", False

    def __init__(self, framework: Framework, jobs: Sequence[Job]) -> None:
        self._framework, self._jobs, self._scale = framework, jobs, 1.0
        self.indices: Sequence[int] = [job.index for job in jobs]

    def check(self) -> bool:
        return True

    def set_scale(self, scale: float) -> None:
        self._scale = scale

    def measure(self) -> float:
        total = 0.0
        for job in self._jobs:
            if job.active:
                with self._computing(job):
                    gradient = self._gradient(job)[1]
                    (squares,) = interpret.evaluate(
                        job.program,
                        job.program.sums[:1],
                        self._framework,
                        lambda _: gradient,  # noqa: B023
                        gradient,
                        _compute_type(job),
                    )
                total += float(squares) * job.share.weight
        return total

    def run_pass(self, number: int) -> None:
        for job in self._jobs:
            if job.share.shard_sums and job.active and number < len(job.program.passes) - 1:
                with self._computing(job):
                    self._update(job, {"step": self._step(job), "scale": self._scale}, number)

    def _step(self, job: Job) -> Any:
        return job.step if job.count is None else self._framework.scalar(job.count) + 1

    def commit(self) -> None:
        for job in self._jobs:
            with self._computing(job, differentiable=job.setting.differentiable):
                # An empty shard's scalar slots must keep up with those of the other shards.
                if job.active and (0 not in job.buffers[PARAM].shape or job.program.commit.stores):
                    self._update(job, {"step": self._step(job), "scale": self._scale})
                if not job.active and job.program.idle.stores:
                    self._pass_idly(job)
                if job.count is not None and (job.active or job.counts_idle):
                    job.count += 1

    def _pass_idly(self, job: Job) -> None:
        framework, arrays = self._framework, job.arrays
        read = _reader(framework, job, {}, lambda operand: framework.scalar(arrays[operand]))
        operands, roots = zip(*job.program.idle.stores, strict=True)
        values = interpret.evaluate(job.program, roots, framework, read, arrays[PARAM], "float64")
        for operand, value in zip(operands, values, strict=True):
            arrays[operand][...] = value

    def _computing(self, job: Job, *, differentiable: bool = False) -> AbstractContextManager[None]:
        param, buffer = job.arrays[PARAM], job.buffers[PARAM]
        return computing(self._framework, param, buffer, differentiable=differentiable)

    def _gradient(self, job: Job) -> tuple[Any, Any]:
        """Return an index of the rows that the gradient covers, and their gradient."""
        framework = self._framework
        values = framework.real(job.arrays[GRAD])
        if job.sparse is None:
            return ..., values
        ids, values = framework.merge(
            job.sparse.ids.reshape(-1), framework.convert(values, _compute_type(job), values)
        )
        index = []
        for size in reversed(job.sparse.leading):
            index.append(ids % max(size, 1))
            ids = ids // max(size, 1)
        return tuple(reversed(index)), values

    def _update(self, job: Job, facts: dict[str, Any], early: int | None = None) -> None:
        """Update a job, or only run an ``early`` pass and leave its sums for the other ranks."""
        framework, program, compute = self._framework, job.program, _compute_type(job)
        arrays = [framework.real(array) for array in job.arrays]
        index, gradient = self._gradient(job)
        if job.sweeps:
            dense = framework.zeros(framework.convert(arrays[PARAM], compute, gradient))
            dense[index] = gradient
            index, gradient = ..., dense
        facts["position"], facts["population"] = map(float, job.place)
        stored = Stored(framework, job, arrays, index, gradient)
        row_shape = (*gradient.shape[:1], *[1] * (gradient.ndim - 1))

        def load(operand: int) -> Any:
            if program.levels[operand] is Level.TENSOR:
                return framework.scalar(arrays[operand])
            value = gradient if operand == GRAD else stored.load(operand)
            if job.setting.differentiable:
                value = value * 1  # Autograd may need the value that is about to be overwritten.
            return value.reshape(row_shape) if program.levels[operand] is Level.ROW else value

        read = _reader(framework, job, facts, load)
        exempt = [k for k, one in enumerate(job.formats) if one.method != "nearest"]
        flush = not job.setting.differentiable
        if job.share.shard_sums:
            sums = job.share.shard_sums.on_host()[job.share.start :]
            facts |= {f"sum {i}": float(sums[k]) for k, i in enumerate(program.sums)}
            program = _with_sums_given(program, early)
            if early is not None:
                roots = program.passes[early].sums
                found = interpret.evaluate(program, roots, framework, read, gradient, compute)
                sums[list(map(program.sums.index, roots))] = list(map(float, found))
                return
        results = interpret.update(
            program, framework, read, gradient, compute, flush=flush, exempt=exempt
        )
        for operand, value in results.items():
            if program.levels[operand] is Level.ROW:
                results[operand] = framework.broadcast(value, row_shape).reshape(row_shape[:1])
        stored.store(results, facts["step"])


def _with_sums_given(program: Program, passes: int | None) -> Program:
    """Turn the tensor reductions of the first passes, or of all, into facts."""
    nodes = list(program.nodes)
    for one in program.passes[:passes]:
        for i in one.sums:
            nodes[i] = Node("fact", (), Level.TENSOR, f"sum {i}")
    return dataclasses.replace(program, nodes=tuple(nodes))


def _compute_type(job: Job) -> str:
    return compute_type(job.buffers[PARAM].dtype)


def _reader(
    framework: Framework, job: Job, facts: dict[str, Any], load: Callable[[int], Any]
) -> Callable[[Node], Any]:
    setting = job.setting

    def read(node: Node) -> Any:
        if node.op == "fact":
            return facts[str(node.detail)]
        if node.op == "new":
            return bool(job.new >> node.index & 1)
        if node.op == "load":
            return load(node.index)
        if setting.differentiable:
            given = look_up(setting.given, setting.plan.sources[node.index])
            if isinstance(given, framework.array_type):
                return framework.scalar(given)
        return setting.numbers[node.index]

    return read
