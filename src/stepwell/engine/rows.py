"""``Rows``, the public form of a row-sparse gradient."""

from dataclasses import dataclass

from stepwell.types import Array


@dataclass(frozen=True, eq=False, slots=True)
class Rows:
    """A sparse gradient, given as row numbers and the gradients of those rows.

    A row that is not in ``ids`` has a zero gradient. A row is one index of the parameter's first
    axis.

    Attributes:
        ids: The row numbers, as an integer array of any shape. If a row number appears several
            times, its gradients are added.
        values: The gradient for each entry of ``ids``. The shape is
            ``ids.shape + param.shape[1:]``.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> table = np.zeros((3, 2))
        >>> sw.Optimizer([table], sw.sgd(lr=1)).step([sw.Rows([2, 0, 2], np.ones((3, 2)))])
        >>> table[:, 0]
        array([-1.,  0., -2.])
    """

    ids: Array
    values: Array
