"""The optimizers of ``paddle.optimizer``, as of PaddlePaddle 3.3.

``learning_rate`` becomes the hyperparameter ``lr``. Arguments that follow ``parameters`` in Paddle
are keyword-only here. ``weight_decay`` is a number, and the decay is added to the gradient, except
in :func:`AdamW`.

Two defects of Paddle's sparse updates are not reproduced: Adam's count being one ahead, and the
rows that Momentum and RMSProp lose when they arrive out of order.
"""

from dataclasses import replace
from functools import partial

from stepwell.dialects.table import UNSWITCHED, Checks, Dialect
from stepwell.rules.adagrad import general_adagrad
from stepwell.rules.adam import adam_running_powers
from stepwell.rules.hyperparams import flag
from stepwell.rules.recipe import Recipe
from stepwell.rules.rmsprop import general_rmsprop
from stepwell.rules.rule import Policy
from stepwell.rules.sgd import sgd_rule

__all__ = ["Adagrad", "Adam", "AdamW", "Momentum", "RMSProp"]

_CHECKS = Checks(optional=("weight_decay",))
_dialect = partial(Dialect, checks=_CHECKS, singles=("epsilon", "momentum", "rho"))

_ADAGRAD = _dialect(
    "paddle.Adagrad",
    general_adagrad,
    names={"learning_rate": "lr", "epsilon": "eps"},
    slots={"moment": "sum"},
    start={"moment": "initial_accumulator_value"},
)
_MOMENTUM = _dialect(
    "paddle.Momentum",
    sgd_rule,
    names={"learning_rate": "lr", "momentum": "momentum", "use_nesterov": "nesterov"},
    slots={"velocity": "momentum_buffer"},
    declare={"momentum": UNSWITCHED},
)
_RMSPROP = _dialect(
    "paddle.RMSProp",
    general_rmsprop,
    names={
        "learning_rate": "lr",
        "rho": "alpha",
        "epsilon": "eps",
        "momentum": "momentum",
        "centered": "centered",
    },
    slots={"mean_square": "square_avg", "mean_grad": "grad_avg", "momentum": "momentum_buffer"},
    fixed={"eps_in_root": True, "lr_inside": True},
    declare={"momentum": UNSWITCHED},
    kept=("mean_grad",),
)
_ADAM = _dialect(
    "paddle.Adam",
    adam_running_powers,
    names={
        "learning_rate": "lr",
        "beta1": "beta1",
        "beta2": "beta2",
        "epsilon": "eps",
        "amsgrad": "amsgrad",
    },
    slots={
        "moment1": "exp_avg",
        "moment2": "exp_avg_sq",
        "moment2_max": "max_exp_avg_sq",
        "beta1_pow_acc": "beta1_power",
        "beta2_pow_acc": "beta2_power",
        "power_step": "power_step",
    },
    choices={"lazy_mode": False},
)
_LAZY_ADAM = _ADAM.choosing(Policy(lazy=True), lazy_mode=True)
_ADAMW = replace(
    _ADAM, name="paddle.AdamW", decay="weight_by_rate", checks=replace(_CHECKS, optional=())
)
_LAZY_ADAMW = _ADAMW.choosing(Policy(lazy=True), lazy_mode=True)


def Adagrad(
    learning_rate: float,
    epsilon: float = 1e-6,
    *,
    weight_decay: float | None = None,
    initial_accumulator_value: float = 0.0,
) -> Recipe:
    """Adagrad with ``epsilon`` added to the root of the slot ``moment``.

    Rows that a sparse gradient does not list are left alone, unless there is weight decay, which
    applies to every row.

    Example:
        >>> Adagrad(0.1)
        paddle.Adagrad(lr=0.1, epsilon=1e-06, initial_accumulator_value=0.0)
    """
    return _ADAGRAD.recipe(locals())


def Momentum(
    learning_rate: float = 0.001,
    momentum: float = 0.9,
    *,
    use_nesterov: bool = False,
    weight_decay: float | None = None,
) -> Recipe:
    """SGD with momentum, whose slot ``velocity`` sums gradients.

    Rows that a sparse gradient does not list keep moving.

    Example:
        >>> Momentum()
        paddle.Momentum(lr=0.001, momentum=0.9, use_nesterov=False)
    """
    return _MOMENTUM.recipe(locals())


def RMSProp(
    learning_rate: float,
    rho: float = 0.95,
    epsilon: float = 1e-6,
    momentum: float = 0.0,
    centered: bool = False,
    *,
    weight_decay: float | None = None,
) -> Recipe:
    """RMSprop with ``epsilon`` under the root. Rows missing from a sparse gradient keep moving.

    The slots are ``mean_square``, ``momentum`` (the last step, rate included) and ``mean_grad``,
    which stays at 0 unless ``centered``.

    Example:
        >>> RMSProp(0.01)
        paddle.RMSProp(lr=0.01, rho=0.95, epsilon=1e-06, momentum=0.0, centered=False)
    """
    return _RMSPROP.recipe(locals())


def Adam(
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    weight_decay: float | None = None,
    lazy_mode: bool = False,
    amsgrad: bool = False,
) -> Recipe:
    """Adam with torch's maths, and the slots ``moment1``, ``moment2`` and ``moment2_max``.

    With ``lazy_mode``, rows that a sparse gradient does not list keep their values and state.

    Example:
        >>> Adam(lazy_mode=True)  # doctest: +NORMALIZE_WHITESPACE
        paddle.Adam(lr=0.001, beta1=0.9, beta2=0.999, epsilon=1e-08, amsgrad=False,
            lazy_mode=True)
    """
    lazy_mode = flag("lazy_mode", lazy_mode)
    return (_LAZY_ADAM if lazy_mode else _ADAM).recipe(locals())


def AdamW(
    learning_rate: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    weight_decay: float = 0.01,
    lazy_mode: bool = False,
    amsgrad: bool = False,
) -> Recipe:
    """:func:`Adam` with decoupled weight decay: ``p = p - lr * weight_decay * p`` comes first.

    Unlike Paddle's version, this one accepts sparse gradients.

    Example:
        >>> AdamW()  # doctest: +NORMALIZE_WHITESPACE
        paddle.AdamW(lr=0.001, beta1=0.9, beta2=0.999, epsilon=1e-08, amsgrad=False,
            weight_decay=0.01, lazy_mode=False)
    """
    lazy_mode = flag("lazy_mode", lazy_mode)
    return (_LAZY_ADAMW if lazy_mode else _ADAMW).recipe(locals())
