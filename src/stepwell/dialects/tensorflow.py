"""The optimizers of ``tf.compat.v1.train``.

Rows that a sparse gradient does not list keep their values and state, except under Adam. As in
TensorFlow, every hyperparameter except an accumulator's initial value is rounded to float32.
``learning_rate`` becomes the hyperparameter ``lr``. Arguments that follow ``use_locking`` or
``global_step`` in TensorFlow are keyword-only here.
"""

from collections.abc import Mapping
from typing import Any

from stepwell.dialects.table import UNSWITCHED, Checks, Dialect
from stepwell.rules.adadelta import adadelta_rule
from stepwell.rules.adagrad import general_adagrad
from stepwell.rules.adam import adam_running_powers
from stepwell.rules.hyperparams import POSITIVE, Hyperparam
from stepwell.rules.recipe import Recipe
from stepwell.rules.regularized import adagrad_da_strided, ftrl_rule, proximal_adagrad_rule
from stepwell.rules.rmsprop import general_rmsprop
from stepwell.rules.rule import Policy, Rule
from stepwell.rules.sgd import sgd_rule

__all__ = [
    "AdadeltaOptimizer",
    "AdagradDAOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "FtrlOptimizer",
    "MomentumOptimizer",
    "ProximalAdagradOptimizer",
    "RMSPropOptimizer",
]

_START = "initial_accumulator_value"
# There is no epsilon, so a start of 0 would divide by zero.
_ABOVE_ZERO = Hyperparam(limits=POSITIVE)
_PENALTIES = {"l1_regularization_strength": "l1", "l2_regularization_strength": "l2"}


def _dialect(name: str, base: Rule, names: Mapping[str, str], **table: Any) -> Dialect:
    """Make a dialect with TensorFlow's conventions: float32 hyperparameters and lazy updates."""
    names = {"learning_rate": "lr", **names}
    singles = [k for k, ours in names.items() if ours not in (_START, "nesterov", "centered")]
    return Dialect(name, base, names, singles=singles, **{"policy": Policy(lazy=True), **table})


_MOMENTUM = _dialect(
    "tensorflow.MomentumOptimizer",
    sgd_rule,
    names={"momentum": "momentum", "use_nesterov": "nesterov"},
    slots={"momentum": "momentum_buffer"},
    declare={"momentum": UNSWITCHED},
)
_ADAGRAD = _dialect(
    "tensorflow.AdagradOptimizer",
    general_adagrad,
    names={},
    slots={"accumulator": "sum"},
    start={"accumulator": _START},
    declare={_START: _ABOVE_ZERO},
)
_ADAGRAD_DA = _dialect(
    "tensorflow.AdagradDAOptimizer",
    adagrad_da_strided,
    names={
        "initial_gradient_squared_accumulator_value": _START,
        **_PENALTIES,
        "step_increment": "stride",
    },
    slots={"gradient_accumulator": "grad_sum", "gradient_squared_accumulator": "sum"},
    checks=Checks(limits={"initial_gradient_squared_accumulator_value": POSITIVE}),
    policy=Policy(lazy=True, count="global"),
)
_PROXIMAL = _dialect(
    "tensorflow.ProximalAdagradOptimizer",
    proximal_adagrad_rule,
    names={_START: _START, **_PENALTIES},
    slots={"accumulator": "sum"},
    checks=Checks(limits={"learning_rate": POSITIVE}),
)
_FTRL = _dialect(
    "tensorflow.FtrlOptimizer",
    ftrl_rule,
    names={
        "learning_rate_power": "lr_power",
        _START: _START,
        **_PENALTIES,
        "l2_shrinkage_regularization_strength": "l2_shrinkage",
        "beta": "beta",
    },
    slots={"accum": "sum", "linear": "linear"},
)
_RMSPROP = _dialect(
    "tensorflow.RMSPropOptimizer",
    general_rmsprop,
    names={"decay": "alpha", "momentum": "momentum", "epsilon": "eps", "centered": "centered"},
    slots={"rms": "square_avg", "mg": "grad_avg", "momentum": "momentum_buffer"},
    fixed={"eps_in_root": True, "lr_inside": True, "incremental": True},
    start={"rms": 1.0},
    declare={"momentum": UNSWITCHED},
)
_ADAM = _dialect(
    "tensorflow.AdamOptimizer",
    adam_running_powers,
    names={"beta1": "beta1", "beta2": "beta2", "epsilon": "eps"},
    slots={
        "m": "exp_avg",
        "v": "exp_avg_sq",
        "beta1_power": "beta1_power",
        "beta2_power": "beta2_power",
        "power_step": "power_step",
    },
    fixed={"eps_hat": True, "incremental": True, "always_single": True},
    policy=Policy(count="global"),
)
_ADADELTA = _dialect(
    "tensorflow.AdadeltaOptimizer",
    adadelta_rule,
    names={"rho": "rho", "epsilon": "eps"},
    slots={"accum": "square_avg", "accum_update": "acc_delta"},
)


