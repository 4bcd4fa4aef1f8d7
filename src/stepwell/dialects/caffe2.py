"""Caffe2's operators as recipes, and its ``RmsPropOptimizer``.

``lr`` is positive for descent: Caffe2's Adagrad operators take its negative. Rows that a sparse
gradient repeats are summed, where Caffe2 would apply each in turn.
"""

from dataclasses import replace
from functools import partial

from stepwell.dialects.table import UNSWITCHED, Checks, Dialect
from stepwell.rules.adagrad import general_adagrad, rowwise_adagrad_rule
from stepwell.rules.hyperparams import POSITIVE
from stepwell.rules.recipe import Recipe
from stepwell.rules.rmsprop import general_rmsprop, rmsprop_rescaled_buffer
from stepwell.rules.rule import Policy

__all__ = ["Adagrad", "RmsProp", "RmsPropOptimizer", "RowWiseSparseAdagrad", "SparseAdagrad"]

_dialect = partial(Dialect, singles=("lr", "alpha", "decay", "momentum", "epsilon"))

_RMSPROP = _dialect(
    "caffe2.RmsProp",
    general_rmsprop,
    names={"lr": "lr", "decay": "alpha", "momentum": "momentum", "epsilon": "eps"},
    slots={"mean_squares": "square_avg", "mom": "momentum_buffer"},
    fixed={"eps_in_root": True, "lr_inside": True, "incremental": True},
    declare={"momentum": UNSWITCHED},
)
_RMSPROP_OPTIMIZER = replace(
    _RMSPROP,
    name="caffe2.RmsPropOptimizer",
    base=rmsprop_rescaled_buffer,
    names={"alpha": "lr", "decay": "alpha", "momentum": "momentum", "epsilon": "eps"},
    slots={"mean_squares": "square_avg", "momentum": "momentum_buffer"},
    checks=Checks(limits={"alpha": POSITIVE}),
)
_ADAGRAD = _dialect(
    "caffe2.Adagrad",
    general_adagrad,
    names={"lr": "lr", "epsilon": "eps", "decay": "decay"},
    slots={"moment": "sum"},
)
_SPARSE_ADAGRAD = _dialect(
    "caffe2.SparseAdagrad",
    general_adagrad,
    names={"lr": "lr", "epsilon": "eps"},
    slots={"moment": "sum"},
    policy=Policy(lazy=True),
)
_ROWWISE_ADAGRAD = replace(
    _SPARSE_ADAGRAD,
    name="caffe2.RowWiseSparseAdagrad",
    base=rowwise_adagrad_rule,
    fixed={"lr_decay": None, "initial_accumulator_value": 0.0},
)


def RmsProp(lr: float, decay: float = 0.9, momentum: float = 0.0, epsilon: float = 1e-5) -> Recipe:
    """The ``RmsProp`` operator, followed by subtracting its output from the weight.

    ``epsilon`` is under the root of the slot ``mean_squares``, and ``mom`` holds the last step.
    :func:`stepwell.ops.rmsprop` is the operator alone.

    Example:
        >>> RmsProp(lr=0.01)
        caffe2.RmsProp(lr=0.01, decay=0.9, momentum=0.0, epsilon=1e-05)
    """
    return _RMSPROP.recipe(locals())


def RmsPropOptimizer(
    alpha: float = 0.01, decay: float = 0.9, momentum: float = 0.0, epsilon: float = 1e-5
) -> Recipe:
    """:func:`RmsProp` with **an effective momentum of** ``alpha * momentum``.

    Caffe2's class writes the scaled step back into the slot ``momentum``. ``alpha`` becomes the
    hyperparameter ``lr``.

    Example:
        >>> RmsPropOptimizer()
        caffe2.RmsPropOptimizer(lr=0.01, decay=0.9, momentum=0.0, epsilon=1e-05)
    """
    return _RMSPROP_OPTIMIZER.recipe(locals())


def Adagrad(
    lr: float, epsilon: float = 1e-5, decay: float = 1.0, weight_decay: float = 0.0
) -> Recipe:
    """Adagrad whose slot ``moment`` is multiplied by ``decay`` before each step adds to it.

    Example:
        >>> Adagrad(lr=0.1)
        caffe2.Adagrad(lr=0.1, epsilon=1e-05, decay=1.0)
    """
    return _ADAGRAD.recipe(locals())


def SparseAdagrad(lr: float, epsilon: float = 1e-5, weight_decay: float = 0.0) -> Recipe:
    """Adagrad on the rows that a sparse gradient lists. Other rows get no weight decay either.

    Example:
        >>> SparseAdagrad(lr=0.1)
        caffe2.SparseAdagrad(lr=0.1, epsilon=1e-05)
    """
    return _SPARSE_ADAGRAD.recipe(locals())


def RowWiseSparseAdagrad(lr: float, epsilon: float = 1e-5, weight_decay: float = 0.0) -> Recipe:
    """:func:`SparseAdagrad` with one accumulator per row.

    The accumulator, ``moment``, sums the mean of the row's squared gradient over the steps.

    Example:
        >>> RowWiseSparseAdagrad(lr=0.1)
        caffe2.RowWiseSparseAdagrad(lr=0.1, epsilon=1e-05)
    """
    return _ROWWISE_ADAGRAD.recipe(locals())
