"""The checks that the host could not make without waiting for the device."""

import functools

from stepwell.backends.triton.feedback import Feedback
from stepwell.backends.triton.table import CHECKED
from stepwell.jobs.job import check_row, prefix_errors
from stepwell.jobs.words import bits
from stepwell.plan.device_numbers import dtype_name
from stepwell.plan.settings import Setting, describe_number
from stepwell.rules.hyperparams import number


def of_rows(feedback: Feedback, name: str, height: int) -> list[int]:
    """Make the record that checks one row number."""
    complain = functools.partial(prefix_errors, name, check_row)
    code = feedback.code((name, height), lambda value: complain(int(value), height))
    return [0, CHECKED.index("int64"), bits(0), bits(height - 1), code]


def of_number(feedback: Feedback, setting: Setting, index: int) -> list[int]:
    """Make the record that checks a hyperparameter on the device."""
    name, limits = describe_number(setting, index)
    code = feedback.code((name, limits), lambda value: number(name, value.view("float64"), limits))
    return [0, CHECKED.index(dtype_name(setting.on_device[index])), *map(bits, limits), code]
