"""The operators that rearrange values, be they an activation's or a weight's."""

import math
from collections.abc import Sequence

import numpy as np

from bapipe_hls._frontend.limits import MAX_AXIS
from bapipe_hls._frontend.node import (
    BatchAxis,
    LayerSpec,
    Node,
    OperandSpec,
    OutputSpec,
    StaticTensor,
    Value,
)
from bapipe_hls._frontend.readers.registry import Family, reads
from bapipe_hls._frontend.roles import Kind, Use
from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.weights import Init, Shape, resized

_FILL = Use(Kind.FILL)
_EMBEDDING = Use(Kind.WEIGHT, "the table", Init(bound=math.sqrt(3)))


def _reshaped(node: Node, shape: Shape, batch: BatchAxis | None) -> LayerSpec:
    return LayerSpec(ops.Reshape(), [OperandSpec(0)], [OutputSpec(shape, batch)])


def _batch_within(node: Node, shape: Shape) -> BatchAxis | None:
    """Where the first input's samples lie once it has that shape."""
    x = node.input(0)
    if x.batch is None:
        return None
    if node.samples == 1:
        return BatchAxis(-len(shape)) if shape and x.batch.axis == -len(x.shape) else None
    pitch = x.batch.inner * math.prod(x.shape[x.batch.axis :][1:])
    for axis in range(-len(shape), 0):
        inside = math.prod(shape[axis:][1:])
        if pitch % inside == 0 and inside * shape[axis] % (pitch * node.samples) == 0:
            break
    else:
        node.refuse_mixing(f"reshapes {list(x.shape)} to {list(shape)}, which splits")
    return BatchAxis(axis, pitch // inside)


@reads(Family.MOVES, "Reshape", keeps_weights=True)
def reshape(node: Node) -> LayerSpec:
    source, asked = node.input(0).shape, node.setting(1) or []
    keeps = not node.attribute("allowzero", 0)
    target = [
        source[i] if keeps and not size and i < len(source) else size
        for i, size in enumerate(asked)
    ]
    if target.count(-1) == 1 and 0 not in target:
        target[target.index(-1)] = math.prod(source) // -math.prod(target)
    if math.prod(target) != math.prod(source) or min(target, default=0) < 0:
        node.refuse(f"shape {list(source)} cannot become {asked}")
    return _reshaped(node, tuple(target), _batch_within(node, tuple(target)))


@reads(Family.MOVES, "Flatten", keeps_weights=True)
def flatten(node: Node) -> LayerSpec:
    source, axis = node.input(0).shape, node.attribute("axis", 1)
    if axis != len(source):
        axis = node.axis(axis, len(source))
    shape = (math.prod(source[:axis]), math.prod(source[axis:]))
    return _reshaped(node, shape, _batch_within(node, shape))


def without(x: Value, axes: Sequence[int]) -> OutputSpec:
    """The tensor less those axes."""
    shape = tuple(size for axis, size in enumerate(x.shape, -len(x.shape)) if axis not in axes)
    if x.batch is None or x.batch.axis in axes:
        return OutputSpec(shape, None)
    return OutputSpec(
        shape, x.batch._replace(axis=x.batch.axis + sum(a > x.batch.axis for a in axes))
    )


@reads(Family.MOVES, "Squeeze", keeps_weights=True)
def squeeze(node: Node) -> LayerSpec:
    x = node.input(0)
    ones = [axis for axis in range(-len(x.shape), 0) if x.shape[axis] == 1]
    axes = node.axes(len(x.shape)) or ones
    if not set(axes) <= set(ones):
        node.refuse(f"axes {list(axes)} of shape {list(x.shape)} are not all of size 1")
    return _reshaped(node, *without(x, axes)[:2])


@reads(Family.MOVES, "Unsqueeze", keeps_weights=True)
def unsqueeze(node: Node) -> LayerSpec:
    x, count = node.input(0), len(node.setting(1, "axes") or ())
    rank = len(x.shape) + count
    added = node.axes(rank)
    if len(added) != count:
        node.refuse("it names an axis twice")
    old = [axis for axis in range(-rank, 0) if axis not in added]
    sizes = dict(zip(old, x.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(-rank, 0))
    return _reshaped(node, shape, x.batch and x.batch._replace(axis=old[x.batch.axis]))


@reads(Family.MOVES, "Identity", keeps_weights=True)
def identity(node: Node) -> LayerSpec:
    return node.unary(ops.Reshape())


@reads(Family.MOVES, "Transpose", keeps_weights=True)
def transpose(node: Node) -> LayerSpec:
    x = node.input(0)
    rank = len(x.shape)
    order = tuple(axis - rank for axis in node.attribute("perm", range(rank)[::-1]))
    if sorted(order) != list(range(-rank, 0)):
        node.refuse(f"perm {node.attribute('perm')} is not an order of {rank} axes")
    batch = x.batch and x.batch._replace(axis=order.index(x.batch.axis) - rank)
    return LayerSpec(
        ops.Transpose(order),
        [OperandSpec(0)],
        [OutputSpec(tuple(x.shape[a] for a in order), batch)],
    )


@reads(Family.MOVES, "Expand", keeps_weights=True)
def expand(node: Node) -> LayerSpec:
    x = node.input(0)
    shape = node.broadcast(x.shape, tuple(node.setting(1) or ()))
    return LayerSpec(ops.Expand(), [OperandSpec(0)], [OutputSpec(shape, x.batch)])


@reads(Family.MOVES, "Tile")
def tile(node: Node) -> LayerSpec:
    x, repeats = node.input(0), node.setting(1) or []
    if len(repeats) != len(x.shape) or not all(
        0 < n * size <= MAX_AXIS for n, size in zip(repeats, x.shape, strict=True)
    ):
        node.refuse(f"it needs a repeat for each axis, giving sizes from 1 to {MAX_AXIS:,}")
    counts = {axis: n for axis, n in enumerate(repeats, -len(repeats)) if n > 1}
    node.moves(x, counts, "repeats")
    result = OutputSpec(tuple(n * size for n, size in zip(repeats, x.shape, strict=True)), x.batch)
    if all(x.shape[axis] == 1 for axis in counts):
        return LayerSpec(ops.Expand(), [OperandSpec(0)], [result])
    taps = (_repeating(node, a, 0, (n - 1) * x.shape[a], "wrap") for a, n in counts.items())
    return LayerSpec(ops.Resample(tuple(taps)), [OperandSpec(0)], [result])


def _sliced(node: Node, cuts: Sequence[dict[int, range]], dropped: Sequence[int] = ()) -> LayerSpec:
    x, kept, results = node.input(0), [], []
    for cut in cuts:
        cut = {axis: part for axis, part in cut.items() if part != range(x.shape[axis])}
        node.moves(x, cut, "takes a part of")
        sizes = enumerate(node.sample_shape(x), -len(x.shape))
        kept.append(tuple(cut.get(axis, range(size)) for axis, size in sizes))
        sizes = enumerate(x.shape, -len(x.shape))
        shape = tuple(len(cut[a]) if a in cut else size for a, size in sizes if a not in dropped)
        results.append(OutputSpec(shape, without(x, dropped).batch))
    return LayerSpec(ops.Slice(tuple(kept)), [OperandSpec(0)], results)


@reads(Family.MOVES, "Slice", keeps_weights=True)
def slice_(node: Node) -> LayerSpec:
    shape, starts, ends = (
        node.input(0).shape,
        node.setting(1, "starts") or [],
        node.setting(2, "ends") or [],
    )
    axes = node.setting(3, "axes") or range(len(starts))
    steps = node.setting(4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        node.refuse("it needs as many starts, ends, axes and steps, and no step of 0")
    cut = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[node.axis(axis, len(shape))]
        part = range(size)[max(start, -size) : end : step]
        cut[node.axis(axis, len(shape))] = (
            part if len(part) > 1 else range(part.start, part.start + len(part))
        )
    return _sliced(node, [cut])


@reads(Family.MOVES, "Split", keeps_weights=True)
def split(node: Node) -> LayerSpec:
    shape, count = node.input(0).shape, len(node.proto.output)
    axis = node.axis(node.attribute("axis", 0), len(shape))
    each = -(-shape[axis] // count)
    sizes = node.setting(1, "split") or [each] * (count - 1) + [shape[axis] - each * (count - 1)]
    if len(sizes) != count or sum(sizes) != shape[axis] or min(sizes) < 0:
        node.refuse(f"it cannot split {shape[axis]} values into {count} outputs of sizes {sizes}")
    ends = np.cumsum(sizes).tolist()
    return _sliced(node, [{axis: range(end - n, end)} for n, end in zip(sizes, ends, strict=True)])


@reads(Family.MOVES, "Concat", keeps_weights=True)
def concat(node: Node) -> LayerSpec:
    values = [node.input(position) for position in range(len(node.inputs))]
    filled = [i for i, x in enumerate(values) if math.prod(x.shape)] or [0]
    first = values[filled[0]].shape
    axis = node.axis(node.attribute("axis"), len(first))
    for x in (values[position] for position in filled):
        if len(x.shape) != len(first) or resized(x.shape, axis, 0) != resized(first, axis, 0):
            node.refuse(f"shapes {list(first)} and {list(x.shape)} differ off its axis")
        node.moves(x, [axis], "joins along")
    batch = node.common_batch(x.batch for x in values)
    shape = resized(first, axis, sum(values[position].shape[axis] for position in filled))
    return LayerSpec(
        ops.Concat(axis), [OperandSpec(i, _FILL, batch) for i in filled], [OutputSpec(shape, batch)]
    )


@reads(Family.MOVES, "Gather", keeps_weights=True)
def gather(node: Node) -> LayerSpec:
    table, positions = node.input(0), node.input(1)
    axis = node.axis(node.attribute("axis", 0), len(table.shape))
    size = table.shape[axis]
    if positions.dtype.kind not in "iu" or size > MAX_AXIS:
        node.refuse(f"its positions must be integers, along an axis of at most {MAX_AXIS:,}")
    if isinstance(positions, StaticTensor) and positions.array.size:
        node.check_steady(positions)  # or it could leave the table
        if not -size <= positions.array.min() <= positions.array.max() < size:
            node.refuse(f"it has a position outside the {size} that exist")
        if not positions.shape:
            row = int(positions.array) % size
            return _sliced(node, [{axis: range(row, row + 1)}], dropped=[axis])
    node.moves(table, [axis], "picks from")
    shape = (*table.shape[:axis], *positions.shape, *table.shape[axis:][1:])
    shifts = (1 - len(positions.shape) if table.batch and table.batch.axis < axis else 0, axis + 1)
    batch = node.common_batch(
        x.batch and x.batch._replace(axis=x.batch.axis + shift)
        for x, shift in zip((table, positions), shifts, strict=True)
    )
    return LayerSpec(
        ops.Gather(axis), [OperandSpec(0, _EMBEDDING), OperandSpec(1)], [OutputSpec(shape, batch)]
    )


@reads(Family.MOVES, "Pad")
def pad(node: Node) -> LayerSpec:
    x, pads = node.input(0), node.setting(1, "pads") or []
    rank = len(x.shape)
    axes = [node.axis(axis, rank) for axis in node.setting(3) or range(rank)]
    if len(pads) != 2 * len(axes) or max(pads, default=0) > MAX_AXIS:
        node.refuse(f"it needs two pads of at most {MAX_AXIS:,} for each of {len(axes)} axes")
    pairs = zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True)
    widths = {axis: pair for axis, pair in pairs if any(pair)}
    if any(x.shape[a] + min(w[0], 0) + min(w[1], 0) < 1 for a, w in widths.items()):
        node.refuse("it crops an axis to an empty one")
    node.moves(x, widths, "pads")
    by_axis = tuple(widths.get(axis, (0, 0)) for axis in range(-rank, 0))
    result = OutputSpec(
        tuple(size + sum(w) for size, w in zip(x.shape, by_axis, strict=True)), x.batch
    )
    mode = node.choice("mode", ["constant", "reflect", "edge", "wrap"])
    if mode != "constant":
        taps = (_repeating(node, axis, *pair, mode) for axis, pair in widths.items())
        return LayerSpec(ops.Resample(tuple(taps)), [OperandSpec(0)], [result])
    if node.has(2) and math.prod(node.input(2).shape) != 1:
        node.refuse("it must fill with one value")
    fill = OperandSpec(2 if node.has(2) else np.array(node.attribute("value", 0.0), np.float32))
    return LayerSpec(ops.Pad(by_axis), [OperandSpec(0), fill], [result])


def _repeating(node: Node, axis: int, before: int, after: int, mode: str) -> ops.Taps:
    size = node.input(0).shape[axis]
    node.check_taps(before + size + after)
    kept = np.arange(max(-before, 0), size - max(-after, 0))
    positions = np.pad(kept, (max(before, 0), max(after, 0)), mode)[None]  # type: ignore[call-overload]
    return ops.Taps(axis, positions, np.ones(positions.shape))
