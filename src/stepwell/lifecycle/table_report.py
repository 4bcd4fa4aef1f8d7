"""What ``sw.explain`` says of a deferred table: how it was stepped, and what made it slow."""

from collections.abc import Iterator
from itertools import combinations

from stepwell.engine.explain import counted
from stepwell.engine.slow_paths import gains_from_deferral
from stepwell.graph.levels import Level
from stepwell.lifecycle.row_kernels import RowKernels
from stepwell.lifecycle.strategy import NEED_NO_REMEDY, SLOW_REPLAY, Chooser, Size, Strategy
from stepwell.plan.settings import Setting
from stepwell.plan.trace import form_of, plan
from stepwell.types import Group

REPLACED = (
    "its layer now holds another weight, which this optimizer does not train. Call "
    "optimizer.replace(old_weight, new_weight), or build a new optimizer"
)
_RARE = 0.1  # Updating every row in up to this share of the steps is called normal.
_MOST_CAUSES = 3  # The most settings that are tried together as the cause of a slow catch-up.


class TableReport:
    """Counts a deferred table's steps, and the times that all of its rows were updated.

    A reason for a dense step is one sentence with the cause, and then any sentences of advice.

    Attributes:
        name: The table's name for the user, such as that of its layer.
        steps: The steps in which it had a gradient.
        idle_steps: How many of the latest steps, in a row, it had none in.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.steps = self.idle_steps = self._dense_steps = self._catch_ups = 0
        self._why_dense = self._why_caught_up = ""
        self._last_was_dense = False

    def note_step(self, why_dense: str | None) -> None:
        """Count a step. ``why_dense`` says why it updated every row, if it did."""
        self.steps, self.idle_steps = self.steps + 1, 0
        self._last_was_dense = why_dense is not None
        if why_dense is not None:
            self._dense_steps, self._why_dense = self._dense_steps + 1, why_dense

    def note_catch_up(self, cause: str) -> None:
        self._catch_ups, self._why_caught_up = self._catch_ups + 1, cause

    def _catch_up_share(self, size: Size) -> float:
        """Return the catch-ups for each step, where one of narrow rows counts as several."""
        weight = size.padded_width / max(size.width, 1)
        return weight * self._catch_ups / self.steps if self._catch_ups > 2 else 0

    @property
    def slow_steps(self) -> int:
        return self._dense_steps + self._catch_ups

    def describe(
        self, kernels: RowKernels | None, chooser: Chooser, size: Size, *, is_replaced: bool
    ) -> str:
        """Return the table's lines in ``sw.explain``.

        ``is_replaced`` says that its layer has been given another weight.
        """
        start, is_plain = f"{self.name} is deferred", chooser.strategy is Strategy.PLAIN
        idle = f"had no gradient in the latest {counted(self.idle_steps, 'step')}"
        if is_replaced:
            first = f"{start}, but {idle if self.idle_steps else 'is no longer in the model'}."
            return "\n  ".join([first, *_sentences(f"Cause: {REPLACED}")])
        is_dense = not self.idle_steps and (self._last_was_dense or is_plain)
        if self.idle_steps:
            lines = [
                f"{start}, but {idle}.",
                "That is normal if it is frozen, or if those batches did not use it.",
                "If the model now has a new layer in its place, call optimizer.replace().",
            ]
        elif is_dense:
            when = "last step was" if self._last_was_dense else "next step will be"
            reason = self._why_dense if self._last_was_dense else chooser.reason
            lines = [
                f"{start}, but its {when} dense (a step that updates every row).",
                "Dense steps train the table correctly.",
                *_sentences(f"Cause: {_specific(reason, kernels)}"),
            ]
            if is_plain and not chooser.refusal and reason not in NEED_NO_REMEDY:
                wait = counted(chooser.steps_left, "step")
                lines += [
                    "stepwell does not notice at once if you remove this cause.",
                    f"It will check again within {wait}, or when you next call defer().",
                ]
        else:
            lines = [f"{start}: {_method(kernels)}."]
        if self.steps:
            lines += self._counts(kernels, with_cause=not (is_dense and self._last_was_dense))
            is_slow = is_dense or _replays(kernels) or self.slow_steps > _RARE * self.steps
            if (share := self._catch_up_share(size)) > 1 / 2:
                lines.append(
                    "  That is slow: it happens so often that it cancels the gain of defer()."
                )
            elif share > _RARE:
                lines.append("  Training would be faster if that happened less often.")
            elif not (is_slow or self.idle_steps):
                lines.append("defer() is making this table's steps fast.")
        return "\n  ".join(lines)

    def _counts(self, kernels: RowKernels | None, *, with_cause: bool) -> Iterator[str]:
        yield f"Steps that had to update every row: {self._dense_steps:,} of {self.steps:,}."
        if self._dense_steps and with_cause:  # The advice is left out, since the cause is gone.
            yield f"  Cause at the time: {_sentences(_specific(self._why_dense, kernels))[0]}"
        if self._catch_ups:
            times, steps = counted(self._catch_ups, "time"), counted(self.steps, "step")
            yield f"In addition, the whole table had to catch up {times} in {steps}."
            yield f"  Latest cause: {self._why_caught_up}."


def _sentences(text: str) -> list[str]:
    return [f"{sentence}." for sentence in text.split(". ")]


def _replays(kernels: RowKernels | None) -> bool:
    """Tell whether a row has to apply its missed steps one by one."""
    return bool(kernels and kernels.plan and not kernels.plan.takes_constant_time)


def _method(kernels: RowKernels | None) -> str:
    if kernels is None:
        return "a step will skip the rows that its batch does not use"
    if kernels.plan is None:
        return "unused rows do not change with these settings, so they never have to catch up"
    start = "a row gets the updates that it missed (it catches up) when it is next read.\n  "
    if kernels.plan.takes_constant_time:
        return f"{start}Catching up is fast, however many steps the row missed"
    limit = ", until their effect dies away" if kernels.plan.life else ""
    cause = _why_replayed(kernels)
    return f"{start}Because of {cause}, the missed steps are applied one by one{limit}"


def _specific(reason: str, kernels: RowKernels | None) -> str:
    """Add the settings that are to blame, if a reason is that rows must repeat their steps."""
    if reason == SLOW_REPLAY and kernels and _replays(kernels):
        return f"with {_why_replayed(kernels)}, {reason}"
    return reason


def _why_replayed(kernels: RowKernels) -> str:
    """Name the fewest settings without which rows would catch up in constant time, or the rule.

    This traces the rule several times, so it is for reports and not for steps.
    """
    setting = kernels.step
    assert setting is not None
    recipe, values = setting.recipe, setting.values
    off: Group = {} if values["ema_decay"] is None else {"ema_decay": None}
    # Weight decay comes before momentum, where turning either off would do.
    for name in sorted(recipe.hyperparams, key=lambda name: name != "weight_decay"):
        declared = recipe.declared(name)
        if values[name] is True:
            off[name] = False
        elif declared.off is not None and form_of(values[name], declared) is not None:
            off[name] = None
    for count in range(1, _MOST_CAUSES + 1):
        for names in combinations(off, count):
            if _is_quick(setting, values | {name: off[name] for name in names}):
                return " and ".join(f"{name}={values[name]!r}" for name in names)
    return f"the {recipe.name} rule"


def _is_quick(setting: Setting, values: Group) -> bool:
    """Tell whether, with these values, a row needs no catch-up or only one in constant time."""
    try:
        by_rows, dense = (
            plan(setting.recipe, values, setting.plan.guards, idle, setting.plan.ndim)
            for idle in (Level.ROW, Level.TENSOR)
        )
    except (TypeError, ValueError):  # The rule does not allow this combination.
        return False
    return by_rows.program.ignores_zeros or gains_from_deferral(dense)
