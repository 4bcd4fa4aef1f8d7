"""Turning an optimizer's parameters, gradients and state into checked jobs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.engine.residuals import with_residual
from stepwell.engine.salts import has_values, hash_weights, new_salt, read_salt
from stepwell.engine.shared_state import SharedState
from stepwell.engine.state import Changes, StateBuilder, can_advance, check_complete, read_count
from stepwell.formats.noise import SALT
from stepwell.formats.registry import holds, keys_of
from stepwell.graph.nodes import FIRST_SLOT, GRAD, PARAM
from stepwell.jobs.arrays import Buffer, Framework, Sparse, computing
from stepwell.jobs.job import (
    Job,
    check,
    describe,
    describe_arrays,
    may_skip,
    operand_specs,
    setting_for,
)
from stepwell.plan import storage
from stepwell.plan.average import AVERAGE, VISITS
from stepwell.plan.settings import Setting
from stepwell.plan.storage import OF_FLOAT16, RESIDUAL
from stepwell.rules.rule import Rule


class Binding:
    """The jobs of one step, and the state that was made for them but is not yet kept.

    A parameter that has had a gradient before gets an idle job if it has none now, so that the
    batch still fits when it next has one, and so that time passes for its average.
    """

    def __init__(self, framework: Framework, owner: Owner, *, counted: bool) -> None:
        self._framework, self._owner, self._counted = framework, owner, counted
        self.jobs: list[Job] = []
        self.committed = False
        self._made: dict[int, tuple[int, dict[str, Any]]] = {}
        self._widened: list[tuple[Job, Any]] = []  # Weights with their residuals added.

    def bind(
        self, step: Step, seen: Mapping[int, Sparse | None], mark: Callable[[Job], None]
    ) -> None:
        """``seen`` holds the parameters stepped before, with an empty gradient if it was sparse."""
        params, grads, settings = step.params, step.grads, step.settings
        self._shared = SharedState(self._framework, self._owner, step)
        keepers = self._shared.keepers(step) if step.ranks else ()
        population = Counter(setting.recipe.rule for setting in settings)
        position: Counter[Rule] = Counter()
        for index, (param, grad, setting) in enumerate(zip(params, grads, settings, strict=True)):
            rule = setting.recipe.rule
            place = (position[rule], population[rule])
            position[rule] += 1
            state = step.states[index] or {}
            averages = AVERAGE in setting.plan.slots
            if averages and grad is not None and id(param) in self._made:
                raise ValueError(
                    f"{self._owner.label(index)} is listed twice, so ema_decay would count each "
                    "step twice"
                )
            keeps_time = rule.policy.count != "tensor" or (averages and AVERAGE in state)
            if grad is not None or keeps_time or index in keepers:
                job = self._job(index, param, grad, state, setting, seen.get(index))
            elif index in seen:
                try:
                    if not self._has_state(state, setting.for_ndim(param.ndim)):
                        continue
                    job = self._job(index, param, None, state, setting, seen[index])
                except (TypeError, ValueError):
                    continue  # Its faults matter only once it has a gradient.
            else:
                continue
            job.place = place
            mark(job)
            self.jobs.append(job)
        for index, changes in self._shared.changes():
            made = self._made.setdefault(id(params[index]), (index, {}))[1]
            made |= changes
        self._move_counts([job for job in self.jobs if job.buffers[PARAM].on_gpu])

    def _move_counts(self, jobs: Sequence[Job]) -> None:
        """Put counts on their GPUs, if only those will know whether a step was taken."""
        skippable = may_skip(jobs)
        for job in jobs:
            count, param = job.count_buffer, job.arrays[PARAM]
            if count is None or count.device == job.buffers[PARAM].device or job.fallback_reason:
                continue
            if skippable or count.on_gpu or self._owner.capturable(job.index):
                made = self._made[id(param)][1]
                value = read_count(job.label, job.count)
                if made.get("step", job.count) is job.count:  # Else it is listed twice.
                    made["step"] = self._owner.new_count(job.index, value, beside=True)
                job.count = made["step"]
                job.count_buffer = self._framework.describe(job.count)

    @property
    def makes_state(self) -> bool:
        return any(made for _, made in self._made.values())

    def _has_state(self, state: Mapping[str, Any], setting: Setting) -> bool:
        names = [*setting.plan.slots, *["step"] * self._counted]
        return all(holds(state, name) for name in names)

    def _job(
        self,
        index: int,
        param: Any,
        grad: Any,
        state: Mapping[str, Any],
        setting: Setting,
        empty: Sparse | None,
    ) -> Job:
        label, active = self._owner.label(index), grad is not None
        described = describe(self._framework, param, label)
        setting = setting_for(setting, label, param)
        # A parameter that is listed twice has one state.
        made = self._made.setdefault(id(param), (index, {}))[1]
        if not active:
            grad = param if empty is None else empty
        sparse = grad if type(grad) is Sparse else None
        catch_up = setting.plan.program.catch_up
        if AVERAGE in setting.plan.slots and not catch_up:
            setting = _for_gradient(setting, label, state, sparse)
        identity = self._owner.identity(index, described.shape)
        builder = StateBuilder(self._framework, label, param, described, identity)
        no_blocks = builder.why_no_blocks(setting, len(sparse.leading) if sparse else 0)
        changes = {}  # What only catches up takes the state as the last step has left it.
        if not catch_up or catch_up.records:
            changes = builder.fit(setting, {**state, **made}, blocks=not no_blocks)
        changes |= self._shared.fit(setting, {**state, **made, **changes}, changes)
        self._check_unshared(label, state, changes)
        _check_same_shapes(setting, label, state)
        if changes and "step" in state:
            _check_names(setting, label, state, tuple(param.shape))
        now = {**state, **made, **changes}
        held, formats = storage.arrange_state(setting, described.dtype, now)
        before = {
            operand: state.get(keys_of(state, name)[0])
            for operand, name in enumerate(setting.plan.slots, FIRST_SLOT)
        }
        specs = dict(enumerate(operand_specs(setting, identity.shape)))
        specs |= {k: builder.spec(setting, key) for k, key in held.items()}
        arrays = {PARAM: param, GRAD: sparse.values if sparse else grad}
        arrays |= {k: now.get(key) for k, key in held.items()}
        names = {GRAD: f"the gradient of {label}"}
        names |= {k: f"slot {key!r} of {label}" for k, key in held.items()}
        job = Job(
            setting,
            list(map(arrays.get, specs)),
            list(specs.values()),
            [names.get(k, label) for k in specs],
            tuple(range(len(formats))),
            formats,
            identity,
            sparse,
            active=active,
            new=sum(1 << operand for operand, old in before.items() if old is None),
            index=index,
            held=held,
            no_blocks=no_blocks,
        )
        if self._counted or job.noisy:  # The step is part of the noise's key.
            job.count = made.get("step", state.get("step"))
            if (better := self._fit_count(index, label, job.count, described)) is not None:
                job.count = made["step"] = better
        made |= changes  # After the count, which torch has first.
        describe_arrays(self._framework, job)
        check(self._framework, job)
        if job.noisy and has_values(described):
            self._give_salt(job, now.get(SALT), made)
        if now.get(RESIDUAL) is not None and RESIDUAL not in held.values():
            self._widened.append((job, with_residual(self._framework, param, described, now)))
            made |= dict.fromkeys(now.keys() & {RESIDUAL, OF_FLOAT16})
        return job

    def _give_salt(self, job: Job, salt: Any, made: dict[str, Any]) -> None:
        """Give a job the salt from its state, or make one at the parameter's first step."""
        if salt is None:
            param = job.arrays[PARAM]
            weight_hash: int | None
            if read_count(job.label, job.count):
                weight_hash = 0  # A run that began without a salt keeps the noise that it had.
            else:
                hash_local = partial(hash_weights, self._framework, param, job.buffers[PARAM])
                weight_hash = self._owner.weight_hash(job.index, hash_local)
            if weight_hash is not None:
                salt = made[SALT] = new_salt(param, weight_hash)
        job.salt, job.salt_array = read_salt(job.label, salt), salt

    def _check_unshared(self, label: str, state: Mapping[str, Any], changes: Changes) -> None:
        if changes and any(map(self._framework.is_shared, state.values())):
            raise ValueError(
                f"the state of {label} is in shared memory, but this step would make a new "
                f"{next(iter(changes))!r} for this process alone; set the options and the weights' "
                "type before sharing the state"
            )

    def _fit_count(self, index: int, label: str, count: Any, param: Buffer) -> Any:
        """Return a replacement for a count that cannot be advanced as it is."""
        if count is None:
            return self._owner.new_count(index, 0.0)
        beside = False
        if isinstance(count, self._framework.array_type):
            buffer = self._framework.describe(count)
            if can_advance(label, count, buffer) and _suits(buffer, param):
                return None
            beside = buffer.on_gpu and param.on_gpu
        return self._owner.new_count(index, read_count(label, count), beside=beside)

    def keep(self) -> None:
        """Hand the new state to the optimizer."""
        for index, made in self._made.values():
            if made:
                self._owner.keep(index, made)

    def commit(self) -> None:
        """Keep the new state, and give widened weights what their residuals held."""
        self.keep()
        self.committed = True
        for job, values in self._widened:
            if values is not None:
                with computing(self._framework, job.arrays[PARAM], job.buffers[PARAM]):
                    self._framework.real(job.arrays[PARAM])[...] = values


