"""``torch.optim.SparseAdam``, whose step count is a Python int."""

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.rules.lazy_adam import lazy_adam
from stepwell.torch.arguments import DropInOptions
from stepwell.torch.dropins import DropIn
from stepwell.torch.stepping.update import Update, count_tensor
from stepwell.types import State


class SparseAdam(DropIn, torch.optim.SparseAdam):
    """A replacement for ``torch.optim.SparseAdam``.

    With a sparse gradient, a step updates only the rows that have an entry in the gradient. Unlike
    torch's class, this class also accepts a dense gradient. A step then updates every row.
    """

    _recipe = lazy_adam.using(lr=1e-3, betas=(0.9, 0.999), eps=1e-8)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())

    def _run(self, update: Update) -> None:
        # Kernels increment the count in memory, so each int is put in a tensor during the step.
        params, cache = update.params, update.stepper.cache
        if len(counts := cache.get(SparseAdam, ())) != len(params):
            counts = cache[SparseAdam] = [count_tensor(0, torch.float64) for _ in params]
        try:
            for state, count in zip(map(self.state.get, params), counts, strict=True):
                if state and type(state.get("step")) is int:
                    state["step"] = count.fill_(state["step"])
            super()._run(update)
        finally:
            for state in filter(None, map(self.state.get, params)):
                # A count stays a tensor if reading it would wait for a GPU, or if it is shared.
                step = state.get("step")
                if isinstance(step, Tensor) and not (
                    step.is_cuda or step.is_xpu or step.is_shared()
                ):
                    state["step"] = int(step)

    def _saved(self, state: State) -> State:
        return {**state, "step": int(state["step"])} if "step" in state else state
