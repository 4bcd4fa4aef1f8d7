"""The public operators: ``rmsprop``, ``adagrad``, and ``apply`` for any recipe."""

import functools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Literal, SupportsFloat

from stepwell.dialects import caffe2, paddle
from stepwell.engine.rows import Rows
from stepwell.engine.salts import has_values, hash_weights, new_salt, read_salt
from stepwell.engine.state import check_complete, new_slot, read_count
from stepwell.formats.dtypes import type_name
from stepwell.formats.noise import SALT
from stepwell.graph.nodes import FIRST_SLOT
from stepwell.graph.ops import Term
from stepwell.jobs.job import describe, prefix_errors, setting_for
from stepwell.ops import replays
from stepwell.ops.calls import run
from stepwell.ops.libraries import framework_of
from stepwell.plan.settings import Setting
from stepwell.plan.storage import may_round_randomly
from stepwell.rules.hyperparams import FINITE, unknown_name
from stepwell.rules.modifiers import Assign
from stepwell.rules.recipe import Recipe, require_recipe
from stepwell.rules.rule import keeping, variant
from stepwell.types import Array, StateView

Rounding = Literal["stochastic", "nearest"]
_SEQUENCES = (tuple, list)
_RMSPROP = caffe2.RmsProp(lr=0.0).rule


@variant(_RMSPROP, limits={"lr": FINITE})
def _rmsprop_update(p: Term, g: Term, s: Term, t: Term, **hyperparams: Term) -> Assign:
    """The rule behind ``ops.rmsprop``: Caffe2's RMSprop, returning its step as the new "weight".

    That operator has no weights. It passes the gradient as ``p``, so the output array for ``p``
    receives the step.
    """
    return Assign(_RMSPROP(p, g, s, t, **hyperparams))


_RMSPROP_RECIPE = Recipe(_rmsprop_update, caffe2.RmsProp(lr=0.0).hyperparams, "ops.rmsprop")
_ADAGRAD_RECIPE = paddle.Adagrad(1.0)
# The names of each input and its output in error messages.
_RMSPROP_NAMES = {"grad": "out[0]", "mean_squares": "out[1]", "mom": "out[2]"}
_ADAGRAD_NAMES = {"param": "out[0]", "moment": "out[1]"}
_APPLY_NAMES = {"param": "out[0]", "state": "out[1]"}


