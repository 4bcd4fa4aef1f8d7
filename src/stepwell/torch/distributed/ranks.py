"""Adding up norms and sums over ranks, in a few collectives for all parameters."""

from __future__ import annotations

import math
import weakref
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.graph.levels import Level
from stepwell.jobs import namespace
from stepwell.jobs.ranks import DIFFERENT_GRADIENTS, FailedElsewhere, Report
from stepwell.jobs.sums import NORMS, SumEntry, Sums
from stepwell.plan.storage import ArraySpec
from stepwell.plan.trace import Plan
from stepwell.torch import compat
from stepwell.torch.distributed.model_parallel import ModelParallel, ranks_of
from stepwell.torch.distributed.shards import axis_of, is_dtensor, take_part, whole, wrap

_CHECKSUM, _DIFFERENCES = len(Report), len(Report) + 1  # Words that follow a report's own.


class Partition(NamedTuple):
    """Ranks that each step other parameters, where they communicate, and what shares them out."""

    group: dist.ProcessGroup
    device: torch.device
    wrapper: weakref.ref[Any]


class ShardSums(Sums):
    """Also completes a tensor's sums over its shards, and totals over all of the ranks."""

    def __init__(self, device: torch.device, everyone: Sequence[dist.ProcessGroup]) -> None:
        super().__init__()
        self._device, self._everyone = device, everyone
        # For each pass, the positions that it fills, and which of those each group adds up.
        self._filled: defaultdict[int, list[int]] = defaultdict(list)
        self._added: defaultdict[int, dict[dist.ProcessGroup, list[int]]] = defaultdict(dict)
        self._indices: dict[tuple[object, ...], Tensor] = {}

    def enter_shard(
        self, plan: Plan, weight: float, groups: Sequence[dist.ProcessGroup]
    ) -> SumEntry:
        """Make room for a parameter that is cut over some groups."""
        share, program = self.enter(plan, weight), plan.program
        rounds = [*enumerate(one.sums for one in program.passes[:-1]), (NORMS, program.norms)]
        for number, sums in rounds if groups else ():
            own, filled = [i for i in sums if i not in program.totals], self._filled[number]
            for group in groups if own else ():
                members = self._added[number].setdefault(group, [])
                members += range(len(filled), len(filled) + len(own))
            filled += [share.start + program.sums.index(i) for i in own]
        return share

    def _index(self, key: tuple[object, ...], positions: list[int], like: Tensor) -> Tensor:
        """Keep positions on a device, since sending them there would wait for it."""
        if (key := (*key, like.device)) not in self._indices:
            self._indices[key] = torch.tensor(positions, device=like.device)
        return self._indices[key]

    def _over_ranks(self, totals: list[Any]) -> list[Any]:
        joint = torch.zeros(len(totals), dtype=torch.float64, device=self._device)
        for position, total in enumerate(totals):
            joint[position] = total
        for group in self._everyone:
            dist.all_reduce(joint, group=group)
        return joint.tolist() if None in self._arrays else list(joint)

    def exchange(self, number: int) -> None:
        super().exchange(number)
        if not (filled := self._filled[number]):
            return
        arrays = (torch.from_numpy(a) if key is None else a for key, a in self._arrays.items())
        places = [(a, self._index((number,), filled, a)) for a in arrays]
        sums = torch.zeros(len(filled), dtype=torch.float64, device=self._device)
        for array, index in places:  # Each sum is in one array, and is zero in the others.
            sums += array[index].to(self._device)
        for group, members in self._added[number].items():
            index = self._index((number, group), members, sums)
            part = sums[index]
            dist.all_reduce(part, group=group)
            sums[index] = part
        for array, index in places:
            array[index] = sums.to(array.device)


