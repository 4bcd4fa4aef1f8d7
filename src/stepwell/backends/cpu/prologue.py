"""Where a CPU kernel finds the inputs of its scalar prologue: in the job's record."""

from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.cpu.table import JobWord
from stepwell.backends.kernels.prologue import Prologue
from stepwell.backends.llvm.ir import Val
from stepwell.plan.program import Program


class CpuPrologue(Prologue[Val]):
    """The prologue of a CPU kernel. It is part of each pass, and runs again for every task."""

    def __init__(self, arrays: Arrays, program: Program) -> None:
        super().__init__(arrays.generator, program, arrays.layout.compute)
        self._arrays, self._job = arrays, arrays.job

    def array(self, position: int) -> tuple[Val, str]:
        return self._arrays.addresses[position], self._arrays.dtypes[position]

    def hyperparameter(self, index: int) -> Val:
        return self._job[JobWord.NUMBERS].at(index).load("double")

    def step(self) -> Val:
        return self._job.at(JobWord.STEP).load("double")

    def clip_scale(self) -> Val:
        return self._job.at(JobWord.SCALE).load("double")

    def tensor_property(self, index: int) -> Val:
        return self._job[JobWord.PROPERTIES].at(index).load("double")

    def is_new(self, operand: int) -> Val:
        return ((self._job[JobWord.NEW] >> operand) & 1).ne(0)

    def finished_sum(self, index: int) -> Val:
        return self._job[JobWord.SUMS].at(index).load("double")
