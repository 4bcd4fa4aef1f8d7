"""The exponential moving average of the weights that the ``ema_decay`` option keeps.

The average advances at every optimizer step, even for a weight that the step does not update. Such
an idle weight does not move, so after ``gap`` steps its average is
``weight + decay**gap * (average - weight)``. That formula is applied when the weight is next
updated or the average is read. The decay may follow a schedule, so elapsed time is kept as the sum
of ``log(decay)`` over the steps, called the clock.
"""

from collections.abc import Callable
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.graph.ops import Term, log, maximum
from stepwell.graph.values import record
from stepwell.rules.parts import average, single
from stepwell.rules.slots import Derivable, Slot

AVERAGE = "weight:average"
# The sum of log(decay) over the steps since every row was last updated. A step that updates
# every row sets it back to 0.
CLOCK = "weight:clock"
# The clock's value when each row was last updated. Per-row state may be float32, so the value is
# split into two parts that add up to it. Only a table whose steps skip some rows has these.
VISITS = ("weight:visit", "weight:visit_rest")
TIMES = (CLOCK, *VISITS)

SLOTS: dict[str, Slot] = {
    AVERAGE: Slot(from_weight=True),
    CLOCK: Derivable(per="tensor"),
    **dict.fromkeys(VISITS, Derivable(per="row")),
}
# The floor on log(decay), for a decay of 0. exp(-50) of an old average is below rounding.
_LONGEST_TICK = -50.0


class Stores(NamedTuple):
    """The traced new values of the weight average (``ema_decay``) and its clocks, by state key.

    Attributes:
        stepped: For a step in which the parameter has a gradient.
        idle: For a step in which it has none.
    """

    stepped: dict[str, Term]
    idle: dict[str, Term]


def caught_up(old: Term, weight: Term, share: Term, call: Callable[..., Term] = record) -> Term:
    """Bring an average up to date after steps in which its weight did not move.

    ``share`` is the product of those steps' decays. ``call`` applies an op by name, to traced
    values by default.
    """
    return call("where", share == 1, old, weight + share * (old - weight))


def trace_average(
    load: Callable[[str], Term], before: Term, after: Term, decay: Term, idle: Level
) -> Stores:
    """Trace one step's update of the moving average of the weights (``ema_decay``).

    ``before`` and ``after`` are the weights around the step, and ``load`` reads a piece of state by
    key. ``idle`` is the unit that a step may skip: a whole tensor (``Level.TENSOR``) or single rows
    (``Level.ROW``). The average first catches up on the steps that it skipped. Returns the values
    to store, for a step with a gradient and for one without.
    """
    lag = clock = load(CLOCK)
    later = clock + maximum(log(decay), _LONGEST_TICK)
    times: dict[str, Term] = {CLOCK: 0.0}
    if idle is Level.ROW:
        (now, rest), (then, rest_then) = _parts(clock), map(load, VISITS)
        lag = (now - then) + (rest - rest_then)
        times = {CLOCK: later, **dict(zip(VISITS, _parts(later), strict=True))}
    old = caught_up(load(AVERAGE), before, record("exp_in_float64", lag))
    moved = average(old, decay, after, incremental=True)
    return Stores({AVERAGE: moved, **times}, {CLOCK: later})


def _parts(time: Term) -> tuple[Term, Term]:
    """Split a reading of the average's clock, a float64 sum of ``log(decay)``, into two parts.

    They are the nearest float32 and the remainder, so two float32 slots can hold the reading.
    """
    return single(time), time - single(time)
