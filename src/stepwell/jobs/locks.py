"""Locks that are safe across ``fork``.

A fork first acquires all of them. So the child never starts in the middle of a step or of a
compilation, and never inherits a lock that another thread holds.
"""

from __future__ import annotations

import os
import threading
import weakref

# Seconds that a fork waits for a lock, whose holder may be waiting for the forking thread.
_PATIENCE = 30
_live: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_taken = threading.local()

compiling = threading.RLock()  # Every back end holds this while it compiles.


def new_lock() -> threading.RLock:
    """Make a re-entrant lock that every fork waits for."""
    lock = threading.RLock()
    _live[id(lock)] = lock
    return lock


def _take_all() -> None:
    # Optimizers' locks come first, as in a step that compiles. The other order could deadlock.
    locks = [*filter(None, (reference() for reference in _live.valuerefs())), compiling]
    _taken.locks = [lock for lock in locks if lock.acquire(timeout=_PATIENCE)]


def _release_all() -> None:
    for lock in vars(_taken).pop("locks", ()):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
