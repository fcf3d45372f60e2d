"""A frozen list of layers with static shapes.

The graph says what happens to one sample: a shape is the one that ONNX would give the tensor at a
batch size of 1, wherever in it the batch lies. Backends put an axis of samples in front.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bapipe_hls._graph.operations import BatchNorm, Operation
from bapipe_hls._graph.weights import HUGE, Floats, Parameter, Shape, Weight

Operand = str | Weight  # an activation goes by its name
LARGEST_INTEGER = 2**24  # integers are held as float32, which is exact up to here


@dataclass(frozen=True)
class Layer:
    name: str
    op_type: str
    operation: Operation
    inputs: tuple[Operand | None, ...]
    outputs: tuple[str, ...]  # "" for one that nothing reads
    shapes: tuple[Shape, ...]
    macs: int = 0  # in one sample's forward pass

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def takes_statistics(self) -> bool:
        """Whether it is a BatchNorm that uses each micro-batch's own, unless all are frozen."""
        return isinstance(self.operation, BatchNorm) and not self.operation.held

    @property
    def needs_pairs(self) -> bool:
        """Whether it takes statistics to which a sample adds only one value a channel."""
        return self.takes_statistics and math.prod(self.shape) == self.shape[1]

    def optional(self, position: int) -> Operand | None:
        return self.inputs[position] if position < len(self.inputs) else None


@dataclass(frozen=True)
class Port:
    """An input or the output of the model."""

    shape: Shape
    batch_axis: int | None  # of size 1 in `shape`; users' arrays have their samples first instead
    whole: bool = False  # it takes whole numbers only
    limit: int | None = None  # it holds positions, which must be below this

    @property
    def data_shape(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.batch_axis)


@dataclass(frozen=True)
class Graph:
    inputs: Mapping[str, Port]
    layers: tuple[Layer, ...]  # in running order; the last one gives the model's output
    output_name: str
    output: Port
    parameters: Mapping[str, Parameter]
    warnings: tuple[str, ...]
    splits: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # that were applied

    @property
    def has_batchnorm(self) -> bool:
        return any(layer.takes_statistics for layer in self.layers)

    @property
    def needs_pairs(self) -> bool:
        return any(layer.needs_pairs for layer in self.layers)

    @cached_property
    def momenta(self) -> dict[str, float]:
        """For each running statistic, the share of it that a micro-batch leaves."""
        return {
            name: layer.operation.momentum
            for layer in self.layers
            if isinstance(layer.operation, BatchNorm) and not layer.operation.held
            for weight in layer.inputs[3:]
            if isinstance(weight, Weight)
            for name in weight.names
        }

    def layer_names(self, positions: Iterable[int]) -> list[str]:
        return [self.layers[position].name for position in positions]

    def values(self) -> dict[str, Floats]:
        """What the kernels start from."""
        return {name: np.clip(p.value, -HUGE, HUGE) for name, p in self.parameters.items()}
