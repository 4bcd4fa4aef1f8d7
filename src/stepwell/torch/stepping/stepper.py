"""Wraps the engine for torch: it handles DTensors, and refuses steps that a tracer would miss."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from stepwell.engine.engine import Engine
from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.plan.options import BackendName
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.flattened import OriginalShapes, refuse_flattened
from stepwell.torch.distributed.model_parallel import ModelParallel, has_other_ranks
from stepwell.torch.distributed.ranks import Partition
from stepwell.torch.distributed.shard_salts import ShardHashes
from stepwell.torch.distributed.sharded_steps import Sharding, sums_over_model
from stepwell.torch.tensors.framework import TORCH


class Stepper:
    """Takes repeated steps of one list of parameters.

    Plain tensors pay nothing for DTensor support. A DTensor fails the engine's replay check, and
    only then are the parameters searched for one.

    Args:
        counted: True if each parameter keeps a step count.
        partition: Set if ``ZeroRedundancyOptimizer`` gives other parameters to other ranks.
        parts: The optimizer's ``model_parallel``, if these are all of its parameters.
        shapes: The parameters' original shapes, to detect that a wrapper has flattened them.
        state_only: True to allocate the state that a step would start from, and take no step.

    Attributes:
        cache: Tensors that an optimizer class keeps between steps of these parameters, by class.
    """

    def __init__(
        self,
        backend: BackendName | None,
        *,
        counted: bool,
        partition: Partition | None = None,
        parts: ModelParallel | None = None,
        shapes: OriginalShapes | None = None,
        state_only: bool = False,
    ) -> None:
        self.engine = Engine(TORCH, backend, counted=counted, allow_overlap=True)
        self.shard_hashes = ShardHashes()
        self.cache: dict[type, list[Tensor]] = {}
        self._sharding = Sharding(partition, parts) if partition else None
        self._parts, self._shapes, self._state_only = parts, shapes, state_only

    def step(
        self,
        owner: Owner,
        step: Step,
        tables: Callable[[Step, Callable[[Step], None]], None] | None = None,
    ) -> None:
        """Take a step. On several ranks, an error here cancels the step on all of them.

        ``tables`` runs a step of local arrays as ``DeferredTables.step`` does, if there are any.
        """
        observed = compat.is_observed()
        if observed and compat.is_tracing_real(step.params):
            # A traced graph would leave out the step's Python: allocating state, counting, reading
            # options.
            raise RuntimeError(
                "make_fx, torch.jit.trace and FakeTensorMode cannot record a step on real tensors, "
                "which would be lost; step outside them, or use torch.compile"
            )
        if self._sharding is None:
            in_parts = self._parts is not None and (self._parts.groups or self._parts.data_parallel)
            if tables and not (in_parts or shards.any_dtensor(step.params)):
                tables(step, partial(self.step, owner))
                return
            if not (observed or in_parts or tables) and self.engine.repeat(owner, step):
                return
            if wrapper := self._shapes and self._shapes.flattener(step.params):
                refuse_flattened(wrapper, owner, step.settings)
                # The wrapper may step one group at a time, which no replay fits.
                self.engine.expect_replanning()
            if not (in_parts or shards.any_dtensor(step.params)):
                self._start(owner, step)
                return
            self._sharding = Sharding(None, self._parts)
        try:
            if not self._state_only:
                self.shard_hashes.update(step)
            local = self._sharding.local_step(owner, step)
            run = partial(self._run_local, self._sharding.owner_of_shards(owner, step), observed)
            if tables:
                step.states = []  # A table must not take these references for the user's.
                tables(local, run)
            else:
                run(local)
        except Exception as error:
            self.fail(error)
            raise
        finally:
            self._sharding.end_step()

    def _run_local(self, owner: Owner, observed: bool, step: Step) -> None:
        if observed or not self.engine.repeat(owner, step):
            self._start(owner, step)

    def fail(self, error: Exception) -> None:
        """Tell any ranks that wait for this step that it has failed here."""
        if self._sharding and not self._state_only:
            self._sharding.fail(error)

    def _start(self, owner: Owner, step: Step) -> None:
        """Have the engine validate and run a step that it cannot replay, or only make its state.

        If the step sums over the whole model, as ``clip_norm`` does, first raise an error if
        ``model_parallel`` is unset although other ranks may hold other layers.
        """
        shards.check_not_replaced(step.params, step.grads)
        if self._parts and has_other_ranks():
            pairs = zip(step.settings, step.params, strict=True)
            if sums_over_model(step, {setting.for_ndim(p.ndim) for setting, p in pairs}):
                self._parts.check_known()
        (self.engine.make_state if self._state_only else self.engine.start)(owner, step)
