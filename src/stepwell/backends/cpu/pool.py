"""A pool of plain worker threads, for a process that has no OpenMP runtime to share.

The workers are built on CPython's portable threads and locks, and never hold the GIL. A pool is an
array of words: the number of workers that have started, and then a record for each worker.
"""

import ctypes
from enum import IntEnum

from stepwell.backends.llvm.ir import Function, Module, Val

MOST_WORKERS = 1023


class _Worker(IntEnum):
    """The words of a worker's record."""

    GO = 0  # A lock that the caller releases to start the worker.
    DONE = 1  # A lock that the worker releases when it has finished.
    FUNCTION = 2
    ARGUMENT = 3


POOL_WORDS = 1 + MOST_WORKERS * len(_Worker)


def _wait(lock: Val) -> None:
    f = lock.function
    f.call("i32", "PyThread_acquire_lock", lock, f.constant("i32", 1))


def _signal(lock: Val) -> None:
    lock.function.call("void", "PyThread_release_lock", lock)


def _write_serve(module: Module) -> Function:
    """Write ``serve(worker)``, a worker's endless loop: wait, run the function, and signal."""
    f = module.function("serve", 1)
    worker = f.args[0]
    with f.repeat():
        _wait(worker[_Worker.GO])
        f.call("i64", worker[_Worker.FUNCTION], worker[_Worker.ARGUMENT])
        _signal(worker[_Worker.DONE])
    return f


def write_pool() -> Module:
    """Write ``in_pool(pool, function, argument, threads)``.

    It calls ``function(argument)`` on that many threads, including the caller's, and waits for them
    all. Workers are started when first needed. If the system refuses to start one, the other
    threads do its share.
    """
    module = Module()
    serve = _write_serve(module)
    f = module.function("in_pool", 4)
    pool, function, argument, threads = f.args
    thread_id = f"i{8 * ctypes.sizeof(ctypes.c_ulong)}"  # Half a word on Windows.

    def record(index: Val) -> Val:
        return pool.at(index * len(_Worker) + 1)

    wanted = (threads - 1).at_most(MOST_WORKERS)
    with f.repeat() as only_while:
        only_while(pool[0] < wanted)
        worker = record(pool[0])
        for word in (_Worker.GO, _Worker.DONE):
            with f.when(worker[word].eq(0)):
                worker[word] = lock = f.call("i64", "PyThread_allocate_lock")
                only_while(lock.ne(0))
                _wait(lock)
        started = f.call(thread_id, "PyThread_start_new_thread", f.address_of(serve), worker)
        only_while(started.ne(-1))
        pool[0] += 1

    helpers = wanted.at_most(pool[0])
    with f.loop(0, helpers) as index:
        worker = record(index)
        worker[_Worker.FUNCTION], worker[_Worker.ARGUMENT] = function, argument
        _signal(worker[_Worker.GO])
    f.call("i64", function, argument)
    with f.loop(0, helpers) as index:
        _wait(record(index)[_Worker.DONE])
    return module
