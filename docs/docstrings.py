"""A Griffe extension. Docstrings are written for ``help``; this fits them for the site."""

import re

import griffe

_MARKDOWN = {
    r":(?:attr|class|func|meth|mod):`~?": "`",
    r"^ *::\n": "",
    r"::$": ":",
    r"^Example:$": "Examples:",  # Only under the plural does Griffe look for doctests.
}

# The rest of these classes is for the other layers of stepwell.
_PUBLIC = {
    "Rule": ("name", "using"),
    "Recipe": ("name", "hyperparams", "using"),
    "Slot": ("init", "per", "reduced", "_", "shape", "from_weight"),
}


def _is_overridable(function: griffe.Function) -> bool:
    """Tell whether a function is one of the optimizers' properties, which Griffe does not know."""
    return any(str(decorator.value) == "overridable" for decorator in function.decorators)


class Markdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            for pattern, text in _MARKDOWN.items():
                obj.docstring.value = re.sub(pattern, text, obj.docstring.value, flags=re.M)

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        for name, member in list(cls.members.items()):
            public = _PUBLIC.get(cls.name, () if member.is_special else (name,))
            if name not in ("__init__", "__call__", *public):
                cls.del_member(name)
            elif isinstance(member, griffe.Function) and _is_overridable(member):
                cls.set_member(name, griffe.Attribute(name, docstring=member.docstring))
        if cls.name == "FusedOptimizer":  # Its methods are public, but it is not.
            cls.docstring = None

    def on_module(self, *, mod: griffe.Module, **_: object) -> None:
        if mod.parent and mod.parent.exports:
            mod.public = mod.name in mod.parent.exports
