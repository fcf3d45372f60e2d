"""A whole model as primitives, for one micro-batch size and one word width.

It is compiled before any cut is chosen, so every cut computes on the same layouts and blocks.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from bapipe_hls._fpga.sharing import tied_copies
from bapipe_hls._graph.graph import Graph
from bapipe_hls._ir.builder import HostWindows
from bapipe_hls._ir.primitive import Op, Primitive, buffers_of, scan_groups
from bapipe_hls._ir.store import ParameterStore
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import Buffer, Home, View
from bapipe_hls._recipe.losses import Loss
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._recipe.registry import LOSSES

ByLayer = tuple[tuple[Primitive, ...], ...]  # for each layer of the graph, its primitives
# For each place before, between and after the layers: the activations that are live across it.
Cuts = tuple[tuple[Buffer, ...], ...]

# A large array has about this many DSPs, times the word's width, for each float that DRAM brings in
# a cycle.
_DSPS_FOR_A_FLOAT, _FLOAT_MACS_PER_DSP = 8, 1 / 5


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """For training or for prediction."""

    layers: ByLayer
    inputs: Mapping[str, View]
    output: View
    windows: Mapping[str, HostWindows]  # for the inputs that the host sends as packed windows
    shares: View | None = None  # of the samples in BatchNorm's statistics; they come as inputs do
    # For each layer, what its backward pass uses, if that may be more than the layer itself does.
    read_back: tuple[tuple[Buffer, ...], ...] = ()

    @cached_property
    def lined_up(self) -> frozenset[Buffer]:
        """The inputs whose windows are runs of words. No two bands of one overlap."""
        return frozenset(self.inputs[name].buffer for name, x in self.windows.items() if x.turned)

    @cached_property
    def cuts(self) -> Cuts:
        given = [view.buffer for view in (*self.inputs.values(), self.shares) if view]
        return _live_across(self.layers, given, self.output.buffer, self.read_back)


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    recipe: Recipe
    samples: int  # in a micro-batch
    store: ParameterStore
    tier: DramTier
    training: ForwardPass  # its last layer includes the loss
    prediction: ForwardPass
    loss: View  # of one micro-batch
    targets: View
    target_weights: View
    smoothing: View | None  # each class's weight in label smoothing, where the host sends labels
    backward: ByLayer  # each layer's is empty until `differentiate` has run

    @property
    def lanes(self) -> int:
        return self.store.lanes

    @property
    def criterion(self) -> Loss:
        return LOSSES[self.recipe.loss].of(self.graph)

    @property
    def loss_inputs(self) -> tuple[Buffer, ...]:
        """What the host sends for the loss of each micro-batch."""
        return tuple(x.buffer for x in (self.targets, self.target_weights, self.smoothing) if x)

    @property
    def uses_bf16(self) -> bool:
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
    def momenta(self) -> Mapping[Buffer, float]:
        """For each copy of a running statistic that training moves, what a micro-batch leaves."""
        known = self.graph.momenta if self.trains_batchnorm else {}
        found = {b: known.get(x.weight.names[0], 1.0) for b, x in self.store.copies.items()}
        return {buffer: momentum for buffer, momentum in found.items() if momentum != 1}

    @cached_property
    def changing(self) -> tuple[tuple[Buffer, ...], ...]:
        """For each layer, the copies of trained parameters and moving statistics that it reads."""
        layers = zip(self.training.layers, self.backward, self.prediction.layers, strict=True)
        used = (buffers_of(chain(*passes)) for passes in layers)
        return tuple(
            tuple(b for b in own if b.home is Home.TRAINED or b in self.momenta) for own in used
        )

    @cached_property
    def tied(self) -> frozenset[Buffer]:
        """Those of the `changing` copies that hold some of the same values as another."""
        return tied_copies({b: self.store.copies[b] for b in chain(*self.changing)})

    @cached_property
    def scanned(self) -> tuple[tuple[Buffer, ...], ...]:
        """For each scan of the forward pass, the parameters that all its steps read."""
        bodies = (body for steps, body in scan_groups(chain(*self.training.layers)) if steps > 1)
        shared = (
            (x.buffer for p in body for x in p.inputs if p.rounds[0] not in x.loops)
            for body in bodies
        )
        return tuple(tuple(b for b in dict.fromkeys(x) if b in self.store.copies) for x in shared)

    @cached_property
    def gradient_cuts(self) -> Cuts:
        return _live_across(self.backward[::-1], [], None)[::-1]

    @cached_property
    def split_backward(self) -> tuple[ByLayer, ByLayer]:
        """The backward pass in two parts: what earlier layers wait for, and weights' gradients.

        A weight gradient that `shares_its_fetch` stays in the first part. In DRAM so does one that
        the vector unit sums, such as a bias's, which would take longer to fetch than to sum.
        """

        def stays(p: Primitive) -> bool:
            is_a_sum = p.out.buffer.home is Home.GRADIENT and not p.adds_to_out
            return (is_a_sum and self.tier.band_values is not None) or self.shares_its_fetch(p)

        layers = zip(self.backward, self.gradient_cuts, strict=False)
        parts = [_split(*pair, stays) for pair in layers]
        return tuple(urgent for urgent, _ in parts), tuple(rest for _, rest in parts)

    def shares_its_fetch(self, p: Primitive) -> bool:
        """Whether it is a weight gradient that would wait for DRAM in a phase of its own, and that
        fits on chip whole. It then takes the same bands as the layer's input gradient."""
        tier, room = self.tier, self.tier.band_values or 0
        if p.op is not Op.PRODUCT or not p.adds_to_out or p.out.buffer.size > room:
            return False
        floats = sum(tier.floats(x.buffer) for x in p.inputs if tier.holds(x.buffer))
        macs_per_dsp = self.recipe.number_format.macs_per_dsp or _FLOAT_MACS_PER_DSP
        return math.prod(p.extents) < _DSPS_FOR_A_FLOAT * self.lanes * macs_per_dsp * floats

    def rewritten(self, rewrite: Callable[[Primitive], Iterable[Primitive]]) -> "Network":
        """With each primitive replaced by those that `rewrite` gives for it."""

        def changed(layers: ByLayer) -> ByLayer:
            return tuple(tuple(new for old in layer for new in rewrite(old)) for layer in layers)

        return replace(
            self,
            training=replace(self.training, layers=changed(self.training.layers)),
            prediction=replace(self.prediction, layers=changed(self.prediction.layers)),
            backward=changed(self.backward),
        )


