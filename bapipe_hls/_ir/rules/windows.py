"""Convolution and pooling as primitives.

An image is [samples, images, channels, places...]; `images` is 1 unless a sample holds several.
The loops are the output's axes, then the window's taps.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer, Operand
from bapipe_hls._graph.operations import Window, WindowAxis
from bapipe_hls._graph.weights import Shape, Weight
from bapipe_hls._ir.builder import Builder, HostWindows, Source
from bapipe_hls._ir.primitive import Access, Index, Op, Primitive, access, whole
from bapipe_hls._ir.rules.matrices import held_matrices, streamed
from bapipe_hls._ir.rules.registry import decomposes
from bapipe_hls._ir.views import View, ceil_div, round_up

CHANNELS = 2
_NO_WINDOW = WindowAxis(1, 1, 1, 0, 0)


def per_channel(build: Builder, operand: Operand | None, beside: View) -> View:
    """A value for each channel, ready to be broadcast against the image `beside`."""
    shape = (1, beside.shape[CHANNELS], *(1,) * len(beside.shape[CHANNELS + 1 :]))
    return build.laid(build.reshaped(build.source(operand), shape), CHANNELS)


def _position(axis: WindowAxis, place: int, tap: int) -> Index:
    return Index(((place, axis.stride), (tap, axis.dilation)), -axis.pad_before)


def _slide(x: View, window: Window, leading: Sequence[int]) -> Access:
    """Reads `x` through the window. The `leading` loops index the axes before the image's."""
    first, rank = len(leading), len(window)
    positions = [_position(axis, first + i, first + rank + i) for i, axis in enumerate(window)]
    return access(x, *leading, *positions)


def _taps(window: Window) -> Shape:
    return tuple(axis.size for axis in window)


@decomposes(ops.Conv)
def conv(build: Builder, layer: Layer, operation: ops.Conv) -> View:
    x, filters = build.tensor(layer.inputs[0], CHANNELS), build.source(layer.inputs[1])
    out = _convolved(build, layer, x, filters, operation)
    if layer.optional(2) is None:
        return out
    return build.fma("bias", out, 1.0, per_channel(build, layer.inputs[2], out))


def _convolved(build: Builder, layer: Layer, x: View, filters: Source, operation: ops.Conv) -> View:
    if 1 < operation.groups == x.shape[CHANNELS] == layer.shape[1]:
        return _depthwise(build, layer, x, filters, operation.window)
    return _grouped(build, layer, x, filters, operation)


class _Phase(NamedTuple):
    """The places along one axis of a ConvTranspose's output that the same taps reach."""

    places: range
    taps: range  # last first, which is the order in which they meet the input
    window: WindowAxis