def _suits(count: Buffer, param: Buffer) -> bool:
    """Tell whether a count may stay where it is. Without kernels, reading a device's would wait."""
    if count.device == "cpu" or not count.plain:
        return True
    return param.on_gpu and count.on_gpu


def _check_same_shapes(setting: Setting, label: str, state: Mapping[str, Any]) -> None:
    """A rule fills in a slot with a shape of its own at its first step, so none may come later."""
    has_stepped_slots = "step" in state and state.keys() - {"step", SALT}
    for name, slot in setting.plan.declared if has_stepped_slots else ():
        if slot.shape and (name in state) != (name in setting.plan.slots):
            raise ValueError(
                f"an option of {setting.recipe.name} has changed whether {label} has the slot "
                f"{name!r}, which it must have from the start or never; clear its state first"
            )


def _check_names(
    setting: Setting, label: str, state: Mapping[str, Any], shape: tuple[int, ...]
) -> None:
    """Refuse to start a slot afresh in mid-run beside an array that may have been meant for it."""
    known = {"step", SALT, *storage.specs_of(setting.plan, len(shape))}
    strangers = [k for k in state if k not in known and getattr(state[k], "shape", None) == shape]
    try:
        if strangers:
            check_complete(setting, label, state, counted=False)
    except ValueError as error:
        name = setting.recipe.name
        raise ValueError(f"{error}, and {name} has no slot named {strangers[0]!r}") from None


def _for_gradient(
    setting: Setting, label: str, state: Mapping[str, Any], sparse: Sparse | None
) -> Setting:
    """Choose whether an average keeps time for each row. Once it does, it goes on doing so."""
    by_row = setting.with_idle_rows()
    if sparse is None or len(sparse.leading) == 1:
        idle_rows = VISITS[0] in state or (sparse is not None and by_row.skips_unlisted_rows)
        return by_row if idle_rows else setting
    if setting.skips_unlisted_rows or VISITS[0] in state:
        raise ValueError(
            f"the gradient of {label} is sparse in {len(sparse.leading)} axes, but ema_decay "
            "catches up whole rows; make it sparse in the first axis only, or pass lazy=False"
        )
    return setting
