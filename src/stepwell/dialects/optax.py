"""The optimizers of optax, for any front end. This module imports neither optax nor JAX.

``learning_rate`` is a number, and becomes the hyperparameter ``lr``. Slots are named after the
fields of optax's states, and ``count`` is ``state["step"]``.
"""

from dataclasses import replace
from functools import partial

from stepwell.dialects.table import Checks, Dialect
from stepwell.rules.adagrad import general_adagrad
from stepwell.rules.adam import adam_held_powers
from stepwell.rules.hyperparams import NON_NEGATIVE, Hyperparam
from stepwell.rules.recipe import Recipe
from stepwell.rules.rmsprop import rmsprop_velocity
from stepwell.rules.rule import Policy
from stepwell.rules.sgd import sgd_rule

__all__ = ["adagrad", "adam", "adamw", "rmsprop", "sgd"]

_CHECKS = Checks(optional=("momentum",))
_dialect = partial(Dialect, checks=_CHECKS, by_modulus=True, policy=Policy(count="global"))
# A momentum of None has no ``trace`` slot, but a momentum of 0 keeps it.
_OPTIONAL = Hyperparam(None, NON_NEGATIVE)

_SGD = _dialect(
    "optax.sgd",
    sgd_rule,
    names={"learning_rate": "lr", "momentum": "momentum", "nesterov": "nesterov"},
    slots={"trace": "momentum_buffer"},
    declare={"momentum": _OPTIONAL},
)
_ADAM = _dialect(
    "optax.adam",
    adam_held_powers,
    names={
        "learning_rate": "lr",
        "b1": "beta1",
        "b2": "beta2",
        "eps": "eps",
        "eps_root": "eps_root",
        "nesterov": "nesterov",
    },
    slots={"mu": "exp_avg", "nu": "exp_avg_sq"},
)
_ADAMW = replace(_ADAM, name="optax.adamw", decay="weight_by_rate")
_RMSPROP = _dialect(
    "optax.rmsprop",
    rmsprop_velocity,
    names={
        "learning_rate": "lr",
        "decay": "alpha",
        "eps": "eps",
        "eps_in_sqrt": "eps_in_root",
        "centered": "centered",
        "momentum": "momentum",
        "nesterov": "nesterov",
        "bias_correction": "bias_correction",
    },
    slots={"nu": "square_avg", "mu": "grad_avg", "trace": "momentum_buffer"},
    fixed={"lr_inside": True},
    start={"nu": "initial_scale"},
    declare={"momentum": _OPTIONAL},
)
_ADAGRAD = _dialect(
    "optax.adagrad",
    general_adagrad,
    names={"learning_rate": "lr", "eps": "eps"},
    slots={"sum_of_squares": "sum"},
    fixed={"eps_in_root": True},
    start={"sum_of_squares": "initial_accumulator_value"},
)


def sgd(learning_rate: float, momentum: float | None = None, nesterov: bool = False) -> Recipe:
    """Gradient descent. With momentum, the slot ``trace`` sums gradients.

    Example:
        >>> sgd(0.1, momentum=0.9)
        optax.sgd(lr=0.1, momentum=0.9, nesterov=False)
    """
    return _SGD.recipe(locals())


def adam(
    learning_rate: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    *,
    nesterov: bool = False,
) -> Recipe:
    """Adam with the slots ``mu`` and ``nu``.

    After bias correction, ``eps_root`` is added under the root and ``eps`` outside it.

    Example:
        >>> adam(0.001)
        optax.adam(lr=0.001, b1=0.9, b2=0.999, eps=1e-08, eps_root=0.0, nesterov=False)
    """
    return _ADAM.recipe(locals())


def adamw(
    learning_rate: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    *,
    weight_decay: float = 1e-4,
    nesterov: bool = False,
) -> Recipe:
    """:func:`adam`, with ``lr * weight_decay * p`` added to the step.

    Example:
        >>> adamw(0.001)  # doctest: +NORMALIZE_WHITESPACE
        optax.adamw(lr=0.001, b1=0.9, b2=0.999, eps=1e-08, eps_root=0.0, nesterov=False,
            weight_decay=0.0001)
    """
    return _ADAMW.recipe(locals())


def rmsprop(
    learning_rate: float,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Recipe:
    """RMSprop whose slot ``nu`` starts at ``initial_scale``.

    ``centered`` adds the slot ``mu``. With momentum, ``trace`` holds the velocity, scaled by
    ``-lr``.

    Example:
        >>> rmsprop(0.01)  # doctest: +NORMALIZE_WHITESPACE
        optax.rmsprop(lr=0.01, decay=0.9, eps=1e-08, eps_in_sqrt=True, centered=False,
            momentum=None, nesterov=False, bias_correction=False, initial_scale=0.0)
    """
    return _RMSPROP.recipe(locals())


def adagrad(
    learning_rate: float, initial_accumulator_value: float = 0.1, eps: float = 1e-7
) -> Recipe:
    """Adagrad with ``eps`` under the root of the slot ``sum_of_squares``.

    Example:
        >>> adagrad(0.1)
        optax.adagrad(lr=0.1, eps=1e-07, initial_accumulator_value=0.1)
    """
    return _ADAGRAD.recipe(locals())
