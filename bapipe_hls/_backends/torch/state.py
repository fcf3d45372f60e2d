"""A stage's gradients, optimizer moments and statistics, from the start of a step to its update."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from bapipe_hls._backends.torch.stage import Stage, fill
from bapipe_hls._ir.optimizers import BETA1, BETA2, EPSILON, MOMENTS, MOMENTUM
from bapipe_host.packing import Array


def taint(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """NaN if any value is infinite or NaN, and else zero. The host does not wait for it."""
    ends = [end for x in tensors for end in torch.aminmax(x.detach())]
    return (torch.stack(ends) * 0).sum() if ends else torch.zeros((), device=device)


def suspicion(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """As `taint`, in half the time, but also NaN if a sum of finite values overflows."""
    return taint((x.detach().sum() for x in tensors), device)


def any_non_finite(tensors: Sequence[Tensor], device: torch.device) -> bool:
    return suspicion(tensors, device).item() != 0 and taint(tensors, device).item() != 0


class State:
    """Gradients keep their memory from step to step, so that a stage's peak is what was planned."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._optimizer = stage, stage.net.optimizer
        self._weights: list[Tensor] = list(stage.trained.values())
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        count = MOMENTS[self._optimizer]
        self.moments = [list(map(torch.zeros_like, self._weights)) for _ in range(count)]

    @property
    def gradients(self) -> list[Tensor]:
        """DDP puts views of its buckets in their place."""
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def load(self, values: Mapping[str, Array], moments: Sequence[Mapping[str, Array]]) -> None:
        self._stage.load(values)
        for number, own in enumerate(self.moments):
            if moments:
                fill(zip(self._stage.trained, own, strict=True), moments[number])
            elif own:
                torch._foreach_zero_(own)

    def clear(self) -> None:
        if self._weights:
            torch._foreach_zero_(self.gradients)
        for copy, pending in self._stage.pending.items():
            if copy in self._stage.continued:
                pending.zero_()
            else:
                pending.copy_(self._stage.fixed[copy])

    @torch.no_grad()
    def update(self, lr: float, weight_decay: float, step: int) -> list[Tensor]:
        """With torch.optim's fused kernels. Returns the tensors in which an overflow would show."""
        for copy, pending in self._stage.pending.items():
            self._stage.fixed[copy].copy_(pending)
        if self._weights:
            self._move(lr, weight_decay, step)
        variances = self.moments[1] if len(self.moments) == 2 else []
        return [*self._weights, *variances]

    def _move(self, lr: float, weight_decay: float, step: int) -> None:
        tensors = self._weights, self.gradients
        common: Any = {"lr": lr, "weight_decay": weight_decay, "maximize": False, "fused": True}
        if len(self.moments) == 2:
            before = torch.full([len(self._weights)], step - 1.0, device=self._stage.device)
            common |= {"beta1": BETA1, "beta2": BETA2, "eps": EPSILON, "amsgrad": False}
            common |= {"decoupled_weight_decay": self._optimizer == "adamw"}
            adam(*tensors, self.moments[0], self.moments[1], [], list(before), **common)
        else:
            velocities: Any = self.moments[0] if self.moments else []
            momentum = MOMENTUM if self.moments else 0.0
            sgd(*tensors, velocities, momentum=momentum, dampening=0.0, nesterov=False, **common)
