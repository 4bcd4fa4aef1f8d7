"""Putting other weights in an array optimizer's parameters, to evaluate them."""

from collections.abc import Callable, Collection, Mapping

from stepwell.arrays.cuarrays import framework_of
from stepwell.arrays.entries import Entry
from stepwell.engine.engine import Engine
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.averaging import Averaged, Weight
from stepwell.lifecycle.modes import MODE, Switched, is_evaluating, switch
from stepwell.lifecycle.projections import in_other_mode
from stepwell.plan.average import AVERAGE
from stepwell.plan.options import BackendName
from stepwell.plan.settings import Setting


class AveragedArrays(Averaged):
    def __init__(
        self, access: Access, entries: Collection[Entry], read: Callable[[], list[Setting]]
    ) -> None:
        super().__init__(access, framework_of(entry.param for entry in entries), read)
        self._entries = entries

    def weights(self) -> list[Weight]:
        return [Weight(e.label, e.param, e.state) for e in self._entries if AVERAGE in e.state]


def set_mode(
    access: Access, entries: Mapping[Entry, Setting], backend: BackendName | None, *, training: bool
) -> None:
    """Put all the entries that have a schedule-free recipe in one mode."""
    params = [entry.param for entry in entries]
    framework = framework_of(params)
    engine = Engine(framework, backend, counted=False, allow_overlap=True)
    switch(engine.step, framework, access.overwrites, _members(entries), training=training)
    access.overwrites.note_switch(framework, params)
    for entry in entries:
        _note_mode(entry, training)


def follow_weights(access: Access, entries: Mapping[Entry, Setting]) -> None:
    """After a load, take on the mode that the weights were saved in."""
    framework = framework_of(entry.param for entry in entries)
    if in_other_mode(framework, access.overwrites, _members(entries)):
        for entry, setting in entries.items():
            _note_mode(entry, is_evaluating(setting))


def _members(entries: Mapping[Entry, Setting]) -> list[Switched]:
    return [Switched(e.label, e.param, e.state, setting) for e, setting in entries.items()]


def _note_mode(entry: Entry, training: bool) -> None:
    entry.overrides.pop(MODE, None)
    entry.inherited[MODE] = training
