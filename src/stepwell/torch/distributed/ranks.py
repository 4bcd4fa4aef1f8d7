"""The torch.distributed collectives of a step, batched so that each serves many parameters."""

from __future__ import annotations

import math
import weakref
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.graph.levels import Level
from stepwell.jobs import namespace
from stepwell.jobs.placement import Placement, RankGroup
from stepwell.jobs.ranks import DIFFERENT_GRADIENTS, FailedElsewhere, Report
from stepwell.jobs.sums import NORMS, SumEntry, Sums
from stepwell.plan.storage import ArraySpec
from stepwell.plan.trace import Plan
from stepwell.torch import compat
from stepwell.torch.distributed import exchange
from stepwell.torch.distributed.model_parallel import ModelParallel, device_for, ranks_of
from stepwell.torch.distributed.placements import mesh_ranks
from stepwell.torch.distributed.shards import is_dtensor, take_part, whole, wrap
from stepwell.types import Array

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Two words after a report's own, which detect ranks that have gradients for different parameters.
_CHECKSUM, _DIFFERENCES = len(Report), len(Report) + 1


class Partition(NamedTuple):
    """Describes the ``ZeroRedundancyOptimizer`` that gives each rank other parameters to step.

    Attributes:
        group: The ranks among which it divides the parameters.
        device: The device on which they communicate.
        wrapper: The ``ZeroRedundancyOptimizer`` itself.
    """

    group: dist.ProcessGroup
    device: torch.device
    wrapper: weakref.ref[Any]


