"""A Griffe extension. Docstrings are written for ``help``; this fits them for the site."""

import re

import griffe

_MARKDOWN = {
    r":(?:class|func):`(stepwell\.\w+)`": r"[`\1`][\1]",
    r"the\s+manual's\s+Options\s+page": "[Options](../options.md)",
    r":(?:attr|class|func|meth|mod):`~?": "`",
    r"^ *::\n": "",
    r"::$": ":",
    r"^Example:$": "Examples:",  # Only under the plural does Griffe look for doctests.
}

# The rest of these classes is for the other layers of stepwell.
_PUBLIC = {
    "Rule": ("using",),
    "Recipe": ("name", "hyperparams", "using"),
    "Slot": ("init", "per", "reduced", "_", "shape", "from_weight"),
}

# The site does not define these types, so it leaves out any annotation that has one.
_INTERNAL_TYPE = re.compile(
    r"\b(Array|DeferredArray|Explanation|GroupView|Limits|ParamsT|Rounding|Split|StateView|Term"
    r"|Unpack)\b"
)


def _shown(annotation: str | griffe.Expr | None) -> str | griffe.Expr | None:
    return None if _INTERNAL_TYPE.search(str(annotation)) else annotation


def _is_overridable(function: griffe.Function) -> bool:
    """Tell whether a function is one of the optimizers' properties, which Griffe does not know."""
    return any(str(decorator.value) == "overridable" for decorator in function.decorators)


class Markdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            for pattern, text in _MARKDOWN.items():
                obj.docstring.value = re.sub(pattern, text, obj.docstring.value, flags=re.M)

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if func.returns and not _shown(func.returns):
            func.returns = "tuple" if str(func.returns).startswith("tuple") else "object"
        if func.name == "wrapper" and func.overloads:  # Only its overloads name all the keywords.
            func.parameters = func.overloads[-1].parameters
        for parameter in func.parameters:
            parameter.annotation = _shown(parameter.annotation)

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        if attr.annotation and not _shown(attr.annotation):
            attr.annotation = ""  # With None, a dataclass's signature would lose the field.

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        for name, member in list(cls.members.items()):
            if name not in _PUBLIC.get(cls.name, ("__init__",) if member.is_special else (name,)):
                cls.del_member(name)
            elif isinstance(member, griffe.Function) and _is_overridable(member):
                cls.set_member(name, griffe.Attribute(name, docstring=member.docstring))
        if cls.name == "FusedOptimizer":  # Its methods are public, but it is not.
            cls.docstring = None

    def on_module(self, *, mod: griffe.Module, **_: object) -> None:
        if mod.parent and mod.parent.exports:
            mod.public = mod.name in mod.parent.exports
