"""Chainer's optimizers, as of version 7.8.

A missing gradient counts as zeros, so momentum keeps moving its parameter. A value on a parameter's
``update_rule.hyperparam`` is an entry of ``opt.overrides``, and its ``t`` is ``state["step"]``.
"""

from functools import partial

from stepwell.dialects.table import UNSWITCHED, Dialect
from stepwell.rules.adadelta import adadelta_rule
from stepwell.rules.adagrad import general_adagrad
from stepwell.rules.adam import adam_with_multiplier
from stepwell.rules.recipe import Recipe
from stepwell.rules.rmsprop import general_rmsprop, rmsprop_velocity
from stepwell.rules.rule import Policy
from stepwell.rules.sgd import sgd_momentum_squared, sgd_rule, sgd_velocity
from stepwell.rules.smorms3 import smorms3_rule

__all__ = [
    "SGD",
    "SMORMS3",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "MomentumSGD",
    "NesterovAG",
    "RMSprop",
    "RMSpropGraves",
]

_dialect = partial(Dialect, policy=Policy(missing="zeros"))

_SGD = _dialect("chainer.SGD", sgd_rule, names={"lr": "lr"}, fixed={"momentum": None})
_MOMENTUM = _dialect(
    "chainer.MomentumSGD",
    sgd_velocity,
    names={"lr": "lr", "momentum": "momentum"},
    slots={"v": "momentum_buffer"},
    declare={"momentum": UNSWITCHED},
)
_NESTEROV = _dialect(
    "chainer.NesterovAG",
    sgd_momentum_squared,
    names={"lr": "lr", "momentum": "momentum"},
    slots={"v": "momentum_buffer"},
)
_ADAGRAD = _dialect(
    "chainer.AdaGrad", general_adagrad, names={"lr": "lr", "eps": "eps"}, slots={"h": "sum"}
)
_RMSPROP = _dialect(
    "chainer.RMSprop",
    general_rmsprop,
    names={"lr": "lr", "alpha": "alpha", "eps": "eps", "eps_inside_sqrt": "eps_in_root"},
    slots={"ms": "square_avg"},
    fixed={"lr_inside": True},
)
_GRAVES = _dialect(
    "chainer.RMSpropGraves",
    rmsprop_velocity,
    names={"lr": "lr", "alpha": "alpha", "momentum": "momentum", "eps": "eps"},
    slots={"n": "square_avg", "g": "grad_avg", "delta": "momentum_buffer"},
    fixed={"centered": True, "eps_in_root": True, "lr_inside": True},
    declare={"momentum": UNSWITCHED},
)
_ADADELTA = _dialect(
    "chainer.AdaDelta",
    adadelta_rule,
    names={"lr": "lr", "rho": "rho", "eps": "eps"},
    slots={"msg": "square_avg", "msdx": "acc_delta"},
)
_ADAM = _dialect(
    "chainer.Adam",
    adam_with_multiplier,
    names={
        "alpha": "lr",
        "beta1": "beta1",
        "beta2": "beta2",
        "eps": "eps",
        "eta": "eta",
        "weight_decay_rate": "decay",
        "amsgrad": "amsgrad",
    },
    slots={"m": "exp_avg", "v": "exp_avg_sq", "vhat": "max_exp_avg_sq"},
    fixed={"eps_hat": True, "incremental": True},
)
_SMORMS3 = _dialect(
    "chainer.SMORMS3",
    smorms3_rule,
    names={"lr": "lr", "eps": "eps"},
    slots={"mem": "memory", "g": "grad_avg", "g2": "square_avg"},
)


def SGD(lr: float = 0.01) -> Recipe:
    """Plain gradient descent, without state.

    Example:
        >>> SGD()
        chainer.SGD(lr=0.01)
    """
    return _SGD.recipe(locals())


