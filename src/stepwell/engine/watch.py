"""Checks, in one native call, that a later step's arrays still fit the compiled batches."""

from collections.abc import Callable, Sequence
from operator import ge
from typing import Any

import numpy as np

from stepwell.backends.llvm.probe import (
    AHEAD,
    HINT_WORDS,
    ArrayRecord,
    Finding,
    Role,
    Watch,
    load_probe,
)
from stepwell.engine.python_probe import PythonProbe, Watched
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.batch import Compiled
from stepwell.jobs.job import Job, many_and_small, per_kind
from stepwell.jobs.words import ABSENT
from stepwell.types import Array

_GRADIENT, _PARAMETER, _STATE = Role  # An enum's members are slow to look up.


@per_kind
def _gradient_reach(job: Job) -> int:
    return job.buffers[GRAD].extent[1]


@per_kind
def _held_arrays(job: Job) -> list[tuple[Role, str, int, int, int]]:
    """List the role, the key, the position and the extent of a job's parameter and slots."""
    every = [(_PARAMETER, "", PARAM), *((_STATE, name, k) for k, name in job.held.items())]
    return [(role, name, k, *job.buffers[k].extent) for role, name, k in every]


@per_kind
def _most_axes(job: Job) -> int:
    return max(len(buffer.shape) for buffer in job.buffers)