def widest_beat(recipe: Recipe, lanes: int, band_values: int | None) -> int:
    """The most floats that a DRAM port may move at once.

    Every buffer must be a whole number of such beats, even as bf16.
    """
    return lanes // 2 if recipe.number_format.bf16_in_dram and band_values else lanes


def trains_batchnorm(graph: Graph, recipe: Recipe) -> bool:
    return graph.has_batchnorm and recipe.batchnorm == "train"


def _split(
    layer: Sequence[Primitive], passed_on: Iterable[Buffer], stays: Callable[[Primitive], bool]
) -> tuple[tuple[Primitive, ...], tuple[Primitive, ...]]:
    """The primitives that the gradients in `passed_on` depend on, and the rest."""
    needed = set(passed_on)
    urgent: list[Primitive] = []
    rest: list[Primitive] = []
    for _, body in reversed(list(scan_groups(layer))):
        is_urgent = any(p.out.buffer in needed or stays(p) for p in body)
        if is_urgent:
            needed.update(buffers_of(body))
        (urgent if is_urgent else rest)[:0] = body
    return tuple(urgent), tuple(rest)


def _live_across(
    layers: ByLayer, given: Sequence[Buffer], result: Buffer | None, also_read: Cuts = ()
) -> Cuts:
    made = dict.fromkeys(given, -1)
    last_read: dict[Buffer, int] = {}
    for position, layer in enumerate(layers):
        for primitive in layer:
            last_read.update((source.buffer, position) for source in primitive.inputs)
            if primitive.adds_to_out:
                last_read[primitive.out.buffer] = position
            made.setdefault(primitive.out.buffer, position)
        last_read.update(dict.fromkeys(also_read[position] if also_read else (), position))
    if result is not None:
        last_read[result] = len(layers)
    cuts: list[list[Buffer]] = [[] for _ in range(len(layers) + 1)]
    for buffer, position in made.items():
        if buffer.home is Home.ACTIVATION:
            for cut in cuts[position + 1 : last_read.get(buffer, position) + 1]:
                cut.append(buffer)
    return tuple(map(tuple, cuts))
