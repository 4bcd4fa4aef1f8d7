"""The keyword options that every optimizer takes, such as ``clip_norm``, and their validation."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal, TypedDict, get_args

from stepwell.formats.registry import STATE_DTYPES
from stepwell.plan.trace import Guards
from stepwell.rules.hyperparams import FRACTION, POSITIVE, flag, number, unknown_name
from stepwell.rules.recipe import Recipe
from stepwell.types import Group, GroupView

BackendName = Literal["cpu", "cuda", "foreach", "interpret"]
Rounding = Literal["nearest", "stochastic", "compensated"]
GUARDS = Guards._fields
CLIPPING = ("clip_norm", "clip_value")
# If the user gave these, loading a checkpoint does not change them.
STORAGE = ("rounding", "state_dtype")
PER_PARAMETER = ("lazy", *STORAGE, *CLIPPING)
# A parameter group that is added later copies these from the existing groups, where those agree.
SHARED = ("skip_nonfinite", "seed", "ema_decay", "monitor")
OPTIONS = (*PER_PARAMETER, *SHARED)  # Stored and saved in each group, beside its hyperparameters.
_CHOICES = {"rounding": get_args(Rounding), "state_dtype": STATE_DTYPES}
# The cutoff for "did you mean". At difflib's default, weight_decay would suggest ema_decay.
_LIKENESS = 0.75
# Other libraries' keywords, each with the one that stepwell has for it.
SYNONYMS = {
    name: ours
    for names, ours in (
        ("max_grad_norm max_norm global_clipnorm grad_clip clip_grad_norm", "clip_norm"),
        ("clipvalue clip_grad_value", "clip_value"),
        ("momentum_dtype variance_dtype mu_dtype", "state_dtype"),
        ("ema_momentum use_ema", "ema_decay"),
        ("learning_rate", "lr"),
    )
    for name in names.split()
}
# What to do in place of other libraries' keywords.
_ADVICE = {name: f"Use {ours}." for name, ours in SYNONYMS.items()} | {
    name: advice
    for names, advice in (
        ("optim_bits", 'For 8-bit state, pass state_dtype="int8".'),
        ("kahan_sum use_kahan_summation", 'Pass rounding="compensated".'),
        (
            "bf16_stochastic_round stochastic_rounding",
            "Leave it out: that rounding is the default.",
        ),
        ("is_paged min_8bit_size block_wise block_size", "Leave it out: it has no counterpart."),
        ("learning_rate", "The learning rate is called lr."),
        ("warmup_steps", "For a warm-up, use a learning-rate scheduler."),
        ("defer", "Build the optimizer without it, and then call the method defer()."),
        (
            "relative_step scale_parameter warmup_init",
            "That argument belongs to transformers' Adafactor. To use that algorithm, import "
            "stepwell.dialects, and pass stepwell.dialects.transformers.Adafactor(...) to "
            "stepwell.torch.RecipeOptimizer.",
        ),
    )
    for name in names.split()
}
NORM_EPS = 1e-6  # Added to the norm that clipping divides by, as in torch's clip_grad_norm_.


class Options(TypedDict, total=False):
    """The keyword options that every optimizer takes.

    Attributes:
        lazy: With ``True``, rows that a sparse gradient does not list keep their values and
            state. With ``False``, the result is that of the equal dense gradient.
        clip_norm: Scale the gradients so that their joint 2-norm is at most this. The norm covers
            the groups that have this option, and they must agree on it.
        clip_value: Limit each element of the gradients to this magnitude, after ``clip_norm``.
        skip_nonfinite: Skip a step whose gradients hold an inf or a NaN. It is on by default
            with ``clip_norm``.
        rounding: How 16-bit weights are stored: by unbiased ``"stochastic"`` rounding, the
            default; ``"compensated"`` by two more bytes of state; or to ``"nearest"``, as in torch.
        state_dtype: The type to store state in, by its name or as a dtype object. NumPy needs
            ``ml_dtypes`` for bfloat16.
        seed: The seed of stochastic rounding's random noise.
        ema_decay: Keep an average of the weights with this decay, for ``averaged()``.
        monitor: Keep each parameter's gradient, update and weight norms in ``norms``.
        backend: Force one back end: the ``"cpu"`` or ``"cuda"`` kernels, torch's ``"foreach"`` ops,
            or the ``"interpret"`` reference implementation.
    """

    lazy: bool | None
    clip_norm: float | None
    clip_value: float | None
    skip_nonfinite: bool | None
    rounding: Rounding | None
    state_dtype: object
    seed: int | None
    ema_decay: float | None
    monitor: bool | None
    backend: BackendName | None


def clean_option(name: str, value: Any) -> Any:
    """Validate one option's value, and return its canonical form. ``None`` means not set."""
    if value is None:
        return None
    if name in _CHOICES:
        text = getattr(value, "__name__", str(value)).removeprefix("torch.")
        if text not in _CHOICES[name]:
            choices = ", ".join(map(repr, _CHOICES[name]))
            raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        return text
    if name == "seed":
        try:
            return operator.index(value)
        except TypeError:
            raise TypeError(f"seed must be an integer, got {value!r}") from None
    if name in ("lazy", "skip_nonfinite", "monitor"):
        return flag(name, value)
    if name in CLIPPING and isinstance(value, Real) and value <= 0:
        raise ValueError(f"{name} must be above 0, got {value}. To turn it off, pass {name}=None")
    if name == "ema_decay" and value is True:  # As the number 1, it would freeze the average.
        raise TypeError("ema_decay is a number such as 0.999, not True")
    return number(name, value, FRACTION if name == "ema_decay" else (POSITIVE[0], float("inf")))


