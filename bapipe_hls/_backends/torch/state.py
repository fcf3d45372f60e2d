"""A run's gradients and optimizer moments, its update, and the checks for infinity and NaN."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module

import torch
from torch import Tensor

from bapipe_hls._backends.torch.run_module import RunModule, fill
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_host.packing import Array


def nan_flag(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """A scalar that is NaN if any value is infinite or NaN, and zero otherwise. It stays on the
    device, so the host does not wait for it."""
    ends = [end for x in tensors for end in torch.aminmax(x.detach())]
    return (torch.stack(ends) * 0).sum() if ends else torch.zeros((), device=device)


def quick_nan_flag(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Takes half the time of `nan_flag`, but is also NaN if a sum of finite values overflows."""
    return nan_flag((x.detach().sum() for x in tensors), device)


def any_non_finite(tensors: Sequence[Tensor], device: torch.device) -> bool:
    return quick_nan_flag(tensors, device).item() != 0 and nan_flag(tensors, device).item() != 0


class State:
    """The training state of one module. Gradients keep their memory from step to step, so that
    the stage's peak is what was planned."""

    def __init__(self, module: RunModule) -> None:
        self._module, self._optimizer = module, OPTIMIZERS[module.net.optimizer]
        name = self._optimizer.torch_name
        self._function = getattr(import_module(f"torch.optim.{name}"), name)
        self._weights: list[Tensor] = list(module.trained.values())
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        self.moments = [list(map(torch.zeros_like, self._weights)) for _ in self._optimizer.moments]

    @property
    def gradients(self) -> list[Tensor]:
        """They are looked up each time, since DDP replaces them with views of its buckets."""
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def load(self, values: Mapping[str, Array], moments: Sequence[Mapping[str, Array]]) -> None:
        self._module.load(values)
        for number, own in enumerate(self.moments):
            if moments:
                fill(zip(self._module.trained, own, strict=True), moments[number])
            elif own:
                torch._foreach_zero_(own)

    def clear(self) -> None:
        """Starts a step: zeroes the gradients, and forgets any statistics that were not
        committed."""
        if self._weights:
            torch._foreach_zero_(self.gradients)
        for copy, pending in self._module.pending.items():
            pending.copy_(self._module.statistic_at_start(copy))

    @torch.no_grad()
    def update(self, lr: float, weight_decay: float, step: int) -> list[Tensor]:
        """Commits the statistics, and updates the weights with torch.optim's fused kernels.
        Returns the tensors in which an overflow would show."""
        for copy, pending in self._module.pending.items():
            self._module.fixed[copy].copy_(pending)
        if not self._weights:
            return []
        tensors = self._weights, self.gradients, self.moments
        moments = self._optimizer.on_torch(self._function, *tensors, lr, weight_decay, step)
        return [*self._weights, *moments]
