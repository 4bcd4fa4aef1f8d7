"""SOAP's linear algebra: a Gram matrix for each axis of a parameter, and its eigenvectors.

These functions run through ``sw.call``, so each array is a stack with one more leading axis.
"""

from collections.abc import Callable
from typing import NamedTuple

from array_api_compat import array_namespace, device, is_torch_array

from stepwell.graph.ops import Term
from stepwell.rules.products import is_plain_cpu_tensor, symmetric_product

_SHIFT = 1e-30  # Added to every eigenvalue for stability. It changes no eigenvector.


class Axes(NamedTuple):
    """How SOAP merges a parameter's axes, and which axes get a preconditioner matrix.

    Attributes:
        longest: ``max_precondition_dim``. A longer axis is not preconditioned.
        merged: ``merge_dims``: whether neighbouring axes are joined.
        channels_last: Whether the last of four axes is moved to second place before merging.
    """

    longest: int
    merged: bool
    channels_last: bool

    def _order(self, ndim: int) -> tuple[int, ...]:
        moves = self.merged and self.channels_last and ndim == 4
        return (0, 3, 1, 2) if moves else tuple(range(ndim))

    def sizes(self, shape: tuple[int, ...]) -> list[int]:
        """Return the lengths of a parameter's axes after merging, or ``shape``'s if merging is off.

        Merging drops axes of length 1, and joins neighbouring axes as long as the product of
        their lengths is at most ``longest``.
        """
        if not self.merged:
            return list(shape)
        sizes = [1]
        for size in (shape[axis] for axis in self._order(len(shape)) if shape[axis] != 1):
            fits = sizes[-1] == 1 or sizes[-1] * size <= self.longest
            sizes[-1:] = [sizes[-1] * size] if fits else [sizes[-1], size]
        return sizes

    def side(self, shape: tuple[int, ...], axis: int) -> int:
        """Return n, where SOAP's Gram matrix and eigenbasis for ``axis`` are both n by n.

        ``shape`` is the parameter's, and ``axis`` counts its axes after merging. n is that axis's
        length, or 1 for a placeholder if the axis is longer than ``longest`` or does not exist.
        """
        sizes = self.sizes(shape)
        return sizes[axis] if axis < len(sizes) and sizes[axis] <= self.longest else 1

    def view(self, x: Term) -> Term:
        """Reshape a stack of parameters to their merged axes."""
        if not self.merged:
            return x
        order = (0, *(1 + axis for axis in self._order(x.ndim - 1)))
        sizes = self.sizes(tuple(x.shape[1:]))
        return array_namespace(x).permute_dims(x, order).reshape((x.shape[0], *sizes))

    def restore(self, x: Term, like: Term) -> Term:
        """Undo :meth:`view`, giving ``x`` the shape of ``like``."""
        if not self.merged:
            return x
        order = (0, *(1 + axis for axis in self._order(like.ndim - 1)))
        x = x.reshape([like.shape[axis] for axis in order])
        return array_namespace(x).permute_dims(x, tuple(map(order.index, range(like.ndim))))


def _used(matrices: Term) -> list[tuple[int, Term]]:
    """List ``(axis, matrix)`` for each of a parameter's axes that SOAP preconditions.

    ``matrices`` has a Gram matrix or an eigenbasis for each axis, or a 1 by 1 placeholder if the
    axis is not preconditioned. Axes count from 1, since ``sw.call`` stacks parameters along axis 0.
    """
    return [(axis, one) for axis, one in enumerate(matrices, 1) if one.shape[-1] > 1]


def _copied_numbers(matrices: Term) -> list[Term]:
    """Return SOAP's per-axis matrices as a list, in which each 1 by 1 matrix is a fresh copy.

    A 1 by 1 matrix is the placeholder for an axis that is not preconditioned. The caller overwrites
    the list's other entries with new arrays. The list then has no view of the caller's arguments,
    as ``sw.call(copy=False)`` requires.
    """
    return [one if one.shape[-1] > 1 else one * 1 for one in matrices]


def rotated(x: Term, axes: Axes, back: bool, *bases: Term) -> Term:
    """Rotate ``x`` into the eigenbasis of each axis, or with ``back``, out of it."""
    xp, y = array_namespace(x), axes.view(x)
    for axis, q in _used(bases):
        shape, count, side = y.shape, y.shape[0], y.shape[axis]
        if axis == 2 == y.ndim - 1:
            y = y @ (xp.matrix_transpose(q) if back else q)
        elif axis == 1 < y.ndim - 1:
            y = ((q if back else xp.matrix_transpose(q)) @ y.reshape((count, side, -1))).reshape(
                shape
            )
        else:
            y = xp.moveaxis(y, axis, -1)
            product = y.reshape((count, -1, side)) @ (xp.matrix_transpose(q) if back else q)
            y = xp.moveaxis(product.reshape(y.shape), -1, axis)
    return axes.restore(y if _used(bases) else y * 1, x)