def _phases(axis: WindowAxis, length: int) -> Iterator[_Phase]:
    spacing = axis.stride // math.gcd(axis.stride, axis.dilation)
    for phase in range(min(axis.stride, length)):
        gap = phase + axis.pad_before
        reaching = (k for k in range(axis.size) if (gap - axis.dilation * k) % axis.stride == 0)
        last = max(reaching, default=-1)
        taps, before = range(last, -1, -spacing), (axis.dilation * last - gap) // axis.stride
        window = WindowAxis(len(taps), 1, axis.dilation * spacing // axis.stride, before, 0)
        yield _Phase(range(phase, length, axis.stride), taps, window)


@decomposes(ops.ConvTranspose)
def conv_transpose(build: Builder, layer: Layer, operation: ops.ConvTranspose) -> View:
    """A plain convolution for each phase of the output, so no product is spent on the zeros that
    the strides would put between the input's values."""
    x, filters = build.tensor(layer.inputs[0], CHANNELS), build.source(layer.inputs[1])
    groups, (_, inputs, each, *taps) = operation.groups, filters.shape
    filters = build.reshaped(filters, (groups, inputs // groups, each, *taps))
    filters = filters.transposed((0, 1, 3, 2, *range(4, len(filters.shape))))
    filters = build.reshaped(filters, (groups * each, inputs // groups, *taps))
    out = build.new((x.shape[0], *layer.shape), CHANNELS)
    bias = per_channel(build, layer.inputs[2], out) if layer.optional(2) else 0.0
    for phases in itertools.product(*map(_phases, operation.window, layer.shape[2:])):
        part, own = out, filters
        for axis, phase in enumerate(phases, CHANNELS + 1):
            part = build.sliced(part, axis, phase.places)
            own = build.sliced(own, axis, phase.taps) if phase.taps else own
        if all(phase.taps for phase in phases):
            plain = ops.Conv(tuple(phase.window for phase in phases), groups)
            made = _convolved(build, replace(layer, shapes=(part.shape[1:],)), x, own, plain)
            build.map("interleave", Op.MULTIPLY_ADD, made, 1.0, bias, out=part)
        else:
            build.copied("interleave", bias, part)
    return out


def _depthwise(build: Builder, layer: Layer, x: View, filters: Source, window: Window) -> View:
    """Nothing is summed across channels, so it is work for the vector unit."""
    weights = build.laid(build.reshaped(filters, (layer.shape[1], *_taps(window))), 1)
    taps = range(len(x.shape), len(x.shape) + len(window))
    return _pool(build, layer, x, window, access(weights, Index(), CHANNELS, *taps), "depthwise")


def _grouped(build: Builder, layer: Layer, x: View, filters: Source, operation: ops.Conv) -> View:
    """One product on the array. A plain convolution is the case of one group."""
    window, groups, rank = operation.window, operation.groups, len(operation.window)
    images, outputs, *places = layer.shape
    filters = build.reshaped(filters, (groups, outputs // groups, *filters.shape[2:]))
    filters = filters.transposed((0, 1, *range(4, 4 + rank), 3, 2))  # group, taps, inputs, outputs
    is_whole = groups == 1 and operation is layer.operation  # not a phase of a ConvTranspose
    is_first = is_whole and build.is_input(x)
    may_turn = operation is layer.operation
    if is_first and isinstance(filters, Weight) and _lining_up_pays(build, layer, x, window):
        x, filters = _lined_up(build, layer, x, filters, window)
        window, may_turn = (_NO_WINDOW,) * rank, False
    elif is_first and _packing_pays(build, x, window):
        x = _packed(build, layer, x, window[-1])
        window = (*window[:-1], _NO_WINDOW)
        filters = build.reshaped(filters, (1, *_taps(window), x.shape[CHANNELS], outputs))
    by_group = (images, groups, x.shape[CHANNELS] // groups, *x.shape[CHANNELS + 1 :])
    x = streamed(build, build.reshaped(x, by_group), 3)
    out = build.new((x.shape[0], images, groups, outputs // groups, *places), 3)
    depth = 4 + 2 * rank
    # The array cannot hold an image that is read through a window's taps or its padding.
    may_turn &= all((axis.size, axis.pad_before, axis.pad_after) == (1, 0, 0) for axis in window)
    weights = held_matrices(build, filters, may_turn)
    held = access(weights, Index(), 2, *range(4 + rank, depth), depth, 3)
    extents = (*out.shape, *_taps(window), x.shape[3])
    operands = (_slide(x, window, (0, 1, 2, depth)), held)
    build.recorded.append(Primitive(Op.PRODUCT, extents, whole(out), operands, "convolution"))
    return build.reshaped(out, layer.shape, CHANNELS)


def _host_packs(build: Builder, x: View) -> str | None:
    """The input's name, if the host sends it as windows. In DRAM it is padded to words anyway."""
    return build.sole_input(x) if build.tier.holds(x.buffer) else None


def _packing_pays(build: Builder, x: View, window: Window) -> bool:
    """Compares cycles for each output place: the move, the product and its weight gradient."""
    channels, taps, last = x.shape[CHANNELS], math.prod(_taps(window)), window[-1]
    lanes, packed_channels = build.store.lanes, channels * last.size
    move = 0 if x.lane == CHANNELS else channels * last.stride
    plain = move + 2 * taps * ceil_div(channels, lanes)
    words = ceil_div(packed_channels, lanes)
    is_free = _host_packs(build, x) and words <= 2 * last.stride  # the message at most doubles
    return (0 if is_free else packed_channels) + 2 * taps // last.size * words < plain


def _packed(build: Builder, layer: Layer, x: View, axis: WindowAxis) -> View:
    """Moves the taps of the last axis into the lanes that an image's few channels leave empty."""
    (samples, images, channels, *others, _), places = x.shape, layer.shape[-1]
    out = build.new((samples, images, axis.size * channels, *others, places), CHANNELS)
    last = len(x.shape) - 1
    by_tap = replace(
        out,
        shape=(*x.shape[:-1], places, axis.size),
        strides=(*out.strides, channels),
        lane=None,
    )
    if name := _host_packs(build, x):
        _expect_windows(build, layer, name, by_tap, HostWindows(axis))
        return out
    source = access(x, *range(last), _position(axis, last, last + 1))
    move = Primitive(Op.MULTIPLY_ADD, by_tap.shape, whole(by_tap), (source, 1.0), "pack taps")
    build.recorded.append(move)
    return out


def _expect_windows(
    build: Builder, layer: Layer, name: str, by_tap: View, windows: HostWindows
) -> None:
    build.inputs[name], build.windows[name] = by_tap, windows
    if layer.name in build.tier.bf16_layers:
        build.tier = replace(build.tier, bf16=build.tier.bf16 | {by_tap.buffer})


def _lining_up_pays(build: Builder, layer: Layer, x: View, window: Window) -> bool:
    """It must make no more words of a window than packing the last axis would. A band must hold a
    row of those words, and the padded filters must not be paged in parts."""
    if len(window) != 2 or window[1].dilation != 1 or not _host_packs(build, x):
        return False
    tier, lanes = build.tier, build.store.lanes
    down, across = (round_up(x.shape[CHANNELS] * axis.size, lanes) for axis in window)
    depth, outputs = down * window[1].size, round_up(layer.shape[1], lanes)
    has_room = tier.fits_a_band(down * x.shape[-1])
    has_room &= depth * outputs <= (tier.window_values or math.inf)
    return has_room and depth <= across * window[0].size and _packing_pays(build, x, window[::-1])


def _lined_up(
    build: Builder, layer: Layer, x: View, filters: Weight, window: Window
) -> tuple[View, Weight]:
    """The host packs the taps of each column into words, and pads the rows. A whole window is then
    a run of neighbouring words, which fills an array that is several words high.

    Returns those runs, which overlap, as an image's channels. The filters get places for the rest
    of each word. Those meet only zeros, so they have no gradient.
    """
    (samples, images, channels, _, width), (down, across) = x.shape, window
    *_, rows, columns = layer.shape
    each = down.size * channels
    pitch = round_up(each, build.store.lanes)
    padded = max((columns - 1) * across.stride + across.size, across.pad_before + width)
    packed = build.new((samples, images, each, rows, padded), CHANNELS)
    *outer, _, row, _ = packed.strides
    by_tap = View(
        packed.buffer,
        (samples, images, channels, width, rows, down.size),
        (*outer, 1, pitch, row, channels),
        None,
        across.pad_before * pitch,
    )
    name = _host_packs(build, x)
    assert name
    _expect_windows(build, layer, name, by_tap, HostWindows(down, turned=True))
    depth, outputs = across.size * pitch, filters.shape[-1]
    filters = filters.transposed((0, 1, 3, 2, 4, 5)).reshaped((across.size, each, outputs))
    filters = filters.padded(1, 0, pitch - each).reshaped((1, 1, 1, 1, depth, outputs))
    shape, strides = (samples, images, depth, rows, columns), (1, row, across.stride * pitch)
    return View(packed.buffer, shape, (*outer, *strides), CHANNELS), filters


def _pool(
    build: Builder, layer: Layer, x: View, window: Window, scale: Access | float, note: str
) -> View:
    out = build.new((x.shape[0], *layer.shape), CHANNELS)
    operands = (_slide(build.laid(x, CHANNELS), window, range(CHANNELS + 1)), scale)
    by_max = isinstance(layer.operation, ops.MaxPool)
    extents = (*out.shape, *_taps(window))
    build.recorded.append(Primitive(Op.MULTIPLY_ADD, extents, whole(out), operands, note, by_max))
    return out


@decomposes(ops.MaxPool)
def max_pool(build: Builder, layer: Layer, operation: ops.MaxPool) -> View:
    x = build.tensor(layer.inputs[0], CHANNELS)
    return _pool(build, layer, x, operation.window, 1.0, "maximum")


def average_shares(operation: ops.AveragePool, given: Shape, made: Shape) -> NDArray[np.float64]:
    """For each place of the result, one over the number of values that count in its window."""
    counts = []
    for axis, length, places in zip(operation.window, given, made, strict=True):
        starts = np.arange(places)[:, None] * axis.stride - axis.pad_before
        positions = starts + np.arange(axis.size) * axis.dilation
        before, after = (axis.pad_before, axis.pad_after) if operation.counts_padding else (0, 0)
        counts.append(((positions >= -before) & (positions < length + after)).sum(axis=1))
    return np.asarray(1 / np.maximum(reduce(np.multiply.outer, counts), 1))


@decomposes(ops.AveragePool)
def average_pool(build: Builder, layer: Layer, operation: ops.AveragePool) -> View:
    x = build.tensor(layer.inputs[0], CHANNELS)
    shares = average_shares(operation, x.shape[3:], layer.shape[2:])
    scale: Access | float = float(shares.flat[0])
    if (shares != scale).any():
        scale = access(build.store.constant(shares), *range(3, len(x.shape)))
    return _pool(build, layer, x, operation.window, scale, "average")


@decomposes(ops.ResponseNorm)
def response_norm(build: Builder, layer: Layer, operation: ops.ResponseNorm) -> View:
    x, size = build.tensor(layer.inputs[0], CHANNELS), operation.size
    squares, total = build.map("square", Op.SQUARE, x), build.new(x.shape, CHANNELS)
    nearby = _position(WindowAxis(size, 1, 1, (size - 1) // 2, 0), CHANNELS, len(x.shape))
    source = access(squares, 0, 1, nearby, *range(3, len(x.shape)))
    operands = (source, operation.alpha / size)
    build.recorded.append(
        Primitive(Op.MULTIPLY_ADD, (*x.shape, size), whole(total), operands, "sum")
    )
    logarithm = build.map("log", Op.LOG, build.fma("bias", total, 1.0, operation.bias))
    scale = build.map("scale", Op.EXP, build.fma("power", logarithm, -operation.beta))
    return build.fma("normalise", x, scale)