def MomentumOptimizer(
    learning_rate: float, momentum: float, *, use_nesterov: bool = False
) -> Recipe:
    """Momentum whose slot ``momentum`` sums gradients, as torch's does.

    Example:
        >>> MomentumOptimizer(0.1, 0.9)
        tensorflow.MomentumOptimizer(lr=0.1, momentum=0.9, use_nesterov=False)
    """
    return _MOMENTUM.recipe(locals())


def AdagradOptimizer(learning_rate: float, initial_accumulator_value: float = 0.1) -> Recipe:
    """Adagrad without an epsilon, so the slot ``accumulator`` must start above 0.

    Example:
        >>> AdagradOptimizer(0.1)
        tensorflow.AdagradOptimizer(lr=0.1, initial_accumulator_value=0.1)
    """
    return _ADAGRAD.recipe(locals())


def AdagradDAOptimizer(
    learning_rate: float,
    *,
    initial_gradient_squared_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
    step_increment: float = 1,
) -> Recipe:
    """AdagradDA, like :func:`stepwell.adagrad_da`, but starting from zero.

    **An element's first update discards its starting weight.**

    The penalties grow with ``T = step_increment * t``, where t counts all the optimizer's steps,
    also for a row or a tensor that had no gradient in some. ``step_increment=2`` is what the graph
    of the Java class ``AdaGradDA`` was seen to do. The slots are ``gradient_accumulator`` and
    ``gradient_squared_accumulator``.

    Example:
        >>> AdagradDAOptimizer(0.1, step_increment=2)  # doctest: +NORMALIZE_WHITESPACE
        tensorflow.AdagradDAOptimizer(lr=0.1, initial_gradient_squared_accumulator_value=0.1,
            l1_regularization_strength=0.0, l2_regularization_strength=0.0, step_increment=2.0)
    """
    return _ADAGRAD_DA.recipe(locals())


def ProximalAdagradOptimizer(
    learning_rate: float,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
) -> Recipe:
    """:func:`stepwell.proximal_adagrad`, with the slot ``accumulator``.

    Example:
        >>> ProximalAdagradOptimizer(0.1)  # doctest: +NORMALIZE_WHITESPACE
        tensorflow.ProximalAdagradOptimizer(lr=0.1, initial_accumulator_value=0.1,
            l1_regularization_strength=0.0, l2_regularization_strength=0.0)
    """
    return _PROXIMAL.recipe(locals())


def FtrlOptimizer(
    learning_rate: float,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
    *,
    l2_shrinkage_regularization_strength: float = 0.0,
    beta: float | None = 0.0,
) -> Recipe:
    """FTRL, like :func:`stepwell.ftrl`, but starting from zero.

    **An element's first update discards its starting weight.**

    The slots are ``accum`` and ``linear``. A ``beta`` of ``None`` means 0.

    Example:
        >>> FtrlOptimizer(0.1)  # doctest: +NORMALIZE_WHITESPACE
        tensorflow.FtrlOptimizer(lr=0.1, learning_rate_power=-0.5, initial_accumulator_value=0.1,
            l1_regularization_strength=0.0, l2_regularization_strength=0.0,
            l2_shrinkage_regularization_strength=0.0, beta=0.0)
    """
    beta = 0.0 if beta is None else beta
    return _FTRL.recipe(locals())


def RMSPropOptimizer(
    learning_rate: float,
    decay: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = 1e-10,
    *,
    centered: bool = False,
) -> Recipe:
    """RMSprop whose slot ``rms`` starts at 1, with ``epsilon`` under the root.

    The slot ``momentum`` holds the last step, rate included. ``centered`` adds the slot ``mg``.

    Example:
        >>> RMSPropOptimizer(0.01)  # doctest: +NORMALIZE_WHITESPACE
        tensorflow.RMSPropOptimizer(lr=0.01, decay=0.9, momentum=0.0, epsilon=1e-10,
            centered=False)
    """
    return _RMSPROP.recipe(locals())


def AdamOptimizer(
    learning_rate: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8
) -> Recipe:
    """Adam with ``epsilon`` added before bias correction, and the slots ``m`` and ``v``.

    All tensors share one step count. Rows that a sparse gradient does not list count as having a
    zero gradient, and keep moving.

    Example:
        >>> AdamOptimizer()
        tensorflow.AdamOptimizer(lr=0.001, beta1=0.9, beta2=0.999, epsilon=1e-08)
    """
    return _ADAM.recipe(locals())


def AdadeltaOptimizer(
    learning_rate: float = 0.001, rho: float = 0.95, epsilon: float = 1e-8
) -> Recipe:
    """:func:`stepwell.adadelta`, with the slots ``accum`` and ``accum_update``.

    Example:
        >>> AdadeltaOptimizer(1.0)
        tensorflow.AdadeltaOptimizer(lr=1.0, rho=0.95, epsilon=1e-08)
    """
    return _ADADELTA.recipe(locals())
