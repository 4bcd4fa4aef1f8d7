"""The lock under which any back end compiles. A forked child gets a new one."""

import os
import threading

compiling = threading.RLock()


def _renew() -> None:
    global compiling
    compiling = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
