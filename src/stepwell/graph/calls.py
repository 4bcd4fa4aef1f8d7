"""``sw.call``, which lets a rule run array code that no fused kernel can, such as a matmul."""

from collections.abc import Callable, Sequence
from numbers import Real

from stepwell.graph.caller import CALLER
from stepwell.graph.levels import Level
from stepwell.graph.nodes import LibraryCall, Node
from stepwell.graph.ops import Term, where
from stepwell.graph.values import Value, as_float

BFLOAT16, FASTEST = "bfloat16", "fastest"  # The values of a call's `precision`.


def call(
    function: Callable[..., Term],
    *values: Term,
    like: Term = None,
    every: Term = None,
    when: Term = None,
    otherwise: Term = None,
    copy: bool = True,
    precision: str | None = None,
    batch_axes: int = 0,
) -> Term:
    """Run a function of whole arrays, such as a matrix product, in the parameters' own library.

    Args:
        function: Plain array API code. Parameters of one shape are stacked along a new first axis,
            so that it can handle several at once. Hyperparameters
            arrive as Python numbers. Constants, such as strings, arrive as you passed them.
        *values: The function's arguments.
        like: A value with the shape of the result, or a tuple of such values if the function
            returns a tuple. The default is ``otherwise``, or else the first of ``values``. Pass
            ``t`` if the result is one number.
        every: Run the function only on steps that are a multiple of this.
        when: Run the function only on steps for which this condition holds, such as ``t == 1``.
        otherwise: The result on the steps when the function does not run.
        copy: ``False`` promises that the function neither changes its arguments nor returns views
            of them, which saves a copy of each.
        precision: With ``"bfloat16"``, a torch optimizer converts float32 arguments to
            bfloat16, and stores the results in bfloat16 too. With ``"fastest"``, it does that only
            where bfloat16 matrix products are faster than float32 ones.
        batch_axes: Promises that the function treats this many of the parameter's leading axes as
            a batch, such as a mixture's experts. A rank that holds a shard along them then works
            on that alone.
    """
    if precision not in (None, BFLOAT16, FASTEST):
        raise ValueError(f"precision must be None, {BFLOAT16!r} or {FASTEST!r}, got {precision!r}")
    if type(batch_axes) is not int or batch_axes < 0:
        raise ValueError(f"batch_axes must be a whole number from 0, got {batch_axes!r}")
    if not callable(function):
        raise TypeError("sw.call takes a function, and then a value from the parameter, or like=")
    due = _due(every, when, otherwise)
    if like is None:
        like = values[0] if values and isinstance(otherwise, Real | None) else otherwise
    several = isinstance(like, tuple | list)
    likes = list(like) if several else [like]
    others = list(otherwise) if isinstance(otherwise, tuple | list) else [otherwise] * len(likes)
    if len(others) != len(likes):
        raise TypeError(f"sw.call has {len(likes)} results, but {len(others)} in otherwise=")
    if not any(isinstance(x, Value) for x in (*values, *likes, due)):
        results = others if due is not None and not due else _run(function, values, several)
        return tuple(results) if several else results[0]
    _check(function, values, likes)
    graph, results = likes[0].graph, []
    arguments = tuple(Value if isinstance(x, Value) else x for x in values)
    traced = [x for x in values if isinstance(x, Value)] + ([] if due is None else [due])
    args = tuple(as_float(graph, x) for x in traced)
    for position, (model, other) in enumerate(zip(likes, others, strict=True)):
        count = len(likes) if several else None
        graph.calls.append(
            LibraryCall(
                function, arguments, position, count, due is not None, copy, precision, batch_axes
            )
        )
        level = model.node.level if model.node.level.axes else Level.TENSOR
        result = Value(graph, graph.add(Node("call", args, level, len(graph.calls) - 1)))
        results.append(result if due is None else where(due, result, other))
    return tuple(results) if several else results[0]


def _due(every: Term, when: Term, otherwise: Term) -> Term:
    """Return the condition on which an ``sw.call`` runs its function, or ``None`` for every step.

    The arguments are those of :func:`call`. The condition is that ``when`` holds and that the step
    number is a multiple of ``every``, for whichever are given. Either one requires ``otherwise``.
    """
    if every is None and when is None:
        return None
    if otherwise is None:
        raise TypeError("sw.call needs otherwise=, its result on the steps when it is not due")
    if every is not None:
        if isinstance(every, Real) and not (every >= 1 and every % 1 == 0):  # type: ignore[operator]
            raise ValueError(f"every must be a whole number of steps from 1, got {every!r}")
        if (caller := CALLER.get()) is None:
            raise TypeError("every= counts a rule's steps, so it works only inside a rule")
        when = caller.t % every == 0 if when is None else when & (caller.t % every == 0)
    if isinstance(when, Value) and when.node.level.axes:
        raise TypeError("a call is due for a whole tensor or not at all; reduce the condition")
    return when


def _run(function: Callable[..., Term], values: Sequence[Term], several: bool) -> list[Term]:
    """Run an ``sw.call`` function immediately, for a rule called with real arrays and not traced.

    The function expects stacks of parameters, so each array in ``values`` gains a first axis of
    length 1, which each result loses again. ``several`` says that the function returns a tuple.
    """
    found = function(*(x[None] if getattr(x, "ndim", 0) else x for x in values))
    return [x[0] if getattr(x, "ndim", 0) else x for x in (found if several else [found])]


def _check(function: Callable[..., Term], values: Sequence[Term], likes: Sequence[Term]) -> None:
    """Raise TypeError if an ``sw.call`` cannot be recorded in the graph.

    ``likes``, the values that give the results' shapes, must be traced and depend on the parameter.
    Each traced value must be passed directly in ``values``: the graph would not see one inside a
    tuple or list, or one that ``function`` captures in its closure.
    """
    if not likes or any(not isinstance(x, Value) or x.node.level is Level.UNIFORM for x in likes):
        raise TypeError("sw.call takes a function, and then a value from the parameter, or like=")
    if any(isinstance(m, Value) for x in values if isinstance(x, tuple | list) for m in x):
        raise TypeError("sw.call cannot pass a tuple of traced values; unpack it with *")
    cells = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    if any(isinstance(x, Value) for x in cells):
        raise TypeError(
            "the function of sw.call has captured a traced value; pass it as an argument"
        )
