"""Pauses Python's garbage collector during work that makes a few objects for each parameter."""

import gc


class CollectorPause:
    """A context manager that pauses the garbage collector, if it is running.

    Thousands of new objects make the collector go through the whole heap, which takes longer than
    the work that made them. That work leaves no cycles, so there would be nothing to find.
    """

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *error: object) -> None:
        if self._was_enabled:
            gc.enable()
