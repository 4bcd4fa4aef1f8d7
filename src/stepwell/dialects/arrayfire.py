"""The optimizers of ArrayFire-ML.

Each step begins with ``p = p - weight_decay * p``, which the learning rate does not scale. A
missing gradient is an error. ``learning_rate`` becomes the hyperparameter ``lr``.
"""

from functools import partial

from stepwell.dialects.table import Dialect
from stepwell.rules.adam import general_adam
from stepwell.rules.hyperparams import flag
from stepwell.rules.recipe import Recipe
from stepwell.rules.rmsprop import general_rmsprop
from stepwell.rules.rule import Policy
from stepwell.rules.sgd import sgd_velocity

__all__ = ["AdamOptimizer", "RMSPropOptimizer", "SGDOptimizer"]

_POLICY = Policy(missing="error")
_dialect = partial(Dialect, decay="weight", policy=_POLICY)

_SGD = _dialect(
    "arrayfire.SGDOptimizer",
    sgd_velocity,
    names={"learning_rate": "lr", "momentum": "momentum", "use_nesterov": "nesterov"},
    slots={"m_velocities": "momentum_buffer"},
)
_ADAM = _dialect(
    "arrayfire.AdamOptimizer",
    general_adam,
    names={"learning_rate": "lr", "beta1": "beta1", "beta2": "beta2", "epsilon": "eps"},
    slots={"m_biased_first": "exp_avg", "m_biased_second": "exp_avg_sq"},
    fixed={"eps_hat": True},
    policy=Policy(missing="error", count="shared"),
    choices={"shared_count": True},
)
_TEXTBOOK_ADAM = _ADAM.choosing(_POLICY, shared_count=False)
_RMSPROP = _dialect(
    "arrayfire.RMSPropOptimizer",
    general_rmsprop,
    names={"learning_rate": "lr", "rho": "alpha", "epsilon": "eps", "use_first": "centered"},
    slots={"m_second": "square_avg", "m_first": "grad_avg"},
    fixed={"lr_inside": True},
)


def SGDOptimizer(
    learning_rate: float,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    use_nesterov: bool = False,
) -> Recipe:
    """SGD. With momentum, the state ``m_velocities`` holds the velocity, scaled by ``-lr``.

    Example:
        >>> SGDOptimizer(0.1, momentum=0.9)
        arrayfire.SGDOptimizer(lr=0.1, momentum=0.9, use_nesterov=False)
    """
    return _SGD.recipe(locals())


def AdamOptimizer(
    learning_rate: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    shared_count: bool = True,
) -> Recipe:
    """Adam with ``epsilon`` added before bias correction.

    ArrayFire's one counter advances at every tensor, so results depend on the tensors' number and
    order: of P tensors, the i-th from 0 is corrected as if at step ``(t - 1) * P + i + 1``.
    ``shared_count=False`` corrects each at step t. The slots are ``m_biased_first`` and
    ``m_biased_second``.

    Example:
        >>> AdamOptimizer(0.01)
        arrayfire.AdamOptimizer(lr=0.01, beta1=0.9, beta2=0.999, epsilon=1e-08, shared_count=True)
    """
    shared_count = flag("shared_count", shared_count)
    return (_ADAM if shared_count else _TEXTBOOK_ADAM).recipe(locals())


def RMSPropOptimizer(
    learning_rate: float,
    rho: float = 0.99,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    use_first: bool = False,
) -> Recipe:
    """RMSprop with ``epsilon`` added to the root of the slot ``m_second``.

    ``use_first`` subtracts the square of ``m_first`` from ``m_second``. If rounding makes the
    difference negative, ArrayFire gives NaN, and this recipe uses zero.

    Example:
        >>> RMSPropOptimizer(0.01)
        arrayfire.RMSPropOptimizer(lr=0.01, rho=0.99, epsilon=1e-08, use_first=False)
    """
    return _RMSPROP.recipe(locals())