class TorchRanks:
    """The processes that step together. Each must build this from like parameters and programs.

    Args:
        params: This rank's parameters.
        plans: One for each parameter.
        partition: Set if ``ZeroRedundancyOptimizer`` gives other parameters to other ranks.
        parts: The ranks that hold other parts of the model, if the step sums over all of it.
        measures: Whether the step needs the norm of all gradients.
    """

    def __init__(
        self,
        params: Sequence[Any],
        plans: Sequence[Plan],
        partition: Partition | None,
        parts: ModelParallel | None,
        *,
        measures: bool,
    ) -> None:
        meshes = list(dict.fromkeys(p.device_mesh for p in params if is_dtensor(p)))
        if partition and meshes:
            raise ValueError("ZeroRedundancyOptimizer cannot share out DTensor parameters")
        sharded = [plan.program for plan, p in zip(plans, params, strict=True) if _cutting(p)]
        joint = measures or any(plan.totals for plan in plans)  # Whether all ranks add to one sum.
        own = [partition.group] if partition else _spanning(meshes, related=joint)
        # The parts come last, since each may be spread over its own ranks in another way.
        self._groups = list(dict.fromkeys([*own, *(parts.groups if parts else ())]))
        if partition or meshes:
            self._device = partition.device if partition else torch.device(meshes[0].device_type)
        else:
            self._device = device_for(self._groups[0], params)
        self.monitor = any(p.norms for p in sharded)
        self.agree = joint or self.monitor or any(len(p.passes) > 1 for p in sharded)
        self.call = self.agree and any(plan.calls for plan in plans)
        # Each part has its own plans, so the ranks must have found out together whether any calls.
        self._call_groups = self._groups if parts and parts.any_calls else own if self.call else []
        self._agreed = False
        self._error: Exception | None = None
        part_groups = parts.of_parameters if parts else [None] * len(params)
        holders = [_Holders(p, g, partition) for p, g in zip(params, part_groups, strict=True)]
        # For each group, the parameters that all of its ranks hold, whole or as shards.
        self._common = [
            [i for i, one in enumerate(holders) if one.include(group)] for group in self._groups
        ]
        self._checksums = [0] * len(self._groups)
        # Adding up over all those groups counts a number that every rank has this many times.
        copies = math.prod(group.size() for group in self._groups)
        self.sums: Sums
        self.sums = sums = ShardSums(self._device, self._groups)
        shares = []
        for param, plan, held_by in zip(params, plans, holders, strict=True):
            groups = _cutting(param)
            share = SumEntry(held_by.count_pieces() / copies)
            if plan.totals or plan.program.norms or (groups and len(plan.program.passes) > 1):
                share = sums.enter_shard(plan, share.weight, groups)
            shares.append(share)
        self.sum_entries: Sequence[SumEntry] = shares
        self._params = list(params)

    def complete(self, parts: Mapping[int, Any], axes: Set[int], op: str) -> list[Any]:
        totals, members = dict(parts), dict[dist.ProcessGroup, list[int]]()
        for index in parts:
            for group in _cutting(self._params[index], axes):
                members.setdefault(group, []).append(index)
        for group, indices in members.items():
            flat = torch.cat(
                [torch.as_tensor(totals[i], device=self._device).reshape(-1) for i in indices]
            )
            if op == "max":  # A collective's maximum may pass over a NaN.
                both = torch.stack([flat, flat.isnan().double()])
                dist.all_reduce(both, dist.ReduceOp.MAX, group)
                flat = both[0].masked_fill(both[1] > 0, math.nan)
            else:
                dist.all_reduce(flat, group=group)
            for i, total in zip(
                indices, flat.split([math.prod(totals[i].shape) for i in indices]), strict=True
            ):
                totals[i] = namespace.convert(
                    total.reshape(totals[i].shape).to(totals[i].device), "float64", totals[i]
                )
        return list(totals.values())

    def gather(self, index: int, part: Any, level: Level) -> Any:
        return whole(wrap(self._params[index], part.contiguous(), ArraySpec(level)))

    def cut_out(self, index: int, whole: Any, level: Level) -> Any:
        return take_part(self._params[index], whole, ArraySpec(level))

    def note_gradients(self, grads: Sequence[Any]) -> None:
        """Keep a checksum of which parameters have gradients, for the ranks to compare."""
        if self.agree:
            present = (bytes(grads[i] is not None for i in common) for common in self._common)
            self._checksums = list(map(zlib.crc32, present))

    def _agree(self, report: Tensor) -> Tensor:
        """Add up the ranks' reports. Two more words find ranks whose gradients differ."""
        self._agreed = True
        for group, checksum in zip(self._groups, self._checksums, strict=True):
            report[_CHECKSUM] = checksum
            dist.all_reduce(report, group=group)
            report[_DIFFERENCES] += report[_CHECKSUM] != checksum * group.size()
        return report

    def _report(self, *words: float) -> list[float]:
        report = torch.tensor([*words, 0, 0], dtype=torch.float64, device=self._device)
        return self._agree(report).tolist()

    def total(self, squares: float) -> float | None:
        total, faults, errors, _, differences = self._report(squares, 0, 0)
        self._error = FailedElsewhere() if errors else None
        if differences and not faults:
            self._error = FailedElsewhere(f"{DIFFERENT_GRADIENTS}. No rank has taken this step")
        return None if faults or differences else total

    def combine(self, reports: Sequence[Tensor]) -> Tensor:
        joint = torch.zeros(_DIFFERENCES + 1, dtype=torch.float64, device=self._device)
        counts = joint[Report.FAULTS : len(Report)]
        for report in reports:
            words = report[: len(Report)].to(self._device)
            joint[Report.TOTAL] += words.view(torch.float64)[Report.TOTAL]
            counts += words[Report.FAULTS]  # A failed check is an error too.
        self._agree(joint)
        # A rank that has failed has no checksum, and may have no error to pass on.
        counts += joint[_DIFFERENCES] * (joint[Report.FAULTS] == 0)
        words = joint[: len(Report)].view(torch.int64)
        words[Report.FAULTS :] = counts.long()
        return words

    def defer(self, error: Exception) -> None:
        self._error = self._error or error

    def _any_call_failed(self, *, here: bool) -> bool:
        if not self._call_groups:
            return False
        failures = torch.tensor([here], dtype=torch.float64, device=self._device)
        for group in self._call_groups:
            dist.all_reduce(failures, group=group)
        return bool(failures)

    def conclude(self) -> None:
        error, self._error = self._error, None
        if self._any_call_failed(here=error is not None):
            error = error or FailedElsewhere()
        if error:
            self.sums.exchange(NORMS)  # Ranks whose GPUs decide do not know, and go on to this.
            raise error

    def fail(self, error: Exception) -> None:
        """Take part in the exchanges of a step that failed before them, and so call it off."""
        if self.agree and not self._agreed:
            # News of an earlier failure is not passed round again.
            self._report(0, 1, not isinstance(error, FailedElsewhere))
            for number in range(self.sums.rounds):
                self.sums.exchange(number)
            self._any_call_failed(here=False)
            self.sums.exchange(NORMS)
        self.end_step()

    def end_step(self) -> None:
        self._agreed = False


