"""``averaged()``: swaps the weights' moving averages in for evaluation, all or nothing."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ContextDecorator
from typing import NamedTuple

from stepwell.engine.interrupts import HeldSignals
from stepwell.formats.dtypes import compute_type
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Framework, computing
from stepwell.jobs.chunks import chunks
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.overwrites import fingerprint
from stepwell.lifecycle.params import Param, Params
from stepwell.lifecycle.rounded_average import rounded_average
from stepwell.lifecycle.writes import Write, write_all
from stepwell.plan.average import AVERAGE, CLOCK, TIMES, VISITS, caught_up
from stepwell.types import Array, StateView


def current_average(framework: Framework, param: Array, state: StateView) -> Array:
    """Return a parameter's ``ema_decay`` average as of the last step.

    Usually that is the slot itself. If the parameter or some of its rows had no gradient in recent
    steps, the stored average lags behind, and an up-to-date copy is returned.
    """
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


def catch_up_averages(params: Params, members: Sequence[Param]) -> None:
    """Update, in place, each stored ``ema_decay`` average of ``members`` that has missed steps.

    An average misses the steps in which its weights have no gradient. Making those up assumes that
    the weights stayed the same, so call this before changing the weights outside a step.
    """

    def writes() -> Iterator[Write]:
        for _, array, state, _ in members:
            parts = {name: params.local(value) for name, value in (state or {}).items()}
            if AVERAGE in parts:
                current = current_average(params.framework, params.local(array), parts)
                if current is not parts[AVERAGE]:
                    yield Write(parts[AVERAGE], ..., current)
                    yield from (Write(parts[name], ..., 0) for name in TIMES if name in parts)

    write_all(params.framework, writes)


class Weight(NamedTuple):
    """A parameter that ``averaged()`` may overwrite with its moving average.

    ``own`` is the parameter with its optimizer state, or ``None`` if another rank steps it.
    """

    label: str
    param: Array
    own: Param | None

    @property
    def state(self) -> StateView:
        return (self.own and self.own.state) or {}


class _Trained(NamedTuple):
    """A backup of a weight's trained values, which ``averaged()`` restores when its block ends.

    ``values`` holds the rows listed in ``rows``, or the whole weight if that is ``...``. Rows that
    equal their moving averages may be left out.
    """

    weight: Weight
    rows: Array
    values: Array


class _Snapshot(NamedTuple):
    """A summary of a parameter, which changes if the parameter is cast, moved or written."""

    dtype: str
    device: str
    contents: Hashable


def _about_change(label: str, was: _Snapshot, now: _Snapshot) -> str:
    """Word the error for a parameter that the user changed inside ``averaged()``."""
    block = "inside `with optimizer.averaged():`"
    for verb, old, new in (("cast", was.dtype, now.dtype), ("moved", was.device, now.device)):
        if old != new:
            return (
                f"{label} was {verb} from {old} to {new} {block}. The trained weights have been "
                f"restored, but they are now {verb} to {new} too. To evaluate with another dtype "
                "or device, copy the model inside the block, and convert the copy"
            )
    return (
        f"{label} was written {block}. The trained weights have been restored, so the values that "
        "you wrote are lost. Load or change weights before or after the block"
    )


def _moved_rows(weight: Array, average: Array) -> Array:
    """Return the numbers of the rows in which ``weight`` differs from its moving ``average``.

    If half of the rows or more differ, return ``...``, which selects them all.
    """
    xp, differs = namespace.of(weight), namespace.empty((len(weight),), "bool", weight)
    for rows in chunks(weight):
        part = weight[rows] != average[rows]
        differs[rows] = xp.any(part.reshape(len(part), -1), axis=1)
    (moved,) = xp.nonzero(differs)
    return moved if 2 * len(moved) < len(weight) else ...


class Averaged(ContextDecorator):
    """The context that ``averaged()`` returns.

    Args:
        params: The optimizer's parameters.
        access: The optimizer's lock, and the flag that says whether the averages are swapped in.
        settled: Returns the context of ``Lifecycle.settled`` for this operation.
    """

    def __init__(
        self, params: Params, access: Access, settled: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._params, self._access, self._settled = params, access, settled
        self._framework = params.framework
        self._trained: list[_Trained] | None = None  # The backups, while averages are swapped in.
        self._expected: list[_Snapshot] = []  # Each weight as it was after the swap.
        self._finalizer: Iterator[None] | None = None
        # Signals are held back whenever __enter__ or __exit__ is running. Starting to hold them
        # inside __exit__ would miss one that arrives just as __exit__ begins.
        self._signals = HeldSignals((Averaged.__enter__.__code__, Averaged.__exit__.__code__))

    def _weights(self, params: Sequence[Param]) -> list[Weight]:
        """List the parameters that ``averaged()`` must back up before it writes their averages.

        Normally those are the ones that have a moving average. Under ``ZeroRedundancyOptimizer``
        they are all the model's parameters, since other ranks send their averages to this one.
        """
        # Under ZeRO each rank backs up the whole model, so that it can restore the weights without
        # waiting for the other ranks.
        others = self._params.other_ranks_arrays()
        found = {id(array): Weight("a parameter of another rank", array, None) for array in others}
        for one in params:
            if others or AVERAGE in (one.state or ()):
                found[id(one.array)] = Weight(one.label, one.array, one)
        return list(found.values())

    def __enter__(self) -> None:
        try:
            self._signals.start()
            with self._settled():
                self._swap_in()
            self._signals.deliver()
        except BaseException:
            self._leave()
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        complaint = self._leave()
        if complaint and error_type is None:
            raise RuntimeError(complaint)

    def _leave_when_dropped(self) -> Iterator[None]:
        """Restore the trained weights if this generator is freed while the averages are in.

        Ctrl-C may land in code that wraps the block, such as an ``ExitStack``, so that
        ``__exit__`` is never called.
        """
        try:
            yield
        finally:
            if self._trained is not None:
                self._leave()

    def _swap_in(self) -> None:
        params, arrays = self._params.all(), self._params.arrays()
        self._params.check_reaches_model(arrays, "averaged()")
        if not any(AVERAGE in param.setting.plan.slots for param in params):
            raise RuntimeError(
                "no parameter has ema_decay set, so there is no average for averaged() to use. "
                "Pass the option to the optimizer, as in ema_decay=0.999, before you train"
            )
        if self._access.swapped:  # An outer averaged() block has swapped them already.
            return
        self._params.before_weights_change(arrays)
        self._overlook_writes = self._access.overwrites.excuse(self._framework)
        # All are copied before any is written, since parameters may overlap.
        self._trained = list(map(self._copy, self._weights(params)))
        self._access.swapped, self._expected = True, []
        self._finalizer = self._leave_when_dropped()
        next(self._finalizer)
        for one in self._trained:  # One at a time, since each may need a temporary copy.
            self._write(self._average(one))
        self._params.after_weights_change()
        self._expected = [self._snapshot(one.weight.param) for one in self._trained]

    def _leave(self) -> str | None:
        """Restore the trained weights, if the averages are swapped in.

        Returns an error message about the first parameter that the user changed inside the
        ``averaged()`` block, or else ``None``.
        """
        try:
            with self._access.lock:
                return None if self._trained is None else self._swap_out(self._trained)
        finally:
            self._signals.stop()

    def _swap_out(self, trained: Sequence[_Trained]) -> str | None:
        written: list[_Trained] = []
        try:
            self._params.before_weights_change(self._params.arrays())
            pairs = zip(trained, self._expected, strict=False)
            seen = [(one, was, self._snapshot(one.weight.param)) for one, was in pairs]
            changed = [(one, was, now) for one, was, now in seen if now != was]
            written = [one for one, _, _ in changed]
            return _about_change(written[0].weight.label, *changed[0][1:]) if changed else None
        finally:
            unmoved = [
                Write(weight.param, ..., self._params.local(weight.state[AVERAGE]))
                for weight, rows, _ in written
                if weight.state and rows is not ...
            ]
            self._write([*unmoved, *(Write(w.param, rows, values) for w, rows, values in trained)])
            self._trained, self._access.swapped = None, False
            self._overlook_writes()
            self._finalizer = None

    def _snapshot(self, param: Array) -> _Snapshot:
        framework, part = self._framework, self._params.local(param)
        buffer = framework.describe(part)
        contents = framework.version(param), fingerprint(framework, part)
        return _Snapshot(buffer.dtype, buffer.device, contents)

    def _copy(self, weight: Weight) -> _Trained:
        """Copy a weight's trained values, before ``averaged()`` overwrites them with the average.

        For a table trained with sparse gradients, copy only the rows that differ from their
        averages, provided that those are fewer than half.
        """
        framework, part, state = self._framework, self._params.local(weight.param), weight.state
        buffer, rows = framework.describe(part), ...
        with computing(framework, part, buffer):
            if VISITS[0] in state and not buffer.fallback_reason and 0 not in buffer.shape:
                rows = _moved_rows(
                    framework.real(part), framework.real(self._params.local(state[AVERAGE]))
                )
            return _Trained(weight, rows, namespace.copy(part) if rows is ... else part[rows])

    def _average(self, trained: _Trained) -> Iterator[Write]:
        """Yield the write that puts a weight's average in its place, if it has one."""
        weight, rows, values = trained
        if weight.own and AVERAGE in weight.state:
            parts = {name: self._params.local(value) for name, value in weight.state.items()}
            if rows is not ...:
                with computing(self._framework, values, self._framework.describe(values)):
                    parts |= {name: parts[name][rows] for name in (AVERAGE, *VISITS)}
            exact = Write(weight.param, rows, current_average(self._framework, values, parts))
            yield exact._replace(values=rounded_average(self._params, weight.own, exact))

    def _write(self, writes: Iterable[Write]) -> None:
        def parts() -> Iterator[Write]:
            for param, rows, values in writes:
                if (part := self._params.local(param)) is not param:
                    self._framework.note_writes([param])
                yield Write(part, rows, values)

        write_all(self._framework, parts)
