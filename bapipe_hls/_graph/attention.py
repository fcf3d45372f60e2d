"""Finds attentions whose scores are best kept by columns, with the queries along the lanes.

A softmax then takes whole words of maxima and sums, one for each query. By rows, it would have to
combine the lanes of each row.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Graph, Layer
from bapipe_hls._graph.weights import Shape

_ENOUGH_QUERIES = 64  # to fill the widest words, whatever the number of keys
_MOST_SCORES = 2**16  # of one head; no band holds many more


def with_scores_by_columns(graph: Graph) -> Graph:
    """Marks the product that gives such scores, and any dropout of them."""
    readers = defaultdict[str, list[Layer]](list)
    shapes = {name: port.shape for name, port in graph.inputs.items()}
    for layer in graph.layers:
        shapes |= zip(layer.outputs, layer.shapes, strict=True)
        for name in dict.fromkeys(x for x in layer.inputs if isinstance(x, str)):
            readers[name].append(layer)
    marked: dict[str, Layer] = {}
    for first in filter(_may_give_scores, graph.layers):
        if _is_attention(path := list(_path_from(first, readers, shapes))):
            for layer in path[:-1]:
                if isinstance(operation := layer.operation, ops.MatMul | ops.Dropout):
                    turned = replace(operation, by_columns=True)
                    marked[layer.name] = replace(layer, operation=turned)
    return replace(graph, layers=tuple(marked.get(x.name, x) for x in graph.layers))


def _multiplies_activations(layer: Layer) -> bool:
    is_product = isinstance(layer.operation, ops.MatMul) and len(layer.inputs) == 2
    return is_product and all(isinstance(x, str) for x in layer.inputs)


def _may_give_scores(layer: Layer) -> bool:
    if not _multiplies_activations(layer) or len(layer.shape) < 3:
        return False
    queries, keys = layer.shape[-2:]
    return queries >= min(keys, _ENOUGH_QUERIES) > 1 and queries * keys <= _MOST_SCORES


def _path_from(
    first: Layer, readers: Mapping[str, Sequence[Layer]], shapes: Mapping[str, Shape]
) -> Iterator[Layer]:
    """The layers that take its matrices in turn, each as their only reader. A product ends them."""
    yield (layer := first)
    while len(following := readers.get(name := layer.outputs[0], ())) == 1:
        (layer,) = following
        if _multiplies_activations(layer) and layer.inputs[1] != name:
            yield layer
            return
        others = (shapes[x] for x in layer.inputs if isinstance(x, str) and x != name)
        size = math.prod(first.shape)
        if not (
            isinstance(layer.operation, ops.Map | ops.Softmax | ops.Dropout | ops.Reshape)
            and (layer.shape[-2:], math.prod(layer.shape)) == (first.shape[-2:], size)
            and all(math.prod(shape) < size for shape in others)  # as masks are, which heads share
        ):
            return
        yield layer


def _is_attention(path: Sequence[Layer]) -> bool:
    last, softmaxes = path[-1], [x.operation for x in path if isinstance(x.operation, ops.Softmax)]
    return (
        isinstance(last.operation, ops.MatMul)
        and not last.operation.transposes[0]
        and [x.axes for x in softmaxes] == [(-1,)]
    )
