"""Seeded random weights and data. RandomState gives the same numbers in every NumPy release."""

import numpy as np

from bapipe_hls._executor.batch import Batch
from bapipe_hls._graph.graph import Graph, Port
from bapipe_hls._graph.scores import scores_of
from bapipe_hls._graph.weights import Floats, Role, Shape

_BIAS_BOUND = 0.25


def random_values(graph: Graph, seed: int) -> dict[str, Floats]:
    """Like fresh weights, but with no tensor all alike. Frozen ones, such as masks, are kept."""
    random, values = np.random.RandomState(seed), graph.values()
    for name, parameter in graph.parameters.items():
        if parameter.role in (Role.TRAINED, Role.STATISTIC):
            centre, bound = parameter.init.centre, parameter.init.bound or _BIAS_BOUND
            drawn = random.uniform(centre - bound, centre + bound, parameter.value.shape)
            values[name] = np.asarray(drawn, np.float32)
    return values


def random_batch(graph: Graph, loss: str, count: int, seed: int, positive: bool = False) -> Batch:
    random = np.random.RandomState(seed)

    def floats(shape: Shape) -> Floats:
        return random.uniform(0.25 if positive else -1.5, 1.5, (count, *shape)).astype(np.float32)

    def whole(shape: Shape, limit: int) -> Floats:
        return random.randint(positive and limit > 1, limit, (count, *shape)).astype(np.float32)

    def draw(port: Port) -> Floats:
        return whole(port.data_shape, port.limit or 2) if port.whole else floats(port.data_shape)

    inputs = {name: draw(port) for name, port in graph.inputs.items()}
    if loss == "mse":
        return Batch(inputs, floats(graph.output.data_shape))
    scores = scores_of(graph)
    return Batch(inputs, whole(scores.label_shape, scores.classes))