class _Holders:
    """The ranks that hold a parameter, as far as a step's sums are concerned."""

    def __init__(self, param: Any, parts: Any, partition: Partition | None) -> None:
        """``parts`` is the parameter's ``model_parallel`` group, if it has one."""
        self._param, self._parts, self._partition = param, parts, partition

    def _own_ranks(self) -> frozenset[int]:
        """Return the ranks that are known to share this part of the model."""
        if self._partition:
            return ranks_of(self._partition.group)
        return _mesh_ranks(self._param.device_mesh) if is_dtensor(self._param) else _this_rank()

    def include(self, group: dist.ProcessGroup) -> bool:
        """Tell whether every rank of a group holds the parameter, whole or as a shard."""
        if self._partition:
            return False
        return self._parts is None or ranks_of(group) <= self._own_ranks()

    def count_pieces(self) -> float:
        """Count the different arrays that the ranks hold in this parameter's place."""
        cutting = [self._partition.group] if self._partition else _cutting(self._param)
        pieces: float = math.prod(group.size() for group in cutting)
        if self._parts is not None:  # Ranks of the parameter's own mesh are counted already.
            pieces *= self._parts.size() / max(len(ranks_of(self._parts) & self._own_ranks()), 1)
        return pieces


def _this_rank() -> frozenset[int]:
    return frozenset([dist.get_rank()])


def _mesh_ranks(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def device_for(group: Any, params: Sequence[Any]) -> torch.device:
    """Choose where a group communicates: beside the parameters, if its back end can."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return next((p.device for p in params if p.device.type in kinds), torch.device(kinds[0]))


def any_part_calls(parts: ModelParallel, params: Sequence[Any], plans: Sequence[Plan]) -> bool:
    """Ask all parts of a model whether any has a rule that makes a call. All ranks must ask."""
    calls = torch.tensor([any(plan.calls for plan in plans)], dtype=torch.float64)
    for group in parts.groups:
        dist.all_reduce(calls := calls.to(device_for(group, params)), group=group)
    return bool(calls)


def _cutting(param: Any, axes: Set[int] = Level.ELEMENT.axes) -> list[dist.ProcessGroup]:
    """List the groups over which a parameter is cut along any of some axes."""
    if not is_dtensor(param) or (mesh := param.device_mesh).get_coordinate() is None:
        return []
    along = enumerate(map(axis_of, param.placements))
    cuts = (d for d, axis in along if axis is not None and axis % param.ndim in axes)
    return [mesh.get_group(d) for d in cuts if mesh.size(d) > 1]


def _spanning(meshes: Sequence[Any], *, related: bool) -> list[dist.ProcessGroup]:
    """List groups that between them take a sum to every rank of some meshes.

    A norm needs them to be ``related``, so that each rank counts equally often.
    """
    roots = {_mesh_ranks(compat.root_mesh(mesh)) for mesh in meshes}
    if related and len(roots) > 1:
        raise ValueError(
            "clip_norm, skip_nonfinite and sw.total need every DTensor parameter on the same "
            "ranks, or on slices of one mesh, but there are meshes of ranks "
            f"{sorted(map(sorted, roots))}"
        )
    meshes = [mesh for mesh in meshes if mesh.get_coordinate() is not None]
    if any(mesh.ndim > 1 and mesh.size() == dist.get_world_size() for mesh in meshes):
        return list(filter(None, [dist.group.WORLD]))
    groups = (group for mesh in meshes for group in mesh.get_all_groups() if group.size() > 1)
    return list(dict.fromkeys(groups))
