"""Makes a parameter's job from a template, which is laid out and checked once for each ``Kind``.

A model has few kinds of tensor, and a later optimizer usually has the same ones. So templates are
cached with their plans. They hold no arrays.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from stepwell.engine.state import StateBuilder
from stepwell.formats.dtypes import compute_type
from stepwell.formats.format import Format
from stepwell.formats.registry import keys_of
from stepwell.graph.nodes import FIRST_SLOT, GRAD, PARAM
from stepwell.jobs.arrays import Buffer, Framework, Sparse
from stepwell.jobs.job import (
    Job,
    Kind,
    StepArrays,
    check,
    describe_arrays,
    narrow_scratch,
    operand_specs,
)
from stepwell.jobs.placement import Placement
from stepwell.plan import storage
from stepwell.plan.settings import Setting
from stepwell.plan.storage import ArraySpec
from stepwell.types import Array, StateView


class _Names(Sequence[str]):
    """The names of a job's arrays in error messages, which are worded only when needed."""

    def __init__(self, label: str, keys: Sequence[str | None]) -> None:
        self._label, self._keys = label, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, k: Any) -> Any:
        if k == GRAD:
            return f"the gradient of {self._label}"
        return self._label if (key := self._keys[k]) is None else f"state {key!r} of {self._label}"


class _Template(NamedTuple):
    """What the jobs of one kind have in common. Most attributes are those of a ``Job``.

    Attributes:
        keys: For each of a job's arrays, its key in the state, or ``None``.
        scratch: For each of them, its description if it is scratch, or ``None``.
        new: As in ``StepArrays``.
    """

    kind: Kind
    keys: Sequence[Any]
    scratch: Sequence[Buffer | None]
    specs: Sequence[ArraySpec]
    outputs: tuple[int, ...]
    formats: tuple[Format, ...]
    held: Mapping[int, str]
    new: int


def _description(framework: Framework, value: object) -> Buffer | None:
    """Describe a value if it is a usable array. Laying out a template words any error."""
    try:
        return framework.describe(value)
    except (TypeError, ValueError):
        return None


def _lay_out(
    builder: StateBuilder,
    setting: Setting,
    values: Array,
    before: StateView,
    state: StateView,
    narrow_calls: frozenset[str],
) -> _Template:
    """Choose the arrays of a job and their formats, or raise an error if one is unusable."""
    plan, placement = setting.plan, builder.placement
    assert placement is not None
    held, formats = storage.arrange_state(setting, builder.described.dtype, state)
    specs = dict(enumerate(operand_specs(setting, placement.shape)))
    specs |= {k: builder.spec(setting, key) for k, key in held.items()}
    keys, required = list(map(held.get, specs)), list(specs.values())
    arrays = [builder.param, values, *(key and state.get(key) for key in keys[FIRST_SLOT:])]
    narrow = narrow_scratch(plan, narrow_calls) if narrow_calls else ()
    names = _Names(builder.label, keys)
    buffers = describe_arrays(builder.framework, plan.program, arrays, required, names, narrow)
    scratch = [x if k >= FIRST_SLOT and k not in held else None for k, x in enumerate(buffers)]
    slots = enumerate(plan.slots, FIRST_SLOT)
    new = sum(1 << k for k, name in slots if before.get(keys_of(before, name)[0]) is None)
    return _Template(
        Kind(), keys, scratch, required, tuple(range(len(formats))), formats, held, new
    )


def _where(placement: Placement) -> Hashable:
    """Return the part of a placement that a kind depends on. It has no process group."""
    return placement[1:4], bool(placement.cuts), placement.route and placement.route.ends_here


def make_job(
    builder: StateBuilder, setting: Setting, grad: Array, before: StateView, state: StateView
) -> Job:
    """Return a parameter's validated job, without a step count or its position in the step.

    ``builder`` has the parameter. ``before`` is the state that its optimizer has, and ``state`` is
    that with the changes that this step makes.
    """
    framework, param, placement = builder.framework, builder.described, builder.placement
    assert placement is not None
    plan, sparse = setting.plan, grad if type(grad) is Sparse else None
    values, narrow_calls = sparse.values if sparse else grad, frozenset[str]()
    if plan.calls and compute_type(param.dtype) == "float32" and not setting.differentiable:
        narrow_calls = framework.narrow_calls(builder.param, placement.route)
    gradient, known = _description(framework, values), storage.specs_of(plan, len(param.shape))
    slots = {
        k: _description(framework, x) for k, x in state.items() if k in known and x is not None
    }
    key = (
        *(framework, setting.lazy, setting.differentiable, narrow_calls, _where(placement)),
        *(storage.storage_key(setting, param.dtype), param.form, gradient and gradient.form),
        *[(k, x and x.form, before.get(k) is None) for k, x in slots.items()],
        *[k for k, x in before.items() if x is not None and k not in slots],
    )
    # A sparse gradient has another length in every step, so its template would never be used again.
    if is_new := (template := None if sparse else plan.cache.get(key)) is None:
        template = _lay_out(builder, setting, values, before, state, narrow_calls)
    kind, keys, scratch, specs, outputs, formats, held, new = template
    arrays = [*map(state.get, keys)]
    buffers: list[Any] = [*map(slots.get, keys, scratch)]
    arrays[PARAM], arrays[GRAD], buffers[PARAM], buffers[GRAD] = (
        builder.param,
        values,
        param,
        gradient,
    )
    live, names = StepArrays(arrays, sparse, new=new), _Names(builder.label, keys)
    job = Job(
        setting,
        live,
        buffers,
        specs,
        names,
        outputs,
        formats,
        placement,
        held=held,
        narrow_calls=narrow_calls,
        kind=kind,
    )
    if is_new:
        check(job)
    if is_new and not sparse:
        plan.remember(key, template)
    return job
