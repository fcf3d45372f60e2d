"""A run of layers as a torch module."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from bapipe_hls._backends.torch.copies import assembled, by_role, trained_copies, weights_of
from bapipe_hls._backends.torch.layers.call import LayerContext, Mode
from bapipe_hls._backends.torch.layers.lowering import operands_of, run_layer
from bapipe_hls._backends.torch.spec import NetSpec
from bapipe_hls._backends.torch.weight_gradients import Deferred, Dense
from bapipe_hls._graph.graph import Layer, Operand
from bapipe_hls._graph.operations import MatMul
from bapipe_hls._graph.weights import Weight
from bapipe_hls._planner.gpu.roofline import defers_weights
from bapipe_host.packing import Array

Tensors = dict[str, Tensor]


class Stage(nn.Module):
    """It takes the activations that cross the cut before it, by name, and gives those after it."""

    def __init__(self, net: NetSpec, layers: range, device: torch.device) -> None:
        super().__init__()
        self.net, self.layers, self.device = net, layers, device
        self.entering, self.leaving = net.crossings(layers.start), net.crossings(layers.stop)
        self._calls = {i: LayerContext(net.layers[i], device, net) for i in layers}
        self._operands = {i: operands_of(net.layers[i]) for i in layers}
        self.trained = {x: nn.Parameter(self._zeros(x)) for x in trained_copies(net, layers)}
        self._registered = nn.ParameterList(self.trained.values())
        halves = {weight: by_role(net, weight) for weight in weights_of(net, layers)}
        self.fixed = {rest: self._zeros(rest) for _, rest in halves.values() if rest.parts}
        # The statistics as this step has moved them. Only its update makes them last.
        self.pending = {x: self._zeros(x) for x in self.fixed if x.names[0] in net.momenta}
        self._shared = [x for x in self.pending if x in net.shared_statistics]
        # An earlier stage starts from these, so this one holds only what its own calls add.
        self.continued = {x for x in self._shared if net.shared_statistics[x][0] < layers.start}
        self._sources = {
            weight: (self.trained.get(trained), self.fixed.get(rest), self._mask(trained, rest))
            for weight, (trained, rest) in halves.items()
        }
        self.deferring = {
            i
            for i in layers
            if defers_weights(net.layers[i])
            and any(isinstance(x, Weight) and net.trains(x) for x in self._operands[i])
        }

    def _zeros(self, copy: Weight) -> Tensor:
        return torch.zeros(1, *copy.shape, device=self.device)

    def _mask(self, trained: Weight, rest: Weight) -> Tensor | None:
        """Of the trained places, in a weight that has others too."""
        if not trained.parts or not rest.parts:
            return None
        return torch.tensor(sum(x.places for x in trained.parts), device=self.device).bool()

    def load(self, values: Mapping[str, Array]) -> None:
        fill((self.trained | self.fixed).items(), values)

    def forward(
        self,
        tensors: Tensors,
        mode: Mode,
        deferred: list[Deferred | Dense] | None = None,
        after_each: Callable[[int, Tensors], None] | None = None,
    ) -> Tensors:
        tensors, fused = dict(tensors), self.net.loss.fused
        for copy in self._shared if mode.tracks else ():
            self.pending[copy].mul_(self.net.momenta[copy.names[0]])
        with torch.autocast(self.device.type, torch.bfloat16, self.net.autocast):
            for position, call in self._calls.items():
                layer = call.layer
                if mode.training and layer.name in fused:  # the loss takes its place
                    made = {layer.outputs[0]: tensors[str(layer.inputs[-1])] * fused[layer.name]}
                else:
                    made = self._run(position, tensors, mode, deferred)
                tensors |= made
                if after_each:
                    after_each(position, made)
                for name in (*layer.inputs, *made):
                    if isinstance(name, str) and self.net.last_reads.get(name, 0) <= position:
                        tensors.pop(name, None)
        return {x.name: tensors[x.name].float() for x in self.leaving}

    def _matrix(self, layer: Layer) -> tuple[Tensor, bool] | None:
        """A product's matrix, if all of it trains in float32, and whether it is transposed."""
        if not isinstance(layer.operation, MatMul) or self.net.autocast:
            return None
        weight = layer.inputs[1]
        if not isinstance(weight, Weight) or len(weight.shape) != 2 or weight not in self.trained:
            return None
        return self.trained[weight], layer.operation.transposes[1]

    def _run(
        self, position: int, tensors: Tensors, mode: Mode, deferred: list[Deferred | Dense] | None
    ) -> Tensors:
        call, product = self._calls[position], None
        if torch.is_grad_enabled() and (matrix := self._matrix(call.layer)):
            mode = replace(mode, linear=(dense := Dense(position, *matrix, deferred is not None)))
            if deferred is not None:
                deferred.append(dense)
        elif deferred is not None and torch.is_grad_enabled() and position in self.deferring:
            deferred.append(product := Deferred(position))

        def fetch(operand: Operand | None) -> Tensor | None:
            if operand is None:
                return None
            if not isinstance(operand, Weight):
                return product.input(tensors[operand]) if product else tensors[operand]
            parameter, fixed, mask = self._sources[operand]
            if parameter is None:
                return self.pending.get(operand, fixed) if mode.batch_statistics else fixed
            trained = product.weight(parameter) if product else parameter
            return trained if mask is None or fixed is None else trained.where(mask, fixed)

        made = run_layer(call, mode, list(map(fetch, self._operands[position])))
        return {name: product.output(y) for name, y in made.items()} if product else made


@torch.no_grad()
def fill(copies: Iterable[tuple[Weight, Tensor]], values: Mapping[str, Array]) -> None:
    for copy, tensor in copies:
        tensor.copy_(torch.from_numpy(assembled(copy, values)))
