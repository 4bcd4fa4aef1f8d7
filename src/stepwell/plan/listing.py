"""Formats a plan as readable text, for ``explain``."""

from collections import Counter
from collections.abc import Iterable, Sequence

from stepwell.graph.levels import Level
from stepwell.graph.nodes import FIRST_EXTENT, REDUCTIONS, Node, ancestors
from stepwell.plan.cuts import Stores
from stepwell.plan.program import Pass
from stepwell.plan.trace import Plan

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


def listing(plan: Plan) -> list[str]:
    """Return lines of pseudo-code that show what each pass over memory computes and stores."""
    program = plan.program
    nodes, operands = program.graph, ["p", "g", *(f"s.{name}" for name in plan.slots)]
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
            if i in named
        ]
        return [
            f"{title}:",
            *body,
            *(f"  store         {operands[k]} = {term(i, leaves)}" for k, i in stores),
        ]

    def of_pass(title: str, one: Pass) -> list[str]:
        scalars = [i for i in one.scalars if i not in program.sums]  # Earlier passes took the sums.
        order = [*scalars, *(i for s in one.sweeps for i in (*s.rows, *s.elements, *s.sums))]
        own = (i for i in dict.fromkeys(order) if i < len(nodes) and program.nodes[i].args)
        # A pass reads scratch copies of the slots that the array library overwrites before it.
        return lines(title, own, one.stores, program.nodes)

    text = of_pass("gradient norm", program.measure) if program.measure else []
    listed = {
        i for i, node in enumerate(nodes) if node.level is Level.ELEMENT and node.op != "call"
    }
    for number, one in enumerate(program.passes):
        text += of_pass(f"pass {number + 1}", one)
        for cut in program.cuts[number : number + 1]:
            stores = cut.results
            if cut is program.cuts[-1]:
                stores += program.library_stores
            order = set(ancestors(nodes, [*cut.nodes, *dict(stores).values()], listed)) - listed
            if order:
                text += lines("then in the array library", sorted(order), stores)
            listed |= order
    if program.shared_stores:
        order = set(ancestors(nodes, dict(program.shared_stores).values(), program.totals))
        text += lines(
            "finally, once for all parameters",
            sorted(order - {*program.totals}),
            program.shared_stores,
        )
    for title, one in (("finally", program.commit), ("without a gradient", program.idle)):
        if one.stores:
            text += of_pass(title, one)
    return text
