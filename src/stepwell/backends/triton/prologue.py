"""The Triton kernel that computes a pass's scalars, in float64, with one warp for each job.

It leaves the scalars in the job's scratch memory, where the pass's own kernel reads them. The last
pass's prologue also stores the scalar slots and advances the step count. That is safe although the
pass has not run yet, because the pass reads only the scratch.
"""

from stepwell.backends.kernels.generator import KernelBits
from stepwell.backends.kernels.prologue import Prologue
from stepwell.backends.triton import storage
from stepwell.backends.triton.generator import TritonGenerator, Value
from stepwell.backends.triton.source import Function, Source, from_bits, pointer
from stepwell.backends.triton.table import (
    Arguments,
    Decision,
    JobRecord,
    KernelKey,
    noise_key_place,
    scalar_inputs,
    scratch_words,
)
from stepwell.formats import noise
from stepwell.jobs.words import ABSENT
from stepwell.plan.program import Pass, Program

_SUM_LANES = 512


class TritonPrologue(Prologue[Value]):
    """Writes one prologue kernel. Use a new instance for each pass."""

    generator: TritonGenerator

    def __init__(self, program: Program, kind: KernelKey, record: JobRecord) -> None:
        self._kind, self._record = kind, record
        self._f = f = Function("prologue", Arguments._fields)
        super().__init__(TritonGenerator(f), program, kind.compute)
        f.line("job = tl.program_id(0).to(tl.int64)")
        self._new_flags: list[str] = []  # The addresses of the flags that ``is_new`` has read.
        if kind.counter:
            self._count = f.let(storage.array(record.read(f, "count"), kind.counter))
            step = f"{storage.load(f, self._count, kind.counter, 'float64')} + 1"
        else:
            step = f"(tl.load({pointer('steps')} + job) + tick).to(tl.float64)"
        self._step = self.generator.let(step, "float64")

    def write(self, one: Pass) -> Source:
        """Return the source of the kernel that computes each job's scalars for the pass ``one``.

        If a job has no gradient or the step is skipped, it marks the job so that the pass leaves it
        alone.
        """
        f, program, kind = self._f, self.program, self._kind
        last = one is program.passes[-1]
        gradient = f.let(f"tl.load({pointer('gradients')} + job)")
        go = f.let(f"tl.load({pointer('decision')} + {Decision.GO}) != 0")
        live = f.let(f"{go} & ({gradient} != {ABSENT})")
        scratch = f.let(f"scratch + job * {8 * scratch_words(program)}")
        f.line(f"tl.store({pointer(scratch)}, tl.where({live}, {gradient}, {ABSENT}))")
        with f.block(f"if {live}"):
            self.compute(sorted({*one.scalars, *program.commit.scalars} if last else one.scalars))
            for word, i in enumerate(scalar_inputs(program, one), 1):
                place = pointer(f"{scratch} + {8 * word}", kind.compute)
                f.line(f"tl.store({place}, {self.values[i]}.to(tl.{kind.compute}))")
            if last:
                self._commit(scratch)
        if last and program.idle.stores:
            with f.block(f"if {go} & ({gradient} == {ABSENT})"):
                self.compute(program.idle.scalars)
                f.barrier()
                self.store_slots(program.idle, kind.outputs)
        if last and kind.counter:
            counts = go if kind.counts_idle else live
            storage.store(f, self._count, kind.counter, str(self._step), counts)
        return f.source()

    def _commit(self, scratch: str) -> None:
        """Write the state changes that the last pass's prologue makes for a job that is updated.

        It stores the scalar slots, clears the ``is_new`` flags and extends a deferred table's
        history. It also leaves this step's noise key in the job's memory at ``scratch``.
        """
        f, kind = self._f, self._kind
        if kind.noisy:
            key, step = (
                self.generator.let(f"{word}.to(tl.int64).to(tl.int32)", "int32")
                for word in (self._record.read(f, "key"), self._step)
            )
            step_key = noise.step_key(KernelBits(self.generator), key, step)
            f.line(f"tl.store({noise_key_place(self.program, scratch)}, {step_key})")
        f.barrier()  # Every thread loads the scalar slots, and one stores them.
        self.store_slots(self.program.commit, kind.outputs)
        for flag in self._new_flags:
            f.line(f"tl.store({pointer(flag)}, 0, {flag} != 0)")
        self.record_step(len(kind.operands) - 1)

    def array(self, position: int) -> tuple[Value, str]:
        address = self.generator.named(self._record.read(self._f, "address", position), "int64")
        return address, self._kind.operands[position].dtype

    def hyperparameter(self, index: int) -> Value:
        word = f"tl.load({pointer(self._record.read(self._f, 'numbers'))} + {index})"
        if dtype := self._kind.numbers[index]:  # The word is the address of an array on the device.
            return self.generator.load(self.generator.let(word, "int64"), dtype)
        return self.generator.let(from_bits(word), "float64")

    def step(self) -> Value:
        return self._step

    def clip_scale(self) -> Value:
        return self.generator.load(
            self.generator.named("decision", "int64"), "float64", Decision.SCALE
        )

    def tensor_property(self, index: int) -> Value:
        word = self._record.read(self._f, "property", index)
        return self.generator.let(from_bits(word), "float64")

    def is_new(self, operand: int) -> Value:
        flag = self._record.read(self._f, "new", operand)  # The address of a flag, or 0.
        self._new_flags.append(flag)
        return self.generator.let(f"tl.load({pointer(flag)}, {flag} != 0, 0) != 0", "bool")

    def finished_sum(self, index: int) -> Value:
        f, shares = self._f, f"{pointer('partials', 'float64')} + {index} * tasks"
        count = "tasks"
        if not self._kind.sparse:  # Dense jobs share a launch, so each has a range of its tasks.
            first, count = (self._record.read(f, name) for name in ("first_task", "tasks"))
            shares = f"{shares} + {first}"
        return self.generator.named(f.add_up(shares, count, _SUM_LANES), "float64")
