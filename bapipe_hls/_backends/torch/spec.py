"""What every rank is told of a plan. It holds no weights, so that it is cheap to send."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bapipe_hls._fpga.network import trains_batchnorm
from bapipe_hls._frontend.readers.elementwise import PREDICATES
from bapipe_hls._graph import operations as ops
from bapipe_hls._graph import rewrites
from bapipe_hls._graph.graph import Graph, Layer, Port, Tracking
from bapipe_hls._graph.weights import Role, Shape, Weight
from bapipe_hls._ir.rules.norms import check_statistics
from bapipe_hls._ir.store import literal
from bapipe_hls._planner.arrangement import Arrangement
from bapipe_hls._recipe.losses import Loss
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._recipe.registry import LOSSES
from bapipe_hls._schedules.actions import Action
from bapipe_hls._schedules.registry import SCHEDULES
from bapipe_hls._schedules.validator import check_nccl_order

_FLAT = (*PREDICATES, "Detach", "NonZero", "Truncate", "WholeDiv")  # they pass no gradient back


class Crossing(NamedTuple):
    """An activation, as both ends of a cut know it."""

    name: str
    sample_shape: Shape
    per_sample: bool  # or else it comes from weights alone
    has_gradient: bool

    def shape(self, samples: int) -> Shape:
        return (samples if self.per_sample else 1, *self.sample_shape)


@dataclass(frozen=True)
class NetSpec:
    """A graph without its values, and how it is trained."""

    inputs: Mapping[str, Port]
    layers: tuple[Layer, ...]
    output_name: str
    output: Port
    roles: Mapping[str, Role]
    literals: Mapping[Weight, float]  # operands that are one number, which no user can change
    momenta: Mapping[str, float]  # of the statistics that training moves
    trackings: Mapping[str, Tracking]  # of the layers that move them
    batch_statistics: bool
    loss: Loss
    optimizer: str
    autocast: bool

    def trains(self, weight: Weight) -> bool:
        return any(self.roles[name] is Role.TRAINED for name in weight.names)

    @cached_property
    def last_reads(self) -> dict[str, int]:
        reads = {x: i for i, y in enumerate(self.layers) for x in y.inputs if isinstance(x, str)}
        return reads | {self.output_name: len(self.layers)}

    @cached_property
    def _activations(self) -> dict[str, tuple[int, Crossing]]:
        """Each with the layer that makes it."""
        made = {n: (-1, Crossing(n, port.shape, True, False)) for n, port in self.inputs.items()}
        for position, layer in enumerate(self.layers):
            sources = [made[x][1] for x in layer.inputs if isinstance(x, str)]
            per_sample = any(x.per_sample for x in sources)
            varies = any(x.has_gradient for x in sources) or any(
                self.trains(x) for x in layer.inputs if isinstance(x, Weight)
            )
            is_flat = isinstance(layer.operation, ops.Map) and layer.operation.function in _FLAT
            for name, shape in zip(layer.outputs, layer.shapes, strict=False):
                made[name] = position, Crossing(name, shape, per_sample, varies and not is_flat)
        return made

    def crossings(self, cut: int) -> list[Crossing]:
        """What is made before that layer and read from it on, in the order in which it travels."""
        return [
            crossing
            for name, (maker, crossing) in self._activations.items()
            if maker < cut <= self.last_reads.get(name, -1)
        ]

    @cached_property
    def shared_statistics(self) -> dict[Weight, list[int]]:
        """The running statistics that several layers move, each with those layers' positions."""
        calls = defaultdict(list)
        for position, layer in enumerate(self.layers):
            if layer.name in self.trackings and self.trackings[layer.name].calls > 1:
                for weight in (x for x in layer.inputs[3:] if isinstance(x, Weight)):
                    calls[weight].append(position)
        return dict(calls)

    def check_batchnorm(self, samples: int) -> None:
        for layer in self.layers if self.batch_statistics else ():
            if layer.takes_statistics:
                check_statistics(layer, samples)


def net_spec(graph: Graph, recipe: Recipe, autocast: bool) -> NetSpec:
    tracks = trains_batchnorm(graph, recipe)
    if tracks:
        graph.check_tracking()
    weights = [x for layer in graph.layers for x in layer.inputs if isinstance(x, Weight)]
    roles = {name: parameter.role for name, parameter in graph.parameters.items()}
    return NetSpec(
        graph.inputs,
        graph.layers,
        graph.output_name,
        graph.output,
        roles,
        {x: value for x in weights if (value := literal(graph, x)) is not None},
        graph.momenta if tracks else {},
        graph.trackings if tracks else {},
        tracks,
        LOSSES[recipe.loss](graph),
        recipe.optimizer,
        autocast,
    )


@dataclass(frozen=True)
class PlanSpec:
    net: NetSpec
    samples: int  # in a micro-batch
    stages: Sequence[range]  # of layers
    actions: Sequence[Sequence[Action]]
    replicates: bool

    @property
    def digest(self) -> str:
        """Of all that decides which messages travel, in which order and of which shapes."""
        net = self.net
        cuts = [net.crossings(layers.start) for layers in self.stages]
        weights = net.roles, net.trackings, net.optimizer, net.autocast, net.loss
        described = net.layers, weights, cuts, self.samples, self.stages, self.actions
        return hashlib.sha256(repr(described).encode()).hexdigest()


def plan_spec(graph: Graph, chosen: Arrangement, autocast: bool) -> PlanSpec:
    """`graph` is as it was imported. The arrangement may split its layers, and reorder them."""
    graph = rewrites.split(graph, chosen.splits)
    positions = {layer.name: position for position, layer in enumerate(graph.layers)}
    graph = rewrites.reordered(graph, [positions[name] for name in chosen.layer_names])
    check_nccl_order(chosen.action_lists)
    return PlanSpec(
        net_spec(graph, chosen.recipe, autocast),
        chosen.samples,
        [stage.layers for stage in chosen.stages],
        chosen.action_lists,
        SCHEDULES[chosen.schedule].replicates,
    )
