"""The optimizers of Keras 3.

In each of them, ``weight_decay`` begins the step with ``p = p - lr * weight_decay * p``.
``learning_rate`` becomes the hyperparameter ``lr``, and ``iterations`` is ``state["step"]``. For
``global_clipnorm`` and ``clipvalue``, use the optimizer's ``clip_norm`` and ``clip_value``.
"""

from dataclasses import replace
from functools import partial

from stepwell.dialects.table import Checks, Dialect
from stepwell.rules.adagrad import general_adagrad
from stepwell.rules.adam import adam_held_powers
from stepwell.rules.hyperparams import FRACTION, POSITIVE
from stepwell.rules.recipe import Recipe
from stepwell.rules.regularized import ftrl_rule
from stepwell.rules.rmsprop import general_rmsprop
from stepwell.rules.rule import Policy
from stepwell.rules.sgd import sgd_velocity

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Ftrl", "RMSprop"]

_CHECKS = Checks(optional=("weight_decay",))
_dialect = partial(Dialect, checks=_CHECKS, decay="weight_by_rate", policy=Policy(count="global"))

_SGD = _dialect(
    "keras.SGD",
    sgd_velocity,
    names={"learning_rate": "lr", "momentum": "momentum", "nesterov": "nesterov"},
    slots={"momentum": "momentum_buffer"},
    checks=replace(_CHECKS, limits={"momentum": FRACTION}),
)
_ADAM = _dialect(
    "keras.Adam",
    adam_held_powers,
    names={
        "learning_rate": "lr",
        "beta_1": "beta1",
        "beta_2": "beta2",
        "epsilon": "eps",
        "amsgrad": "amsgrad",
    },
    slots={"momentum": "exp_avg", "velocity": "exp_avg_sq", "velocity_hat": "max_exp_avg_sq"},
    fixed={"eps_hat": True, "incremental": True},
)
_ADAMW = replace(_ADAM, name="keras.AdamW", checks=replace(_CHECKS, optional=()))
_RMSPROP = _dialect(
    "keras.RMSprop",
    general_rmsprop,
    names={
        "learning_rate": "lr",
        "rho": "alpha",
        "momentum": "momentum",
        "epsilon": "eps",
        "centered": "centered",
    },
    slots={"velocity": "square_avg", "momentum": "momentum_buffer", "average_gradient": "grad_avg"},
    fixed={"eps_in_root": True, "lr_inside": True},
    checks=replace(_CHECKS, limits={"momentum": FRACTION, "epsilon": POSITIVE}),
)
_ADAGRAD = _dialect(
    "keras.Adagrad",
    general_adagrad,
    names={"learning_rate": "lr", "epsilon": "eps"},
    slots={"accumulator": "sum"},
    fixed={"eps_in_root": True},
    start={"accumulator": "initial_accumulator_value"},
)
_FTRL = _dialect(
    "keras.Ftrl",
    ftrl_rule,
    names={
        "learning_rate": "lr",
        "learning_rate_power": "lr_power",
        "initial_accumulator_value": "initial_accumulator_value",
        "l1_regularization_strength": "l1",
        "l2_regularization_strength": "l2",
        "l2_shrinkage_regularization_strength": "l2_shrinkage",
        "beta": "beta",
    },
    slots={"accumulator": "sum", "linear": "linear"},
)


def SGD(
    learning_rate: float = 0.01,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float | None = None,
) -> Recipe:
    """SGD. With momentum, the state ``momentum`` holds the velocity, scaled by ``-lr``.

    Example:
        >>> SGD(momentum=0.9)
        keras.SGD(lr=0.01, momentum=0.9, nesterov=False)
    """
    return _SGD.recipe(locals())


def Adam(
    learning_rate: float = 0.001,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    amsgrad: bool = False,
    weight_decay: float | None = None,
) -> Recipe:
    """Adam with ``epsilon`` added before bias correction.

    The slots are ``momentum``, ``velocity`` and, with ``amsgrad``, ``velocity_hat``.

    Example:
        >>> Adam()
        keras.Adam(lr=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-07, amsgrad=False)
    """
    return _ADAM.recipe(locals())


def AdamW(
    learning_rate: float = 0.001,
    weight_decay: float = 0.004,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    amsgrad: bool = False,
) -> Recipe:
    """:func:`Adam` with weight decay on by default.

    Example:
        >>> AdamW()  # doctest: +NORMALIZE_WHITESPACE
        keras.AdamW(lr=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-07, amsgrad=False,
            weight_decay=0.004)
    """
    return _ADAMW.recipe(locals())


def RMSprop(
    learning_rate: float = 0.001,
    rho: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = 1e-7,
    centered: bool = False,
    weight_decay: float | None = None,
) -> Recipe:
    """RMSprop with ``epsilon`` under the root of the slot ``velocity``.

    The slot ``momentum`` holds the last step, rate included. ``centered`` adds
    ``average_gradient``.

    Example:
        >>> RMSprop()
        keras.RMSprop(lr=0.001, rho=0.9, momentum=0.0, epsilon=1e-07, centered=False)
    """
    return _RMSPROP.recipe(locals())


def Adagrad(
    learning_rate: float = 0.001,
    initial_accumulator_value: float = 0.1,
    epsilon: float = 1e-7,
    weight_decay: float | None = None,
) -> Recipe:
    """Adagrad with ``epsilon`` under the root of the slot ``accumulator``.

    Example:
        >>> Adagrad()
        keras.Adagrad(lr=0.001, epsilon=1e-07, initial_accumulator_value=0.1)
    """
    return _ADAGRAD.recipe(locals())


def Ftrl(
    learning_rate: float = 0.001,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
    l2_shrinkage_regularization_strength: float = 0.0,
    beta: float = 0.0,
    weight_decay: float | None = None,
) -> Recipe:
    """FTRL, like :func:`stepwell.ftrl`, but **the first step discards the starting weights.**

    The slots are ``accumulator`` and ``linear``.

    Example:
        >>> Ftrl()  # doctest: +NORMALIZE_WHITESPACE
        keras.Ftrl(lr=0.001, learning_rate_power=-0.5, initial_accumulator_value=0.1,
            l1_regularization_strength=0.0, l2_regularization_strength=0.0,
            l2_shrinkage_regularization_strength=0.0, beta=0.0)
    """
    return _FTRL.recipe(locals())
