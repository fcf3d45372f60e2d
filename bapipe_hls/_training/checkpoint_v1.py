"""Migrates a checkpoint of version 1 to the tensors that the importer chooses today.

The release that wrote version 1 read some files differently: it trained fitted preprocessing,
left deleted biases out, kept copies of one weight apart, and had other names for tensors that an
exporter had merged. So a saved tensor is matched by the node inputs that read it, and not by its
name. Only those known differences are migrated. Any other is left for `check_suits` to refuse.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from bapipe_hls._executor.backend import Tensors
from bapipe_hls._frontend.model import Model
from bapipe_hls._frontend.source import structure
from bapipe_hls._frontend.source.exporter import Exporter
from bapipe_hls._frontend.source.preparation import Source
from bapipe_hls._frontend.source.structure import Nodes, Place
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Floats, Parameter, Role
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._text import listed
from bapipe_hls._training.checkpoint import Checkpoint

# Version 1 took these for statistics, unless the exporter marked them as parameters.
_LOGARITHM = re.compile(r"log[._/](mean|std|var|variance|mask)$", re.I)

# For an operator and the torch function behind it, which argument each input is. The importer has
# a table like it, which may grow. This one is part of the format, and must stay as it is.
_IN_ORDER = {position: position for position in range(5)}
_ARGUMENTS = {
    ("Add", "add"): _IN_ORDER,
    ("Add", "linear"): {1: 2},
    ("BatchNormalization", "batch_norm"): _IN_ORDER,
    ("Conv", "conv"): _IN_ORDER,
    ("Gather", "embedding"): _IN_ORDER,
    ("Gemm", "linear"): _IN_ORDER,
    ("LayerNormalization", "layer_norm"): _IN_ORDER,
    ("MatMul", "linear"): _IN_ORDER,
    ("MatMul", "matmul"): _IN_ORDER,
    ("Mul", "mul"): _IN_ORDER,
    ("PRelu", "prelu"): _IN_ORDER,
    ("Transpose", "linear"): {0: 1},
}


def migrate(
    checkpoint: Checkpoint, model: Model, graph: Graph, recipe: Recipe, changing: Collection[str]
) -> tuple[Checkpoint, list[str]]:
    """Returns the checkpoint under today's names, and a notice for each kind of difference.

    `changing` names the tensors that the plan changes. A checkpoint that holds any tensor which
    this model cannot account for is returned as it is.
    """
    source, old_names = model._source, _old_names(model, graph)
    transposes = source.repairs.transposes  # version 1 trained some of these copies apart
    saved, *moments = (
        {name: tensor.T if name in transposes else tensor for name, tensor in group.items()}
        for group in (checkpoint.values, *checkpoint.moments)
    )
    for copy, original in transposes.items():
        old_names.get(original, set()).add(copy)
    copies = {new: found for new, old in old_names.items() if (found := sorted(old & saved.keys()))}
    shapes = {(old, graph.parameters[new].value.shape) for new in copies for old in copies[new]}
    frozen = [name for name in copies if name not in changing]
    added = [name for name in changing if name not in copies]
    if (
        shapes != {(name, tensor.shape) for name, tensor in saved.items()}
        or not all(_is_newly_frozen(x, graph.parameters[x], source, recipe) for x in frozen)
        or not all(_is_newly_trained(x, graph.parameters[x], source, old_names[x]) for x in added)
    ):
        return checkpoint, []

    start = graph.values()
    trained = [name for name in changing if graph.parameters[name].role is Role.TRAINED]
    zeros = {name: np.zeros_like(start[name]) for name in trained}
    migrated = replace(
        checkpoint,
        values=_renamed(saved, copies, {name: start[name] for name in changing}),
        moments=[_renamed(moment, copies, zeros) for moment in moments],
        frozen=_renamed(saved, copies, {name: start[name] for name in frozen}),
    )
    return migrated, list(_notices(added, frozen, copies))


def _renamed(
    saved: Tensors, copies: Mapping[str, Sequence[str]], defaults: Tensors
) -> dict[str, Floats]:
    """For each name in `defaults`, the mean of its saved copies, or its default if it has none."""
    tensors = dict(defaults)
    for name in defaults:
        if found := [saved[old] for old in copies.get(name, ()) if old in saved]:
            tensors[name] = np.asarray(np.mean(found, axis=0, dtype=float), np.float32)
    return tensors


def _notices(
    added: Sequence[str], frozen: Sequence[str], copies: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    start = "the release that wrote the checkpoint"
    if added:
        yield (
            f"{start} did not train {listed(added)}. This one does, starting from the model's own "
            "values, with the optimizer's state at zero."
        )
    if frozen:
        yield (
            f"{start} changed {listed(frozen)} in training. This one does not, so the "
            "checkpoint's values are kept from now on."
        )
    if tied := [name for name, old in copies.items() if len(old) > 1]:
        yield (
            f"{start} kept several copies of {listed(tied)}, which changed apart. This one ties "
            "them, and goes on from their mean, so the loss may rise at first."
        )


def _is_newly_frozen(name: str, parameter: Parameter, source: Source, recipe: Recipe) -> bool:
    """Whether version 1 may have changed this tensor under the options that now hold it still."""
    if parameter.role is Role.STATISTIC:  # of a BatchNorm that alone was in evaluation mode
        return recipe.batchnorm == "train"
    is_preprocessing = name in source.exporter.marks and not source.exporter.from_torch
    by_option = parameter.reason.startswith("--freeze")
    return not by_option and (is_preprocessing or name in source.repairs.copies)


def _is_newly_trained(
    name: str, parameter: Parameter, source: Source, old_names: Collection[str]
) -> bool:
    """Whether version 1 may have left this tensor alone under the options that now train it."""
    if name in source.repairs.zeros:  # a bias that the exporter deleted
        return True
    if parameter.role is Role.STATISTIC or parameter.reason.startswith("--unfreeze"):
        return False
    is_logarithm = _LOGARITHM.search(name) is not None and name not in source.exporter.marks
    return is_logarithm or name not in old_names  # it was merged with a tensor that is not trained


def _old_names(model: Model, graph: Graph) -> dict[str, set[str]]:
    """For each of the graph's tensors, what version 1 called it at the node inputs that read it."""
    source, onnx_graph = model._source, model._proto.graph
    producers = structure.producers_of(onnx_graph)
    order = structure.running_order(onnx_graph, producers, source.output)
    nodes = {position: onnx_graph.node[position] for position in order}
    places: dict[str, list[Place]] = defaultdict(list)
    for position, node in nodes.items():
        for index, name in enumerate(node.input):
            places[name].append((position, index))

    stored = {tensor.name for tensor in onnx_graph.initializer}
    unused_names = structure.Names({*places, *producers, *stored})
    found: dict[str, set[str]] = defaultdict(set)
    for name, uses in places.items():
        old = [name] * len(uses)
        if name in stored and len(uses) > 1:
            old = _untied(name, uses, nodes, source.exporter, unused_names)
        for place, old_name in zip(uses, old, strict=True):
            found[source.repairs.uses.get(place, name)].add(old_name)
    return {name: found.get(name, {name}) for name in graph.parameters}


