"""Matrix products on stacks, for the functions that rules pass to ``sw.call``."""

from itertools import pairwise

from array_api_compat import array_namespace

from stepwell.graph.ops import Term

_STRIP = 192  # The fewest rows for which a product of their own is efficient.
_MOST_STRIPS = 4


def add_product(beta: float, x: Term, alpha: float, left: Term, right: Term) -> Term:
    """Return ``beta * x + alpha * left @ right``, by one op if the library has it."""
    if not hasattr(xp := array_namespace(x), "baddbmm"):
        return beta * x + alpha * (left @ right)
    fused = xp.addmm if x.ndim == 2 else xp.baddbmm
    return fused(x, left, right, beta=beta, alpha=alpha)


def symmetric_product(
    left: Term, right: Term, alpha: float = 1.0, beta: float = 0.0, x: Term = None
) -> Term:
    """Return ``left @ right``, or with ``x`` as :func:`add_product` does, if that is symmetric.

    torch has no product that computes one triangle. So on a CPU, a large result is computed in
    strips of rows, each from the diagonal on, and mirrored.
    """
    side, is_added = left.shape[-2], x is not None
    strips = min(side // _STRIP, _MOST_STRIPS)
    # With short sums, mirroring the strips would take longer than the products that they save.
    if strips < 2 or left.shape[-1] < 2 * _STRIP or not is_plain_cpu_tensor(left):
        return add_product(beta, x, alpha, left, right) if is_added else left @ right
    xp, result = array_namespace(left), left.new_empty((*left.shape[:-1], side))
    fused = xp.addmm if left.ndim == 2 else xp.baddbmm
    for start, end in pairwise([*(side * i // strips // 32 * 32 for i in range(strips)), side]):
        strip = result[..., start:end, start:]
        added = x[..., start:end, start:] if is_added else strip  # A beta of 0 ignores its values.
        fused(added, left[..., start:end, :], right[..., start:], beta=beta, alpha=alpha, out=strip)
        result[..., end:, start:end] = strip[..., end - start :].mT
    return result


def is_plain_cpu_tensor(x: Term) -> bool:
    """Tell whether an array is a torch tensor on a CPU, and outside autograd."""
    return bool(getattr(x, "is_cpu", False)) and not x.requires_grad
