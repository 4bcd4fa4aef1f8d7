"""Turning off the caller's autocast while a rule runs, since rules choose their own precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

# Autocast has a separate switch for each device type. `privateuseone` is for plug-in devices.
_KNOWN_DEVICES = ("cpu", "cuda", "xpu", "mps", "xla", "hpu", "mtia", "maia", "privateuseone")
_DEVICES = tuple(filter(torch.amp.is_autocast_available, _KNOWN_DEVICES))


def without_autocast(*, grad: bool) -> AbstractContextManager[object]:
    """Return a context in which autocast is off, and in which autograd records only if ``grad``."""
    enabled = list(filter(torch.is_autocast_enabled, _DEVICES))
    return _switched_off(enabled, grad) if enabled else torch.set_grad_enabled(grad)


@contextmanager
def _switched_off(devices: list[str], grad: bool) -> Iterator[None]:
    with torch.set_grad_enabled(grad), ExitStack() as stack:
        for device in devices:
            stack.callback(torch.set_autocast_enabled, device, True)
            torch.set_autocast_enabled(device, False)
        yield