def _untied(
    name: str, uses: Sequence[Place], nodes: Nodes, exporter: Exporter, unused: structure.Names
) -> list[str]:
    """Version 1's name for each use of a stored tensor, in which an exporter may have merged
    several."""
    origins = [_origin(nodes[position], index, exporter) for position, index in uses]
    if all(origins):
        own = exporter.folded_from.get(name, [name])
        names = dict.fromkeys([x for x in origins if x in own][:1], name)
        for origin in origins:
            if origin not in names:
                is_folded = name in exporter.folded_from
                names[origin] = unused.new(f"{name}:{origin}" if is_folded else origin)
        return [names[origin] for origin in origins]
    statistics = [
        nodes[position].op_type == "BatchNormalization" and index in structure.STATISTICS
        for position, index in uses
    ]
    if any(statistics) and not all(statistics):
        return [name, *(unused.new(name) for _ in uses[1:])]
    return [name] * len(uses)


def _origin(node: onnx.NodeProto, index: int, exporter: Exporter) -> str:
    """The module's tensor that an input stood for, or "" if version 1 could not tell."""
    function, arguments = exporter.call(node)
    if node.op_type == "BatchNormalization" and len(arguments) != len(node.input):
        return ""
    for (op_type, part), positions in _ARGUMENTS.items():
        is_given = index in positions and positions[index] < len(arguments)
        if op_type == node.op_type and part in function and is_given:
            return arguments[positions[index]] or ""
    return ""
