"""A plan as text, for people."""

from stepwell.graph.nodes import Node
from stepwell.plan.program import Pass
from stepwell.plan.trace import Plan

_PER = ("step", "tensor", "row", "block", "element")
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
    """Write out what each pass computes, and at which level."""
    program = plan.program
    nodes, operands = program.nodes, ["p", "g", *(f"s.{name}" for name in plan.slots)]
    stored = [node for _, node in program.stores + program.idle.stores]
    uses = [arg for node in nodes for arg in node.args] + stored
    # A value gets a line of its own if it is shared, or is used at a finer level than its own.
    named = {i for i, node in enumerate(nodes) if node.args and uses.count(i) != 1}
    named |= {a for n in nodes for a in n.args if nodes[a].args and nodes[a].level != n.level}
    named |= {node for node in stored if nodes[node].args}

    def leaf(node: Node) -> str:
        if node.op == "const":
            return f"{node.constant:g}"
        if node.op == "number":
            name, *indices = plan.sources[node.index]
            return str(name) + "".join(f"[{index}]" for index in indices)
        if node.op == "single":
            return "is_float32"
        if node.op == "fact":
            return str(node.detail)
        return operands[node.index] if node.op == "load" else f"is_new({operands[node.index]})"

    def expression(i: int) -> str:
        op, args = nodes[i].op, [term(arg) for arg in nodes[i].args]
        return f" {_SYMBOLS[op]} ".join(args) if op in _SYMBOLS else f"{op}({', '.join(args)})"

    def term(i: int) -> str:
        if not nodes[i].args:
            return leaf(nodes[i])
        if i in named:
            return f"x{i}"
        return f"({expression(i)})" if nodes[i].op in _SYMBOLS else expression(i)

    def lines(title: str, one: Pass) -> list[str]:
        order = [*one.scalars, *(i for s in one.sweeps for i in (*s.rows, *s.elements, *s.sums))]
        body = [
            f"  per {_PER[nodes[i].level]:8} x{i} = {expression(i)}"
            for i in dict.fromkeys(order)
            if i in named
        ]
        stores = [f"  store        {operands[k]} = {term(node)}" for k, node in one.stores]
        return [f"{title}:", *body, *stores]

    text = lines("gradient norm", program.measure) if program.measure else []
    for number, one in enumerate(program.passes, 1):
        text += lines(f"pass {number}", one)
    for title, one in (("finally", program.commit), ("without a gradient", program.idle)):
        text += lines(title, one) if one.stores else []
    return text
