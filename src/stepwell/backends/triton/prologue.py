"""The kernel that computes a pass's scalars, in float64, with one warp for each job.

The last one also stores the tensor-level slots and advances the count. The pass that follows
reads neither: it has its scalars.
"""

from stepwell.backends.triton import catch_up, maths, narrow, storage
from stepwell.backends.triton.source import Function, Source, constant, from_bits, integer, pointer
from stepwell.backends.triton.table import (
    Arguments,
    Decision,
    JobRecord,
    KernelKey,
    handed_over,
    key_place,
    scratch_words,
)
from stepwell.graph.nodes import Node
from stepwell.jobs.words import ABSENT
from stepwell.plan.program import Pass, Program

_SUM_LANES = 512


class Prologue:
    def __init__(self, program: Program, kind: KernelKey, record: JobRecord) -> None:
        self.program, self.kind, self.record = program, kind, record
        self.f = f = Function("prologue", Arguments._fields)
        f.line("job = tl.program_id(0).to(tl.int64)")
        self.values: dict[int, str] = {}
        self.flags: list[str] = []
        if kind.counter:
            self.count = f.let(storage.array(record.read(f, "count"), kind.counter))
            self.step = f.let(f"{storage.load(f, self.count, kind.counter, 'float64')} + 1")
        else:
            self.step = f.let(f"(tl.load({pointer('steps')} + job) + tick).to(tl.float64)")

    def write(self, one: Pass) -> Source:
        f, program, kind = self.f, self.program, self.kind
        last = one is program.passes[-1]
        gradient = f.let(f"tl.load({pointer('gradients')} + job)")
        go = f.let(f"tl.load({pointer('decision')} + {Decision.GO}) != 0")
        live = f.let(f"{go} & ({gradient} != {ABSENT})")
        own = f.let(f"scratch + job * {8 * scratch_words(program)}")
        f.line(f"tl.store({pointer(own)}, tl.where({live}, {gradient}, {ABSENT}))")
        with f.block(f"if {live}"):
            for i in sorted({*one.scalars, *(program.commit.scalars if last else ())}):
                self.values[i] = self._scalar(i, program.nodes[i])
            for word, i in enumerate(handed_over(program, one), 1):
                place = pointer(f"{own} + {8 * word}", kind.compute)
                f.line(f"tl.store({place}, {self.values[i]}.to(tl.{kind.compute}))")
            if last and kind.noisy:
                key = narrow.step_key(f, self.record.read(f, "key"), self.step)
                f.line(f"tl.store({key_place(program, own)}, {key})")
            if last:
                self._commit(program.commit, self.flags)
            if last and program.catch_up and program.catch_up.records:
                history = self.record.read(f, "address", len(kind.operands) - 1)
                catch_up.record(f, history, program.catch_up, self.values)
        if last and program.idle.stores:
            with f.block(f"if {go} & ({gradient} == {ABSENT})"):
                for i in program.idle.scalars:
                    self.values[i] = self._scalar(i, program.nodes[i])
                self._commit(program.idle, [])
        if last and kind.counter:
            storage.store(f, self.count, kind.counter, self.step, go if kind.counts_idle else live)
        return f.source()

    def _commit(self, one: Pass, flags: list[str]) -> None:
        f = self.f
        f.barrier()
        for operand, node in one.stores:
            storage.store(f, *self._slot(self.kind.outputs[operand]), self.values[node])
        for flag in flags:
            f.line(f"tl.store({pointer(flag)}, 0, {flag} != 0)")

    def _slot(self, array: int) -> tuple[str, str]:
        dtype = self.kind.operands[array].dtype
        return storage.array(self.record.read(self.f, "address", array), dtype), dtype

    def _scalar(self, position: int, node: Node) -> str:
        f = self.f
        match node.op:
            case "const":
                return f.let(constant(node.constant))
            case "number":
                word = f"tl.load({pointer(self.record.read(f, 'numbers'))} + {node.index})"
                if dtype := self.kind.numbers[node.index]:
                    return storage.load(f, storage.array(word, dtype), dtype, "float64")
                return f.let(from_bits(word))
            case "fact" if node.detail == "step":
                return self.step
            case "fact":
                return f.let(f"tl.load({pointer('decision', 'float64')} + {Decision.SCALE})")
            case "property":
                return f.let(from_bits(self.record.read(f, "property", node.index)))
            case "single":
                return f.let(f"{integer(self.kind.compute == 'float32')} != 0")
            case "new":
                self.flags.append(flag := self.record.read(f, "new", node.index))
                return f.let(f"tl.load({pointer(flag)}, {flag} != 0, 0) != 0")
            case "load":
                return storage.load(f, *self._slot(node.index), "float64")
            case "sum" | "sum_squares":
                shares = f"{pointer('partials', 'float64')} + {self.program.sums.index(position)}"
                shares += " * tasks"
                if self.kind.sparse:  # It has the launch to itself.
                    return f.add_up(shares, "tasks", _SUM_LANES)
                first, count = (self.record.read(f, name) for name in ("first_task", "tasks"))
                return f.add_up(f"{shares} + {first}", count, _SUM_LANES)
        return f.let(maths.apply(node.op, [self.values[arg] for arg in node.args], "float64"))
