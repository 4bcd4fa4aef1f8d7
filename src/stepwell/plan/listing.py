"""Formats a plan as readable text, for ``explain``."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from stepwell.graph.levels import Level
from stepwell.graph.nodes import FIRST_EXTENT, FIRST_SLOT, REDUCTIONS, Node, ancestors
from stepwell.plan.average import AVERAGE, CLOCK, TIMES, VISITS
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.plans import LENGTH, REACHED
from stepwell.plan.program import Pass
from stepwell.plan.trace import Plan

# The slots that only record which steps a tensor or a row has missed.
BOOKKEEPING = frozenset({*TIMES, REACHED, LENGTH})
_ALIASES = {
    AVERAGE: "ema_average",
    CLOCK: "ema_clock",
    VISITS[0]: "ema_row_clock",
    VISITS[1]: "ema_row_clock_rest",
}
# Each entry of the key: a pattern that finds its use in a listing, the term, and its meaning.
_KEY = (
    (r"", "p, g", "a parameter and its gradient"),
    (r"\bs\.", "s.name", "the optimizer state of that name"),
    (r"\bx\d", "x1, x2, ...", "intermediate values; the numbers are only labels"),
    (r"= .*\bstep\b", "step", "the parameter's step count, which is 1 in its first step"),
    (r"\bscale\b", "scale", "the factor by which clip_norm multiplies the gradient"),
    (r"ema_average", "ema_average", "the average of the weights that ema_decay keeps"),
    (r"ema_clock", "ema_clock", "an internal counter of ema_decay, which you can ignore"),
    (r"ema_row_clock", "ema_row_clock", "a counter like ema_clock, for each row"),
    (r"scratch", "scratch[i]", "a temporary array, which exists only during the step"),
    (r"is_new", "is_new(s.name)", "true in the step that creates this state"),
    (r"is_float32", "is_float32", "true if the step computes in float32, and not in float64"),
    (r"\bposition\b", "position", "the parameter's index among those that have this rule"),
    (r"\bpopulation\b", "population", "the number of parameters that have this rule"),
    (r"\btotal\(", "total(x)", "the sum of x over all parameters"),
    (r"per step", "per step", "computed once in each step, from the hyperparameters"),
    (r"per optimizer", "per optimizer", "computed once in each step, from all parameters"),
    (r"per tensor", "per tensor", "computed once in each step for each parameter tensor"),
    (r"per row", "per row", "computed once for each row"),
    (r"per index", "per index of...", "computed once for each position along those axes"),
    (r"per element", "per element", "computed for each weight"),
    (r"store ", "store", "writes a value to memory"),
)
_DEEPEST_LINE = 16  # The most ops that one line may nest.
_PROPERTIES = ("position", "population")
_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "pow": "**",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "logical_and": "&",
    "logical_or": "|",
}


def key_to(lines: Iterable[str]) -> list[str]:
    """Return a line that explains each term which these lines of listings use."""
    text = "\n".join(lines)
    return [f"  {term:15} {meaning}" for use, term, meaning in _KEY if re.search(use, text)]


def _shown(plan: Plan, hidden: Container[int]) -> set[int]:
    """Return the nodes that serve more than bookkeeping, whose operands are ``hidden``."""
    program = plan.program
    passes = list(filter(None, (program.measure, *program.passes, program.commit, program.idle)))
    stores = [*program.stores, *program.shared_stores, *(x for one in passes for x in one.stores)]
    roots = [i for k, i in stores if k not in hidden]
    roots += [i for one in passes for sweep in one.sweeps for i in sweep.sums]
    roots += [i for cut in program.cuts for i in cut.nodes]
    return set(ancestors(program.graph, [i for i in roots if i < len(program.graph)]))


def listing(plan: Plan) -> tuple[int, tuple[str, ...]]:
    """Return the number of passes over memory, and pseudo-code for what each computes and stores.

    Bookkeeping is left out, and so is a pass that has nothing to do.
    """
    program = plan.program
    nodes, operands = program.graph, ["p", "g", *(_ALIASES.get(x, f"s.{x}") for x in plan.slots)]
    hidden = {k for k, name in enumerate(plan.slots, FIRST_SLOT) if name in BOOKKEEPING}
    shown = _shown(plan, hidden)
    operands += [f"scratch[{k}]" for k in range(len(program.scratch))]
    stored = [node for _, node in program.stores + program.idle.stores]
    uses = Counter([arg for node in nodes for arg in node.args] + stored)
    # A value gets a line of its own if it is shared, or is used at a finer level than its own.
    named = {i for i, node in enumerate(nodes) if node.args and uses[i] != 1}
    named |= {a for n in nodes for a in n.args if nodes[a].args and nodes[a].level != n.level}
    handed = (i for cut in program.cuts for _, i in cut.inputs + cut.results)
    named |= {i for i in (*stored, *handed) if nodes[i].args}
    named |= {i for cut in program.cuts for i in cut.nodes} | set(program.sums)
    depths: list[int] = []
    for i, node in enumerate(nodes):
        depths.append(max((depths[arg] + 1 for arg in node.args if arg not in named), default=0))
        if depths[i] >= _DEEPEST_LINE:
            named.add(i)

    def leaf(node: Node) -> str:
        if node.op == "const":
            return f"{node.constant:g}"
        if node.op == "number":
            name, *indices = plan.sources[node.index]
            return str(name) + "".join(f"[{index}]" for index in indices)
        if node.op == "single":
            return "is_float32"
        if node.op == "property":
            axis = node.index - FIRST_EXTENT
            return f"p.shape[{axis}]" if axis >= 0 else _PROPERTIES[node.index]
        if node.op == "fact":
            return str(node.detail)
        return operands[node.index] if node.op == "load" else f"is_new({operands[node.index]})"

    def expression(i: int, leaves: Sequence[Node]) -> str:
        op, args = nodes[i].op, [term(arg, leaves) for arg in nodes[i].args]
        if op == "call":
            call = plan.calls[nodes[i].index]
            op = getattr(call.function, "__name__", op)
            args[-1:] = [f"when={args[-1]}"] if call.conditional else args[-1:]
        elif op == "abs" and nodes[nodes[i].args[0]].op == "const":
            return args[0]  # abs(constant) is how the graph writes a number at every element.
        elif op in REDUCTIONS and plan.ndim and nodes[i].level.axes:
            axes = nodes[nodes[i].args[0]].level.axes - nodes[i].level.axes
            args.append(f"axis={tuple(axis for axis in range(plan.ndim) if axis in axes)}")
        return f" {_SYMBOLS[op]} ".join(args) if op in _SYMBOLS else f"{op}({', '.join(args)})"

    def term(i: int, leaves: Sequence[Node]) -> str:
        if not nodes[i].args:
            return leaf(leaves[i])
        if i in named:
            return f"x{i}"
        text = expression(i, leaves)
        return f"({text})" if nodes[i].op in _SYMBOLS else text

    def lines(
        title: str, order: Iterable[int], stores: Stores, leaves: Sequence[Node] = nodes
    ) -> list[str]:
        body = [
            f"  per {nodes[i].level.name:9} x{i} = {expression(i, leaves)}"
            for i in order
            if i in named and i in shown
        ]
        body += [
            f"  store         {operands[k]} = {term(i, leaves)}"
            for k, i in stores
            if k not in hidden
        ]
        return [f"{title}:", *body] if body else []

    def of_pass(title: str, one: Pass) -> list[str]:
        scalars = [i for i in one.scalars if i not in program.sums]  # Earlier passes took the sums.
        order = [*scalars, *(i for s in one.sweeps for i in (*s.rows, *s.elements, *s.sums))]
        own = (i for i in dict.fromkeys(order) if i < len(nodes) and program.nodes[i].args)
        # A pass reads scratch copies of the slots that the array library overwrites before it.
        return lines(title, own, one.stores, program.nodes)

    measure, passes = program.measure, int(bool(program.measure))
    text = of_pass("pass 1, to measure the gradient's norm", measure) if measure else []
    listed = {
        i for i, node in enumerate(nodes) if node.level is Level.ELEMENT and node.op != "call"
    }
    for number, one in enumerate(program.passes):
        text += (found := of_pass(f"pass {passes + 1}", one))
        passes += bool(found)
        for cut in program.cuts[number : number + 1]:
            stores = cut.results
            if cut is program.cuts[-1]:
                stores += program.library_stores
            order = set(ancestors(nodes, [*cut.nodes, *dict(stores).values()], listed)) - listed
            if order:
                text += lines(
                    "outside the compiled passes, finish the reductions and run any sw.call",
                    sorted(order),
                    stores,
                )
            listed |= order
    if program.shared_stores:
        order = set(ancestors(nodes, dict(program.shared_stores).values(), program.totals))
        text += lines(
            "at the end, update the state that all parameters share",
            sorted(order - {*program.totals}),
            program.shared_stores,
        )
    for title, one in (
        ("at the end, update the state that has one number for each tensor", program.commit),
        ("in place of all this, for a parameter that has no gradient", program.idle),
    ):
        if any(k not in hidden for k, _ in one.stores):
            text += of_pass(title, one)
    return passes, tuple(text)
