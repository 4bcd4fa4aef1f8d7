"""Detects writes to the weights by code other than the optimizer."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from stepwell.formats.dtypes import FLOAT_TYPES, ITEM_BYTES
from stepwell.jobs import namespace
from stepwell.jobs.arrays import SAMPLE_SIZE, Framework, Sample, Samples, computing
from stepwell.jobs.chunks import chunks
from stepwell.types import Array

_SAMPLES = 64
_ROUTINE_CHECK_STEPS = 8  # Sampling before every step would double its cost.


def fingerprint(framework: Framework, array: Array) -> Hashable:
    """Hash an array's bits from their sum and a sample, both computed on the array's device."""
    buffer = framework.describe(array)
    if buffer.address is None or 0 in buffer.shape or buffer.dtype not in FLOAT_TYPES:
        return None
    with computing(framework, array, buffer):
        bits = namespace.reinterpret(framework.real(array), f"int{8 * ITEM_BYTES[buffer.dtype]}")
        stride, found = math.prod(buffer.shape) // _SAMPLES | 1, list[int]()
        for part in map(bits.__getitem__, chunks(bits)):
            found += [int(part.sum()), *part.reshape(-1)[::stride].tolist()]
        return hash(tuple(found))


def _replaced(before: Samples, now: Samples, params: Sequence[Array]) -> set[int]:
    """Return the ``id`` of each weight in which most sampled elements have changed.

    A clamp changes only a few elements, and is as harmless to the state as a step. A tiny weight
    has too few elements to tell, so it counts only if most samples of all weights have changed.
    """
    counts = {}
    for param, old, new in zip(params, before(), now(), strict=False):
        if old and new and old.form == new.form:
            changed = sum(repr(a) != repr(b) for a, b in zip(old.values, new.values, strict=True))
            counts[id(param)] = changed, len(new.values)
    everywhere = 2 * sum(c for c, _ in counts.values()) > sum(n for _, n in counts.values())
    return {key for key, (c, n) in counts.items() if 2 * c > n and (everywhere or n >= SAMPLE_SIZE)}


class Overwrites:
    """Detects whether other code has overwritten a schedule-free recipe's weights.

    The optimizer state would then no longer match the weights. Most writes change a weight's
    version counter. A write through ``.data``, or to a CuPy array, does not, so a few elements of
    each weight are also copied after a step. These samples are compared only in ``eval()``, so that
    a step never waits for a GPU.

    Attributes:
        averages: The fingerprint of the weights after each ``eval()``.
        projections: A loaded checkpoint's projections, by the ``id`` of each parameter. They are
            kept until they are compared with the weights, which may be loaded after the state.
    """

    def __init__(self) -> None:
        self.averages: set[int] = set()
        self.projections: dict[int, float] = {}
        self._params: Sequence[Array] = ()
        self._versions: list[Hashable] | None = None  # After the optimizer's last write.
        self._samples: Samples | None = None  # Also taken after that write.
        self._resampled: dict[int, Samples] = {}  # Newer samples of single weights, by ``id``.
        # True if the training loop writes the weights between steps, for example to clamp them.
        self._loop_writes_weights = True
        # Samples from after one step and before the next, which show such writes if versions do
        # not.
        self._between_steps: tuple[Samples, Samples] | None = None
        self._steps = 0  # Since the last load or switch of modes.

    def note_load(self, projections: dict[int, float]) -> None:
        self.projections, self._versions, self._loop_writes_weights = projections, None, False
        self._samples, self._between_steps, self._steps = None, None, 0

    def note_switch(self, framework: Framework, params: Sequence[Array]) -> None:
        """Record that ``train()`` or ``eval()`` has just written the weights ``params``.

        This also restarts the count of steps, so that the sampling for writes which the training
        loop makes routinely, such as clamping, leaves out the gap before the next step.
        """
        self.note_own_write(framework, params)
        self._steps = 0

    def note_foreign(self, params: Sequence[Array]) -> None:
        """Mark the weights ``params`` as overwritten by code other than the optimizer.

        They then no longer match the schedule-free state, so ``eval()`` can refuse to move them.
        """
        self._params, self._versions, self._samples = params, [self] * len(params), None

    def before_step(self, framework: Framework) -> None:
        if self._versions is not None:
            self._loop_writes_weights = bool(self._changed(framework))
        if self._samples and self._steps % _ROUTINE_CHECK_STEPS == 1:
            self._between_steps = self._expected(), framework.sample(self._params)
        self._steps += 1

    def note_own_write(self, framework: Framework, params: Sequence[Array]) -> None:
        self._params, self._versions = params, list(map(framework.version, params))
        self._samples, self._resampled = framework.sample(params), {}

    def accept(self, framework: Framework, old: Array, new: Array) -> None:
        """Record a weight's present values as the optimizer's own, not a write by other code.

        Call this once the state has been made to match the weight, as by ``reset``. After
        ``replace``, ``new`` is watched in place of ``old``. Otherwise pass the same array twice.
        """
        self._params = [new if param is old else param for param in self._params]
        for i, param in enumerate(self._params):
            if self._versions and param is new:
                self._versions[i] = framework.version(new)
        self.resample(framework, new)

    def resample(self, framework: Framework, param: Array) -> None:
        """Copy a few elements of ``param`` again, as the baseline for detecting others' writes.

        Call this after the optimizer itself changed the weight without raising its version counter,
        as catching up a deferred table does.
        """
        if self._samples:
            self._resampled = self._resampled | {id(param): framework.sample([param])}

    def _expected(self) -> Samples:
        samples, later, keys = self._samples, self._resampled, list(map(id, self._params))

        def read() -> list[Sample | None]:
            pairs = zip(keys, samples() if samples else (), strict=False)
            return [later[key]()[0] if key in later else sample for key, sample in pairs]

        return read

    def written(self, framework: Framework) -> set[int]:
        """Return the ``id`` of each weight that other code wrote after the optimizer last did.

        Routine writes, which the training loop makes between steps, do not count.
        """
        if self._loop_writes_weights:
            return set()
        replaced = _replaced(self._expected(), framework.sample(self._params), self._params)
        if replaced and self._between_steps:
            replaced -= _replaced(*self._between_steps, self._params)
        return replaced | self._changed(framework)

    def _changed(self, framework: Framework) -> set[int]:
        pairs = zip(self._params, self._versions or (), strict=False)
        return {id(param) for param, version in pairs if framework.version(param) != version}

    def excuse(self, framework: Framework) -> Callable[[], None]:
        """Return a function that marks all writes between now and its call as the optimizer's."""
        changed = self._changed(framework)

        def overlook() -> None:
            for i, param in enumerate(self._params):
                if self._versions and id(param) not in changed:
                    self._versions[i] = framework.version(param)

        return overlook

    def export(self, framework: Framework, params: Sequence[Array]) -> dict[str, object] | None:
        """Return what a copy of the optimizer needs to go on detecting overwritten weights.

        That is the fingerprints of the weights after each ``eval()``, a loaded checkpoint's
        unchecked projections (see ``projections.py``), and which weights other code has written.
        Parameters are given by position in ``params``. Returns ``None`` if all three are empty.
        """
        written, keys = self.written(framework), list(enumerate(map(id, params)))
        if not (written or self.projections or self.averages):
            return None
        return {
            "averages": sorted(self.averages),
            "projections": {i: self.projections[key] for i, key in keys if key in self.projections},
            "written": [i for i, key in keys if key in written],
        }

    def restore(self, params: Sequence[Array], exported: Mapping[str, Any]) -> None:
        """Restore what :meth:`export` returned, in a copy of the optimizer."""
        self.averages = set(exported["averages"])
        self.note_load({id(params[i]): x for i, x in exported["projections"].items()})
        self.note_foreign([params[i] for i in exported["written"]])
