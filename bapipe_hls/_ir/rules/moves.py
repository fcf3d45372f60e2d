"""The layers that move values without computing on them. Most are only another view."""

import math
from collections.abc import Sequence

import numpy as np

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer
from bapipe_hls._graph.weights import Shape, Weight, resized
from bapipe_hls._ir.builder import Builder, Source, lane_of, longest_other, spread_over
from bapipe_hls._ir.primitive import Op, Primitive, whole
from bapipe_hls._ir.rules.registry import decomposes
from bapipe_hls._ir.views import View

Piece = tuple[View | float, int]  # a value to join, and its length, since it may be broadcast
# The vector unit weighs so few rows as quickly as the lookup unit finds one. Where the large tables
# are read from DRAM row by row, a stage then needs no lookup unit.
_FEW_ROWS = 4


@decomposes(ops.Reshape)
def reshape(build: Builder, layer: Layer, _: ops.Reshape) -> View:
    return build.viewed(build.reshaped(build.source(layer.inputs[0]), layer.shape), None)


@decomposes(ops.Transpose)
def transpose(build: Builder, layer: Layer, operation: ops.Transpose) -> View:
    rank = len(operation.order) + 1
    channels = operation.order[1] if rank == 5 else None  # an image on its way to a convolution
    order = (0, *(rank + axis for axis in operation.order))
    return build.tensor(layer.inputs[0], channels).transposed(order)


@decomposes(ops.Expand)
def expand(build: Builder, layer: Layer, _: ops.Expand) -> View:
    x = build.viewed(build.ranked(build.source(layer.inputs[0]), len(layer.shape) + 1), None)
    return broadcast(build, x, (x.shape[0], *layer.shape))


def broadcast(build: Builder, x: View, shape: Shape) -> View:
    if x.shape == shape:
        return x
    lane = lane_of([x])
    return build.copied(
        "expand", x, build.new(shape, lane if shape[lane] > 1 else longest_other(shape))
    )


@decomposes(ops.Slice)
def slices(build: Builder, layer: Layer, operation: ops.Slice) -> list[View | None]:
    def cut(ranges: Sequence[range], shape: Shape) -> View:
        x = build.source(layer.inputs[0])
        for axis, kept in enumerate(ranges, start=1):
            x = build.sliced(x, axis, kept)
        return build.viewed(build.reshaped(x, shape), None)

    outputs = zip(layer.outputs, operation.kept, layer.shapes, strict=True)
    return [cut(ranges, shape) if name else None for name, ranges, shape in outputs]


@decomposes(ops.Concat)
def concat(build: Builder, layer: Layer, operation: ops.Concat) -> View:
    views = [x for operand in layer.inputs if isinstance(x := build.source(operand), View)]
    lane = lane_of(views) if views else None
    pieces = [build.tensor(operand, lane) for operand in layer.inputs]
    return joined(build, [(x, x.shape[operation.axis]) for x in pieces], operation.axis)


def joined(build: Builder, pieces: Sequence[Piece], axis: int) -> View:
    """The pieces, copied end to end along the axis."""
    views = [x for x, _ in pieces if isinstance(x, View)]
    if len(pieces) == 1:
        return views[0]
    ends = np.cumsum([length for _, length in pieces]).tolist()
    others = np.broadcast_shapes(*(resized(view.shape, axis, 1) for view in views))
    shape, lane, axis = resized(others, axis, ends[-1]), lane_of(views), axis % len(others)
    # Pieces are written in whole words, so ones that would share a word are joined off the lanes.
    shares_words = axis == lane and any(end % build.store.lanes for end in ends[:-1])
    out = build.new(shape, longest_other(shape, axis) if shares_words else lane)
    for (x, length), end in zip(pieces, ends, strict=True):
        build.copied("join", x, build.sliced(out, axis, range(end - length, end)))
    return build.laid(out, lane)


