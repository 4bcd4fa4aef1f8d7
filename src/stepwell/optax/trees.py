"""Matches the pytrees of gradients and weights to the leaves that a state was made for."""

from collections.abc import Iterator
from typing import Any

import jax

from stepwell.types import Array


def _is_none(value: object) -> bool:
    return value is None


def labels(tree: object) -> list[str]:
    """Return a name for each leaf, such as ``params['w']``, for error messages."""
    return [f"params{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(tree)]


def at_leaves(
    outline: object, tree: object, name: str, *, may_have_more: bool = False
) -> list[Array]:
    """List the values in the pytree ``tree``, in the order of the leaves of the pytree ``outline``.

    ``outline`` has the structure of the parameters, and ``tree`` holds their gradients, weights or
    state. A ``None`` in ``tree`` gives ``None`` for every leaf below it. A different structure
    raises a ValueError that calls the tree ``name``. With ``may_have_more``, ``tree`` may hold
    anything where ``outline`` has ``None``, as a whole Equinox model does beside its filtered copy.
    """

    def walk(like: object, given: object, label: str) -> Iterator[object]:
        if like is None:
            if not may_have_more and jax.tree.leaves(given):
                raise ValueError(
                    f"{label} is not None, but it was None when the state was made; call init with "
                    "the new parameters"
                )
            return
        node: Any
        children, node = jax.tree.flatten_with_path(like, is_leaf=lambda x: x is not like)
        if children and jax.tree_util.treedef_is_leaf(node):
            yield given
            return
        try:
            parts = [None] * len(children) if given is None else node.flatten_up_to(given)
        except ValueError as error:
            raise ValueError(f"{label} does not have the state's structure: {error}") from None
        for (path, child), part in zip(children, parts, strict=True):
            yield from walk(child, part, label + jax.tree_util.keystr(path))

    return list(walk(outline, tree, name))


def with_leaves(count: int, params: object, updates: object) -> object:
    """Return the first of ``params`` and the gradients ``updates`` that has ``count`` leaves.

    This recovers the parameters' pytree structure when the rule has no slots that would show it. If
    neither fits, ``updates`` is tried with each ``None`` replaced by 0, which JAX counts as a leaf.
    Returns ``None`` if that does not fit either.
    """
    filled = jax.tree.map(lambda _: 0, updates, is_leaf=_is_none)
    trees = (updates, filled) if params is None else (params, updates, filled)
    return next((x for x in trees if len(jax.tree.leaves(x)) == count), None)


def has_none(tree: object) -> bool:
    return any(map(_is_none, jax.tree.leaves(tree, is_leaf=_is_none)))


def pruned_like(updates: object, changes: object) -> object:
    """Give ``changes``, the pytree of computed updates, the structure of the gradients ``updates``.

    Where the gradients have a single ``None`` for a whole subtree, and ``changes`` has no array in
    that subtree, the result has a single ``None`` too.
    """

    def prune(given: object, change: object) -> object:
        return None if given is None and not jax.tree.leaves(change) else change

    return jax.tree.map(prune, updates, changes, is_leaf=_is_none)
