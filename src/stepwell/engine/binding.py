"""Turns an optimizer's parameters, gradients and state into validated jobs."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from stepwell.engine import templates
from stepwell.engine.optimizer_slots import OptimizerSlots
from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.engine.residuals import with_residual
from stepwell.engine.salts import has_values, hash_weights, new_salt, read_salt
from stepwell.engine.state import Changes, StateBuilder, can_advance, check_complete, read_count
from stepwell.formats.dtypes import FLOAT_TYPES
from stepwell.formats.noise import SALT
from stepwell.formats.registry import holds
from stepwell.graph.nodes import PARAM
from stepwell.jobs.arrays import Buffer, Framework, Sparse, computing
from stepwell.jobs.job import (
    Job,
    count_name,
    describe,
    enter_sums,
    may_skip,
    per_kind,
    setting_for,
    why_no_kernels,
)
from stepwell.jobs.sums import NO_SUMS, Sums
from stepwell.plan import storage
from stepwell.plan.average import AVERAGE, VISITS
from stepwell.plan.settings import Setting
from stepwell.plan.storage import OF_FLOAT16, RESIDUAL
from stepwell.types import Array, State, StateView


class Binding:
    """The jobs of one step, and the state that was allocated for them.

    The optimizer gets that state only at the commit, so a failed or skipped step leaves none.

    A parameter that has had a gradient before gets an idle job if it has none now. The batch then
    still fits when the gradient returns, and the parameter's moving average keeps advancing.

    Args:
        counted: True if parameters keep a step count.
        takes_found_inf: True if a ``GradScaler`` may cancel this step or a replay of it.
        clips: True if any group clips by norm. Only such groups then count in the global norm.

    Attributes:
        sums: The sums that are completed between passes or that a monitor reads, if any.
        committed: True once the step has been taken.
    """

    def __init__(
        self,
        framework: Framework,
        owner: Owner,
        *,
        counted: bool,
        takes_found_inf: bool,
        clips: bool,
    ) -> None:
        self._framework, self._owner, self._counted = framework, owner, counted
        self._takes_found_inf, self._clips = takes_found_inf, clips
        self.jobs: list[Job] = []
        self.sums: Sums | None = None
        self.committed = False
        self._made: dict[int, tuple[int, State]] = {}  # Position and new state, by id(param).
        self._widened: list[tuple[Job, Array]] = []  # Weights with their residuals added.

    def bind(self, step: Step, seen: Mapping[int, Sparse | None]) -> None:
        """Make and validate the jobs.

        ``seen`` has the positions of the parameters that were stepped before. The value is an
        empty sparse gradient if the last gradient was sparse, and otherwise ``None``.
        """
        self._ranks, self._converts_state = step.ranks, step.converts_state
        params, grads, settings = step.params, step.grads, step.settings
        self._optimizer_slots = OptimizerSlots(self._framework, self._owner, step)
        keepers = self._optimizer_slots.keepers(step) if step.ranks else ()
        population = Counter(setting.recipe.rule for setting in settings)
        position = dict.fromkeys(population, 0)
        for index, (param, grad, setting) in enumerate(zip(params, grads, settings, strict=True)):
            rule = setting.recipe.rule
            place = (position[rule], population[rule])
            position[rule] += 1
            state = step.states[index] or {}
            averages = AVERAGE in setting.plan.slots
            if averages and grad is not None and id(param) in self._made:
                raise ValueError(
                    f"{self._owner.label(index)} is listed twice, so ema_decay would count each "
                    "step twice; list it only once"
                )
            keeps_time = rule.policy.count != "tensor" or (averages and AVERAGE in state)
            if grad is not None or keeps_time or index in keepers:
                job = self._job(index, place, param, grad, state, setting, seen.get(index))
            elif index in seen:
                try:
                    if not self._has_state(state, setting.for_ndim(param.ndim)):
                        continue
                    job = self._job(index, place, param, None, state, setting, seen[index])
                except (TypeError, ValueError):
                    continue  # A parameter's errors are raised only once it has a gradient.
            else:
                continue
            self.jobs.append(job)
        for index, changes in self._optimizer_slots.changes():
            made = self._made.setdefault(id(params[index]), (index, {}))[1]
            made |= changes
        if step.ranks:
            self.sums = step.ranks.sums
        else:
            self.sums = enter_sums(self.jobs)
        skippable = may_skip(on_gpu := [*filter(_is_on_gpu, self.jobs)])
        for job in on_gpu:
            self._move_count_to_gpu(job, skippable=skippable)

    def _move_count_to_gpu(self, job: Job, *, skippable: bool) -> None:
        """Move a job's step count to its parameter's GPU, if it must be there.

        It must if the GPU may skip the step without the host knowing (``skippable``), if the
        optimizer is ``capturable``, or if the count is on another GPU. It must also if it only keys
        the rounding noise, since a CUDA graph can capture torch's SGD with no option. A job that no
        GPU kernel can run is left as it is.
        """
        count, param, live = job.count_buffer, job.buffers[PARAM], job.live
        if count is None or count.device == param.device or why_no_kernels(job):
            return
        is_captured = self._owner.capturable(job.index) or not self._counted
        if not (skippable or count.on_gpu or is_captured):
            return
        made, value = self._made[id(live.arrays[PARAM])][1], read_count(job.label, live.count)
        if made.get("step", live.count) is live.count:  # Or else an earlier listing has moved it.
            made["step"] = self._owner.new_count(job.index, value, beside=True)
        live.count = made["step"]
        job.count_buffer = self._framework.describe(live.count)

    @property
    def makes_state(self) -> bool:
        """True if the step adds, replaces or removes any array of the optimizer state."""
        return any(made for _, made in self._made.values())

    def _has_state(self, state: StateView, setting: Setting) -> bool:
        if self._counted and not holds(state, "step"):
            return False
        return all(holds(state, name) for name in setting.plan.slots)

    def _job(
        self,
        index: int,
        place: tuple[int, int],
        param: Array,
        grad: Array,
        state: StateView,
        setting: Setting,
        empty: Sparse | None,
    ) -> Job:
        """Make and validate one parameter's job, and allocate or convert the state that it needs.

        ``index`` is the parameter's position in the step. ``place`` is its position among the
        parameters with the same rule, and their number. If ``grad`` is ``None``, the job does no
        update now, but is bound for later gradients: sparse ones like ``empty``, a sparse gradient
        with no rows, or if that is ``None``, dense ones with the parameter's shape and strides.
        """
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
        placement = self._owner.placement(index, described.shape)
        builder = StateBuilder(self._framework, label, param, described, placement)
        no_blocks = builder.why_no_blocks(setting, len(sparse.leading) if sparse else 0)
        changes = {}  # A pass that only catches rows up uses the state as it finds it.
        if not catch_up or catch_up.records:
            changes = builder.fit(setting, {**state, **made}, blocks=not no_blocks)
        if not self._converts_state:
            changes = {key: x for key, x in changes.items() if state.get(key) is None}
        now = {**state, **made, **changes}
        if self._optimizer_slots.has_any:
            now |= (rejoined := self._optimizer_slots.fit(setting, now, changes))
            changes |= rejoined
        _check_same_shapes(setting, label, state)
        if changes and state:
            self._check_unshared(label, state, changes)
            if "step" in state:
                _check_names(setting, label, state, tuple(param.shape))
        job = templates.make_job(builder, setting, grad, state, now)
        job.index, job.place, job.no_blocks, live = index, place, no_blocks, job.live
        job.sum_entry = self._ranks.sum_entries[index] if self._ranks else NO_SUMS
        job.takes_found_inf, live.active = self._takes_found_inf, active
        job.in_norm = setting.plan.guards.clip_norm or not self._clips
        if self._counted or job.noisy:  # The noise depends on the step count.
            count = made.get("step", state.get("step"))
            live.count, job.count_buffer = self._fit_count(index, label, count, described)
            if live.count is not count:
                made["step"] = live.count
        made |= changes  # After the count, since torch lists "step" first in a state.
        if job.noisy and has_values(described):
            self._give_salt(job, now.get(SALT), made)
        if now.get(RESIDUAL) is not None and RESIDUAL not in job.held.values():
            self._widened.append((job, with_residual(self._framework, param, described, now)))
            made |= dict.fromkeys(now.keys() & {RESIDUAL, OF_FLOAT16})
        return job

    def _give_salt(self, job: Job, salt: Array, made: State) -> None:
        """Set the salt of a job that rounds stochastically. ``salt`` is from its state, if set.

        A missing salt is hashed from the weights at the parameter's first step, or from 0 later in
        a run. Its array is added to ``made``, the new state that the optimizer gets at the commit.
        """
        if salt is None:
            param = job.live.arrays[PARAM]
            weight_hash: int | None
            if read_count(job.label, job.live.count):
                weight_hash = 0  # A run that began without a salt keeps the noise that it had.
            else:
                hash_local = partial(hash_weights, self._framework, param, job.buffers[PARAM])
                weight_hash = self._owner.weight_hash(job.index, hash_local)
            if weight_hash is not None:
                salt = made[SALT] = new_salt(param, weight_hash)
        job.live.salt, job.live.salt_array = read_salt(job.label, salt), salt

    def _check_unshared(self, label: str, state: StateView, changes: Changes) -> None:
        """Raise ValueError if a step would add or replace arrays in state that is in shared memory.

        The arrays in ``changes`` would belong to this process alone, so the other processes that
        train with ``state`` would not see them. ``label`` names the parameter.
        """
        if changes and any(map(self._framework.is_shared, state.values())):
            raise ValueError(
                f"the state of {label} is in shared memory, but this step would make a new "
                f"{next(iter(changes))!r} for this process alone; set the options and the weights' "
                "type before sharing the state"
            )

    def _fit_count(
        self, index: int, label: str, count: Array, param: Buffer
    ) -> tuple[Array, Buffer]:
        """Return a parameter's step count, or a replacement for it, with its description.

        A missing count is replaced by 0. A count is copied to a new array if it is a plain number,
        if its dtype cannot hold the next step, or if it is on the wrong device. ``index``,
        ``label`` and ``param`` are the parameter's position, name and description.
        """
        beside, framework = False, self._framework
        if isinstance(count, framework.array_type):
            buffer = framework.describe(count)
            if can_advance(label, count, buffer) and _suits(buffer, param):
                is_float = buffer.dtype in FLOAT_TYPES
                return count, buffer if is_float else describe(framework, count, count_name(label))
            beside = buffer.on_gpu and param.on_gpu
        value = 0.0 if count is None else read_count(label, count)
        count = self._owner.new_count(index, value, beside=beside)
        return count, framework.describe(count)

    def keep(self) -> None:
        """Store the arrays that binding allocated or converted in the optimizer's state.

        Until this is called, normally at the commit, only the binding and its jobs hold them.
        """
        for index, made in self._made.values():
            if made:
                self._owner.keep(index, made)

    def commit(self) -> None:
        """Give the optimizer the state that binding made, once the step is certain to be taken.

        If the user has cast 16-bit weights to float32 since the last step, this also adds back
        their residual: the low bits that compensated rounding had kept in the state.
        """
        self.keep()
        self.committed = True
        for job, values in self._widened:
            if values is not None:
                with computing(self._framework, job.live.arrays[PARAM], job.buffers[PARAM]):
                    self._framework.real(job.live.arrays[PARAM])[...] = values


@per_kind
def _is_on_gpu(job: Job) -> bool:
    return job.buffers[PARAM].on_gpu


def _suits(count: Buffer, param: Buffer) -> bool:
    """Return True if a step count is on an acceptable device for its parameter.

    The CPU always is, and a GPU with kernels is if the parameter is on one too. On a device without
    kernels, the host would wait to read the count at every step. A count that is not a plain array,
    such as a tensor subclass, is accepted anywhere.
    """
    if count.device == "cpu" or not count.plain:
        return True
    return param.on_gpu and count.on_gpu


def _check_same_shapes(setting: Setting, label: str, state: StateView) -> None:
    """Refuse to add or remove, in mid-run, a slot that has a shape of its own.

    A rule fills in such a slot, as SOAP does its bases, only at its first step.
    """
    if "step" not in state:
        return
    for name, slot in setting.plan.declared:
        is_changed = slot.shape and (name in state) != (name in setting.plan.slots)
        if is_changed and state.keys() - {"step", SALT}:  # Otherwise it has taken no step yet.
            raise ValueError(
                f"an option of {setting.recipe.name} was changed in a way that adds or removes the "
                f"optimizer state {name!r} of {label}, which it must have from the start or never. "
                "Restore the option, or build a new optimizer"
            )


def _check_names(setting: Setting, label: str, state: StateView, shape: tuple[int, ...]) -> None:
    """Refuse to restart a missing slot if the state has an unknown array of the parameter's shape.

    That array is probably the same slot under another optimizer's name.
    """
    known = {"step", SALT, *storage.specs_of(setting.plan, len(shape))}
    strangers = [k for k in state if k not in known and getattr(state[k], "shape", None) == shape]
    try:
        if strangers:
            check_complete(setting, label, state, counted=False)
    except ValueError as error:
        name = setting.recipe.name
        raise ValueError(
            f"{error}. Also, {name} has no state named {strangers[0]!r}, so this state may come "
            "from another optimizer"
        ) from None


def _for_gradient(setting: Setting, label: str, state: StateView, sparse: Sparse | None) -> Setting:
    """Choose whether a parameter's weight average (``ema_decay``) tracks time by row or by tensor.

    Returns ``setting.with_idle_rows()``, which records when each row was last updated, if the step
    skips the rows that the gradient ``sparse`` does not list. It also does if ``state`` already has
    that record, even for a dense gradient (``None``). Otherwise returns ``setting``.
    """
    by_row = setting.with_idle_rows()
    if sparse is None or len(sparse.leading) == 1:
        idle_rows = VISITS[0] in state or (sparse is not None and by_row.skips_unlisted_rows)
        return by_row if idle_rows else setting
    if setting.skips_unlisted_rows or VISITS[0] in state:
        raise ValueError(
            f"the gradient of {label} is sparse in {len(sparse.leading)} axes, but ema_decay "
            "tracks its average for whole rows; make it sparse in the first axis only, or pass "
            "lazy=False"
        )
    return setting
