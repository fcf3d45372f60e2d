"""Finds where an exporter gave a later use of a tensor a copy of its own."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from bapipe_hls._frontend.exporter import Exporter
from bapipe_hls._frontend.structure import STATISTICS, Nodes, Place
from bapipe_hls._frontend.values import Array, is_uniform

_LATER_CALL = re.compile(r"_\d+$")


def rejoined(nodes: Nodes, stored: Mapping[str, Array], exporter: Exporter) -> dict[Place, str]:
    """The inputs that read such a copy, and the tensor that each is to read instead."""
    uses = dict(_statistics(nodes, exporter))
    same = dict(_folded_alike(stored, exporter))
    if exporter.merges_by_identity:
        same |= _folded_for_each_call(nodes, stored)
    exporter.confirmed_ties.update(same.values())
    for position, node in nodes.items():
        uses |= {(position, i): same[name] for i, name in enumerate(node.input) if name in same}
    return uses


def _statistics(nodes: Nodes, exporter: Exporter) -> Iterator[tuple[Place, str]]:
    """In training mode, a BatchNorm's later call reads what its earlier call made of them."""
    origins: dict[str, str] = {}
    for position, node in nodes.items():
        inputs = [origins.get(name, name) for name in node.input]
        if node.op_type == "BatchNormalization":
            origins |= {x: y for x, y in zip(node.output[1:], inputs[3:], strict=False) if x}
            for index, name in enumerate(inputs):
                if index in STATISTICS and name != node.input[index]:
                    yield (position, index), name
        elif node.op_type == "Identity" and "batch_norm" in exporter.call(node)[0]:
            origins |= zip(node.output, inputs, strict=False)


def _folded_alike(stored: Mapping[str, Array], exporter: Exporter) -> Iterator[tuple[str, str]]:
    """Dynamo folds a parameter once for each use. Slices of one may be equal only if uniform."""
    kept: dict[frozenset[str], list[str]] = {}
    for name, origins in exporter.folded_from.items():
        if name in stored and not is_uniform(stored[name]):
            whole = [x for x in origins if x in stored and name not in exporter.blends]
            earlier = kept.setdefault(frozenset(origins), [])
            equal = (x for x in (*whole, *earlier) if np.array_equal(stored[x], stored[name]))
            if first := next(equal, None):
                yield name, first
            else:
                earlier.append(name)


def _folded_for_each_call(nodes: Nodes, stored: Mapping[str, Array]) -> dict[str, str]:
    """So does the legacy exporter, which then leaves Identity(other) as for any equal tensors.
    It calls a module's second call `fc_1`, which is another module only if a tensor is named so."""
    sources = {name: name for name in stored}
    for node in nodes.values():
        if node.op_type == "Identity" and len(node.input) == 1 and node.input[0] in stored:
            sources |= dict.fromkeys(node.output, node.input[0])
    named = {part for name in sources if "::" not in name for part in name.split(".")}
    first: dict[tuple[object, ...], str] = {}
    same = {}
    for node in nodes.values():
        *outer, module, operator = f"/{node.name}".split("/")
        is_later = module.rpartition(".")[2] not in named
        called = _LATER_CALL.sub("", module) if is_later else module
        for index, name in enumerate(node.input):
            if "::" in name and name in sources and node.op_type != "Identity":
                key = (*outer, called, operator, index, sources[name])
                if called == module:
                    first.setdefault(key, name)
                elif key in first:
                    same[name] = first[key]
    return same
