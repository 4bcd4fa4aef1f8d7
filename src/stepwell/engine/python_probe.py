"""The probe's work done from Python, for arrays that offer no C interface to do it through."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np

from stepwell.backends.llvm.probe import Finding, Role
from stepwell.jobs.arrays import Framework
from stepwell.jobs.words import ABSENT

Watched = tuple[Role, int, str, Any]  # With the parameter's index, the slot's name and the array.


class PythonProbe:
    """Called as the native probe is. It leaves each dense gradient's address in ``addresses``."""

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
        grads: list[Any],
        params: list[Any],
        states: list[Any],
        dense: list[Any],
        written: list[Any],
    ) -> int:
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
        return Finding.LOW_ADDRESS  # Nothing here has ruled it out.