@decomposes(ops.Pad)
def pad(build: Builder, layer: Layer, operation: ops.Pad) -> View:
    x = build.tensor(layer.inputs[0])
    (fill,) = build.operands(layer.inputs[1:], len(x.shape)) or [0.0]
    for axis, (before, after) in enumerate(operation.widths, start=1):
        x = build.sliced(x, axis, range(max(-before, 0), x.shape[axis] - max(-after, 0)))
        pieces: list[Piece] = [(fill, before), (x, x.shape[axis]), (fill, after)]
        x = joined(build, [piece for piece in pieces if piece[1] > 0], axis)
    return x


@decomposes(ops.Gather)
def gather(build: Builder, layer: Layer, operation: ops.Gather) -> View:
    table, positions = build.source(layer.inputs[0]), build.tensor(layer.inputs[1])
    return _looked_up(build, table, operation.axis, positions, operation.padding_row)


def _looked_up(
    build: Builder, source: Source, axis: int, positions: View, padding_row: int | None = None
) -> View:
    """Rows move in whole words, so the lanes run along another axis, added if need be."""
    axis += len(source.shape)
    table = build.off_lanes(build.reshaped(source, (*source.shape[1:], 1)), 0, axis)
    assert table.lane is not None
    samples, added = max(table.shape[0], positions.shape[0]), len(positions.shape) - 1
    shape = (samples, *table.shape[1:axis], *positions.shape[1:], *table.shape[axis + 1 :])
    loops = [*range(axis), len(shape), *range(axis + added, len(shape))]
    out, extents = build.new(shape, loops[table.lane]), (*shape, table.shape[axis])
    op, places = Op.LOOKUP, [0, *range(axis, axis + added)]
    is_short = isinstance(source, Weight) and table.shape[axis] <= _FEW_ROWS
    if is_short and build.tier.holds_state and padding_row is None:
        op, places = Op.MULTIPLY_ADD, [*places, len(shape)]
        positions = _one_hot(build, positions, table.shape[axis])
    operands = (spread_over(table, extents, loops), spread_over(positions, extents, places))
    build.recorded.append(
        Primitive(op, extents, whole(out), operands, "look up", padding_row=padding_row)
    )
    return build.reshaped(out, shape[1:-1])


def _one_hot(build: Builder, positions: View, rows: int) -> View:
    """With a last axis of the rows. A position that is none of them raises the flag."""
    note, x = "look up: row", build.reshaped(positions, (*positions.shape[1:], 1))
    row = build.fma(note, x, 1.0, build.map(note, Op.IF_GREATER, 0.0, x, float(rows)))
    numbers = build.constant(np.arange(rows), -1, len(x.shape))
    chosen = build.map(note, Op.IF_EQUAL, row, numbers, 1.0)
    found = build.reduce(note, [-1], Op.MULTIPLY_ADD, chosen, 1.0)
    build.map(note, Op.IF_EQUAL, found, 0.0, math.inf)
    return chosen


@decomposes(ops.Resample)
def resample(build: Builder, layer: Layer, operation: ops.Resample) -> View:
    x = build.tensor(layer.inputs[0])
    for axis, positions, shares in operation.axes:
        shape = resized(x.shape, axis, positions.shape[1])
        old, copies = x.shape[axis], positions.size // x.shape[axis]
        if np.array_equal(positions, np.arange(old).repeat(copies)[None]):
            spaced = build.reshaped(
                x, (*x.shape[1:][: len(x.shape) + axis], 1, *x.shape[axis:][1:])
            )
            x = broadcast(build, spaced, resized(spaced.shape, axis, copies))
        else:
            x = _looked_up(build, x, axis, build.store.constant(positions[None]))
        if len(shares) > 1:
            weights = build.constant(shares, axis, len(x.shape))
            x = build.reduce("interpolate", [axis - 1], Op.MULTIPLY_ADD, x, weights)
        x = build.reshaped(x, shape[1:])
    return x
