"""A product with a trained matrix, whose gradient is added in place.

Autograd would make a whole new gradient for each micro-batch and then add that. For a large matrix
and a few samples, that takes longer than the arithmetic, and more memory than the activations.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Dense:
    """Stands in for `functional.linear`, for one micro-batch."""

    def __init__(self, position: int, parameter: Tensor, by_output: bool, waits: bool) -> None:
        """If it `waits`, the backward pass leaves the matrix's gradient for later."""
        self.position, self._parameter = position, parameter
        self._by_output, self._waits = by_output, waits  # a row of the parameter for each output
        self._factors: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y: Tensor = _Linear.apply(self, rows, matrix, bias)  # type: ignore[no-untyped-call]
        return y.view(*x.shape[:-1], -1)

    def note(self, rows: Tensor, upstream: Tensor) -> None:
        self._factors = (upstream.T, rows) if self._by_output else (rows.T, upstream)
        if not self._waits:
            self.add_weight_gradients()

    def add_weight_gradients(self) -> None:
        if self._factors:
            if self._parameter.grad is None:
                self._parameter.grad = torch.zeros_like(self._parameter)
            self._parameter.grad[0].addmm_(*self._factors)
        self._factors = None


class _Linear(torch.autograd.Function):
    """Autograd still reaches the parameter, with nothing to add, so DDP learns that it is done."""

    @staticmethod
    def forward(
        context: Any, dense: Dense, rows: Tensor, matrix: Tensor, bias: Tensor | None
    ) -> Tensor:
        context.dense = dense
        context.save_for_backward(rows, matrix)
        return functional.linear(rows, matrix, bias)

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrix), (upstream,) = context.saved_tensors, given
        _, for_rows, _, for_bias = context.needs_input_grad
        context.dense.note(rows.detach(), upstream)
        return (
            None,
            upstream @ matrix if for_rows else None,
            None,
            upstream.sum(0) if for_bias else None,
        )
