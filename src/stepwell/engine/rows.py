"""``Rows``, the public form of a row-sparse gradient."""

from dataclasses import dataclass

from stepwell.types import Array


@dataclass(frozen=True, eq=False, slots=True)
class Rows:
    """A gradient that lists some rows of its parameter. The other rows are zero.

    Attributes:
        ids: Row numbers, of any integer type and any shape. Rows that repeat are summed.
        values: The rows, with shape ``ids.shape + param.shape[1:]``.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> table = np.zeros((3, 2))
        >>> sw.Optimizer([table], sw.sgd(lr=1)).step([sw.Rows([2, 0, 2], np.ones((3, 2)))])
        >>> table[:, 0]
        array([-1.,  0., -2.])
    """

    ids: Array
    values: Array
