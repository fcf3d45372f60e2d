"""Array-style helpers that record primitives, for the decomposition of layers.

Every tensor here has an axis of samples in front. It has size 1 in weights and in whatever is
computed from weights alone.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

from bapipe_hls._graph import graph
from bapipe_hls._graph.operations import WindowAxis
from bapipe_hls._graph.weights import Shape, Weight
from bapipe_hls._ir.primitive import (
    Access,
    BatchStatistics,
    Draw,
    Index,
    Op,
    Operand,
    Primitive,
    Rows,
    Scan,
    along,
    whole,
)
from bapipe_hls._ir.store import StoreBuilder, literal
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import (
    Home,
    View,
    dense_view,
    lane_view,
    last_long_axis,
    round_up,
)

Source = View | Weight  # a weight has no layout yet, so rearranging it is free


class HostWindows(NamedTuple):
    """How the host packs a first convolution's taps."""

    axis: WindowAxis
    turned: bool = False  # they run down the image, and not across it


class Builder:
    """Records one forward pass. Most methods add a primitive, and return a view of its result."""

    def __init__(
        self,
        model: graph.Graph,
        store: StoreBuilder,
        tier: DramTier,
        samples: int,
        *,
        training: bool,
        batch_statistics: bool,
    ) -> None:
        self.store, self.tier, self.samples = store, tier, samples
        self.training, self.batch_statistics = training, batch_statistics
        self.inputs: dict[str, View] = {}  # the model's, in the layouts that the host must send
        self.windows: dict[str, HostWindows] = {}  # for the inputs that the host sends as windows
        self.views: dict[str, View] = {}  # each tensor so far, by its name in the graph
        self.recorded: list[Primitive] = []
        self.shares: View | None = None  # see `expect_padding`
        self.trackings = model.trackings
        self._graph = model
        self._arranged: dict[tuple[View, int], View] = {}
        self._outermost = 0

    def take(self) -> tuple[Primitive, ...]:
        """What was recorded since the last call."""
        taken, self.recorded = tuple(self.recorded), []
        return taken

    def expect_padding(self) -> None:
        """The host then sends each sample's share in BatchNorm's statistics: one over the number of
        real samples, or zero for padding. The first sample is real, and padding repeats it."""
        self.shares = self._for_each_sample(1)

    def _for_each_sample(self, rank: int) -> View:
        """One value for each sample. It stays on chip, where any band can read it."""
        view = self.new((self.samples, *(1,) * (rank - 1)), 0)
        self.tier = replace(self.tier, pinned=self.tier.pinned | {view.buffer})
        return view

    def shares_of(self, x: View) -> View | None:
        """The samples' shares, to be broadcast against `x`. None if `x` holds no padding."""
        if self.shares is None or x.shape[0] == 1:
            return None
        rest = len(x.shape) - 1
        return replace(self.shares, shape=(self.samples, *(1,) * rest), strides=(1, *(0,) * rest))

    @contextmanager
    def scanning(self, axis: int, steps: int) -> Iterator[None]:
        """What is recorded inside runs step by step along that axis."""
        first, scan = len(self.recorded), Scan(axis, steps) if steps > 1 else None
        yield
        self.recorded[first:] = [replace(p, scan=scan) for p in self.recorded[first:]]

    @contextmanager
    def ordered_by(self, axis: int) -> Iterator[None]:
        """Activations that are made inside have that axis outermost, in place of the samples."""
        before, self._outermost = self._outermost, axis
        yield
        self._outermost = before

    def new(self, shape: Shape, lane: int) -> View:
        """A new activation, with its lanes along that axis."""
        return lane_view(shape, lane % len(shape), self.store.lanes, outermost=self._outermost)

    def from_host(self, shape: Shape, lane: int | None) -> View:
        """A new activation that the host fills.

        Links are slow, so the host pads to words only where that at most doubles the data. It
        also does so for a tensor in DRAM, which could not be rearranged band by band.
        """
        dense = dense_view(shape, self.store.lanes)
        if lane is None:
            return dense
        is_cheap = round_up(shape[lane], self.store.lanes) <= 2 * shape[lane]
        return self.new(shape, lane) if is_cheap or self.tier.holds(dense.buffer) else dense

    def is_input(self, view: View) -> bool:
        return any(view.buffer is given.buffer for given in self.inputs.values())

    def sole_input(self, view: View) -> str | None:
        """The input that has been given this layout, if only one layer reads it."""
        name = next((name for name, given in self.inputs.items() if given is view), None)
        reads = [x for layer in self._graph.layers for x in layer.inputs if isinstance(x, str)]
        return name if name is not None and reads.count(name) == 1 else None

    def source(self, operand: graph.Operand | None, lane: int | None = None) -> Source:
        """A layer's operand. A model input takes the `lane` that its first reader asks for."""
        assert operand is not None
        if isinstance(operand, Weight):
            return operand.reshaped((1, *operand.shape))
        if operand not in self.views:
            shape = (self.samples, *self._graph.inputs[operand].shape)
            lane = _likely_lane(shape) if lane is None else lane
            self.views[operand] = self.inputs[operand] = self.from_host(shape, lane)
        return self.views[operand]

    def tensor(self, operand: graph.Operand | None, lane: int | None = None) -> View:
        """A layer's operand as a view. `lane` counts only if it has no layout yet."""
        return self.viewed(self.source(operand, lane), lane)

    def viewed(self, x: Source, lane: int | None) -> View:
        """A view as it is, or a weight laid out along `lane` if that suits it."""
        if isinstance(x, View):
            return x
        return self.laid(x, last_long_axis(x.shape) if lane is None or x.shape[lane] == 1 else lane)

    def operands(
        self, operands: Sequence[graph.Operand | None], rank: int, lane: int | None = None
    ) -> list[View | float]:
        """A layer's operands at one rank, ready to be broadcast against one another.

        Weights are laid out along `lane`, or else like the largest activation.
        """
        sources = [self.ranked(self.source(operand), rank) for operand in operands]
        if lane is None and (views := [x for x in sources if isinstance(x, View)]):
            lane, most = lane_of(views), max(math.prod(x.shape) for x in views)
            sources = [self._turned_like(x, lane, most) for x in sources]
        literals = [literal(self._graph, x) if isinstance(x, Weight) else None for x in sources]
        pairs = zip(sources, literals, strict=True)
        return [self.viewed(x, lane) if number is None else number for x, number in pairs]

    def _turned_like(self, x: Source, lane: int, values: int) -> Source:
        """A mask of matrices that are kept by columns is turned once, and not at every read."""
        last = len(x.shape) - 1
        if not isinstance(x, View) or (x.lane, lane) != (last, last - 1) or x.shape[lane] == 1:
            return x
        is_small = math.prod(x.shape) < values and self.tier.fits_a_band(math.prod(x.shape[1:]))
        return self.laid(x, lane) if is_small else x

    def constant(self, values: ArrayLike, axis: int, rank: int) -> View:
        """A vector along that axis, or a table that ends there."""
        array = np.asarray(values)
        shape = (
            (1,) * (axis % rank + 1 - array.ndim) + array.shape + (1,) * (rank - axis % rank - 1)
        )
        return self.store.constant(array.reshape(shape), axis)

    def laid(self, x: Source, lane: int, tiled: bool = False) -> View:
        """`x` with its lanes along that axis. A weight that feeds the array is `tiled`."""
        lane %= len(x.shape)
        if isinstance(x, Weight):
            return self._parameter(x, lane, tiled)
        if (x, lane) not in self._arranged:
            self._arranged[x, lane] = x.with_lane(lane, self.store.lanes) or self.copied(
                "rearrange", x, self.new(x.shape, lane)
            )
        return self._arranged[x, lane]

    def _parameter(self, weight: Weight, lane: int, tiled: bool) -> View:
        trained = tuple(p for p in weight.parts if self.store.home(p.name) is Home.TRAINED)
        fixed = tuple(p for p in weight.parts if p not in trained)
        if not trained or not fixed:
            return self.store.parameter(weight, lane, tiled)
        # A buffer learns as a whole, so the places of the fixed parts are masked in it.
        mask = self.store.constant(sum(part.places for part in trained), lane)
        first, second = (self.laid(Weight(weight.shape, parts), lane) for parts in (trained, fixed))
        return self.fma("join trained and frozen", first, mask, second)

    def off_lanes(self, x: Source, *axes: int) -> View:
        """`x` with its lanes along none of those axes."""
        if isinstance(x, View) and x.lane is not None and x.lane not in axes:
            return x
        return self.laid(x, longest_other(x.shape, *axes))

    @overload
    def reshaped(self, x: View, sample_shape: Shape, lane: int | None = None) -> View: ...
    @overload
    def reshaped(self, x: Source, sample_shape: Shape, lane: int | None = None) -> Source: ...
    def reshaped(self, x: Source, sample_shape: Shape, lane: int | None = None) -> Source:
        """Another view of `x` if strides allow one. Otherwise a copy, preferably along `lane`."""
        shape, lanes = (x.shape[0], *sample_shape), self.store.lanes
        if shape == x.shape:
            return x
        if isinstance(x, Weight):
            return x.reshaped(shape)
        if free := x.reshaped(shape, lanes):
            return free
        layouts = [
            self.new(x.shape, lane_of([x])),
            self.new(shape, last_long_axis(shape) if lane is None else lane).reshaped(
                x.shape, lanes
            ),
            dense_view(x.shape, lanes),
        ]
        out = next(view for view in layouts if view and view.reshaped(shape, lanes))
        return self.reshaped(self.copied("reshape", x, out), sample_shape)

    def ranked(self, x: Source, rank: int) -> Source:
        """With axes of size 1 after the samples, as broadcasting would add them."""
        return self.reshaped(x, (1,) * (rank - len(x.shape)) + x.shape[1:])

    @overload
    def sliced(self, x: View, axis: int, kept: range) -> View: ...
    @overload
    def sliced(self, x: Source, axis: int, kept: range) -> Source: ...
    def sliced(self, x: Source, axis: int, kept: range) -> Source:
        axis %= len(x.shape)
        if isinstance(x, Weight):
            return x.sliced(axis, kept)
        free = x.sliced(axis, kept, self.store.lanes)
        return free or self.sliced(self.off_lanes(x, axis), axis, kept)

    def copied(self, note: str, x: View | float, out: View) -> View:
        return self.map(note, Op.MULTIPLY_ADD, x, 1.0, out=out)

    def map(self, note: str, op: Op, *operands: View | float, out: View | None = None) -> View:
        """Elementwise, with broadcasting among views of one rank."""
        views = [operand for operand in operands if isinstance(operand, View)]
        out = out or self.new(_common_shape(views), lane_of(views))
        accesses = _broadcast(operands, out.shape)
        self.recorded.append(Primitive(op, out.shape, whole(out), accesses, note))
        return out

    def toss(self, note: str, scale: float, x: View | None, out: View, draw: Draw) -> View:
        """`scale`, times `x` if that is given, but 0 where the draw drops it. If `x` has one more
        axis than `out`, each value along it is tossed for alone, and those kept are added up."""
        extents = out.shape if x is None else (*out.shape, *x.shape[len(out.shape) :])
        operands = _broadcast((scale,) if x is None else (scale, x), extents)
        tossing = Primitive(Op.DROPOUT, extents, whole(out), operands, note, draw=draw)
        if shares := self.shares_of(out):
            self._toss_with_padding(tossing, shares)
        else:
            self.recorded.append(tossing)
        return out

    def _toss_with_padding(self, tossing: Primitive, shares: View) -> None:
        """Padding gets the first sample's draw, and so stays a copy of it. Otherwise it would be a
        sample that the statistics know nothing of, and each BatchNorm could magnify it until it
        overflowed, or took the real samples' digits in a block that shares an exponent."""
        out, note, (scale, *prizes) = tossing.out.view, tossing.note, tossing.operands
        assert isinstance(scale, float)
        rank, lane = len(out.shape), lane_of([out])
        real = self.map(note, Op.IF_GREATER, shares, 0.0, 1.0, out=self._for_each_sample(rank))
        padding = self.map(note, Op.IF_EQUAL, shares, 0.0, 1.0, out=self._for_each_sample(rank))
        first, own = self.new((1, *out.shape[1:]), lane), self.new(out.shape, lane)
        self.recorded.append(replace(tossing, extents=(1, *tossing.extents[1:]), out=whole(first)))
        if not prizes:
            operands = (scale, spread_over(real, out.shape))
            self.recorded.append(replace(tossing, out=whole(own), operands=operands))
        else:
            self.recorded.append(replace(tossing, out=whole(own)))
            own = self.fma(note, own, real)
        self.map(note, Op.MULTIPLY_ADD, first, padding, own, out=out)

    def fma(self, note: str, a: View | float, b: View | float, c: View | float = 0.0) -> View:
        """a * b + c."""
        return self.map(note, Op.MULTIPLY_ADD, a, b, c)

    def reduce(self, note: str, axes: Sequence[int], op: Op, *operands: View | float) -> View:
        """Sums over `axes`, which stay with size 1."""
        views = [operand for operand in operands if isinstance(operand, View)]
        extents, lane = _common_shape(views), lane_of(views)
        axes = [axis % len(extents) for axis in axes]
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(extents))
        if lane in axes:
            lane = self._lane_of_sums(shape, extents, lane)
        out = self.new(shape, lane)
        indices = tuple(Index() if axis in axes else along(axis) for axis in range(len(shape)))
        accesses = _broadcast(operands, extents)
        self.recorded.append(Primitive(op, extents, Access(out, indices), accesses, note))
        return out

    def _lane_of_sums(self, shape: Shape, extents: Shape, summed: int) -> int:
        """For sums along the lanes. Bands cannot share a word of the result, so in DRAM its words
        run along neighbouring rows, and if a band cannot take those, each value has its own."""
        if not self.tier.is_large(math.prod(extents)):
            return max(range(len(shape)), key=shape.__getitem__)
        lane = max((axis for axis, size in enumerate(shape) if size > 1), default=summed)
        rows = shape[lane] if shape[lane] % self.store.lanes else self.store.lanes
        return lane if self.tier.fits_a_band(rows * math.prod(extents[lane + 1 :])) else summed

    def maximum(self, note: str, axes: Sequence[int], x: View) -> View:
        out = self.reduce(note, axes, Op.MULTIPLY_ADD, x, 1.0)
        self.recorded[-1] = replace(self.recorded[-1], by_max=True)
        return out

    def squares(self, note: str, axes: Sequence[int], x: View) -> View:
        """The sum of squares, with each sample weighted by its share. It has no gradient."""
        out, shares = self.reduce(note, axes, Op.SQUARE, x), self.shares_of(x)
        self.recorded[-1] = replace(
            self.recorded[-1], shares=spread_over(shares, x.shape) if shares else None
        )
        return self.detached(out)

    def standardised(self, x: View, scale: View, offset: View, statistics: Sequence[View]) -> View:
        """x * scale + offset. `statistics` are minus x's mean, and one over its deviation."""
        out, shares = self.fma("normalise", x, scale, offset), self.shares_of(x)
        mean, inverse = (spread_over(view, out.shape) for view in statistics)
        taken = BatchStatistics(mean, inverse, spread_over(shares, out.shape) if shares else None)
        self.recorded[-1] = replace(self.recorded[-1], standardises=taken)
        return out

    def normalised(self, note: str, source: View, x: View, factor: View, is_softmax: bool) -> View:
        """x * factor, as the last step of a softmax or a LayerNorm of `source`."""
        out = self.fma(note, x, factor)
        rows = Rows(whole(source), spread_over(factor, out.shape), is_softmax)
        self.recorded[-1] = replace(self.recorded[-1], normalises=rows)
        return out

    def detached(self, last: View) -> View:
        """Stops the gradient at the result that was just recorded."""
        assert self.recorded[-1].out.view is last
        self.recorded[-1] = replace(self.recorded[-1], detached=True)
        return last


