"""Swapping the weights' average in for evaluation, all or nothing."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ContextDecorator
from typing import Any, NamedTuple

from stepwell.engine.interrupts import HeldSignals
from stepwell.formats.dtypes import compute_type
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Framework, computing
from stepwell.jobs.chunks import chunks
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.overwrites import fingerprint
from stepwell.lifecycle.writes import Write, write_all
from stepwell.plan.average import AVERAGE, CLOCK, VISITS, caught_up
from stepwell.plan.settings import Setting


def current_average(framework: Framework, param: Any, state: Mapping[str, Any]) -> Any:
    """Return a parameter's average as of the last step: the slot itself, unless it has lagged."""
    average, buffer = state[AVERAGE], framework.describe(param)
    if state.get(CLOCK) is None or buffer.device == "meta":
        return average
    with computing(framework, param, buffer):
        weight, old = framework.real(param), framework.real(average)
        lag = namespace.convert(state[CLOCK], "float64", weight).reshape(1)
        for visit in (state[name] for name in VISITS if name in state):
            lag = lag - namespace.convert(visit, "float64", weight)
        if not float(namespace.apply("abs", lag).sum()):
            return average
        dtype = compute_type(buffer.dtype)
        lag = lag.reshape((len(lag), *[1] * weight.ndim)[: weight.ndim])
        share = namespace.convert(namespace.apply("exp", lag), dtype, weight)
        old, weight = (namespace.convert(x, dtype, weight) for x in (old, weight))
        current = namespace.copy(average)
        framework.real(current)[...] = caught_up(old, weight, share, namespace.apply)
        return current


class Weight(NamedTuple):
    """A parameter that a swap may change. One that another process steps has no state here."""

    label: str
    param: Any
    state: Mapping[str, Any] | None


class _Trained(NamedTuple):
    """A copy of a weight's rows. Those that it leaves out equal their averages."""

    weight: Weight
    rows: Any
    values: Any


def _moved_rows(weight: Any, average: Any) -> Any:
    """Find the rows that differ from their averages, or ``...`` if most do."""
    xp, differs = namespace.of(weight), namespace.empty((len(weight),), "bool", weight)
    for rows in chunks(weight):
        part = weight[rows] != average[rows]
        differs[rows] = xp.any(part.reshape(len(part), -1), axis=1)
    (moved,) = xp.nonzero(differs)
    return moved if 2 * len(moved) < len(weight) else ...


class Averaged(ContextDecorator):
    """What ``averaged()`` returns. A front end overrides the methods that have no underscore."""

    def __init__(
        self, access: Access, framework: Framework, read: Callable[[], Iterable[Setting]]
    ) -> None:
        self._access, self._framework, self._read_settings = access, framework, read
        self._trained: list[_Trained] | None = None  # Set while this block has them.
        self._expected: list[Hashable] = []
        self._last_resort: Iterator[None] | None = None
        # Holding signals from inside __exit__ would be too late for one that lands as it begins.
        self._signals = HeldSignals((Averaged.__enter__.__code__, Averaged.__exit__.__code__))

    def weights(self) -> Sequence[Weight]:
        """List the parameters that the swap changes, directly or through :meth:`publish`."""
        raise NotImplementedError

    def part(self, array: Any) -> Any:
        """Return this process's part of a parameter or a slot."""
        return array

    def discard_copies(self) -> None:
        """Have the model drop any copy that it keeps of the weights, which are about to change."""

    def publish(self) -> None:
        """Give the averages to the other processes."""

    def __enter__(self) -> None:
        try:
            self._signals.start()
            with self._access.lock:
                self._swap_in()
            self._signals.deliver()
        except BaseException:
            self._leave()
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        written = self._leave()
        if written and error_type is None:
            raise RuntimeError(
                f"{written} was written inside `with optimizer.averaged():`. The trained weights "
                "are back in place of what was written; load or change weights outside the block"
            )

    def _leave_when_dropped(self) -> Iterator[None]:
        """Ctrl-C may land in what wraps the block, such as an ``ExitStack``, and drop it."""
        try:
            yield
        finally:
            if self._trained is not None:
                self._leave()

    def _swap_in(self) -> None:
        if not any(AVERAGE in setting.plan.slots for setting in self._read_settings()):
            raise RuntimeError("there is no average of the weights; set the option ema_decay")
        if self._access.swapped:  # An outer block has done it.
            return
        self.discard_copies()
        self._overlook_writes = self._access.overwrites.excuse(self._framework)
        # All are copied before any is written, since parameters may overlap.
        self._trained = list(map(self._copy, self.weights()))
        self._access.swapped, self._expected = True, []
        self._last_resort = self._leave_when_dropped()
        next(self._last_resort)
        self._write(self._averages(self._trained))
        self.publish()
        self._expected = [self._trace_of(one.weight.param) for one in self._trained]

    def _leave(self) -> str | None:
        """Put the trained weights back. Returns the label of any that the user had written."""
        try:
            with self._access.lock:
                return None if self._trained is None else self._swap_out(self._trained)
        finally:
            self._signals.stop()

    def _swap_out(self, trained: Sequence[_Trained]) -> str | None:
        written: list[_Trained] = []
        try:
            self.discard_copies()
            pairs = zip(trained, self._expected, strict=False)
            written = [one for one, was in pairs if self._trace_of(one.weight.param) != was]
            return written[0].weight.label if written else None
        finally:
            unmoved = [
                Write(weight.param, ..., self.part(weight.state[AVERAGE]))
                for weight, rows, _ in written
                if weight.state and rows is not ...
            ]
            self._write([*unmoved, *(Write(w.param, rows, values) for w, rows, values in trained)])
            self._trained, self._access.swapped = None, False
            self._overlook_writes()
            self._last_resort = None

    def _trace_of(self, param: Any) -> Hashable:
        return self._framework.version(param), fingerprint(self._framework, self.part(param))

    def _copy(self, weight: Weight) -> _Trained:
        framework, part, state = self._framework, self.part(weight.param), weight.state or {}
        buffer, rows = framework.describe(part), ...
        with computing(framework, part, buffer):
            if VISITS[0] in state and not buffer.fallback_reason and 0 not in buffer.shape:
                rows = _moved_rows(framework.real(part), framework.real(self.part(state[AVERAGE])))
            return _Trained(weight, rows, namespace.copy(part) if rows is ... else part[rows])

    def _averages(self, trained: Sequence[_Trained]) -> Iterator[Write]:
        for (_, param, state), rows, values in trained:
            if state and AVERAGE in state:
                parts = {name: self.part(value) for name, value in state.items()}
                if rows is not ...:
                    with computing(self._framework, values, self._framework.describe(values)):
                        parts |= {name: parts[name][rows] for name in (AVERAGE, *VISITS)}
                yield Write(param, rows, current_average(self._framework, values, parts))

    def _write(self, writes: Iterable[Write]) -> None:
        def parts() -> Iterator[Write]:
            for param, rows, values in writes:
                if (part := self.part(param)) is not param:
                    self._framework.note_writes([param])
                yield Write(part, rows, values)

        write_all(self._framework, parts)
