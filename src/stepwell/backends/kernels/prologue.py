"""The scalar prologue: the part of a rule that is computed once for a tensor, in float64."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic

from stepwell.backends.kernels.generator import Generator
from stepwell.backends.kernels.history import History
from stepwell.formats.bits import V
from stepwell.graph.nodes import Node
from stepwell.plan.program import Pass, Program


class Prologue(ABC, Generic[V]):
    """Writes the code that computes a program's scalars, and that stores its scalar slots.

    Each back end has a subclass, which says where its kernels find the inputs.

    Args:
        compute: The dtype of the arithmetic on elements.

    Attributes:
        values: The scalars computed so far, by node. Each is a float64 or a bool.
    """

    def __init__(self, generator: Generator[V], program: Program, compute: str) -> None:
        self.generator, self.program, self._compute = generator, program, compute
        self.values: dict[int, V] = {}

    def compute(self, positions: Iterable[int]) -> None:
        """Compute some scalar nodes. Each must come after its arguments."""
        for i in positions:
            self.values[i] = self._scalar(i, self.program.nodes[i])

    def _scalar(self, position: int, node: Node) -> V:
        generator = self.generator
        match node.op:
            case "const":
                return generator.constant(node.constant, "float64")
            case "number":
                return self.hyperparameter(node.index)
            case "fact":
                return self.step() if node.detail == "step" else self.clip_scale()
            case "property":
                return self.tensor_property(node.index)
            case "single":
                return generator.constant(self._compute == "float32", "bool")
            case "new":
                return self.is_new(node.index)
            case "load":
                return generator.load(*self.array(node.index))
            case "sum" | "sum_squares":
                return self.finished_sum(self.program.sums.index(position))
        return generator.apply(node.op, *(self.values[arg] for arg in node.args))

    def store_slots(self, one: Pass, outputs: tuple[int, ...]) -> None:
        """Write the code that stores the new values of the slots that hold a single number.

        ``one`` is ``program.commit``, or ``program.idle`` for a step without a gradient. Its
        scalars must have been given to :meth:`compute`. ``outputs`` gives, for each operand, the
        index of the array that receives its new value.
        """
        for operand, node in one.stores:
            self.generator.store(*self.array(outputs[operand]), self.values[node])

    def record_step(self, history: int) -> None:
        """Write the code that appends this step's scalars to a deferred table's history.

        ``history`` is the history's index among the job's arrays. Nothing is written if the table
        is not deferred, or if the program only catches rows up.
        """
        plan = self.program.catch_up
        if plan and plan.records:
            lines = History(self.generator, plan, self.array(history)[0], self._compute)
            lines.record(self.generator.convert(self.values[plan.end], "int64"), self.values)

    @abstractmethod
    def array(self, position: int) -> tuple[V, str]:
        """Return the address and the dtype of one of the job's arrays."""

    @abstractmethod
    def hyperparameter(self, index: int) -> V:
        """Return the value of the hyperparameter at this index in the job's ``setting.numbers``."""

    @abstractmethod
    def step(self) -> V:
        """Return the number of this step, counted from 1."""

    @abstractmethod
    def clip_scale(self) -> V:
        """Return the factor by which clipping scales the gradient."""

    @abstractmethod
    def tensor_property(self, index: int) -> V:
        """Return one of the job's fixed numbers, such as a size of the parameter."""

    @abstractmethod
    def is_new(self, operand: int) -> V:
        """Return true if an operand was allocated for this step."""

    @abstractmethod
    def finished_sum(self, index: int) -> V:
        """Return a sum over the tensor from an earlier pass, by its index in ``program.sums``."""
