"""A product whose weights get their gradients after the rest of the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


class Deferred:
    """It has an autograd graph of its own. So the backward pass frees all the rest, and only the
    product's input and its output's gradient wait."""

    def __init__(self, position: int) -> None:
        self.position = position
        self._weights: list[tuple[Tensor, Tensor]] = []  # a leaf, and the parameter behind it
        self._inputs: list[Tensor] = []
        self._outer: list[Tensor] = []  # what those stand for
        self._output: Any = None  # a gradient edge, which torch's annotations leave out
        self._upstream: Tensor | None = None

    def weight(self, parameter: Tensor) -> Tensor:
        self._weights.append((parameter.detach().requires_grad_(), parameter))
        return self._weights[-1][0]

    def input(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x
        self._outer.append(x)
        self._inputs.append(x.detach().requires_grad_())
        return self._inputs[-1]

    def output(self, y: Tensor) -> Tensor:
        """Joins it to the stage's graph. A parameter goes in too, for a product that reads no
        activation with a gradient."""
        self._output, outer, self._outer = get_gradient_edge(y), self._outer, []
        anchor = self._weights[0][1]
        joined: Tensor = _Bridge.apply(self, [y], anchor, *outer)  # type: ignore[no-untyped-call]
        return joined

    def input_gradients(self, upstream: Tensor) -> Sequence[Tensor]:
        self._upstream = upstream
        if not self._inputs:
            return ()
        return torch.autograd.grad([self._output], self._inputs, [upstream], retain_graph=True)

    def add_weight_gradients(self) -> None:
        if self._upstream is not None:
            leaves, parameters = zip(*self._weights, strict=True)
            found = torch.autograd.grad([self._output], leaves, [self._upstream])
            for parameter, gradient in zip(parameters, found, strict=True):
                parameter.grad.add_(gradient)
        self._inputs, self._output, self._upstream = [], None, None


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, product: Deferred, output: list[Tensor], *_: Tensor) -> Tensor:
        context.product = product
        return output[0].detach()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *context.product.input_gradients(upstream[0])
