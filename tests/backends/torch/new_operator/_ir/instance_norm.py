"""Normalises each channel of each image over its places."""

import math
from dataclasses import dataclass

from bapipe_hls._graph.graph import Layer
from bapipe_hls._graph.operations import Operation
from bapipe_hls._ir.builder import Builder
from bapipe_hls._ir.primitive import Op
from bapipe_hls._ir.rules.registry import decomposes
from bapipe_hls._ir.rules.windows import CHANNELS, per_channel
from bapipe_hls._ir.views import View


@dataclass(frozen=True)
class InstanceNorm(Operation):
    epsilon: float


@decomposes(InstanceNorm)
def instance_norm(build: Builder, layer: Layer, operation: InstanceNorm) -> View:
    x = build.laid(build.source(layer.inputs[0], CHANNELS), CHANNELS)
    gain, shift = (per_channel(build, weight, x) for weight in layer.inputs[1:])
    places, share = range(CHANNELS + 1, len(x.shape)), 1 / math.prod(x.shape[CHANNELS + 1 :])
    centred = build.fma("centre", build.reduce("mean", places, Op.MULTIPLY_ADD, x, share), -1.0, x)
    squares = build.reduce("variance", places, Op.SQUARE, centred)
    padded = build.fma("add epsilon", squares, share, operation.epsilon)
    scale = build.map("scale", Op.DIVIDE, gain, build.map("deviation", Op.SQRT, padded))
    return build.fma("normalise", centred, scale, shift)
