"""Matrix products as primitives."""

import math

import numpy as np

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer
from bapipe_hls._graph.weights import Shape, Weight
from bapipe_hls._ir.builder import Builder, Source, spread_over
from bapipe_hls._ir.primitive import Op, Primitive, whole
from bapipe_hls._ir.rules.registry import decomposes
from bapipe_hls._ir.views import Home, View, ceil_div, round_up


@decomposes(ops.MatMul)
def matmul(build: Builder, layer: Layer, operation: ops.MatMul) -> View:
    a, b = build.source(layer.inputs[0], -1), build.source(layer.inputs[1], -1)
    if len(b.shape) == 2:
        b = build.reshaped(b, (b.shape[1], 1))
    rank = max(len(a.shape), len(b.shape))
    a, b = (
        transposed(x) if is_transposed else x
        for x, is_transposed in zip(
            (build.ranked(a, rank), build.ranked(b, rank)), operation.transposes, strict=True
        )
    )
    by_columns = operation.by_columns and _fits_a_band(build, (a.shape[-2], b.shape[-1]))
    if by_columns or (isinstance(a, Weight) and isinstance(b, View)):  # the array holds its right
        out = transposed(product(build, transposed(b), transposed(a)))
    else:
        out = product(build, a, b)
    assert isinstance(out, View)
    out = build.reshaped(out, layer.shape)
    if layer.optional(2) is None:
        return out if operation.alpha == 1 else build.fma("alpha", out, operation.alpha)
    (bias,) = build.operands(layer.inputs[2:], len(out.shape), out.lane)
    if operation.beta != 1:
        beta = operation.beta
        bias = build.fma("beta", bias, beta) if isinstance(bias, View) else bias * beta
    return build.fma("bias", out, operation.alpha, bias)


def _fits_a_band(build: Builder, matrix: Shape) -> bool:
    """Whether a matrix that is kept by columns does. No band can take only some of its rows."""
    rows, columns = matrix
    return build.tier.fits_a_band(round_up(rows, build.store.lanes) * columns)


def transposed(x: Source) -> Source:
    """With its last two axes exchanged."""
    rank = len(x.shape)
    return x.transposed((*range(rank - 2), rank - 1, rank - 2))


def held_matrices(build: Builder, x: Source, may_turn: bool = True) -> View:
    """`x` as the array can hold it, by rows or by columns: as weights, or in the tensor memory."""
    last = len(x.shape) - 1
    if isinstance(x, View):
        lane = last - (may_turn and x.lane == last - 1)
        view = build.laid(x, lane)
        return view if view.buffer.tiled else streamed(build, view, lane)
    is_trained = all(build.store.home(name) is Home.TRAINED for name in x.names)
    (inputs, outputs), lanes = x.shape[-2:], build.store.lanes
    # A weight is paged by whole rows of squares, so one of those must fit the window.
    may_turn &= lanes * round_up(inputs, lanes) <= (build.tier.window_values or math.inf)
    if may_turn and is_trained and _turning_pays(inputs, outputs, lanes):
        turned = build.laid(transposed(x), last, tiled=True)
        return turned.transposed((*range(last - 1), last, last - 1))
    return build.laid(x, last, tiled=True)


def _turning_pays(inputs: int, outputs: int, lanes: int) -> bool:
    """Whether a weight's words should run along its inputs.

    For its gradient the array holds the tensor that has the words' axis, and takes as long to load
    a tile of that as to stream one word's width of the other. So it should hold the narrower one.
    The cycles are those of a typical array, which is two words wide.
    """

    def cycles(rows: int, columns: int) -> int:
        return ceil_div(columns, 2 * lanes) * (ceil_div(rows, lanes) + 1)

    is_no_larger = outputs * round_up(inputs, lanes) <= inputs * round_up(outputs, lanes)
    return is_no_larger and cycles(outputs, inputs) < cycles(inputs, outputs)


def streamed(build: Builder, x: Source, lane: int) -> View:
    """`x` as the array can stream it: along that lane axis, and in the tensor memory."""
    view = build.laid(x, lane)
    if view.buffer.home is Home.ACTIVATION:
        return view
    return build.copied("fetch", view, build.new(view.shape, lane))


def _by_matrix(build: Builder, x: View) -> View:
    """With each of its matrices in one piece, so that a band can take a few of them.

    The heads of an attention come with their rows interleaved.
    """
    strides = [abs(step) * (size > 1) for size, step in zip(x.shape, x.strides, strict=True)]
    is_interleaved = any(0 < step < max(strides[-2:]) for step in strides[:-2])
    if not is_interleaved or not build.tier.holds(x.buffer):
        return x
    assert x.lane is not None
    return build.copied("by matrix", x, build.new(x.shape, x.lane))


def _streams_by_columns(build: Builder, left: Source, right: Source) -> bool:
    """Whether the array's transposer can spare the left operand a change of layout."""
    if not (isinstance(left, View) and isinstance(right, View)):
        return False
    last = len(left.shape) - 1
    return (
        left.buffer.home is right.buffer.home is Home.ACTIVATION
        and (left.lane, right.lane) == (last - 1, last)
        and min(left.shape[-2:]) > 1
        and _fits_a_band(build, left.shape[-2:])
    )


def product(build: Builder, left: Source, right: Source) -> View:
    """The matrix product over the last two axes of operands of one rank. Other axes broadcast."""
    last = len(left.shape) - 1
    turns = _streams_by_columns(build, left, right)
    a = streamed(build, left, last - turns)
    b = held_matrices(build, right, may_turn=not turns)
    shared = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = build.new((*shared, a.shape[-2], b.shape[-1]), last)
    if not build.tier.fits_a_band(max(math.prod(x.shape[1:]) for x in (a, b, out))):
        a, b = _by_matrix(build, a), _by_matrix(build, b)
    extents, depth = (*out.shape, a.shape[-1]), last + 1
    held = spread_over(b, extents, [*range(last - 1), depth, last])
    operands = (spread_over(a, extents, [*range(last), depth]), held)
    build.recorded.append(Primitive(Op.PRODUCT, extents, whole(out), operands, "matrix product"))
    return out
