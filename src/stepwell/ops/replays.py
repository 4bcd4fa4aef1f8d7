"""Per-thread caches that let an operator skip planning and binding when a call repeats."""

import threading
from collections.abc import Hashable
from operator import is_
from typing import NamedTuple, TypeVar

from stepwell.engine.overlap import same_view
from stepwell.engine.phases import BoundSchedule
from stepwell.engine.slow_paths import SlowPathWarnings
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Compiled
from stepwell.jobs.job import Job
from stepwell.ops.shortcuts import Shortcut
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.recipe import Recipe
from stepwell.types import GroupView

_MOST_KEPT = 256
T = TypeVar("T")


class _Read(NamedTuple):
    recipe: Recipe
    values: tuple[object, ...]  # Only the values: for one recipe, their names are always the same.
    setting: Setting


class _Kept(threading.local):
    """One thread's caches of earlier operator calls."""

    def __init__(self) -> None:
        self.readers: dict[Hashable, SettingReader] = {}
        # What each reader last read, if all the values were immutable.
        self.last: dict[Hashable, _Read] = {}
        # Bound schedules, by likeness(). They hold no arrays.
        self.bound: dict[Hashable, BoundSchedule] = {}
        # The slots that ``apply`` must write, by plan and by the state's keys.
        self.stored: dict[Hashable, tuple[str, ...]] = {}
        self.shortcuts: dict[Hashable, list[Shortcut]] = {}


KEPT = _Kept()


def read(recipe: Recipe, changes: GroupView) -> Setting:
    """Return the ``Setting`` for an operator call: the recipe, with ``changes`` to its values.

    ``changes`` maps names of hyperparameters and options to this call's values. The result is
    cached and updated in place, so it is valid only until this thread calls ``read`` again.
    """
    last = KEPT.last.pop(key := (recipe.rule, recipe.name), None)
    if last and last.recipe is recipe and all(map(is_, changes.values(), last.values)):
        KEPT.last[key] = last
        return last.setting
    values = {**recipe.hyperparams, **changes}
    if not recipe.rule.is_built_in:  # A user's rule may read a global, so every call traces it.
        return SettingReader(recipe).read(values)
    if key not in KEPT.readers:
        KEPT.readers[key] = SettingReader(recipe)
    setting = KEPT.readers[key].read(values)
    if KEPT.readers[key].settled:
        KEPT.last[key] = _Read(recipe, (*changes.values(),), setting)
    return setting


def likeness(framework: Framework, job: Job) -> Hashable | None:
    """Return a cache key that is equal for operator calls whose jobs can reuse one prepared kernel.

    The key holds the plan, the rounding formats, and each array's dtype, shape and strides, but no
    addresses. Returns ``None`` if the call must not be cached: an output may overlap another array,
    an array is on a GPU or cannot be read by a kernel, or the rule uses ``sw.call`` or a total.
    """
    buffers, written, setting = job.buffers, job.written, job.setting
    in_stages = job.program.cuts or job.program.totals
    if in_stages or setting.on_device or any(b.fallback_reason or b.on_gpu for b in buffers):
        return None
    spans = [[(b.address or 0) + offset for offset in b.extent] for b in buffers]
    # An operator with no parameter (rmsprop) passes the gradient in the parameter's place.
    is_update = job.names[PARAM] == job.names[GRAD] and same_view(buffers[PARAM], buffers[GRAD])
    for k in written:
        for other, (low, high) in enumerate(spans):
            meets = other != k and low < spans[k][1] and spans[k][0] < high
            if meets and not (is_update and {k, other} == {PARAM, GRAD}):
                return None
    forms: list[Hashable] = [(b.dtype, b.shape, b.strides, b.writable) for b in buffers]
    if job.live.sparse:
        forms[GRAD] = framework.locate(job.live.sparse)[2]
    return id(framework), setting.plan, setting.lazy, job.formats, job.outputs, *forms


def replay(key: Hashable, job: Job) -> BoundSchedule | None:
    """Run an operator's job with the kernel and phases that an earlier, similar call prepared.

    ``key`` is the job's :func:`likeness`. The ``BoundSchedule`` cached under it is removed from the
    cache and returned, for the caller to put back. Returns ``None``, having run nothing, if there
    is no such schedule or it does not fit the job.
    """
    if (bound := KEPT.bound.pop(key, None)) is None:
        return None
    SlowPathWarnings().check(job)
    (batch,) = bound.batches
    assert isinstance(batch, Compiled)
    return (
        bound if batch.reuse(job) and bound.run([job.live.arrays[k] for k in job.written]) else None
    )


def keep(kept: dict[Hashable, T], key: Hashable, value: T) -> None:
    """Add an entry to a cache, and drop its oldest entry if it is full."""
    if len(kept) >= _MOST_KEPT:
        del kept[next(iter(kept))]
    kept[key] = value