class Watcher:
    """Compares a step's arrays with those that compiled jobs were bound to, using the probe.

    An array may move, and a gradient may be ``None``, but each must keep its type, dtype, shape and
    strides. No large array is kept alive.

    Args:
        unbound: The parameters that have no job. Their gradients must stay ``None``.
        count: The number of parameters in the step.

    Attributes:
        usable: False if the probe cannot read these arrays.
    """

    def __init__(
        self,
        framework: Framework,
        batches: Sequence[Compiled],
        jobs: Sequence[Job],
        unbound: Sequence[int],
        count: int,
    ) -> None:
        self._framework = framework
        self._batch_of = {index: batch for batch in batches for index in batch.indices}
        # Moved arrays can be followed only if one batch does all the writing, since only then can
        # it tell whether they now overlap.
        alone = len(batches[0].indices) + len(unbound) == count
        self._lone = (
            batches[0] if alone and not any(j.program.shared_stores for j in jobs) else None
        )
        self._forms = {
            j.index: framework.locate(j.live.sparse)[2] for j in jobs if j.live.sparse is not None
        }
        self._screen = framework.screen([job.live.arrays[PARAM] for job in jobs])
        reaches = {j.index: _gradient_reach(j) for j in jobs if j.live.sparse is None}
        self._large = [pair for pair in reaches.items() if self._screen and pair[1] > _LARGE_BYTES]
        arrays: list[Watched] = [(_GRADIENT, i, "", None) for i in unbound]
        held: list[
            int
        ] = []  # For each array but the gradients: its record, job, operand and extent.
        for position, job in enumerate(jobs):
            index, live = job.index, job.live
            if live.sparse is None:
                arrays.append((_GRADIENT, index, "", live.arrays[GRAD]))
            for role, name, k, low, high in _held_arrays(job):
                held += len(arrays), position, k, low, high
                arrays.append((role, index, name, live.arrays[k]))
            if job.count_buffer:
                held += len(arrays), position, -1, 0, ITEM_BYTES[job.count_buffer.dtype]
                arrays.append((_STATE, index, "step", live.count))
        self._held = np.array(held).reshape(-1, 5)
        self._places = [place[:3] for place in arrays]
        self._addresses = np.zeros(count, np.int64).data
        addresses = np.asarray(self._addresses)
        for batch in batches:
            batch.read_gradients_from(addresses.ctypes.data)
        if (probe := framework.probe()) is None:
            self._probe: Callable[..., int] = PythonProbe(framework, arrays, addresses)
            self._watch_address, self.usable = 0, True
        else:
            self._probe = load_probe(probe[0], is_hot := many_and_small(jobs))
            self.usable = self._learn(arrays, jobs, probe[1:], addresses)
            if is_hot:
                self._add_hints([array for *_, array in arrays[len(unbound) :]], len(unbound))

    def _learn(
        self,
        arrays: Sequence[Watched],
        jobs: Sequence[Job],
        reading: tuple[int, int],
        addresses: np.ndarray,
    ) -> bool:
        """Record the type, shape, strides and address of each array, for replays to compare with.

        The native check (the probe) does so in one call, and later compares with the same records.
        ``reading`` tells it how to read this library's arrays (see ``Framework.probe``), and it
        writes the gradients' addresses to ``addresses``. Returns False if it cannot read an array.
        """
        roles, indices, names, values = zip(*arrays, strict=True)
        # The records hold the addresses of these types, so they must stay alive.
        types = [*map(type, values)]
        self._kept = {*types}, [getattr(x, "dtype", None) for x in values]
        words = ArrayRecord.AXES + 2 * max(map(_most_axes, jobs))
        self._records = records = np.zeros((len(arrays) + AHEAD, words), np.int64)
        records[: len(arrays), : ArrayRecord.HINTS].T[:] = np.array(
            [*roles, *indices, *map(id, names), *map(id, types)]
        ).reshape(4, -1)
        lists: list[list[Any]] = [[None] * len(addresses), [None] * len(addresses)]
        states: list[dict[str, Array]] = [{} for _ in range(len(addresses))]
        lists.append(states)
        for role, i, name, array in arrays:
            if role is _STATE:
                states[i][name] = array
            else:
                lists[role][i] = array
        self._watch = watch = np.zeros(len(Watch), np.int64)
        watch[Watch.RECORDS], watch[Watch.RECORD_BYTES] = records.ctypes.data, 8 * words
        watch[Watch.RECORDS_END] = records.ctypes.data + 8 * words * len(arrays)
        watch[Watch.READER], watch[Watch.METADATA] = reading
        watch[Watch.ADDRESSES] = addresses.ctypes.data
        self._watch_address = watch.ctypes.data

        watch[Watch.LEARN] = 1
        finding = self._probe(self._watch_address, *lists, [], [])
        watch[Watch.LEARN] = 0
        self._placed = records[self._held[:, 0], ArrayRecord.ADDRESS]
        # An idle job's parameter stood in for its gradient, which will be a plain array.
        if without := [job.index for job in jobs if not job.live.active]:
            idle = np.isin(records[:, ArrayRecord.INDEX], without)
            idle &= records[:, ArrayRecord.ROLE] == Role.GRADIENT
            records[idle, ArrayRecord.TYPE] = id(self._framework.array_type)
        return not finding & _CHANGED

    def _add_hints(self, arrays: Sequence[Array], first: int) -> None:
        """Tell the probe what to prefetch for the records from ``first`` on, which have arrays."""
        hints = [np.array([*map(id, arrays)]), *self._framework.hints(arrays)] * HINT_WORDS
        columns = self._records[
            first : first + len(arrays), ArrayRecord.HINTS : ArrayRecord.ADDRESS
        ]
        columns.T[:] = hints[:HINT_WORDS]

    def load(
        self, params: list[Array], grads: list[Array], states: list[Any]
    ) -> list[Array] | None:
        """Check a later step's arrays, and give the compiled batches its gradients' addresses.

        Returns the weights and state arrays that the kernels will write. Returns ``None`` if any
        array no longer matches the one that was bound, so that the step must be bound anew.
        """
        framework = self._framework
        for index, form in self._forms.items():
            self._addresses[index] = ABSENT
            if (gradient := grads[index]) is not None:
                if type(gradient) is not Sparse:
                    return None
                ids, self._addresses[index], now = framework.locate(gradient)
                if now != form or not self._batch_of[index].set_rows(index, gradient, ids):
                    return None
        dense: list[Array] = []
        written: list[Array] = []
        finding = self._probe(self._watch_address, grads, params, states, dense, written)
        if finding & _CHANGED or (
            self._screen and not self._screen(dense, written, finding & _LOW > 0)
        ):
            return None
        for index, reach in self._large:
            if grads[index] is not None and framework.room(grads[index]) < reach:
                return None
        return None if finding & _MOVED and not self._follow(params, states) else written

    def had_gradient(self, index: int) -> bool:
        """Tell whether a watched parameter had a gradient in the last call of :meth:`load`."""
        return self._addresses[index] != ABSENT

    def _follow(self, params: list[Array], states: list[Any]) -> bool:
        """Give the kernels the new addresses of parameters or state arrays whose memory has moved.

        ``p.data = ...`` causes such a move. Returns False if the step must be bound anew instead,
        as when an array's storage is too small or the batch cannot take new addresses.
        """
        rows, jobs, operands, _, reaches = self._held.T
        before, self._placed = self._placed, self._records[rows, ArrayRecord.ADDRESS]
        moved = self._placed != before
        places = map(self._places.__getitem__, rows[moved].tolist())
        arrays = [states[i][name] if role is Role.STATE else params[i] for role, i, name in places]
        if self._screen and not (
            self._screen(arrays, [], False)
            and all(map(ge, map(self._framework.room, arrays), reaches[moved].tolist()))
        ):
            return False
        return self._lone is not None and self._lone.move(
            jobs, operands, self._placed, self._held[:, 3:]
        )


_CHANGED, _LOW, _MOVED = int(Finding.CHANGED), int(Finding.LOW_ADDRESS), int(Finding.MOVED)
# A gradient's storage can be resized to less than the gradient needs. Reading past the end of a
# large one would crash, so above this size the storage is checked, which costs little beside the
# update.
_LARGE_BYTES = 1 << 16
