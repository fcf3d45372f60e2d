"""Dropout and noise. Both come from the vector unit's one random function, which tosses a coin."""

import math
import zlib

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer
from bapipe_hls._graph.weights import Shape
from bapipe_hls._ir.builder import Builder, lane_of
from bapipe_hls._ir.primitive import Draw, Index, Op, along
from bapipe_hls._ir.rules.elementwise import evaluate
from bapipe_hls._ir.rules.registry import decomposes
from bapipe_hls._ir.views import View, last_long_axis, row_major

NOISE_BITS = 23  # of a uniform number: with half a step more, they fill a float32


def salt_of(layer: Layer, stream: int = 0) -> int:
    """A number that sets a layer's draws apart from other layers', and from its other streams."""
    return zlib.crc32(layer.name.encode(), stream) >> 1


def _draw(salt: int, ratio: float, shape: Shape, by_columns: bool = False) -> Draw:
    steps = row_major(shape)
    if by_columns:
        steps = (*steps[:-2], 1, shape[-2])
    return Draw(salt, ratio, along(0), Index(tuple(enumerate(steps))[1:]))


@decomposes(ops.Dropout)
def dropout(build: Builder, layer: Layer, operation: ops.Dropout) -> View:
    x = build.tensor(layer.inputs[0])
    if not build.training or operation.ratio == 0:
        return x
    out, scale = build.new(x.shape, lane_of([x])), 1 / (1 - operation.ratio)
    draw = _draw(salt_of(layer), operation.ratio, x.shape, operation.by_columns)
    if build.shares_of(x):
        return build.fma("drop", x, build.toss("mask", scale, None, out, draw))
    return build.toss("drop", scale, x, out, draw)  # the backward pass draws the mask again


@decomposes(ops.Noise)
def noise(build: Builder, layer: Layer, operation: ops.Noise) -> View:
    like = build.tensor(layer.inputs[0])
    shape = (like.shape[0], *layer.shape)
    lane = lane_of([like]) if like.shape == shape else last_long_axis(shape)
    if not build.training:
        return build.copied("mean", operation.mean, build.new(shape, lane))

    def uniform(stream: int, scale: float, offset: float = 0.0) -> View:
        """A coin is tossed for each bit. Half a step more keeps it from 0 and 1."""
        bits = build.constant([0.5 ** (k + 1) for k in range(NOISE_BITS)], -1, len(shape) + 1)
        draw = _draw(salt_of(layer, stream), 0.5, (*shape, NOISE_BITS))
        total = build.toss("noise", 1.0, bits, build.new(shape, lane), draw)
        return build.fma("noise", total, scale, offset + scale * 0.5 ** (NOISE_BITS + 1))

    if not operation.normal:
        return uniform(0, operation.scale, operation.offset)
    # Box and Muller's transform.
    square = build.fma("noise", build.map("noise", Op.LOG, uniform(0, 1.0)), -2.0)
    radius = build.fma("noise", build.map("noise", Op.SQRT, square), operation.scale)
    sine = evaluate(build, ops.Map("Sin"), uniform(1, math.pi, -math.pi / 2))
    return build.fma("noise", radius, sine, operation.offset)
