"""Which buffers of a network lie in DRAM, and which of those as bf16."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Graph, Layer
from bapipe_hls._ir.primitive import Primitive
from bapipe_hls._ir.views import Buffer, Home

_SMALL_SHARE = 8  # of a band; what is smaller stays on chip
_EXACT_UP_TO = 256  # whole numbers in bf16
_PASSING_ON = (ops.AveragePool, ops.BatchNorm, ops.Concat, ops.MaxPool)


@dataclass(frozen=True, eq=False)
class Tier:
    band_values: int | None = None  # what a turn may fetch; with None, all stays on chip
    holds_state: bool = False  # large parameters' masters, gradients and optimizer state
    bf16_layers: Container[str] = ()  # the layers whose results may be rounded to bf16
    # Where a band is less than a sample, sums leave their loop over the samples to the bands. With
    # BatchNorm's large micro-batches they would split it, and then run slowly or have no bands.
    bands_by_sample: bool = False
    pinned: set[Buffer] = field(default_factory=set)  # on chip, such as sums that span bands
    bf16: set[Buffer] = field(default_factory=set)

    def is_large(self, values: int) -> bool:
        return self.band_values is not None and values > self.band_values // _SMALL_SHARE

    def holds(self, buffer: Buffer) -> bool:
        """Of activations; each stage places its own parameters."""
        return (
            self.is_large(buffer.size)
            and buffer.home is Home.ACTIVATION
            and buffer not in self.pinned
        )

    def floats(self, buffer: Buffer) -> int:
        """Its size in DRAM and in a message."""
        return buffer.size // 2 if buffer in self.bf16 else buffer.size

    def halve(
        self,
        graph: Graph,
        passes: Iterable[Sequence[Sequence[Primitive]]],
        exact: Container[Buffer],
    ) -> None:
        """Takes the feature maps of convolutions, and their gradients. Nothing that is added to in
        place qualifies, nor the last layer, which holds the loss."""
        found, spoiled = set[Buffer](), set[Buffer]()
        for layers in passes:
            for layer, primitives in zip(graph.layers, layers, strict=True):
                for p in primitives:
                    ranks = p.by_max and math.prod(p.extents[i] for i in p.reduced) > _EXACT_UP_TO
                    in_place = p.adds_to_out or any(x.buffer is p.out.buffer for x in p.inputs)
                    suits = layer.name in self.bf16_layers and not ranks and not in_place
                    (found if suits else spoiled).add(p.out.buffer)
        self.bf16.update(b for b in found - spoiled if self.holds(b) and b not in exact)


def bf16_layers_of(graph: Graph) -> set[str]:
    """Convolutions, and the layers that only scale, add, pool or rectify their results."""
    maps: set[str] = set()
    layers = set()
    for layer in graph.layers[:-1]:
        on_maps = all(x in maps for x in layer.inputs if isinstance(x, str))
        if isinstance(layer.operation, ops.Conv) or (on_maps and _passes_on(layer)):
            maps.update(layer.outputs)
            layers.add(layer.name)
    return layers


def _passes_on(layer: Layer) -> bool:
    operation = layer.operation
    if isinstance(operation, ops.Map):
        return operation.function in ("Add", "Relu")
    return isinstance(operation, _PASSING_ON)
