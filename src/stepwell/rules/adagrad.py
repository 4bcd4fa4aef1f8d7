"""Adagrad, with an accumulator for each element or for each row."""

from stepwell.graph.ops import Term
from stepwell.graph.reductions import row_mean
from stepwell.rules.hyperparams import FRACTION, NON_NEGATIVE
from stepwell.rules.parts import accumulate, ratio, root
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import rule
from stepwell.rules.slots import Slot

_LIMITS = dict.fromkeys(("lr_decay", "initial_accumulator_value", "eps"), NON_NEGATIVE)


@rule(state="sum", limits={"eps": NON_NEGATIVE, "decay": FRACTION}, switches={"decay": 1})
def general_adagrad(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    eps: Term = None,
    decay: Term = None,
    eps_in_root: bool = False,
) -> Term:
    """Return Adagrad's step, ``lr * g / (sqrt(h) + eps)``, after adding ``g**2`` to h, ``s.sum``.

    The dialects use the options to match other frameworks. ``decay`` multiplies h before the
    addition, and ``eps_in_root`` makes the denominator ``sqrt(h + eps)``. An ``eps`` or ``decay``
    of ``None`` is left out.
    """
    scale = root(accumulate(s, g * g, decay), eps, eps_in_root)
    return ratio(lr * g, scale) if eps_in_root else lr * g / scale


def _decayed(lr: Term, lr_decay: Term, t: Term) -> Term:
    return lr if lr_decay is None else lr / (1 + (t - 1) * lr_decay)


@rule(state={"sum": Slot(init="initial_accumulator_value")}, limits=_LIMITS)
def adagrad_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    lr_decay: Term,
    initial_accumulator_value: Term,
    eps: Term,
) -> Term:
    return general_adagrad(p, g, s, t, lr=_decayed(lr, lr_decay, t), eps=eps)


@rule(state={"sum": Slot(init="initial_accumulator_value", per="row")}, limits=_LIMITS)
def rowwise_adagrad_rule(
    p: Term,
    g: Term,
    s: Term,
    t: Term,
    *,
    lr: Term,
    lr_decay: Term,
    initial_accumulator_value: Term,
    eps: Term,
) -> Term:
    # Dividing the learning rate rather than the gradient costs only one division per row.
    return _decayed(lr, lr_decay, t) / root(accumulate(s, row_mean(g * g)), eps) * g


def adagrad(
    lr: float = 0.01,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adagrad, as in ``torch.optim.Adagrad``.

    ::

        h = h + g**2
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(h) + eps)

    Args:
        lr: The learning rate.
        lr_decay: Lowers the learning rate at each step, as in the formula. 0 keeps the rate
            constant.
        weight_decay: Adds ``weight_decay * p`` to the gradient.
        initial_accumulator_value: The starting value of the state ``sum`` (h).
        eps: Added to the square root in the denominator.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> table = np.ones((3, 1))
        >>> sw.Optimizer([table], sw.adagrad(lr=0.1)).step([sw.Rows([2], [[4.0]])])
        >>> table.ravel()
        array([1. , 1. , 0.9])

    Duchi, Hazan and Singer, "Adaptive subgradient methods for online learning and stochastic
    optimization", 2011.
    """
    return Recipe(adagrad_rule, locals(), "adagrad")


def rowwise_adagrad(
    lr: float = 0.01,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    *,
    maximize: bool = False,
) -> Recipe:
    """Adagrad with one number of state for each row, which saves memory for embedding tables.

    ::

        h = h + mean(g**2 over the row)
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(h) + eps)

    A row is one index of the first axis. The arguments are those of :func:`adagrad`.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> table = np.ones((3, 2))
        >>> opt = sw.Optimizer([table], sw.rowwise_adagrad(lr=0.1))
        >>> opt.step([sw.Rows([2], [[1.0, 7.0]])])
        >>> table[2], opt.state[0]["sum"]
        (array([0.98, 0.86]), array([ 0.,  0., 25.]))
    """
    return Recipe(rowwise_adagrad_rule, locals(), "rowwise_adagrad")
