"""Noticing that someone other than the optimizer has written the weights."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from stepwell.formats.dtypes import FLOAT_TYPES, ITEM_BYTES
from stepwell.jobs import namespace
from stepwell.jobs.arrays import SAMPLE_SIZE, Framework, Sample, Samples, computing
from stepwell.jobs.chunks import chunks

_SAMPLES = 64
_ROUTINE_CHECK_STEPS = 8  # Sampling before every step would double its cost.


def fingerprint(framework: Framework, array: Any) -> Hashable:
    """Condense an array's bits, on its own device: their sum, and a sample of them."""
    buffer = framework.describe(array)
    if buffer.address is None or 0 in buffer.shape or buffer.dtype not in FLOAT_TYPES:
        return None
    with computing(framework, array, buffer):
        bits = namespace.reinterpret(framework.real(array), f"int{8 * ITEM_BYTES[buffer.dtype]}")
        stride, found = math.prod(buffer.shape) // _SAMPLES | 1, list[int]()
        for part in map(bits.__getitem__, chunks(bits)):
            found += [int(part.sum()), *part.reshape(-1)[::stride].tolist()]
        return hash(tuple(found))


def _replaced(before: Samples, now: Samples, params: Sequence[Any]) -> set[int]:
    """Find the ``id`` of each weight that has other values in most of its sampled elements.

    A clamp changes only a few, and leaves the weights as close to their state as a step does. A
    tiny weight has too few elements to tell, so it counts only if most of all samples changed.
    """
    counts = {}
    for param, old, new in zip(params, before(), now(), strict=False):
        if old and new and old.form == new.form:
            changed = sum(repr(a) != repr(b) for a, b in zip(old.values, new.values, strict=True))
            counts[id(param)] = changed, len(new.values)
    everywhere = 2 * sum(c for c, _ in counts.values()) > sum(n for _, n in counts.values())
    return {key for key, (c, n) in counts.items() if 2 * c > n and (everywhere or n >= SAMPLE_SIZE)}


class Overwrites:
    """Tells a schedule-free recipe whether its weights are still those that its state belongs to.

    Most writes change a weight's version. One through ``.data``, or to a CuPy array, does not, so
    some elements of each weight are also copied after a step. They are compared only in ``eval()``,
    so that a step never waits for a GPU.

    Attributes:
        averages: The fingerprint of the weights after each ``eval()``.
        projections: Those of a loaded checkpoint, by the ``id`` of each parameter, until the
            weights have been compared with them. The weights may be loaded after the state.
    """

    def __init__(self) -> None:
        self.averages: set[int] = set()
        self.projections: dict[int, float] = {}
        self._params: Sequence[Any] = ()
        self._versions: list[Hashable] | None = None  # After the optimizer's last write.
        self._samples: Samples | None = None  # Likewise.
        self._resampled: dict[int, Samples] = {}  # Later ones of single weights, by their ``id``.
        self._routine = True  # Whether the loop itself writes them, as one that clamps does.
        self._between_steps: tuple[Samples, Samples] | None = None  # These tell that too.
        self._steps = 0  # Since the last load or switch of modes.

    def note_load(self, projections: dict[int, float]) -> None:
        self.projections, self._versions, self._routine = projections, None, False
        self._samples, self._between_steps, self._steps = None, None, 0

    def note_switch(self, framework: Framework, params: Sequence[Any]) -> None:
        """Take note of ``train()`` or ``eval()``. What the loop does next shows no habit."""
        self.note_own_write(framework, params)
        self._steps = 0

    def note_foreign(self, params: Sequence[Any]) -> None:
        """Take all of these weights to have been written by someone else."""
        self._params, self._versions, self._samples = params, [self] * len(params), None

    def before_step(self, framework: Framework) -> None:
        if self._versions is not None:
            self._routine = bool(self._changed(framework))
        if self._samples and self._steps % _ROUTINE_CHECK_STEPS == 1:
            self._between_steps = self._expected(), framework.sample(self._params)
        self._steps += 1

    def note_own_write(self, framework: Framework, params: Sequence[Any]) -> None:
        self._params, self._versions = params, list(map(framework.version, params))
        self._samples, self._resampled = framework.sample(params), {}

    def accept(self, framework: Framework, old: Any, new: Any) -> None:
        """Take a weight's state to belong to the values that it, or its replacement, now has."""
        self._params = [new if param is old else param for param in self._params]
        for i, param in enumerate(self._params):
            if self._versions and param is new:
                self._versions[i] = framework.version(new)
        self.resample(framework, new)

    def resample(self, framework: Framework, param: Any) -> None:
        """Expect a weight's present values, after a write that changed no version."""
        if self._samples:
            self._resampled = self._resampled | {id(param): framework.sample([param])}

    def _expected(self) -> Samples:
        samples, later, keys = self._samples, self._resampled, list(map(id, self._params))

        def read() -> list[Sample | None]:
            pairs = zip(keys, samples() if samples else (), strict=False)
            return [later[key]()[0] if key in later else sample for key, sample in pairs]

        return read

    def written(self, framework: Framework) -> set[int]:
        """Find the ``id`` of each weight that someone else has written since, and not by habit."""
        if self._routine:
            return set()
        replaced = _replaced(self._expected(), framework.sample(self._params), self._params)
        if replaced and self._between_steps:
            replaced -= _replaced(*self._between_steps, self._params)
        return replaced | self._changed(framework)

    def _changed(self, framework: Framework) -> set[int]:
        pairs = zip(self._params, self._versions or (), strict=False)
        return {id(param) for param, version in pairs if framework.version(param) != version}

    def excuse(self, framework: Framework) -> Callable[[], None]:
        """Return a function that overlooks the writes from now until it is called."""
        changed = self._changed(framework)

        def overlook() -> None:
            for i, param in enumerate(self._params):
                if self._versions and id(param) not in changed:
                    self._versions[i] = framework.version(param)

        return overlook

    def export(self, framework: Framework, params: Sequence[Any]) -> dict[str, Any] | None:
        """Return what a copy of the optimizer must know, by the position of each parameter."""
        written, keys = self.written(framework), list(enumerate(map(id, params)))
        if not (written or self.projections or self.averages):
            return None
        return {
            "averages": sorted(self.averages),
            "projections": {i: self.projections[key] for i, key in keys if key in self.projections},
            "written": [i for i, key in keys if key in written],
        }

    def restore(self, params: Sequence[Any], exported: Mapping[str, Any] | None) -> None:
        """Take on what :meth:`export` gave, in the copy."""
        if exported:
            self.averages = set(exported["averages"])
            self.note_load({id(params[i]): x for i, x in exported["projections"].items()})
            self.note_foreign([params[i] for i in exported["written"]])