def rmsprop(
    grad: Array,
    mean_squares: Array,
    mom: Array,
    lr: SupportsFloat,
    *,
    decay: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = 1e-5,
    step: SupportsFloat | None = None,
    rounding: Rounding = "stochastic",
    out: Sequence[Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Caffe2's ``RmsProp`` operator, which returns the update and does not apply it to weights.

    ::

        mean_squares = decay * mean_squares + (1 - decay) * grad**2
        update = mom = momentum * mom + lr * grad / sqrt(mean_squares + epsilon)

    Args:
        grad: A dense gradient.
        mean_squares: The average of the squared gradients.
        mom: The last update.
        lr: The learning rate, as a number or an array of one element. If ``lr`` is positive,
            subtract the returned update from the weights.
        decay: The coefficient of the moving average ``mean_squares``.
        momentum: The factor that multiplies ``mom`` in each step.
        epsilon: Added to ``mean_squares`` under the square root.
        step: The number of this step, from 1. Stochastic rounding needs it. Never use a number
            twice, even after you zero the state: it would give the same rounding noise again.
        rounding: How 16-bit results are rounded: ``"stochastic"`` or ``"nearest"``.
        out: Arrays for the three results, or ``None`` for a new one. The update may overwrite
            ``grad``.

    Returns:
        ``(update, mean_squares, mom)``.

    Example:
        >>> import numpy as np
        >>> from stepwell import ops
        >>> grad, mean_squares, mom = np.array([2.0, -4.0]), np.zeros(2), np.zeros(2)
        >>> ops.rmsprop(grad, mean_squares, mom, 0.5, decay=0.75, epsilon=0.0)
        (array([ 1., -1.]), array([1., 4.]), array([ 1., -1.]))
    """
    setting = _setting(
        _RMSPROP_RECIPE, lr=lr, decay=decay, momentum=momentum, epsilon=epsilon, rounding=rounding
    )
    if isinstance(grad, Rows) or getattr(grad, "is_sparse", False):
        raise TypeError("grad is sparse, but ops.rmsprop returns a dense update; use ops.apply")
    update, mean_squares, mom = _run_named(
        setting, grad, _RMSPROP_NAMES, (grad, mean_squares, mom), out, step, lr
    )
    return update, mean_squares, mom


def adagrad(
    param: Array,
    grad: Array,
    moment: Array,
    lr: SupportsFloat,
    *,
    epsilon: float = 1e-6,
    step: SupportsFloat | None = None,
    rounding: Rounding = "stochastic",
    out: Sequence[Array] | None = None,
) -> tuple[Array, Array]:
    """PaddlePaddle's ``adagrad`` operator.

    ::

        moment = moment + grad**2
        param = param - lr * grad / (sqrt(moment) + epsilon)

    Args:
        param: The weights.
        grad: An array, :class:`stepwell.Rows` or a COO tensor. With either of the last two,
            you must also pass ``out=(param, moment)``.
        moment: The sum of the squared gradients.
        lr: A number, or an array of one element.
        epsilon: Added to ``sqrt(moment)``.
        step: The number of this step, from 1. Stochastic rounding needs it. Never use a number
            twice, even after you zero the state: it would give the same rounding noise again.
        rounding: How 16-bit results are rounded: ``"stochastic"`` or ``"nearest"``.
        out: Arrays for the two results, or ``None`` for a new one.

    Returns:
        ``(param, moment)``.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> from stepwell import ops
        >>> table, moment = np.ones(3), np.zeros(3)
        >>> rows = sw.Rows([2, 2], [1.0, 3.0])
        >>> ops.adagrad(table, rows, moment, 0.5, epsilon=0.0, out=(table, moment))
        (array([1. , 1. , 0.5]), array([ 0.,  0., 16.]))
    """
    setting = _setting(_ADAGRAD_RECIPE, lr=lr, epsilon=epsilon, rounding=rounding)
    param, moment = _run_named(setting, grad, _ADAGRAD_NAMES, (param, moment), out, step, lr)
    return param, moment


def apply(
    recipe: Recipe,
    param: Array,
    grad: Array,
    state: StateView,
    *,
    step: SupportsFloat,
    out: Sequence[Array] | None = None,
    lazy: bool | None = None,
    rounding: Rounding = "stochastic",
) -> tuple[Array, MutableMapping[str, Array]]:
    """Run one step of any recipe on one parameter, with state that the caller keeps.

    Args:
        recipe: The rule and its hyperparameters.
        param: The weights.
        grad: An array, :class:`stepwell.Rows` or a COO tensor. With either of the last two,
            you must also pass ``out=(param, state)``.
        state: The optimizer state, by name. Pass an empty dict to start. For 16-bit weights, step 1
            adds the key ``"weight:salt"`` to it. That is a hash of the starting weights, which
            seeds their stochastic rounding.
        step: The number of this step, from 1.
        out: An array for the weights and a dict of arrays for the slots, or ``None`` for new
            ones. The dict gains any slot that it lacks.
        lazy: With ``True``, rows that a sparse gradient does not list keep their values and state.
        rounding: How 16-bit results are rounded: ``"stochastic"`` or ``"nearest"``.

    Returns:
        ``(param, state)``.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> from stepwell import ops
        >>> w, state = np.ones(2), {}
        >>> for step in (1, 2):
        ...     w, state = ops.apply(sw.adam(lr=0.1), w, np.array([5.0, -20.0]), state, step=step)
        >>> w, list(state)
        (array([0.8, 1.2]), ['exp_avg', 'exp_avg_sq'])
    """
    count = _count(step)
    param_out, state_out = _outputs(out, _APPLY_NAMES)
    state_out = {} if state_out is None else state_out
    if not hasattr(param, "ndim"):
        describe(framework_of(param), param, "param")
    setting = _setting_for(require_recipe(recipe), param, state, state_out, rounding, lazy)
    inputs, outs, new = [param], [param_out], 0
    for k, name in enumerate(setting.plan.slots, FIRST_SLOT):
        slot, slot_out = state.get(name), state_out.get(name)
        new |= (slot is None or count == 1) << k
        if slot is None:
            dtype = describe(framework := framework_of(param), param, "param").dtype
            slot = new_slot(framework, setting, name, param, dtype, state)
            slot_out = slot if slot_out is None else slot_out
        inputs.append(slot)
        outs.append(slot_out)
    names = _names(tuple(setting.plan.slots))
    salt = _first_salt(setting, param) if count == 1 else state.get(SALT)
    salt_value = 0 if salt is None else read_salt("state", salt)
    param, *slots = run(setting, grad, inputs, outs, names, step=count, new=new, salt=salt_value)
    if salt is not None:
        state_out[SALT] = salt
    for name, slot in zip(setting.plan.slots, slots, strict=True):
        if state_out.get(name) is not slot:
            state_out[name] = slot
    return param, state_out


def _first_salt(setting: Setting, param: Array) -> Array | None:
    """Hash the weights into a salt for the rounding noise, as an optimizer's first step does.

    Returns ``None`` if nothing is rounded stochastically, or if the weights have no values.
    """
    if not may_round_randomly(setting, type_name(param.dtype)):
        return None
    buffer = describe(framework := framework_of(param), param, "param")
    return new_salt(param, hash_weights(framework, param, buffer)) if has_values(buffer) else None


@functools.lru_cache(maxsize=256)
def _names(slots: tuple[str, ...]) -> Mapping[str, str]:
    return {"param": "out[0]"} | {f"state[{name!r}]": f"out[1][{name!r}]" for name in slots}


def _count(step: SupportsFloat) -> float:
    if (count := read_count("this call", step)) < 1:
        raise ValueError(f"step counts from 1, got {step!r}")
    return count


def _setting(recipe: Recipe, **values: object) -> Setting:
    """Return the setting for a recipe, with ``values`` overriding its own."""
    setting = replays.read(recipe, values)
    if setting.rounding == "compensated":
        raise ValueError(
            "an operator keeps no residual (the rounding error carried between steps), so its "
            "rounding cannot be 'compensated'; use 'stochastic' or 'nearest'"
        )
    return setting


def _setting_for(
    recipe: Recipe,
    param: Array,
    state: object,
    state_out: object,
    rounding: Rounding,
    lazy: bool | None,
) -> Setting:
    """Validate the state's keys, and return a setting that writes every given state array.

    Even a slot that the rule does not change must be written, so that it reaches the output.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of slots by name, got {type(state).__name__}")
    if not isinstance(state_out, MutableMapping):
        raise TypeError(f"out[1] must be a dict of slots by name, got {type(state_out).__name__}")
    setting = prefix_errors(
        "param:", _setting(recipe, rounding=rounding, lazy=lazy).for_ndim, param.ndim
    )
    given = tuple(name for name in state if state[name] is not None)
    key = (recipe.rule, setting.plan, param.dtype, tuple(param.shape), given, *state, *state_out)
    if (held := replays.KEPT.stored.get(key)) is None:
        declared = recipe.rule.state
        for name in (*state, *state_out):
            if name not in declared and name != SALT:
                raise ValueError(unknown_name(recipe.name, "slot", name, declared))
        check_complete(setting_for(setting, "param", param), "param", state, counted=False)
        held = tuple(k for k in declared if k in setting.plan.slots or k in given)
        if recipe.rule.is_built_in:
            replays.keep(replays.KEPT.stored, key, held)
    # The plan already writes the weight and each of these slots.
    if len(held) < len(setting.plan.program.stores):
        return setting
    recipe = Recipe(keeping(recipe.rule, held), recipe.hyperparams, recipe.name)
    return _setting(recipe, rounding=rounding, lazy=lazy).for_ndim(param.ndim)


def _outputs(out: object, names: Mapping[str, str]) -> Sequence[Array]:
    if out is None:
        return [None] * len(names)
    if not isinstance(out, _SEQUENCES):
        raise TypeError(f"out must be a tuple ({', '.join(names)}), got {type(out).__name__}")
    if len(out) != len(names):
        raise ValueError(f"out must hold {len(names)} entries ({', '.join(names)}), got {len(out)}")
    return out


def _run_named(
    setting: Setting,
    grad: Array,
    names: Mapping[str, str],
    inputs: Sequence[Array],
    out: object,
    step: SupportsFloat | None,
    lr: SupportsFloat,
) -> list[Array]:
    outs, count = _outputs(out, names), None if step is None else _count(step)
    return run(setting, grad, inputs, outs, names, step=count, lr=lr)