def guards_of(values: GroupView) -> Guards:
    """Return which of a group's clipping, skipping and monitoring options are on.

    ``clip_norm`` turns ``skip_nonfinite`` on by default, since a NaN norm would spoil every weight.
    """
    skips = values["skip_nonfinite"]
    skips = bool(values["clip_norm"]) if skips is None else skips
    on = {name: bool(values[name]) for name in GUARDS}
    return Guards(**on | {"skip_nonfinite": skips})


def skipping_together(groups: Sequence[GroupView]) -> Sequence[GroupView]:
    """Turn on ``skip_nonfinite`` for unclipped groups if another group's ``clip_norm`` implies it.

    A step is skipped for all groups or for none. The given groups are not modified.
    """
    clipped = next((group for group in groups if group.get("clip_norm") is not None), None)
    if clipped is None or clipped.get("skip_nonfinite") is not None:
        return groups
    return [
        {**group, "skip_nonfinite": True}
        if group.get("clip_norm") is None and group.get("skip_nonfinite") is None
        else group
        for group in groups
    ]


def leading(groups: Sequence[GroupView]) -> GroupView:
    """Return the group whose options govern a whole step.

    That is the first group with ``clip_norm``, or else the first group. With no groups, every
    option is off.
    """
    none = dict.fromkeys(GUARDS)
    return next((group for group in groups if group["clip_norm"]), groups[0] if groups else none)


def check_agreement(groups: Sequence[GroupView]) -> None:
    """Raise ValueError if groups disagree on ``clip_norm`` or ``skip_nonfinite``."""
    if len(limits := {group["clip_norm"] for group in groups} - {None}) > 1:
        raise ValueError(
            "clip_norm limits one joint norm, so it must be the same for every group that has it; "
            f"got {min(limits)} and {max(limits)}"
        )
    if len({guards_of(group).skip_nonfinite for group in groups}) > 1:
        raise ValueError("skip_nonfinite skips whole steps, so it must be the same for every group")


def split_options(
    owner: str, options: GroupView, recipes: Iterable[Recipe], hyperparams: Iterable[str] = ()
) -> tuple[Group, BackendName | None]:
    """Validate an optimizer's keyword options. Return the back end's name apart from the rest.

    ``hyperparams`` are the optimizer's other keywords, which an error may suggest.
    """
    for name in options:
        if name in Options.__annotations__:
            continue
        if any(name in recipe.hyperparams for recipe in recipes):
            raise TypeError(
                f"{name!r} belongs to the recipe, not to {owner}: recipe.using({name}=...)"
            )
        if name in _ADVICE:
            raise TypeError(f"{owner} has no option {name!r}. {_ADVICE[name]}")
        known = [*hyperparams, *Options.__annotations__]
        raise TypeError(unknown_name(owner, "option", name, known, _LIKENESS))
    backend = options.get("backend")
    if backend not in (None, *get_args(BackendName)):
        names = ", ".join(map(repr, get_args(BackendName)))
        raise ValueError(f"backend must be {names} or None, got {backend!r}")
    return {k: clean_option(k, options[k]) for k in OPTIONS if k in options}, backend


def restored(live: GroupView, saved: GroupView) -> Group:
    """Return the current options that survive loading a checkpoint.

    These are the options that the checkpoint lacks, and ``rounding`` and ``state_dtype`` if they
    are set now. An option that was saved as ``None`` was turned off, and stays off.
    """
    kept = {name: live[name] for name in OPTIONS if name in live and name not in saved}
    return kept | {name: live[name] for name in STORAGE if live.get(name) is not None}
