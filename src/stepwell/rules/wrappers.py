"""The built-in wrappers, such as ``lookahead``, which modify any recipe."""

from stepwell.graph.ops import Term, maximum, where
from stepwell.graph.reductions import mean
from stepwell.rules.hyperparams import FRACTION, STEPS
from stepwell.rules.modifiers import Assign
from stepwell.rules.recipe import Recipe
from stepwell.rules.slots import Slot
from stepwell.rules.wrapper import wrapper

_LEAST_SHARE = 1e-3  # The floor on the fraction of unmasked elements that cautious divides by.


@wrapper(state={"slow": Slot(from_weight=True)}, limits={"k": STEPS, "alpha": FRACTION})
def _lookahead(update: Term, p: Term, g: Term, s: Term, t: Term, *, k: Term, alpha: Term) -> Term:
    fast, due = update(p, g).weight, t % k == 0
    s.slow = where(due, s.slow + alpha * (fast - s.slow), s.slow)
    return Assign(where(due, s.slow, fast))


@wrapper
def _cautious(update: Term, p: Term, g: Term, s: Term, t: Term, *, rescale: bool = True) -> Term:
    u = update(p, g)
    agrees = ((u.step > 0) & (u.grad > 0)) | ((u.step < 0) & (u.grad < 0))
    mask = where(agrees, 1.0, 0.0)
    step = u.step * mask  # Multiply rather than select, so that a NaN step is not hidden.
    return (step * (1 / maximum(mean(mask), _LEAST_SHARE)) if rescale else step) + u.decay


@wrapper
def _cautious_decay(update: Term, p: Term, g: Term, s: Term, t: Term) -> Term:
    u = update(p, g)
    if u.has_mixed_decay:
        raise ValueError(
            "cautious_decay masks only decoupled weight decay, such as AdamW's and Lion's. This "
            "recipe's weight_decay is a part of its gradient or its step, so it cannot be masked. "
            "Use a recipe with decoupled decay, or leave out cautious_decay"
        )
    opposed = ((u.step > 0) & (p < 0)) | ((u.step < 0) & (p > 0))
    return u.step + where(opposed, 0.0, u.decay)


def lookahead(recipe: Recipe, k: int = 5, alpha: float = 0.5) -> Recipe:
    """Lookahead: every ``k`` steps, move the weights partway back to their values ``k`` steps ago.

    ::

        p = the recipe's new weight
        if t % k == 0:  p = slow = slow + alpha * (p - slow)

    This adds the state ``lookahead_slow``, which starts as a copy of the weights. It needs no extra
    pass over memory.

    Args:
        recipe: Any recipe.
        k: The number of steps between two such moves. In parameter groups and ``opt.hyperparams``,
            its name is ``lookahead_k``.
        alpha: The fraction of the last ``k`` steps' change that is kept. In parameter groups and
            ``opt.hyperparams``, its name is ``lookahead_alpha``.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.zeros(1)
        >>> opt = sw.Optimizer([w], sw.lookahead(sw.sgd(lr=1.0), k=2))
        >>> for _ in range(2):
        ...     opt.step([np.ones(1)])
        >>> w
        array([-1.])

    Zhang et al., "Lookahead optimizer: k steps forward, 1 step back", 2019.
    """
    return _lookahead(recipe, k=k, alpha=alpha)


def cautious(recipe: Recipe, rescale: bool = True) -> Recipe:
    """Update only the elements where the step has the same sign as the gradient.

    ::

        mask = step * g > 0
        p = p - step * mask / max(mean(mask), 0.001)

    ``step`` is the amount that ``recipe`` would subtract from the weights. Decoupled weight decay
    still applies to every element.

    Args:
        recipe: Any recipe.
        rescale: If True, divide by the mask's mean, as in the formula. That takes one more pass
            over memory. In parameter groups and ``opt.hyperparams``, its name is
            ``cautious_rescale``.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.zeros(2)
        >>> opt = sw.Optimizer([w], sw.cautious(sw.sgd(lr=1.0, momentum=0.5), rescale=False))
        >>> for grad in ([4.0, 4.0], [1.0, -1.0]):
        ...     opt.step([np.array(grad)])
        >>> w
        array([-7., -4.])

    Liang et al., "Cautious optimizers: improving training with one line of code", 2024.
    """
    return _cautious(recipe, rescale=rescale)


def cautious_decay(recipe: Recipe) -> Recipe:
    """Cautious weight decay: do not decay a weight that the step is moving away from zero.

    ::

        p = p - step - (lr * weight_decay * p if step * p >= 0 else 0)

    ``step`` is the amount that ``recipe`` subtracts from the weights, without weight decay. This
    wrapper needs no state and no extra pass over memory.

    Args:
        recipe: Any recipe whose weight decay is decoupled, such as :func:`adamw` or :func:`lion`.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> w = np.ones(2)
        >>> recipe = sw.cautious_decay(sw.lion(lr=0.1, weight_decay=0.5))
        >>> sw.Optimizer([w], recipe).step([np.array([5.0, -20.0])])
        >>> w
        array([0.85, 1.1 ])

    Chen et al., "Cautious weight decay", 2025.
    """
    return _cautious_decay(recipe)
