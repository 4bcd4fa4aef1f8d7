"""Checks that parameters agree on what they share: ``sw.total`` sums and per-optimizer state."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from stepwell.graph.nodes import FIRST_SLOT, ancestors
from stepwell.graph.reductions import COUNTING
from stepwell.plan.settings import Setting, describe_number
from stepwell.plan.trace import Plan, per_plan


class Formula(NamedTuple):
    """How a rule computes a per-optimizer slot, such as Prodigy's ``d``.

    Attributes:
        maths: A hash of the expression, which is equal for the same formula in different plans.
        numbers: The indices of the hyperparameters that it reads.
    """

    maths: Hashable
    numbers: tuple[int, ...]


def shared_slots(setting: Setting) -> dict[str, Hashable]:
    """Map the name of each per-optimizer slot, such as Prodigy's ``d``, to an identifying key.

    The key is the rule that owns the slot, with the name. Parameters whose settings give equal keys
    share one value of that slot, even if they are in different groups.
    """
    rule, slots = setting.recipe.rule, setting.plan.declared
    return {name: (rule.owner_of(name), name) for name, slot in slots if slot.per == "optimizer"}


@per_plan
def _formulas(plan: Plan) -> Mapping[str, Formula]:
    program, names, formulas = plan.program, list(plan.slots), {}
    operands = dict(enumerate(names, FIRST_SLOT))
    for operand, root in program.shared_stores:
        order = ancestors(program.graph, [root], program.totals)
        known: dict[int, int] = {}
        for i, (op, args, _, detail) in ((i, program.graph[i]) for i in order):
            if op in ("total", "number", "load"):
                named: Any = {"total": plan.totals, "number": plan.sources, "load": operands}
                known[i] = hash((op, named[op][int(detail)]))
            else:
                known[i] = hash((op, detail, *map(known.get, args)))
        numbers = tuple(program.graph[i].index for i in order if program.graph[i].op == "number")
        formulas[operands[operand]] = Formula(known[root], numbers)
    return formulas


def check_alike(settings: Iterable[Setting]) -> None:
    """Raise ValueError if settings of one rule disagree on its totals or per-optimizer state.

    All parameters must sum each ``sw.total`` in the same pass, and must compute each per-optimizer
    slot by the same formula from the same hyperparameter values.
    """
    totals: dict[object, dict[int, int]] = {}
    slots: dict[Hashable, tuple[Hashable, list[float]]] = {}
    for setting in settings:
        plan, name, asked = setting.plan, setting.recipe.name, dict[object, dict[int, int]]()
        for (owner, number), after in zip(plan.totals, plan.program.total_passes, strict=True):
            if number != COUNTING:
                asked.setdefault(owner, {})[number] = after
        if any(totals.setdefault(owner, passes) != passes for owner, passes in asked.items()):
            raise ValueError(
                f"{name} must call sw.total equally often, and after the same reductions, for all "
                "parameters that call it; one that has nothing to add can pass 0 * g"
            )
        for slot, formula in _formulas(plan).items():
            ours = [setting.numbers[i] for i in formula.numbers]
            maths, theirs = slots.setdefault(shared_slots(setting)[slot], (formula.maths, ours))
            if (maths, theirs) != (formula.maths, ours):
                differing = (
                    i for i, a, b in zip(formula.numbers, ours, theirs, strict=False) if a != b
                )
                cause = next(
                    (describe_number(setting, i)[0] for i in differing), f"{name}: the options"
                )
                raise ValueError(
                    f"{cause} must be the same for all parameters, since they share {slot!r}"
                )
