"""Checks whether the operating system lets this process run code that it compiles.

The check must come first, because on macOS running such code without permission kills the process.
"""

import ctypes
import functools
import os
import re
import sys

import llvmlite.binding as llvm

_STATUS, _ENTITLEMENTS = 0, 7  # Requests to macOS's csops.
_HARDENED = 0x10000  # CS_RUNTIME
# allow-jit is not enough: it covers only memory mapped with MAP_JIT, which LLVM's is not.
_EXEMPTION = re.compile(
    rb"<key>com\.apple\.security\.cs\."
    rb"(allow-unsigned-executable-memory|disable-executable-page-protection)</key>\s*<true\s*/>"
)


def _signature(request: int, size: int) -> bytes:
    """Ask macOS about this program's code signature. Returns zeros if it is not signed."""
    answer = ctypes.create_string_buffer(size)
    ctypes.CDLL(None).csops(os.getpid(), request, answer, ctypes.c_size_t(size))
    return answer.raw


def _runs_only_signed_code() -> bool:
    """Return True under macOS's hardened runtime, unless the program is exempt.

    That runtime grants executable memory, but kills the process that runs code in it.
    """
    hardened = int.from_bytes(_signature(_STATUS, 4), sys.byteorder) & _HARDENED
    return bool(hardened) and not _EXEMPTION.search(_signature(_ENTITLEMENTS, 1 << 16))


@functools.cache
def why_no_jit() -> str | None:
    """Return the reason why compiled kernels cannot run in this process, or ``None``."""
    if sys.platform == "darwin" and _runs_only_signed_code():
        return (
            "macOS forbids this program to run compiled kernels, since it lacks the entitlement "
            "com.apple.security.cs.allow-unsigned-executable-memory"
        )
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this system forbids the executable memory that compiled kernels need"
    return None
