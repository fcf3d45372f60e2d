"""Fresh weights, for training from the start."""

from collections.abc import Iterable

import numpy as np

from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Floats


def initial_values(graph: Graph, names: Iterable[str], seed: int) -> dict[str, Floats]:
    random, values = np.random.default_rng(seed), {}
    for name in names:
        parameter = graph.parameters[name]
        centre, bound = parameter.init
        drawn = random.uniform(centre - bound, centre + bound, parameter.value.shape)
        values[name] = np.array(drawn, np.float32)
        if parameter.padding_row is not None:
            values[name][parameter.padding_row] = 0
    return values
