"""Delays signal handlers while Python does something that must not be left half done.

A handler may raise, as that of Ctrl-C does, or save a checkpoint, as a cluster's often does.
"""

# The module `signal` wraps each call in conversions that take ten times as long.
import _signal  # type: ignore[import-not-found]
import ctypes
import inspect
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS: list[int] = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


_SIGACTION = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: -1
_Action = ctypes.c_int64 * 32  # Room for any platform's struct sigaction.


def _set_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Set Python's handler, but keep any handler and flags that C code has installed."""
    failed = _SIGACTION(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        if not failed:
            _SIGACTION(number, action, None)


class HeldSignals:
    """Delays signal handlers from :meth:`start` until :meth:`stop`.

    Args:
        inside: If given, only signals that arrive while one of these functions runs are delayed.
    """

    def __init__(self, inside: Collection[CodeType] = ()) -> None:
        self._inside, self._holding = inside, False
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._waiting: list[tuple[int, FrameType | None]] = []

    def start(self) -> None:
        # Python runs handlers only in the main thread.
        self._holding = threading.current_thread() is threading.main_thread()
        if self._holding:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _set_handler(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # Not ``frame``: a nested HeldSignals passes on one that has already returned.
        caller = inspect.currentframe()
        while self._inside and caller and caller.f_code not in self._inside:
            caller = caller.f_back
        if self._holding and (caller or not self._inside):
            self._waiting.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def deliver(self) -> None:
        """Run the handlers of all delayed signals, even if one of them raises."""
        if self._waiting:
            number, frame = self._waiting.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self.deliver()

    def stop(self) -> None:
        """Restore the handlers, and run those of the delayed signals."""
        try:
            on_main = threading.current_thread() is threading.main_thread()
            if on_main:
                for number, handler in reversed(self._handlers.items()):
                    if (
                        _signal.getsignal(number) == self._receive
                    ):  # Otherwise the user has set another.
                        _set_handler(number, handler)
        finally:
            self._holding = False
            self.deliver()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay signal handlers until the block ends."""
    signals = HeldSignals()
    try:
        signals.start()
        yield
    finally:
        signals.stop()
