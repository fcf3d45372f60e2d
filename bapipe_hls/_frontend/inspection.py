"""What `bapipe inspect` reports: the fate of each stored tensor, and the size of each layer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bapipe_hls._errors import about
from bapipe_hls._frontend.importer import graph_of, trace_model, warnings_of
from bapipe_hls._frontend.model import Model
from bapipe_hls._graph.weights import Role, Shape


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: Shape
    role: str
    reason: str
    tied: bool
    layers: tuple[str, ...]


@dataclass(frozen=True)
class LayerReport:
    name: str
    op_type: str
    shape: Shape  # of its first output, at a batch size of 1
    parameters: int  # trained values; a tied tensor counts in the first layer that uses it
    macs: int  # in one sample's forward pass


@dataclass(frozen=True)
class Inspection:
    trained: list[str]
    frozen: list[str]
    tied: list[str]
    unsupported: list[str]
    warnings: list[str]
    tensors: list[TensorReport]
    layers: list[LayerReport]
    parameters: int
    macs: int


def inspect(
    model: Model, input_shapes: Mapping[str, Shape], freeze: Sequence[str], unfreeze: Sequence[str]
) -> Inspection:
    """With unsupported nodes, it covers what comes before them."""
    with about(model._name):
        trace = trace_model(model, input_shapes, freeze, unfreeze)
        if not trace.problems:
            graph_of(model._source, trace)
    tensors = [
        TensorReport(
            name, p.value.shape, p.role.value, p.reason, p.tied and p.role is Role.TRAINED, p.users
        )
        for name, p in trace.parameters.finish().items()
        if p.users or not trace.problems
    ]
    counts: dict[str, int] = {}
    for tensor in tensors:
        if tensor.role == Role.TRAINED.value:
            counts[tensor.layers[0]] = counts.get(tensor.layers[0], 0) + math.prod(tensor.shape)
    layers = [
        LayerReport(layer.name, layer.op_type, layer.shape, counts.get(layer.name, 0), layer.macs)
        for layer in trace.layers.made
    ]

    def names(*roles: Role) -> list[str]:
        return [tensor.name for tensor in tensors if Role(tensor.role) in roles]

    return Inspection(
        names(Role.TRAINED),
        names(Role.FROZEN, Role.STATISTIC),
        [tensor.name for tensor in tensors if tensor.tied],
        list(map(str, trace.problems)),
        list(warnings_of(model._source, trace)),
        tensors,
        layers,
        sum(counts.values()),
        sum(layer.macs for layer in layers),
    )
