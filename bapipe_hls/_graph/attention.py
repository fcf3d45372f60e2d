"""Rewrites of an attention. Its layers keep their names and their places, which plans refer to."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.gelu import number_of
from bapipe_hls._graph.graph import Graph, Layer
from bapipe_hls._graph.weights import Shape

_ENOUGH_QUERIES = 64  # to fill the widest words, whatever the number of keys
_MOST_SCORES = 2**16  # of one head; no band holds many more


def with_quick_attention(graph: Graph) -> Graph:
    return _with_scores_by_columns(_with_shared_masks(_without_nan_guards(graph)))


def _readers(graph: Graph) -> Mapping[str, Sequence[Layer]]:
    readers = defaultdict[str, list[Layer]](list)
    for layer in graph.layers:
        for name in dict.fromkeys(x for x in layer.inputs if isinstance(x, str)):
            readers[name].append(layer)
    return readers


def _without_nan_guards(graph: Graph) -> Graph:
    """Torch's exporters replace the NaN that a softmax gives for a row that is masked throughout.
    Ours gives zeros there, so the two layers of that guard only pass their input on."""
    readers, passing = _readers(graph), dict[str, Layer]()
    results = (x.outputs[0] for x in graph.layers if _is_softmax(x.operation))
    for result, test in ((name, x) for name in results for x in readers.get(name, ())):
        choices = readers.get(test.outputs[0], ())
        if test.operation != ops.Map("IsNaN") or len(choices) != 1:
            continue
        (choice,) = choices
        if (choice.operation, choice.shape) != (ops.Map("Where"), test.shape):
            continue
        condition, fill, kept = choice.inputs
        if (condition, kept) == (test.outputs[0], result) and number_of(graph, fill) == 0:
            passing[test.name] = replace(test, operation=ops.Reshape())
            passing[choice.name] = replace(choice, operation=ops.Reshape(), inputs=(condition,))
    return replace(graph, layers=tuple(passing.get(x.name, x) for x in graph.layers))


def _is_softmax(operation: ops.Operation) -> bool:
    return isinstance(operation, ops.Softmax) and not operation.log


def _with_shared_masks(graph: Graph) -> Graph:
    """Each attention of such a file turns the same truth values into numbers again. The later ones
    take the first's, so that the mask changes its layout only once."""
    firsts, layers = dict[object, str](), []
    for layer in graph.layers:
        own, numbers = layer.outputs[0], tuple(number_of(graph, x) for x in layer.inputs[1:])
        is_mask = layer.operation == ops.Map("Where") and None not in numbers
        first = firsts.setdefault((layer.inputs[0], numbers, layer.shape), own) if is_mask else own
        layers.append(
            layer if first == own else replace(layer, operation=ops.Reshape(), inputs=(first,))
        )
    return replace(graph, layers=tuple(layers))


def _with_scores_by_columns(graph: Graph) -> Graph:
    """Marks the product whose scores are best kept with the queries along the lanes, and any
    dropout of them. A softmax then takes whole words of maxima and sums, one for each query. By
    rows, it would have to combine the lanes of each row."""
    readers, marked = _readers(graph), dict[str, Layer]()
    shapes = {name: port.shape for name, port in graph.inputs.items()}
    shapes |= (pair for x in graph.layers for pair in zip(x.outputs, x.shapes, strict=True))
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
