"""The losses as primitives.

The host sends a weight with each label, or for `mse` with each sample: one over the count that the
mean divides by, or zero for an ignored label and for the padding of a short batch.
"""

from typing import NamedTuple

import numpy as np

from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.probabilities import gives_probabilities
from bapipe_hls._graph.scores import Scores
from bapipe_hls._graph.weights import resized
from bapipe_hls._ir.builder import Builder, lane_of
from bapipe_hls._ir.primitive import Op
from bapipe_hls._ir.rules.norms import log_probabilities
from bapipe_hls._ir.views import View


class Loss(NamedTuple):
    value: View
    targets: View
    weights: View


def _cross_entropy(build: Builder, output: View, axis: int, of_probabilities: bool) -> Loss:
    scores, rank = build.laid(output, axis), len(output.shape)
    labels, weights = (build.from_host(resized(scores.shape, axis, 1), None) for _ in range(2))
    numbers = build.constant(np.arange(scores.shape[axis]), axis, rank)
    negated = build.fma("negate", weights, -1.0)
    chosen = build.map(
        "one hot", Op.IF_EQUAL, numbers, labels, negated, out=build.new(scores.shape, axis)
    )
    if of_probabilities:  # the places that do not count become 1, since they may hold 0
        unread = build.map("other classes", Op.IF_EQUAL, chosen, 0.0, 1.0)
        logarithms = build.map("log", Op.LOG, build.fma("other classes", scores, 1.0, unread))
    else:
        logarithms = log_probabilities(build, scores, [axis])
    value = build.reduce("loss", range(rank), Op.MULTIPLY_ADD, logarithms, chosen)
    return Loss(value, labels, weights)


def _mean_squared_error(build: Builder, output: View) -> Loss:
    targets, rank = build.from_host(output.shape, output.lane), len(output.shape)
    weights = build.new((build.samples, *(1,) * (rank - 1)), 0)
    error = build.new(output.shape, lane_of([output]))
    build.map("error", Op.MULTIPLY_ADD, targets, -1.0, output, out=error)
    squares = build.reduce("squares", range(1, rank), Op.SQUARE, error)
    return Loss(build.reduce("loss", (0,), Op.MULTIPLY_ADD, squares, weights), targets, weights)


def add_loss(build: Builder, graph: Graph, scores: Scores | None) -> Loss:
    """Without class scores it is `mse`. Also adds the micro-batch's share to the step's total."""
    output = build.views[graph.output_name]
    if scores is None:
        loss = _mean_squared_error(build, output)
    else:
        loss = _cross_entropy(build, output, scores.axis, gives_probabilities(graph, scores))
    total = build.store.loss
    build.map("total loss", Op.MULTIPLY_ADD, total.over(loss.value.buffer), 1.0, total, out=total)
    return loss