class ShardSums(Sums):
    """Holds the results of a step's reductions, and all-reduces those that span several ranks.

    A sum over a sharded tensor is added up over the ranks that hold its shards. A total is added up
    over all the ranks.

    Args:
        device: The device on which the ranks communicate.
        everyone: Groups such that an all-reduce over each in turn covers all ranks of the step.
    """

    def __init__(self, device: torch.device, everyone: Sequence[dist.ProcessGroup]) -> None:
        super().__init__()
        self._device, self._everyone = device, everyone
        # For each pass: the positions of the shards' sums that it fills in, and which entries of
        # that list each group adds up.
        self._filled: defaultdict[int, list[int]] = defaultdict(list)
        self._added: defaultdict[int, dict[RankGroup, list[int]]] = defaultdict(dict)
        self._indices: dict[tuple[object, ...], Tensor] = {}

    def enter_shard(self, plan: Plan, weight: float, groups: Sequence[RankGroup]) -> SumEntry:
        """Reserve room for one parameter's sums, and note that ``groups`` must all-reduce them.

        ``groups`` are the process groups over which the parameter is sharded. ``weight`` scales
        this rank's contribution to totals, so that copies on several ranks count once. Returns the
        entry that locates the sums.
        """
        entry, program = self.enter(plan, weight), plan.program
        if not groups:
            return entry
        rounds = [*enumerate(one.sums for one in program.passes[:-1]), (NORMS, program.norms)]
        for number, sums in rounds:
            if own := [i for i in sums if i not in program.totals]:
                filled = self._filled[number]
                for group in groups:
                    members = self._added[number].setdefault(group, [])
                    members += range(len(filled), len(filled) + len(own))
                filled += [entry.start + program.sums.index(i) for i in own]
        return entry

    def _index(self, key: tuple[object, ...], positions: list[int], like: Tensor) -> Tensor:
        """Return ``positions`` as an index tensor on the device of ``like``.

        The tensor is cached under ``key``, since copying it to a GPU at each step would block.
        """
        if (key := (*key, like.device)) not in self._indices:
            self._indices[key] = torch.tensor(positions, device=like.device)
        return self._indices[key]

    def _over_ranks(self, totals: list[Array]) -> list[Array]:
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
    """Implements ``Ranks`` for torch. Every rank must build it from matching arguments.

    Args:
        params: This rank's parameters.
        placements: Where each of them lives.
        plans: The plan of each.
        partition: Set if ``ZeroRedundancyOptimizer`` gives other parameters to other ranks.
        parts: The ranks that hold other parts of the model, if the step sums over all of it.
        measures: True if the step needs the global norm of the gradients.

    Attributes:
        has_agreed: True from the ``Agree`` phase of a step until :meth:`end_step`.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        placements: Sequence[Placement],
        plans: Sequence[Plan],
        partition: Partition | None,
        parts: ModelParallel | None,
        *,
        measures: bool,
    ) -> None:
        meshes = list(dict.fromkeys(p.device_mesh for p in params if is_dtensor(p)))
        if partition and meshes:
            raise ValueError(
                "ZeroRedundancyOptimizer cannot share out DTensor parameters, which are "
                "distributed already. Use the optimizer without ZeroRedundancyOptimizer"
            )
        self._params, self.placements = list(params), placements
        sharded = [plan.program for plan, p in zip(plans, placements, strict=True) if p.cuts]
        joint = measures or any(plan.totals for plan in plans)  # Whether all ranks add to one sum.
        own = [partition.group] if partition else _spanning(meshes, related=joint)
        routes = {i: p.route for i, p in enumerate(placements) if p.route and p.route.hops}
        # The ranks that divide the calls of plain tensors, as ``data_parallel`` asks.
        copying: list[Any] = [
            r.hops[0].group for i, r in routes.items() if not is_dtensor(params[i])
        ]
        own = list(dict.fromkeys([*own, *copying]))
        # The model_parallel groups come last, since each part may shard its own ranks differently.
        self._groups = list(dict.fromkeys([*own, *(parts.groups if parts else ())]))
        if partition or meshes:
            self._device = partition.device if partition else torch.device(meshes[0].device_type)
        else:
            self._device = device_for(self._groups[0], params)
        self.monitor = any(p.norms for p in sharded)
        self.agree = (
            joint or self.monitor or bool(routes) or any(len(p.passes) > 1 for p in sharded)
        )
        self.call = self.agree and any(plan.calls for plan in plans)
        # The parts have different plans, so they have compared whether any of them makes a call.
        self._call_groups = self._groups if parts and parts.any_calls else own if self.call else []
        self.has_agreed = False
        self._error: Exception | None = None
        # For each group, the parameters that all of its ranks hold, whole or as shards.
        self._common = [
            [i for i, placement in enumerate(placements) if placement.is_held_by(ranks)]
            for ranks in map(ranks_of, self._groups)
        ]
        self._checksums = [0] * len(self._groups)
        # A sum over all the groups counts a number that every rank has this many times.
        copies = math.prod(group.size() for group in self._groups)
        self.sums: Sums
        self.sums = sums = ShardSums(self._device, self._groups)
        entries = []
        for plan, placement in zip(plans, placements, strict=True):
            groups, entry = (
                placement.cut_by(Level.ELEMENT.axes),
                SumEntry(placement.pieces / copies),
            )
            if plan.totals or plan.program.norms or (groups and len(plan.program.passes) > 1):
                entry = sums.enter_shard(plan, entry.weight, groups)
            entries.append(entry)
        self.sum_entries: Sequence[SumEntry] = entries

    def complete(self, parts: Mapping[int, Array], axes: Set[int], op: str) -> list[Array]:
        totals, members = dict(parts), dict[RankGroup, list[int]]()
        for index in parts:
            for group in self.placements[index].cut_by(axes):
                members.setdefault(group, []).append(index)
        for group, indices in members.items():
            flat = torch.cat(
                [torch.as_tensor(totals[i], device=self._device).reshape(-1) for i in indices]
            )
            if op == "max":  # A collective's maximum may ignore a NaN, so NaNs are sent as flags.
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

    to_owners = staticmethod(exchange.to_owners)
    from_owners = staticmethod(exchange.from_owners)

    def gather(self, index: int, part: Tensor, level: Level) -> Tensor:
        return whole(wrap(self._params[index], part.contiguous(), ArraySpec(level)))

    def cut_out(self, index: int, whole: Tensor, level: Level) -> Array:
        return take_part(self._params[index], whole, ArraySpec(level))

    def note_gradients(self, grads: Sequence[Tensor | None]) -> None:
        """Keep a checksum of which parameters have gradients, for the ranks to compare."""
        if self.agree:
            present = (bytes(grads[i] is not None for i in common) for common in self._common)
            self._checksums = list(map(zlib.crc32, present))

    def _agree(self, report: Tensor) -> Tensor:
        """All-reduce ``report``, this rank's squared gradient norm and failure counts, in place.

        Its last two elements are used to compare checksums of which parameters have gradients. The
        last ends up nonzero if the ranks differ in that. Returns ``report``.
        """
        self.has_agreed = True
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
        # The checksum of a rank that has failed is stale, so differences then mean nothing.
        counts += joint[_DIFFERENCES] * (joint[Report.FAULTS] == 0)
        words = joint[: len(Report)].view(torch.int64)
        words[Report.FAULTS :] = counts.long()
        return words

    def report_failure(self, error: Exception) -> None:
        # An error that only relays another rank's earlier failure is not sent round again.
        self._report(0, 1, not isinstance(error, FailedElsewhere))
        self._error = None

    def defer(self, error: Exception) -> None:
        self._error = self._error or error

    def conclude(self) -> Exception | None:
        error, self._error = self._error, None
        if not self._call_groups:
            return error
        failures = torch.tensor([error is not None], dtype=torch.float64, device=self._device)
        for group in self._call_groups:
            dist.all_reduce(failures, group=group)
        return error or (FailedElsewhere() if failures else None)

    def end_step(self) -> None:
        self.has_agreed = False


def any_part_calls(parts: ModelParallel, params: Sequence[Tensor], plans: Sequence[Plan]) -> bool:
    """Tell whether a rule uses ``sw.call`` on this rank or any other ``model_parallel`` rank.

    ``plans`` are this rank's, and ``params`` only choose the device to communicate on. This is a
    collective, so all those ranks must call it.
    """
    calls = torch.tensor([any(plan.calls for plan in plans)], dtype=torch.float64)
    for group in parts.groups:
        dist.all_reduce(calls := calls.to(device_for(group, params)), group=group)
    return bool(calls)


def _spanning(meshes: Sequence[DeviceMesh], *, related: bool) -> list[dist.ProcessGroup]:
    """List groups such that an all-reduce over each in turn reaches every rank of these meshes.

    With ``related``, the meshes must be slices of one mesh. A global norm needs that, so that
    every rank is counted equally often.
    """
    roots = {mesh_ranks(compat.root_mesh(mesh)) for mesh in meshes}
    if related and len(roots) > 1:
        raise ValueError(
            "clip_norm, skip_nonfinite and sums over all parameters (as in Prodigy) need every "
            "DTensor parameter on the same ranks, or on slices of one mesh, but there are meshes "
            f"of ranks {sorted(map(sorted, roots))}. Slice all the meshes from one DeviceMesh"
        )
    meshes = [mesh for mesh in meshes if mesh.get_coordinate() is not None]
    if any(mesh.ndim > 1 and mesh.size() == dist.get_world_size() for mesh in meshes):
        return list(filter(None, [dist.group.WORLD]))
    groups = (group for mesh in meshes for group in mesh.get_all_groups() if group.size() > 1)
    return list(dict.fromkeys(groups))
