"""The operations on an optimizer, and the preconditions that each one skips.

``Lifecycle.settled`` meets every precondition, in the order listed here, unless ``SKIPPED`` gives
a reason not to. So a new operation is safe by default: add it to ``Op``, and to ``SKIPPED`` only if
it must skip something.
"""

from enum import Enum, auto


class Precondition(Enum):
    """What must hold before an operation reads or writes the weights and the optimizer state.

    Attributes:
        NOT_SWAPPED: The parameters hold the trained weights, and not their averages. If they do
            not, the operation is refused.
        MODE_KNOWN: After a load, a schedule-free optimizer has compared the weights with its state,
            and has switched to the mode that the weights were saved in.
        STARTS_CURRENT: Slots that start as a copy of the weights, and have not been stepped since
            ``share_memory``, ``reset`` or ``replace``, are copies of the present weights.
        CAUGHT_UP: No row of a deferred table has missed a step.
        NO_TEMPLATE: The state holds no placeholders for a distributed checkpoint to load into.
    """

    NOT_SWAPPED = auto()
    MODE_KNOWN = auto()
    STARTS_CURRENT = auto()
    CAUGHT_UP = auto()
    NO_TEMPLATE = auto()


class Op(Enum):
    """Something that a user can ask of an optimizer."""

    STEP = auto()
    SAVE = auto()
    TEMPLATE = auto()  # torch.distributed.checkpoint asks for the state, to save or to load it.
    LOAD = auto()
    COPY = auto()  # Also a pickle.
    RESET = auto()
    REPLACE = auto()
    SHARE = auto()
    AVERAGE = auto()
    ASK_MODE = auto()  # train() or eval() finds out whether the weights have to move.
    SWITCH_MODE = auto()
    DEFER = auto()
    USE_STATE = auto()  # A read or a write through an array optimizer's `state`.
    INSPECT = auto()  # explain, norms and the like.


# The operations at which a run may be resumed.
CHECKPOINTS = frozenset({Op.SAVE, Op.TEMPLATE, Op.LOAD, Op.COPY})

_P = Precondition
_WEIGHTS_MAY_FOLLOW = "the weights that belong to a loaded state may be yet to be loaded"
_UNTOUCHED = "it neither reads nor writes the weights and the slots"

SKIPPED: dict[Op, dict[Precondition, str]] = {
    Op.STEP: {_P.CAUGHT_UP: "leaving rows behind is the point of deferring"},
    Op.TEMPLATE: {_P.MODE_KNOWN: _WEIGHTS_MAY_FOLLOW},
    Op.LOAD: {
        _P.MODE_KNOWN: "the state is about to be replaced, with its mode",
        _P.STARTS_CURRENT: "the state is about to be replaced",
        _P.NO_TEMPLATE: "the checkpoint has been read into the template",
    },
    Op.COPY: {_P.MODE_KNOWN: f"{_WEIGHTS_MAY_FOLLOW}, so the copy takes the question along"},
    Op.RESET: {
        _P.STARTS_CURRENT: "it starts its own rows again, and a loop of resets would be quadratic",
        _P.CAUGHT_UP: "it catches up only the rows that it restarts",
    },
    Op.REPLACE: {_P.CAUGHT_UP: "it catches up only the table that it replaces"},
    Op.SHARE: {_P.MODE_KNOWN: _WEIGHTS_MAY_FOLLOW},
    Op.AVERAGE: {_P.NOT_SWAPPED: "a block of averaged() may be inside another"},
    Op.ASK_MODE: {
        _P.NOT_SWAPPED: "a loop may call train() inside averaged(), and that moves nothing",
        **dict.fromkeys(
            (_P.STARTS_CURRENT, _P.CAUGHT_UP, _P.NO_TEMPLATE),
            "loops call train() before every step, so it must cost nothing",
        ),
    },
    Op.DEFER: dict.fromkeys(_P, _UNTOUCHED),
    Op.USE_STATE: {
        _P.NOT_SWAPPED: "the slots are the same inside averaged()",
        _P.MODE_KNOWN: _WEIGHTS_MAY_FOLLOW,
    },
    Op.INSPECT: dict.fromkeys(_P, _UNTOUCHED),
}
