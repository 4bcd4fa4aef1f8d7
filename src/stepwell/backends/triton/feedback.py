"""How GPUs report failed checks and skipped steps to the host, without making it wait.

Each GPU writes to a mailbox: a few words of pinned host memory, which the next step reads.
"""

from collections.abc import Callable, Hashable

import numpy as np

from stepwell.backends.triton.launcher import Launcher
from stepwell.backends.triton.table import CHECKED, Mail
from stepwell.jobs.arrays import Device
from stepwell.jobs.job import check_row, prefix_errors
from stepwell.jobs.ranks import DIFFERENT_GRADIENTS, FailedElsewhere
from stepwell.jobs.skips import MOST_IN_A_ROW, Skips
from stepwell.jobs.words import bits
from stepwell.plan.device_numbers import dtype_name
from stepwell.plan.settings import Setting, describe_number
from stepwell.rules.hyperparams import number

# Mailboxes are never freed, since a queued kernel may write to one after its optimizer is gone.
_mailboxes: list[np.ndarray] = []


class Feedback:
    """Turns what one optimizer's GPUs report into errors and warnings on the host.

    Each GPU writes its failed checks and skipped steps to a *mailbox*, a few words of pinned host
    memory. This object outlives batches, since a report may arrive steps later.

    Attributes:
        captured: Keeps alive everything that a captured CUDA graph may still read.
    """

    def __init__(self, skips: Skips) -> None:
        self._skips = skips
        self.captured: list[object] = []
        self._mailboxes: dict[Device, np.ndarray] = {}
        self._codes: dict[Hashable, int] = {}
        self._complaints: dict[int, Callable[[np.int64], object]] = {}

    def mailbox(self, launcher: Launcher) -> int:
        """Return the address of a device's mailbox, allocating it on first use."""
        device = launcher.device
        if device not in self._mailboxes:
            launcher.refuse_first_step()
            self._mailboxes[device] = mailbox = device.pinned(len(Mail))
            mailbox[:] = 0
            _mailboxes.append(mailbox)
        return int(self._mailboxes[device].ctypes.data)

    def row_check(self, name: str, height: int) -> list[int]:
        """Make the ``Check`` record with which the device validates one row number."""
        code = self._code(
            (name, height), lambda row: prefix_errors(name, check_row, int(row), height)
        )
        return [0, CHECKED.index("int64"), bits(0), bits(height - 1), code]

    def number_check(self, setting: Setting, index: int) -> list[int]:
        """Make the ``Check`` record with which the device validates a hyperparameter it holds."""
        name, limits = describe_number(setting, index)
        code = self._code((name, limits), lambda value: number(name, value.view("float64"), limits))
        return [0, CHECKED.index(dtype_name(setting.on_device[index])), *map(bits, limits), code]

    def _code(self, key: Hashable, complain: Callable[[np.int64], object]) -> int:
        """Give a check a number. ``complain`` raises its error, given the bits of the bad value."""
        code = self._codes.setdefault(key, len(self._codes) + 1)
        self._complaints[code] = complain
        return code

    def _settle(self) -> bool:
        """Wait until no device can write its mailbox. False if a capture forbids waiting."""
        for device in self._mailboxes:
            with device.current():
                if device.capturing():
                    return False
        self._wait()
        return True

    def _wait(self) -> None:
        for device in self._mailboxes:
            with device.current():
                device.wait()

    def raise_faults(self, *, late: bool) -> None:
        """Raise the error of any check that has failed so far. This waits only if one has.

        With ``late``, the message says that the failure was in an earlier step.
        """
        mailboxes = self._mailboxes.values()
        if not any(m[Mail.CODE] or m[Mail.ELSEWHERE] for m in mailboxes) or not self._settle():
            return
        # Several devices may report the same step, which must raise only one error.
        code, value = next(
            ((m[Mail.CODE], m[Mail.VALUE]) for m in mailboxes if m[Mail.CODE]), (0, 0)
        )
        for mailbox in mailboxes:
            mailbox[Mail.CODE] = mailbox[Mail.ELSEWHERE] = 0
        if not code:
            raise FailedElsewhere(
                "every rank skipped an earlier step, and this one too. Either that step failed on "
                f"another rank, or {DIFFERENT_GRADIENTS}"
            )
        try:
            self._complaints[code](np.int64(value))
        except (IndexError, ValueError) as error:
            note = " (in an earlier step, which was skipped; so is this one)" if late else ""
            raise type(error)(f"{error}{note}") from None

    def report_skips(self) -> None:
        """Warn about the skipped steps reported so far, or raise an error after too many.

        This waits for the GPUs only before raising.
        """
        mailboxes = self._mailboxes.values()
        if not any(mailbox[Mail.SKIPS] for mailbox in mailboxes):
            return
        in_a_row = max(int(mailbox[Mail.IN_A_ROW]) for mailbox in mailboxes)
        if in_a_row >= MOST_IN_A_ROW:
            if not self._settle():
                return
            for mailbox in mailboxes:
                # Reset, or every later step would raise before it could run.
                mailbox[Mail.IN_A_ROW] = 0
        self._skips.report(in_a_row)

    def skipped_steps(self) -> int:
        """Wait for the devices, and count the steps that they have skipped."""
        self._wait()
        return sum(int(mailbox[Mail.SKIPS]) for mailbox in self._mailboxes.values())
