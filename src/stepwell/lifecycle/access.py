"""Keeping an optimizer's steps, saves, loads and swaps of weights out of each other's way."""

import threading
from contextlib import AbstractContextManager

from stepwell.jobs.locks import new_lock
from stepwell.lifecycle.overwrites import Overwrites

SWAPPED = "the averaged weights are swapped in; leave `with optimizer.averaged():` first"


class Access:
    """One for each optimizer. Wrappers that copy an optimizer's attributes share it.

    Attributes:
        lock: Held by whatever reads or writes all of the state.
        swapped: Whether the parameters hold their averages.
        overwrites: What is known of writes to a schedule-free recipe's weights.
    """

    def __init__(self) -> None:
        self.lock: AbstractContextManager[object] = new_lock()
        self.swapped = False
        self._steppers: set[int] = set()  # The threads that have taken steps.
        self.overwrites = Overwrites()

    def check_unswapped(self) -> None:
        """Refuse what needs the trained weights, or would be undone when they come back."""
        if self.swapped:
            raise RuntimeError(SWAPPED)

    def begin_step(self) -> None:
        if self.swapped:
            raise RuntimeError(SWAPPED)
        self._steppers.add(threading.get_ident())

    @property
    def stepped_elsewhere(self) -> bool:
        """Whether another thread may change the state as soon as the lock is released."""
        others = self._steppers - {threading.get_ident()}
        return any(thread.ident in others for thread in threading.enumerate())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Access, ()  # A subclass of an optimizer may pickle all of its attributes.