def _likely_lane(shape: Shape) -> int:
    """An image's channels; otherwise the last axis."""
    return 2 if len(shape) == 5 else last_long_axis(shape)


def longest_other(shape: Shape, *axes: int) -> int:
    """The longest axis that is not one of `axes`."""
    return max((a for a in range(len(shape)) if a not in axes), key=lambda a: (shape[a], a))


def _common_shape(views: Sequence[View]) -> Shape:
    shapes = {view.shape for view in views}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def lane_of(views: Sequence[View]) -> int:
    """The largest operand's lane axis, so that it is read in whole words."""
    largest = max(views, key=lambda view: math.prod(view.shape))
    if largest.lane is not None:
        return largest.lane
    return max(range(len(largest.shape)), key=lambda axis: (axis > 0, largest.shape[axis]))


def spread_over(view: View, extents: Shape, loops: Sequence[int] | None = None) -> Access:
    """The access in which `loops[i]` indexes axis i, unless the view is broadcast along it."""
    if loops is None and view.shape == extents:
        return whole(view)
    pairs = zip(view.shape, loops or range(len(view.shape)), strict=True)
    return Access(view, tuple(along(i) if size == extents[i] else Index() for size, i in pairs))


def _broadcast(operands: Sequence[View | float], extents: Shape) -> tuple[Operand, ...]:
    return tuple(spread_over(x, extents) if isinstance(x, View) else float(x) for x in operands)
