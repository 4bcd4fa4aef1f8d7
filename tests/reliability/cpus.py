"""CPUs other than this one, and compiling for them in its place."""

from contextlib import contextmanager
from unittest import mock

from stepwell.backends.llvm import cache, jit


class Wide(jit.Target):
    """AVX-512's loops and tails on any CPU: LLVM splits the vectors that it has no room for."""

    vector_bytes = 64


@contextmanager
def compiling_for(target):
    """Start with no kernels, and yield a list of the modules that get compiled."""
    modules, load = [], jit.load

    def record(module, chosen):
        assert chosen is target
        modules.append(module)
        return load(module, chosen)

    with (
        mock.patch.multiple(jit, host=lambda: target, load=record),
        mock.patch.object(cache, "compiled", {}),
    ):
        yield modules
