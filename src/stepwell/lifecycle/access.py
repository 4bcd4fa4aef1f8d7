"""The part of a lifecycle that deferred tables refer to, without keeping their optimizer alive."""

import threading
from contextlib import AbstractContextManager

from stepwell.jobs.locks import new_lock
from stepwell.lifecycle.overwrites import Overwrites


class Access:
    """Keeps one optimizer's steps, saves, loads and swaps of weights out of each other's way.

    Attributes:
        lock: Held by whatever reads or writes the optimizer state.
        swapped: True inside ``averaged()``, while the parameters hold their averages.
        overwrites: What is known of other code's writes to a schedule-free recipe's weights.
        stepping_threads: The identifier of each thread that has taken a step.
    """

    def __init__(self) -> None:
        self.lock: AbstractContextManager[object] = new_lock()
        self.swapped = False
        self.overwrites = Overwrites()
        self.stepping_threads: set[int] = set()

    def check_unswapped(self) -> None:
        """Refuse an operation that needs the trained weights, or that their return would undo."""
        if self.swapped:
            raise RuntimeError(
                "the averaged weights are swapped in; leave `with optimizer.averaged():` first"
            )

    @property
    def stepped_elsewhere(self) -> bool:
        """True if another thread may change the state as soon as the lock is released."""
        others = self.stepping_threads - {threading.get_ident()}
        return any(thread.ident in others for thread in threading.enumerate())
