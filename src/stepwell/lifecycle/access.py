"""The lock and flags that an optimizer shares with its deferred tables.

They are kept apart from the lifecycle so that a table does not keep its optimizer alive.
"""

import threading
from contextlib import AbstractContextManager

from stepwell.jobs.locks import new_lock
from stepwell.lifecycle.operations import Op
from stepwell.lifecycle.overwrites import Overwrites

_ACTIONS: dict[Op, str] = {
    Op.STEP: "take an optimizer step",
    Op.SAVE: "save the optimizer's state",
    Op.TEMPLATE: "save or load a distributed checkpoint of the optimizer",
    Op.LOAD: "load the optimizer's state",
    Op.COPY: "copy or pickle the optimizer",
    Op.RESET: "call reset()",
    Op.REPLACE: "call replace()",
    Op.SHARE: "call share_memory()",
    Op.SWITCH_MODE: "switch the optimizer between train() and eval()",
}


class Access:
    """Keeps one optimizer's steps, saves, loads and weight swaps from running at the same time.

    Attributes:
        lock: Held by whatever reads or writes the optimizer state.
        swapped: True inside ``averaged()``, while the parameters hold their averages.
        overwrites: Detects writes by other code to a schedule-free recipe's weights.
        stepping_threads: The identifier of each thread that has taken a step.
    """

    def __init__(self) -> None:
        self.lock: AbstractContextManager[object] = new_lock()
        self.swapped = False
        self.overwrites = Overwrites()
        self.stepping_threads: set[int] = set()

    def check_unswapped(self, op: Op) -> None:
        """Raise an error inside ``averaged()``. The message names the operation ``op``.

        Call this before an operation that needs the trained weights, or whose effect would be
        undone when they are swapped back.
        """
        if self.swapped:
            action = _ACTIONS.get(op, "change the optimizer")
            raise RuntimeError(
                f"cannot {action} inside `with optimizer.averaged():`. In that block, the averaged "
                "weights are swapped in for the trained weights. Move this call after the end of "
                "the block"
            )

    @property
    def stepped_elsewhere(self) -> bool:
        """True if another thread may change the state as soon as the lock is released."""
        others = self.stepping_threads - {threading.get_ident()}
        return any(thread.ident in others for thread in threading.enumerate())
