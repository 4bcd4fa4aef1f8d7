"""The formulas that several rules share."""

from stepwell.graph.ops import Term, clip, is_single, maximum, minimum, sqrt, where
from stepwell.graph.reductions import mean

_SPLITTER = 2.0**29 + 1  # float64 has 29 more bits than float32.


def average(
    old: Term, decay: Term, g: Term, *, squared: bool = False, incremental: bool = False
) -> Term:
    """Return an exponential moving average after one update with ``g``, or with its square.

    By default this is ``decay * old + (1 - decay) * g``. With ``incremental`` it is
    ``old + (1 - decay) * (g - old)``. They differ only in rounding, but float32 holds a decay of
    0.999 so coarsely that they drift 1e-5 apart.
    """
    if incremental:
        return old + (1 - decay) * ((g * g if squared else g) - old)
    return decay * old + ((1 - decay) * g * g if squared else (1 - decay) * g)


def accumulate(s: Term, squares: Term, decay: Term = None) -> Term:
    """Add ``squares`` to Adagrad's accumulator ``s.sum``, and return the accumulator's new value.

    If ``decay`` is given, the old value is multiplied by it first.
    """
    s.sum = (s.sum if decay is None else decay * s.sum) + squares
    return s.sum


def heavy_ball(
    s: Term, u: Term, momentum: Term, *, nesterov: bool = False, share: Term = None
) -> Term:
    """Apply momentum to the direction ``u``, and update ``s.momentum_buffer``.

    The buffer adds ``share`` in place of ``u`` if that is given, as SGD's dampening needs. If
    ``momentum`` is ``None``, ``u`` is returned unchanged.
    """
    if momentum is None:
        return u
    s.momentum_buffer = b = momentum * s.momentum_buffer + (u if share is None else share)
    return u + momentum * b if nesterov else b


def decaying(u: Term, weight_decay: Term, p: Term) -> Term:
    """Return ``u + weight_decay * p``, for a rule that applies weight decay itself."""
    return u if weight_decay is None else u + weight_decay * p


def warmed(x: Term, t: Term, steps: Term) -> Term:
    """Return ``x`` with a linear warm-up from 0 over ``steps`` steps. ``None`` means no warm-up."""
    return x if steps is None else x * minimum(t / steps, 1)


def root(v: Term, eps: Term, eps_in_root: bool = False) -> Term:
    """Return ``sqrt(v) + eps``, or ``sqrt(v + eps)``. An ``eps`` of ``None`` is left out."""
    if eps is None:
        return sqrt(v)
    return sqrt(v + eps) if eps_in_root else sqrt(v) + eps


def ratio(a: Term, b: Term) -> Term:
    """Return ``a / b``, or 0 where ``b`` is 0, as it is for an accumulator that is still empty."""
    return where(b == 0, 0.0, a / b)


def shrink(x: Term, threshold: Term) -> Term:
    """Soft-threshold ``x``: move it toward zero by ``threshold``, without crossing zero."""
    return x - clip(x, -threshold, threshold)


def single(x: Term) -> Term:
    """Round a float64 scalar to float32's precision, by Veltkamp's splitting."""
    scaled = x * _SPLITTER
    return scaled - (scaled - x)


def held(x: Term, t: Term) -> Term:
    """Round a scalar to float32's precision if the parameter is computed in float32.

    This imitates frameworks that keep scalars in the parameter's dtype. ``t`` is the rule's step
    argument.
    """
    return where(is_single(t), single(x), x)


def factored_inverse_root(rows: Term, columns: Term) -> Term:
    """Estimate ``1 / sqrt(v)`` for a matrix ``v``, from its means along its last two axes."""
    return (rows / mean(rows, axis=-2)) ** -0.5 * columns**-0.5


def normalized_by_factors(p: Term, g: Term, s: Term, decay: Term, eps: Term, most: Term) -> Term:
    """Divide ``g`` by the root of its second moment, and clip the result to an rms of ``most``.

    This updates ``s.exp_avg_sq_row`` and ``s.exp_avg_sq_col``, or for a vector ``s.exp_avg_sq``.
    """
    if p.ndim < 2:
        s.exp_avg_sq = v = average(s.exp_avg_sq, decay, g * g + eps)
        u = g / sqrt(v)
    else:
        s.exp_avg_sq_row = r = average(s.exp_avg_sq_row, decay, mean(g * g, axis=-1) + eps)
        s.exp_avg_sq_col = c = average(s.exp_avg_sq_col, decay, mean(g * g, axis=-2) + eps)
        u = g * factored_inverse_root(r, c)
    return u * (1 / maximum(1, sqrt(mean(u * u)) / most))