def MomentumSGD(lr: float = 0.01, momentum: float = 0.9) -> Recipe:
    """SGD with momentum. The state ``v`` holds the weight's last change, scaled by ``-lr``.

    Example:
        >>> MomentumSGD()
        chainer.MomentumSGD(lr=0.01, momentum=0.9)
    """
    return _MOMENTUM.recipe(locals())


def NesterovAG(lr: float = 0.01, momentum: float = 0.9) -> Recipe:
    """Chainer's own form of Nesterov momentum, which differs from other frameworks'.

    ::

        v = momentum * v - lr * g
        p = p + momentum**2 * v - (1 + momentum) * lr * g

    Example:
        >>> NesterovAG()
        chainer.NesterovAG(lr=0.01, momentum=0.9)
    """
    return _NESTEROV.recipe(locals())


def AdaGrad(lr: float = 0.001, eps: float = 1e-8) -> Recipe:
    """Adagrad with ``eps`` added to the root of the slot ``h``.

    Example:
        >>> AdaGrad(lr=0.1)
        chainer.AdaGrad(lr=0.1, eps=1e-08)
    """
    return _ADAGRAD.recipe(locals())


def RMSprop(
    lr: float = 0.01, alpha: float = 0.99, eps: float = 1e-8, eps_inside_sqrt: bool = False
) -> Recipe:
    """RMSprop without momentum. ``alpha`` is the decay of the slot ``ms``.

    Example:
        >>> RMSprop()
        chainer.RMSprop(lr=0.01, alpha=0.99, eps=1e-08, eps_inside_sqrt=False)
    """
    return _RMSPROP.recipe(locals())


def RMSpropGraves(
    lr: float = 1e-4, alpha: float = 0.95, momentum: float = 0.9, eps: float = 1e-4
) -> Recipe:
    """Centered RMSprop with ``eps`` under the root.

    ``alpha`` is the decay of ``n``, the mean square, and of ``g``, the mean. ``delta`` holds the
    weight's last change.

    Example:
        >>> RMSpropGraves()
        chainer.RMSpropGraves(lr=0.0001, alpha=0.95, momentum=0.9, eps=0.0001)
    """
    return _GRAVES.recipe(locals())


def AdaDelta(rho: float = 0.95, eps: float = 1e-6) -> Recipe:
    """Adadelta, with the slots ``msg`` and ``msdx``.

    Chainer's version has no learning rate. The recipe has an ``lr`` of 1, so that a scheduler can
    still change it.

    Example:
        >>> AdaDelta()
        chainer.AdaDelta(lr=1.0, rho=0.95, eps=1e-06)
    """
    return _ADADELTA.recipe({**locals(), "lr": 1.0})


def Adam(
    alpha: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    eta: float = 1.0,
    weight_decay_rate: float = 0.0,
    amsgrad: bool = False,
) -> Recipe:
    """Adam with ``eps`` added before bias correction, and the slots ``m``, ``v`` and ``vhat``.

    ``alpha`` becomes the hyperparameter ``lr``. It does not scale the decay; ``eta`` scales both::

        p = p - eta * (adam's step + weight_decay_rate * p)

    Example:
        >>> Adam(alpha=0.01)  # doctest: +NORMALIZE_WHITESPACE
        chainer.Adam(lr=0.01, beta1=0.9, beta2=0.999, eps=1e-08, eta=1.0, weight_decay_rate=0.0,
            amsgrad=False)
    """
    return _ADAM.recipe(locals())


def SMORMS3(lr: float = 0.001, eps: float = 1e-16) -> Recipe:
    """SMORMS3: RMSprop whose averaging window ``mem`` adapts for each element, starting from 1.

    ::

        r = 1 / (mem + 1)
        g = (1 - r) * g + r * grad
        g2 = (1 - r) * g2 + r * grad**2
        x = g**2 / (g2 + eps)
        p = p - grad * min(x, lr) / (sqrt(g2) + eps)
        mem = 1 + mem * (1 - x)

    Example:
        >>> SMORMS3()
        chainer.SMORMS3(lr=0.001, eps=1e-16)
    """
    return _SMORMS3.recipe(locals())
