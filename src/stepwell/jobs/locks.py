"""Locks that a fork waits for, so that the child starts between steps and finds them free."""

from __future__ import annotations

import os
import threading
import weakref

_PATIENCE = 30  # Seconds. The lock's holder may itself be waiting for the thread that forks.
_live: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_taken = threading.local()

compiling = threading.RLock()  # Any back end compiles under this.


def new_lock() -> threading.RLock:
    lock = threading.RLock()
    _live[id(lock)] = lock
    return lock


def _take_all() -> None:
    # In the order of a step, which may compile while it holds its optimizer's.
    locks = [*filter(None, (reference() for reference in _live.valuerefs())), compiling]
    _taken.locks = [lock for lock in locks if lock.acquire(timeout=_PATIENCE)]


def _release_all() -> None:
    for lock in vars(_taken).pop("locks", ()):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
