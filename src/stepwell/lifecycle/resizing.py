"""``reset`` and ``replace``: restarting a parameter's rows, and changing how many it has.

``restarts.py`` works out the new state. This module makes the checks, and installs the result.
"""

from collections.abc import Sequence
from itertools import repeat
from operator import is_

import numpy as np

from stepwell.engine.state import StateBuilder
from stepwell.jobs import namespace
from stepwell.jobs.arrays import computing
from stepwell.jobs.job import describe
from stepwell.lifecycle.params import Param, Params, raw_state
from stepwell.lifecycle.restarts import FRESH, Restart, check_replacement, height_of, read_rows
from stepwell.lifecycle.tables import DeferredTables
from stepwell.types import Array


def restart_of(params: Params, param: Param) -> Restart:
    """Return a ``Restart``, which resets or rearranges rows of ``param``'s optimizer state.

    For a sharded parameter, it covers only this process's shard.
    """
    framework, weights = params.framework, params.local(param.array)
    builder = StateBuilder(
        framework, param.label, weights, describe(framework, weights, param.label)
    )
    state = {key: params.local(value) for key, value in raw_state(param.state).items()}
    return Restart(builder, param.setting, state)


def beside(params: Params, param: Param, rows: np.ndarray) -> Array:
    """Return row numbers as an int64 array of the parameter's library, on its device."""
    framework, weights = params.framework, params.local(param.array)
    with computing(framework, weights, framework.describe(weights)):
        return namespace.convert(rows, "int64", weights)


def reset(
    params: Params, tables: DeferredTables, position: int, rows: object
) -> tuple[Param, np.ndarray | None]:
    """Reset the optimizer state of the parameter at ``position`` to its starting values.

    ``rows`` holds the row numbers or the mask of the rows to reset, or is ``None`` for all. If the
    parameter is one of the deferred ``tables``, those rows are caught up first. Returns the
    parameter, and the rows of this process's shard as an int64 vector or ``None``.
    """
    param, checked = params.one(position), None
    if rows is not None:
        own = params.own_rows(position, "reset with rows")
        checked = read_rows(param.label, params.to_host(rows), height_of(param.label, param.array))
        if own is not None:
            checked = checked[(checked >= own.start) & (checked < own.stop)] - own.start
    if table := tables.of(param.array):
        table.catch_up(None if checked is None else beside(params, param, checked), cause="reset")
    if changes := restart_of(params, param).reset(checked):
        params.keep(position, changes)
    return param, checked


def _check_leading_rows_kept(label: str, old: Array, new: Array) -> None:
    """Raise an error if a shorter replacement evidently holds other rows than the old first ones.

    The evidence is that its first changed row is a copy of another old row, which newly initialized
    weights are not. Rows of equal numbers, such as zeros, are passed over: they match by chance.
    """
    old, new = old.reshape(len(old), -1), new.reshape(len(new), -1)
    is_number = new == new  # noqa: PLR0124  (a NaN differs from itself)
    changed = ((new != old[: len(new)]) & is_number).any(1) & (new != new[:, :1]).any(1)
    row = new[position := int((changed * 1).argmax())]
    if changed[position] and (old == row).all(1).any():
        raise ValueError(
            f"rows of {label} have moved in the replacement: the new row {position} is an old row "
            "that had a different number. Pass `rows`, so that each row keeps its own optimizer "
            "state. Give the numbers of the old rows that you kept, or a boolean mask of them"
        )


def replace(
    params: Params, tables: DeferredTables, positions: Sequence[int], new: Array, rows: object
) -> tuple[Param, np.ndarray]:
    """Replace the parameter at ``positions`` by ``new``, and carry over its rows' state.

    ``rows`` is as for ``Optimizer.replace``. Returns the old parameter, and a vector that gives,
    for each row of ``new``, the old row whose state it got, or ``FRESH`` (-1) if it starts afresh.
    """
    param, framework = params.one(positions[0]), params.framework
    old, label, rows = param.array, param.label, params.to_host(rows)
    params.check_whole(positions[0], "replace")
    params.check_replacement(positions[0], new)
    if new is not old and any(map(is_, repeat(new), params.arrays())):
        raise ValueError(f"the replacement of {label} is a parameter of this optimizer already")
    if table := tables.of(old):
        table.before_replacement(new)
    described = describe(framework, params.local(new), f"the replacement of {label}")
    check_replacement(label, describe(framework, params.local(old), label), described)
    is_shorter = old.ndim > 1 and 0 not in new.shape and len(new) < len(old)
    # A tensor that kernels cannot read, such as a meta tensor, may have no values to compare.
    if is_shorter and rows is None and param.state and not described.fallback_reason:
        with computing(framework, new, described):
            _check_leading_rows_kept(label, params.local(old), params.local(new))
    restart = restart_of(params, param._replace(array=new))
    # After a resize in place, only the state shows the old number of rows.
    height = len(old) if old.ndim and new is not old else restart.height()
    state = restart.moved(rows, height)
    if rows is None:
        sources = np.arange(len(new) if new.ndim else 0)
        sources[height or 0 :] = FRESH
    else:
        sources = read_rows(label, rows, height, or_fresh=True)
    params.put(positions, new, state)
    tables.move(old, new)
    return param, sources
