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
    """Run ordinary array code, such as a matrix product, from inside a rule.

    ``function`` gets real arrays of the parameters' library, such as torch tensors. Parameters of
    the same shape are stacked, so each array has an extra first axis, with one entry for each
    parameter. Each result must have that first axis too.

    Args:
        function: The function to run. It receives hyperparameters as Python floats, and constants
            such as strings unchanged.
        *values: The arguments for ``function``.
        like: A value of the rule that has the same shape as the result, such as ``p`` or ``s.m``.
            Only its shape is used. If the result is one number for each parameter tensor, pass
            ``like=t``. If ``function`` returns a tuple, pass a tuple with a value for each result.
            Without ``like``, the shape comes from:

            - ``otherwise``, if you passed it and it is not a Python number.
            - The first of ``values``, in all other cases.

        every: Run ``function`` only when the step count ``t`` is a multiple of this number. ``t``
            starts at 1, so with ``every=10`` the first run is in step 10. To run in steps 1, 11, 21
            and so on, use ``when=(t - 1) % 10 == 0`` instead. Requires ``otherwise``.
        when: Run ``function`` only when this condition is true, such as ``t == 1``. The condition
            must be one truth value for each parameter tensor. If you also pass ``every``, both
            conditions must be true. Requires ``otherwise``.
        otherwise: The result of ``call`` for a parameter for which ``function`` does not run.
        copy: Pass ``False`` only if ``function`` neither changes its arguments nor returns views of
            them. stepwell can then skip copying the arguments.
        precision: Lets ``function`` compute in bfloat16. It is one of these:

            - ``None``: the arguments are not cast.
            - ``"bfloat16"``: every array argument is cast to bfloat16. That includes ``t`` and
              norms, but not hyperparameters. ``function`` may return bfloat16, and the rule
              receives that result as float32.
            - ``"fastest"``: the same as ``"bfloat16"`` on CUDA, and on CPUs with bfloat16
              instructions. On other CPUs, the same as ``None``.

            ``precision`` affects only torch parameters on the CPU or CUDA. It is ignored for
            float64 parameters, and in an optimizer that has ``differentiable=True``.

        batch_axes: The number of leading axes of the parameter that are batch axes for
            ``function``. For example, pass 1 if the parameter's shape is (experts, outputs, inputs)
            and ``function`` treats each expert separately. Do not count the extra first axis that
            stacking adds. If the parameter is sharded along a batch axis, each rank runs
            ``function`` on its own shard.
    """
    if precision not in (None, BFLOAT16, FASTEST):
        raise ValueError(f"precision must be None, {BFLOAT16!r} or {FASTEST!r}, got {precision!r}")
    if type(batch_axes) is not int or batch_axes < 0:
        raise ValueError(f"batch_axes must be a whole number from 0, got {batch_axes!r}")
    if not callable(function):
        raise TypeError(
            f"the first argument of sw.call must be a function, got {function!r}. Write "
            "sw.call(f, g), not sw.call(f(g))"
        )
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
        raise TypeError(
            "with every= or when=, sw.call needs otherwise=. Pass the result to use on the steps "
            "when the function does not run, such as otherwise=s.m"
        )
    if every is not None:
        if isinstance(every, Real) and not (every >= 1 and every % 1 == 0):  # type: ignore[operator]
            raise ValueError(f"every must be a whole number of steps from 1, got {every!r}")
        if (caller := CALLER.get()) is None:
            raise TypeError("every= counts a rule's steps, so it works only inside a rule")
        when = caller.t % every == 0 if when is None else when & (caller.t % every == 0)
    if isinstance(when, Value) and when.node.level.axes:
        raise TypeError(
            "when= must be one truth value for a whole tensor, but this condition has several. "
            "Reduce the value that you test, as in when=sw.max(g) > 0"
        )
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
        raise TypeError(
            "sw.call cannot tell the shape of its result. Pass like= with a value from the "
            "parameter that has this shape, such as like=p or like=s.m. For one number, pass like=t"
        )
    if any(isinstance(m, Value) for x in values if isinstance(x, tuple | list) for m in x):
        raise TypeError("sw.call cannot pass a tuple of traced values; unpack it with *")
    cells = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    if any(isinstance(x, Value) for x in cells):
        raise TypeError(
            "the function given to sw.call has captured a traced value: it uses one of the rule's "
            "variables directly. Pass that variable as an argument, as in sw.call(f, g, lr)"
        )
