"""The engine as torch needs it: for DTensors too, and never behind a tracer's back."""

from torch import Tensor

from stepwell.engine.engine import Engine
from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.plan.options import BackendName
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.flattened import Given, refuse_flattened
from stepwell.torch.distributed.model_parallel import ModelParallel, has_other_ranks
from stepwell.torch.distributed.ranks import Partition
from stepwell.torch.distributed.shard_salts import ShardHashes
from stepwell.torch.distributed.sharded_steps import Sharding, sums_over_model
from stepwell.torch.tensors.framework import TORCH
from stepwell.torch.transient import Transient


class Stepper(Transient):
    """Steps the same parameters again and again.

    Plain ones cost nothing more than on the engine: a DTensor cannot repeat their step, and is
    looked for only then.

    Args:
        counted: Whether each parameter keeps a step count.
        partition: Set if ``ZeroRedundancyOptimizer`` gives other parameters to other ranks.
        parts: The optimizer's ``model_parallel``, if these are all of its parameters.
        given: What the optimizer was given, to tell whether a wrapper has flattened it since.
        state_only: Make the state that a step would start from, and take no step.

    Attributes:
        cache: Where an optimizer's class keeps what makes its next step of these parameters cheap.
    """

    def __init__(
        self,
        backend: BackendName | None,
        *,
        counted: bool,
        partition: Partition | None = None,
        parts: ModelParallel | None = None,
        given: Given | None = None,
        state_only: bool = False,
    ) -> None:
        self.engine = Engine(TORCH, backend, counted=counted, allow_overlap=True)
        self.shard_hashes = ShardHashes()
        self.cache: dict[type, list[Tensor]] = {}
        self._sharding = Sharding(partition, parts) if partition else None
        self._parts, self._given, self._state_only = parts, given, state_only

    def step(self, owner: Owner, step: Step) -> None:
        observed = compat.is_observed()
        if observed and compat.is_tracing_real(step.params):
            # A graph would freeze a step's Python: making state, counting, reading groups.
            raise RuntimeError(
                "make_fx, torch.jit.trace and FakeTensorMode cannot record a step on real tensors, "
                "which would be lost; step outside them, or use torch.compile"
            )
        if self._sharding is None:
            in_parts = self._parts is not None and self._parts.groups
            if not (observed or in_parts) and self.engine.repeat(owner, step):
                return
            if wrapper := self._given and self._given.flattener(step.params):
                refuse_flattened(wrapper, owner, step.settings)
                self.engine.expect_replanning()  # It may step one group after another.
            if not (in_parts or shards.any_dtensor(step.params)):
                self._start(owner, step)
                return
            self._sharding = Sharding(None, self._parts)
        try:
            if not self._state_only:
                self.shard_hashes.update(step)
            local = self._sharding.local_step(owner, step)
            shard_owner = self._sharding.owner_of_shards(owner, step)
            if observed or not self.engine.repeat(shard_owner, local):
                self._start(shard_owner, local)
        except Exception as error:
            self.fail(error)
            raise
        finally:
            self._sharding.end_step()

    def fail(self, error: Exception) -> None:
        """Tell any ranks that wait for this step that it has failed here."""
        if self._sharding and not self._state_only:
            self._sharding.fail(error)

    def _start(self, owner: Owner, step: Step) -> None:
        if self._parts and has_other_ranks():
            pairs = zip(step.settings, step.params, strict=True)
            if sums_over_model(step, {setting.for_ndim(p.ndim) for setting, p in pairs}):
                self._parts.check_known()
        (self.engine.make_state if self._state_only else self.engine.start)(owner, step)
