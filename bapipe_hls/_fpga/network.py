"""A whole model as primitives, for one micro-batch size and one word width.

It is built before any cut is chosen, so every cut computes on the same layouts and blocks.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from bapipe_hls._fpga.passes.bands import banded
from bapipe_hls._fpga.passes.reductions import spread
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.operations import WindowAxis
from bapipe_hls._ir.backward import differentiate
from bapipe_hls._ir.builder import Builder
from bapipe_hls._ir.decompose import decompose
from bapipe_hls._ir.primitive import Primitive, turns
from bapipe_hls._ir.store import Store
from bapipe_hls._ir.tier import Tier, bf16_layers_of
from bapipe_hls._ir.views import Buffer, Home, View
from bapipe_hls._recipe.losses import add_loss
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._recipe.registry import LOSSES

ByLayer = Sequence[Sequence[Primitive]]
Cuts = list[list[Buffer]]  # for each place before, between and after the layers: what crosses it


@dataclass(frozen=True, eq=False)
class Pass:
    """A forward pass, for training or for prediction."""

    layers: ByLayer
    inputs: Mapping[str, View]
    output: View
    windows: Mapping[str, WindowAxis]
    shares: View | None = None  # of the samples in BatchNorm's statistics; they come as inputs do

    @cached_property
    def cuts(self) -> Cuts:
        given = [view.buffer for view in (*self.inputs.values(), self.shares) if view]
        return _crossings(self.layers, given, self.output.buffer)


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    recipe: Recipe
    samples: int
    store: Store
    training: Pass  # its last layer includes the loss
    targets: View
    target_weights: View
    backward: ByLayer

    @property
    def lanes(self) -> int:
        return self.store.lanes

    @property
    def tier(self) -> Tier:
        return self.store.tier

    @property
    def halves(self) -> bool:
        """Whether feature maps in DRAM are bf16."""
        return self.recipe.number_format.bf16_in_dram and self.tier.band_values is not None

    @property
    def widest_beat(self) -> int:
        return widest_beat(self.recipe, self.lanes, self.tier.band_values)

    @property
    def micro_batches(self) -> int:
        return self.recipe.batch // self.samples

    @cached_property
    def trains_batchnorm(self) -> bool:
        return trains_batchnorm(self.graph, self.recipe)

    @cached_property
    def gradient_cuts(self) -> Cuts:
        return _crossings(self.backward[::-1], [], None)[::-1]

    @cached_property
    def split_backward(self) -> tuple[ByLayer, ByLayer]:
        """For each layer, what earlier layers wait for, and the rest: the weights' gradients."""
        halves = [_split(*pair) for pair in zip(self.backward, self.gradient_cuts, strict=False)]
        return [urgent for urgent, _ in halves], [rest for _, rest in halves]

    @cached_property
    def prediction(self) -> Pass:
        """Built on demand: the search drops most networks without it."""
        build = Builder(self.graph, self.store, self.samples, False, False)
        layers = _by_layer(build, self.graph, {})
        output = build.views[self.graph.output_name]
        (fitted,) = _fitted(self.graph, [layers], self.store, [output.buffer])
        return Pass(fitted, build.inputs, output, build.windows)


def widest_beat(recipe: Recipe, lanes: int, band_values: int | None) -> int:
    """In floats. Every buffer must be a whole number of beats, even as bf16."""
    return lanes // 2 if recipe.number_format.bf16_in_dram and band_values else lanes


def trains_batchnorm(graph: Graph, recipe: Recipe) -> bool:
    return graph.has_batchnorm and recipe.batchnorm == "train"


def build_network(
    graph: Graph,
    recipe: Recipe,
    samples: int,
    lanes: int,
    band_values: int | None = None,
    state_in_dram: bool = False,
) -> Network:
    bf16_layers = bf16_layers_of(graph) if recipe.number_format.bf16_in_dram and band_values else ()
    batch_statistics = trains_batchnorm(graph, recipe)
    if batch_statistics:
        graph.check_tracking()
    store = Store(graph, lanes, Tier(band_values, state_in_dram, bf16_layers, batch_statistics))
    build = Builder(graph, store, samples, True, batch_statistics)
    if batch_statistics and samples > 1:
        build.expect_padding()
    criterion = LOSSES[recipe.loss](graph)
    layers = _by_layer(build, graph, criterion.fused)
    loss = add_loss(build, criterion, build.views[graph.output_name])
    layers[-1] += build.take()
    forward, backward = _fitted(graph, [layers, differentiate(layers, loss.value, store)], store)
    training = Pass(forward, build.inputs, store.loss, build.windows, build.shares)
    return Network(graph, recipe, samples, store, training, loss.targets, loss.weights, backward)


def _by_layer(
    build: Builder, graph: Graph, fused: Mapping[str, float]
) -> list[tuple[Primitive, ...]]:
    layers = []
    for layer in graph.layers:
        if layer.name in fused:
            x, factor = build.tensor(layer.inputs[-1]), fused[layer.name]
            build.views[layer.outputs[0]] = x if factor == 1 else build.fma("scores", x, factor)
        else:
            decompose(build, layer)
        layers.append(build.take())
    return layers


def _fitted(
    graph: Graph, passes: Sequence[ByLayer], store: Store, exact: Sequence[Buffer] = ()
) -> list[ByLayer]:
    """With reductions spread over the lanes, and large tensors cut into bands."""
    tier, lanes = store.tier, store.lanes
    spreads = [[[x for p in layer for x in spread(p, lanes, tier)] for layer in y] for y in passes]
    tier.halve(graph, spreads, exact)
    layers, count = banded(chain(*spreads), tier, lanes), len(graph.layers)
    return [layers[first : first + count] for first in range(0, len(layers), count)]


def _split(
    layer: Sequence[Primitive], passed_on: Iterable[Buffer]
) -> tuple[list[Primitive], list[Primitive]]:
    needed = set(passed_on)
    urgent: list[Primitive] = []
    rest: list[Primitive] = []
    for _, body in reversed(list(turns(layer))):
        is_urgent = any(primitive.out.buffer in needed for primitive in body)
        if is_urgent:
            needed.update(buffers_of(body))
        (urgent if is_urgent else rest)[:0] = body
    return urgent, rest


def buffers_of(primitives: Iterable[Primitive]) -> list[Buffer]:
    """Every buffer that they read or write, in order of first use."""
    return list(dict.fromkeys(x.buffer for p in primitives for x in (*p.inputs, p.out)))


def _crossings(layers: ByLayer, given: Sequence[Buffer], result: Buffer | None) -> Cuts:
    made = dict.fromkeys(given, -1)
    last_read: dict[Buffer, int] = {}
    for position, layer in enumerate(layers):
        for primitive in layer:
            last_read.update((source.buffer, position) for source in primitive.inputs)
            if primitive.adds_to_out:
                last_read[primitive.out.buffer] = position
            made.setdefault(primitive.out.buffer, position)
    if result is not None:
        last_read[result] = len(layers)
    cuts: Cuts = [[] for _ in range(len(layers) + 1)]
    for buffer, position in made.items():
        if buffer.home is Home.ACTIVATION:
            for cut in cuts[position + 1 : last_read.get(buffer, position) + 1]:
                cut.append(buffer)
    return cuts
