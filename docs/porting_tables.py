"""Write the tables of dialects.md from the dialects' code. Run it after changing a dialect."""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import stepwell as sw
from stepwell import dialects
from stepwell.dialects.table import Dialect
from stepwell.plan.trace import Guards, plan
from stepwell.rules import adam, rmsprop, sgd
from stepwell.rules.regularized import adagrad_da_strided

PAGE = Path(__file__).with_name("dialects.md")
Constructor = Callable[..., sw.Recipe]

# Each family's modules in stepwell.rules, and the recipes that have torch's maths.
# transformers.Adafactor is in no family: its section of the page is not generated.
FAMILIES = {
    "SGD and momentum": (("sgd",), [sw.sgd]),
    "Adagrad": (("adagrad",), [sw.adagrad]),
    "RMSprop": (("rmsprop",), [sw.rmsprop]),
    "Adam": (("adam",), [sw.adam, sw.adamw]),
    "Adadelta and SMORMS3": (("adadelta", "smorms3"), [sw.adadelta]),
    "Rules with an l1 penalty": (("regularized",), []),
}
DECAYS = {"gradient": "`g += λw`", "weight": "`w -= λw`", "weight_by_rate": "`w -= lr·λw`"}
MISSING = {"skip": "skipped", "zeros": "zero gradient", "error": "error"}
COUNTS = {"tensor": "this parameter", "global": "the optimizer", "shared": "all updates"}


class Row:
    """What the tables say about one constructor, when it is called with its defaults."""

    def __init__(self, constructor: Constructor) -> None:
        self.parameters = inspect.signature(constructor).parameters
        required = {k: 0.1 for k, p in self.parameters.items() if p.default is p.empty}
        self.recipe = constructor(**required)
        self.rule = rule = self.recipe.rule
        # A built-in recipe is treated as a dialect that renames nothing.
        self.table = rule if isinstance(rule, Dialect) else None
        self.base = rule.base if self.table else rule
        self.fixed = rule.fixed if self.table else {}
        self.arguments = (
            {ours: k for k, ours in rule.names.items()}
            if self.table
            else {k: k for k in self.parameters}
        )
        self.family = self.base.__module__.rpartition(".")[2]

    def constructor(self) -> str:
        shown = [
            name if p.default is p.empty else f"{name}={p.default!r}".replace("e-0", "e-")
            for name, p in self.parameters.items()
            if name != "maximize"
        ]
        name = f"**{self.recipe.name}**" if self.table else f"**sw.{self.recipe.name}** (torch)"
        return f"{name} `{', '.join(shown)}`"

    def epsilon(self) -> str:
        if "eps" not in self.arguments:
            return "none"
        if self.family == "adam":
            return "`√v + ε`" if self.fixed.get("eps_hat") else "`√v̂ + ε`"
        if self.family == "adadelta":
            return "inside both square roots"
        if self.family == "smorms3":
            return "`√v + ε` and `v + ε`"
        option = self.arguments.get("eps_in_root")
        inside = self.recipe.hyperparams[option] if option else self.fixed.get("eps_in_root")
        default, other = ("`√(v + ε)`", "`√v + ε`") if inside else ("`√v + ε`", "`√(v + ε)`")
        return f"{default}, or {other} with `{option}={not inside}`" if option else default

    def momentum(self) -> str:
        if "momentum" not in self.arguments:
            return "none"
        if self.base is rmsprop.rmsprop_rescaled_buffer:
            return "`b = lr·(μb + u)`"
        if self.base in (sgd.sgd_velocity, sgd.sgd_momentum_squared, rmsprop.rmsprop_velocity):
            return "`b = μb - lr·u`"
        return "`b = μb + lr·u`" if self.fixed.get("lr_inside") else "`b = μb + u`"

    def slots(self) -> str:
        def describe(name: str, slot: sw.Slot) -> str:
            start = self.recipe.hyperparams.get(slot.init, slot.init)
            shown = bool(start) and slot.per != "tensor"  # A power's 1 only means "not yet set".
            return f"`{name}`" + f" = {start:g}" * shown + " per row" * (slot.per == "row")

        return (
            ", ".join(
                describe(*item) for item in self.rule.state.items() if item[0] != "power_step"
            )
            or "none"
        )

    def decay(self) -> str:
        if self.base is adam.adam_with_multiplier:
            return "`w -= eta·λw`"
        if "weight_decay" not in self.parameters:
            return "none"
        if self.table:
            return DECAYS[self.table.decay]
        decoupled = self.recipe.hyperparams["decoupled_weight_decay"]
        return DECAYS["weight_by_rate" if decoupled else "gradient"]

    def unlisted_rows(self) -> str:
        if self.rule.policy.lazy:
            return "left alone"
        idle = plan(self.recipe, self.recipe.hyperparams, Guards()).program.ignores_zeros
        return "get a zero gradient (no effect)" if idle else "get a zero gradient"

    def missing_gradient(self) -> str:
        return MISSING[self.rule.policy.missing]

    def count(self) -> str:
        reads_it = self.family == "adam" or self.base is adagrad_da_strided
        return COUNTS[self.rule.policy.count] if reads_it else "none"


COLUMNS = {
    "Constructor": Row.constructor,
    "Epsilon": Row.epsilon,
    "Momentum": Row.momentum,
    "State": Row.slots,
    "Weight decay": Row.decay,
    "Rows not in a sparse gradient": Row.unlisted_rows,
    "No gradient": Row.missing_gradient,
    "Step count": Row.count,
}


def table(rows: list[Row]) -> Iterator[str]:
    """Yield a table's lines, without the columns that no row has anything for."""
    columns = {title: list(map(cell, rows)) for title, cell in COLUMNS.items()}
    columns = {title: cells for title, cells in columns.items() if set(cells) != {"none"}}
    for cells in (columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)):
        yield f"| {' | '.join(cells)} |"


def tables() -> str:
    systems = [getattr(dialects, name) for name in dialects.__all__]
    rows = [Row(getattr(system, name)) for system in systems for name in system.__all__]
    lines = []
    for title, (modules, built_in) in FAMILIES.items():
        members = [*map(Row, built_in), *(row for row in rows if row.family in modules)]
        lines += ["", f"## {title}", "", *table(members)]
    return "\n".join(lines)


def updated(page: str) -> str:
    """Return the page with fresh tables between its two marks."""
    marked = (
        r"(?<=<!-- tables: python docs/porting_tables.py -->\n).*(?=\n\n<!-- end of tables -->)"
    )
    before, after = re.split(marked, page, flags=re.S)
    return before + tables() + after


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
