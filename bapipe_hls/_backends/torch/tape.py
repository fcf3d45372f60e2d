"""One micro-batch's passes through a stage, with the backward pass whole or in two halves."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from bapipe_hls._backends.torch.call import Mode
from bapipe_hls._backends.torch.deferred import Deferred
from bapipe_hls._backends.torch.dense import Dense
from bapipe_hls._backends.torch.stage import Stage, Tensors, summed_loss

LOSS = ""  # no activation has this name


class Tape:
    """It holds the stage's inputs and what autograd saves, but not the stage's outputs."""

    def __init__(self, stage: Stage, inputs: Tensors, splits_backward: bool) -> None:
        self._stage, self._splits = stage, splits_backward
        self._leaves = {
            x.name: inputs[x.name].detach().requires_grad_()
            for x in stage.entering
            if x.has_gradient
        }
        self._inputs = inputs | self._leaves
        self._roots: dict[str, Any] = {}  # gradient edges, which torch's annotations leave out
        self._deferred: list[Deferred | Dense] = []

    def forward(
        self,
        module: Callable[..., Tensors],
        mode: Mode,
        targets: Tensor | None,
        after_each: Callable[[int, Tensors], None] | None = None,
    ) -> Tensors:
        """`module` is the stage or a wrapper of it. With targets, it gives the summed loss."""
        net = self._stage.net
        outputs = module(self._inputs, mode, self._deferred if self._splits else None, after_each)
        if targets is not None:
            outputs = {LOSS: summed_loss(net, outputs[net.output_name], targets)}
        if torch.is_grad_enabled():
            self._roots = {n: get_gradient_edge(x) for n, x in outputs.items() if x.requires_grad}
        return {name: x.detach() for name, x in outputs.items()}

    def backward(self, upstream: Tensors) -> Tensors:
        """Gives the inputs' gradients. The products' weights get theirs only if it is whole."""
        names = [name for name in self._roots if name in upstream]
        roots, given = [self._roots[name] for name in names], [upstream[name] for name in names]
        self._roots = {}
        if roots:
            torch.autograd.backward(roots, given)
        gradients = {
            name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            for name, leaf in self._leaves.items()
        }
        self._inputs, self._leaves = {}, {}
        return gradients

    def weight_gradients(self) -> Iterator[int]:
        """The second half. It gives each product's position once that is done."""
        while self._deferred:
            product = self._deferred.pop()
            product.add_weight_gradients()
            yield product.position