def with_products(g: Term, axes: Axes, beta: float, *grams: Term) -> tuple[Term, ...]:
    """Return SOAP's averaged Gram matrices ``grams``, each updated with the gradient ``g``.

    An axis's matrix becomes ``beta * gram + (1 - beta) * G @ G.T``, where G is ``g`` reshaped to
    have a row for each index of that axis. ``axes`` says how the parameter's axes are merged first.
    """
    xp, y, moved = array_namespace(g), axes.view(g), _copied_numbers(grams)
    for axis, gram in _used(grams):
        rows = xp.moveaxis(y, axis, 1).reshape((y.shape[0], y.shape[axis], -1))
        moved[axis - 1] = symmetric_product(rows, xp.matrix_transpose(rows), 1 - beta, beta, gram)
    return tuple(moved)


def eigenbases(*grams: Term) -> tuple[Term, ...]:
    """Return each matrix's eigenvectors as columns, the largest eigenvalue's first."""
    return tuple(_wherever_possible(_eigenbasis, gram) for gram in grams)


def _eigenbasis(gram: Term) -> Term:
    """Return a Gram matrix's eigenvectors as columns, the largest eigenvalue's first.

    This works in float64 and shifts the diagonal, because LAPACK can fail or return NaN in float32,
    or on rows of exact zeros.
    """
    xp = array_namespace(gram)
    shift = _SHIFT * xp.eye(gram.shape[-1], dtype=xp.float64, device=device(gram))
    vectors = xp.linalg.eigh(xp.astype(gram, xp.float64) + shift)[1]
    return xp.astype(xp.flip(vectors, axis=-1), gram.dtype)


def _orthonormal(x: Term) -> Term:
    """Return Q of the QR decomposition. On a CPU, torch can do that without making R."""
    xp = array_namespace(x)
    if is_plain_cpu_tensor(x):
        return xp.linalg.householder_product(*x.geqrf())
    return xp.linalg.qr(x)[0]


def _wherever_possible(function: Callable[[Term], Term], x: Term) -> Term:
    """Run ``function`` on x's device, or on the CPU if a torch device lacks float64 or the op."""
    try:
        return function(x)
    except (TypeError, RuntimeError):
        if not is_torch_array(x) or x.is_cpu or x.is_cuda:
            raise
    return function(x.cpu()).to(x.device)


def refreshed(axes: Axes, v: Term, *grams_and_bases: Term) -> tuple[Term, ...]:
    """Improve SOAP's eigenbases by one step of power iteration, and sort each by eigenvalue.

    ``grams_and_bases`` is each axis's Gram matrix, followed by each axis's eigenbasis. ``v`` is
    Adam's second moment in those bases, and ``axes`` says how its axes are merged. Returns ``v``
    reordered to match the sorted bases, then the Gram matrices, then the new bases.
    """
    xp, half, y = array_namespace(v), len(grams_and_bases) // 2, axes.view(v)
    grams, old = grams_and_bases[:half], grams_and_bases[half:]
    bases, each = _copied_numbers(old), xp.arange(v.shape[0], device=device(v))[:, None]
    for axis, q in _used(old):
        rows = xp.matrix_transpose(q)
        images = rows @ grams[axis - 1]  # The vectors are kept as rows, which are quick to reorder.
        order = xp.argsort(-xp.sum(images * rows, axis=-1), stable=True)
        y = xp.moveaxis(xp.moveaxis(y, axis, 1)[each, order], 1, axis)
        bases[axis - 1] = _wherever_possible(_orthonormal, xp.matrix_transpose(images[each, order]))
    v = axes.restore(y if _used(old) else y * 1, v)
    return v, *map(_flushed, (*grams, *bases))


def _flushed(x: Term) -> Term:
    """Set subnormal values to zero, because some CPUs are very slow on them.

    They appear when the Gram entries of a rare token decay over many steps.
    """
    xp = array_namespace(x)
    if is_plain_cpu_tensor(x):  # One pass, and no temporaries.
        return x.hardshrink(xp.finfo(x.dtype).smallest_normal)
    return xp.where(xp.abs(x) < xp.finfo(x.dtype).smallest_normal, xp.zeros_like(x), x)
