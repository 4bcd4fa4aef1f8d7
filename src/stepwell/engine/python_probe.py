"""A Python version of the native probe, for array libraries that it cannot read.

The probe checks that a replayed step's arrays still have the types and layouts that were bound.
"""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np

from stepwell.backends.llvm.probe import Finding, Role
from stepwell.jobs.arrays import Framework
from stepwell.jobs.words import ABSENT
from stepwell.types import Array

# An array's role, its parameter's index, its key in the state, and the array itself.
Watched = tuple[Role, int, str, Array]


class PythonProbe:
    """Checks in Python that a step's arrays still match those that its kernels were bound to.

    It is called like the native check (the probe), and replaces it for libraries whose arrays that
    cannot read, such as CuPy. ``arrays`` lists the bound arrays. A successful call writes each
    dense gradient's address to ``addresses``, at its parameter's position, for the kernels.
    """

    def __init__(
        self, framework: Framework, arrays: Sequence[Watched], addresses: np.ndarray
    ) -> None:
        self._layouts, self._addresses = framework.layouts, addresses
        by_role = {role: [w for w in arrays if w[0] is role] for role in Role}
        self._unbound = [i for _, i, _, grad in by_role[Role.GRADIENT] if grad is None]
        grads = [watched for watched in by_role[Role.GRADIENT] if watched[3] is not None]
        self._dense = [i for _, i, _, _ in grads]
        self._forms = self._layouts([grad for *_, grad in grads])[1]
        self._params = [i for _, i, _, _ in by_role[Role.PARAMETER]]
        self._owners = [i for _, i, _, _ in by_role[Role.STATE]]
        self._names = [name for _, _, name, _ in by_role[Role.STATE]]
        self._held = self._layouts([w[3] for w in by_role[Role.PARAMETER] + by_role[Role.STATE]])
        self._indices = self._params + self._owners

    def __call__(
        self,
        watch: int,
        grads: list[Array],
        params: list[Array],
        states: list[Any],
        dense: list[Array],
        written: list[Array],
    ) -> int:
        """Compare a step's arrays with the bound ones, and return a ``Finding``.

        Appends the dense gradients to ``dense``, and the arrays about to be written to ``written``.
        ``watch`` is used only by the native probe.
        """
        given = list(map(is_not, grads, repeat(None)))
        present = list(map(given.__getitem__, self._dense))
        indices = list(compress(self._dense, present))
        dense += map(grads.__getitem__, indices)
        held = list(map(params.__getitem__, self._params))
        try:
            held += map(dict.get, map(states.__getitem__, self._owners), self._names)
            addresses, forms = self._layouts(dense)
            same = self._layouts(held) == self._held
        except (AttributeError, RuntimeError, TypeError):  # Something is no longer a plain array.
            return Finding.CHANGED
        same &= forms == list(compress(self._forms, present))
        if not same or any(map(given.__getitem__, self._unbound)):
            return Finding.CHANGED
        self._addresses[self._dense] = ABSENT
        self._addresses[indices] = addresses
        written += compress(held, map(given.__getitem__, self._indices))
        return Finding.LOW_ADDRESS  # Addresses were not examined, so the caller must.
