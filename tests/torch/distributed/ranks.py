"""Real processes, joined by gloo on loopback. They start once, and run test after test."""

import datetime
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from stepwell.torch.stepping import backward

_PATIENCE = 120
_running = {}


def _use_one_gloo_thread():
    """Give each gloo group that this process makes one worker thread, in place of two.

    In torch 2.13 each worker records its last collective's name in the same string, without a lock.
    Two workers that finish together can free that string twice, which crashes the rank later.
    ``init_process_group`` ignores gloo's options, so this replaces the constructor.
    """
    gloo, construct = dist.ProcessGroupGloo, dist.ProcessGroupGloo.__init__

    def with_one_thread(self, store, rank, size, timeout):
        options = gloo._Options()
        options._devices = [gloo.create_device(interface=os.environ["GLOO_SOCKET_IFNAME"])]
        options._threads, options._timeout = 1, timeout
        construct(self, store, rank, size, options)

    gloo.__init__ = with_one_thread


def join(rank, size, store, seconds=_PATIENCE):
    """Make this process a rank of the default group, whose collectives wait for ``seconds``."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    _use_one_gloo_thread()
    torch.set_num_threads(1)
    backward.MOST_BYTES_KEPT = 0  # As in tests/conftest.py.
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)


def _call(module, name, arguments):
    function = getattr(importlib.import_module(module), name)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "stepwell")
        for mark in getattr(function, "pytestmark", ()):
            if mark.name == "filterwarnings":
                warnings.filterwarnings(*mark.args[0].split(":")[:2])
        try:
            getattr(function, "__wrapped__", function)(**arguments)
        except pytest.fail.Exception as failure:  # A pool reports only an Exception.
            raise AssertionError(str(failure)) from failure
    # A rank that has made a collective too many or too few meets the wrong one here.
    check = torch.ones(7, dtype=torch.int32)
    dist.all_reduce(check)
    assert check.tolist() == [dist.get_world_size()] * 7


def _wait(results):
    deadline = time.monotonic() + 2 * _PATIENCE
    while results:
        assert time.monotonic() < deadline, "the ranks are stuck"
        results[0].wait(0.02)
        for result in [result for result in results if result.ready()]:
            result.get()
            results.remove(result)


def run(size, function, **arguments):
    """Call a module's function on every rank. After a failure, the next call has new processes."""
    try:
        if size not in _running:
            folder = tempfile.TemporaryDirectory()
            pools = [multiprocessing.get_context("spawn").Pool(1) for _ in range(size)]
            _running[size] = folder, pools
            store = Path(folder.name, "store")
            _wait([pool.apply_async(join, (i, size, store)) for i, pool in enumerate(pools)])
        call = (function.__module__, function.__name__, arguments)
        _wait([pool.apply_async(_call, call) for pool in _running[size][1]])
    except BaseException:
        stop()
        raise


def stop():
    while _running:
        _, (folder, pools) = _running.popitem()
        for pool in pools:
            pool.terminate()
            pool.join()
        folder.cleanup()


def on_ranks(size):
    """Make a test run on every rank."""

    def decorate(test):
        @functools.wraps(test)
        def everywhere(**arguments):
            run(size, test, **arguments)

        return pytest.mark.slow(everywhere)

    return decorate
