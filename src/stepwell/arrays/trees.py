"""Flattening of parameters in nested lists, tuples and dicts. A nested key is a path tuple."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import NoneType
from typing import Any

from stepwell.types import Array

Tree = dict[Hashable, "Tree | None"]  # The structure of nested containers. None marks an array.
_CONTAINERS = (Mapping, list, tuple)


def _children(container: Iterable[object]) -> dict[Hashable, object]:
    return dict(container if isinstance(container, Mapping) else enumerate(container))


def _key(path: tuple[Hashable, ...]) -> Hashable:
    return path if len(path) > 1 else path[0]


def flatten(params: Iterable[object]) -> tuple[Tree, list[tuple[Hashable, Array]]]:
    """Return the structure of nested containers, and each array with its key."""
    leaves = []

    def visit(container: Iterable[object], path: tuple[Hashable, ...]) -> Tree:
        tree: Tree = {}
        for name, child in _children(container).items():
            tree[name] = visit(child, (*path, name)) if isinstance(child, _CONTAINERS) else None
            if tree[name] is None:
                leaves.append((_key((*path, name)), child))
        return tree

    return visit(params, ()), leaves


def _count(tree: Tree | None) -> int:
    return 1 if tree is None else sum(map(_count, tree.values()))


class Nesting:
    """Flattens values, such as gradients, that are nested like the parameters."""

    def __init__(self, tree: Tree, array_type: type | tuple[type, ...]) -> None:
        self.tree, self._array_type = tree, array_type
        self._flat = all(child is None for child in tree.values())

    def in_order(self, values: object, what: str, for_all: type = NoneType) -> list[Any]:
        """Return one value for each parameter. ``what`` names the values in error messages.

        A single value of the type ``for_all`` may replace an inner container, and then applies to
        every parameter in that container.
        """
        if self._flat:
            return self._level(self.tree, values, what, ())
        return list(self._leaves(self.tree, values, what, for_all, ()))

    def _leaves(
        self, tree: Tree, values: object, what: str, for_all: type, path: tuple[Hashable, ...]
    ) -> Iterator[object]:
        pairs = zip(tree.items(), self._level(tree, values, what, path), strict=True)
        for (name, child), value in pairs:
            if child is None or isinstance(value, for_all):
                yield from [value] * _count(child)
            else:
                yield from self._leaves(child, value, what, for_all, (*path, name))

    def _level(
        self, tree: Tree, values: object, what: str, path: tuple[Hashable, ...]
    ) -> list[object]:
        where = f" under {_key(path)!r}" if path else ""
        if isinstance(values, Mapping):
            if extra := values.keys() - tree.keys():
                key = _key((*path, extra.pop()))
                raise ValueError(f"the {what} name {key!r}, which is not a parameter")
            if len(values) < len(tree):
                key = _key((*path, next(name for name in tree if name not in values)))
                raise ValueError(f"the {what} lack an entry for parameter {key!r}")
            return [values[name] for name in tree]
        if isinstance(values, self._array_type) or not isinstance(values, Iterable):
            kind = type(values).__name__
            raise TypeError(f"the {what}{where} must be a list or a dict, got {kind}")
        ordered = list(values)
        if len(ordered) != len(tree):
            raise ValueError(f"got {len(ordered)} {what} for {len(tree)} parameters{where}")
        return ordered
