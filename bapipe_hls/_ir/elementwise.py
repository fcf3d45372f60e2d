"""The layers that work on each value alone: functions, and dropout."""

import zlib

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer
from bapipe_hls._ir.builder import Builder, lane_of
from bapipe_hls._ir.formulas import evaluate
from bapipe_hls._ir.ir import Draw, Index, Op, along
from bapipe_hls._ir.moves import broadcast
from bapipe_hls._ir.rules import decomposes
from bapipe_hls._ir.views import View, row_major


@decomposes(ops.Map)
def function(build: Builder, layer: Layer, operation: ops.Map) -> View:
    result = evaluate(build, operation, *build.operands(layer.inputs, len(layer.shape) + 1))
    return broadcast(build, result, (result.shape[0], *layer.shape))


def salt_of(layer: Layer) -> int:
    """What sets its masks apart from other layers'."""
    return zlib.crc32(layer.name.encode()) >> 1


@decomposes(ops.Dropout)
def dropout(build: Builder, layer: Layer, operation: ops.Dropout) -> View:
    x = build.tensor(layer.inputs[0])
    if not build.training or operation.ratio == 0:
        return x
    mask = build.new(x.shape, lane_of([x]))
    element = Index(tuple(enumerate(row_major(x.shape)))[1:])
    draw = Draw(salt_of(layer), along(0), element)
    scale = 1 / (1 - operation.ratio)
    build.map("mask", Op.DROPOUT, operation.ratio, 0.0, scale, out=mask, draw=draw)
    return build.fma("drop", x, mask)
