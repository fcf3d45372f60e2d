"""Warns of what an export has changed for good: the file runs, but is another model to train."""

import re
from collections.abc import Collection, Iterator, Mapping

import onnx

from bapipe_hls._frontend.arrays import Array
from bapipe_hls._frontend.source.exporter import KEEP_ALL, Exporter
from bapipe_hls._frontend.source.repairs import Repairs, transposed_pairs
from bapipe_hls._text import listed

_UNNAMED = re.compile(r"onnx::\w+|\d+")


def damage_warnings(
    nodes: Collection[onnx.NodeProto],
    stored: Mapping[str, Array],
    exporter: Exporter,
    repairs: Repairs,
) -> Iterator[str]:
    yield from exporter.record.warnings if exporter.record else ()
    folded = [node for node in nodes if _has_folded_batchnorm(node, exporter, stored)]
    norms = {name for node in folded for name in exporter.call(node)[1]}
    if folded:
        modules = dict.fromkeys(name.rpartition(".")[0] for name in sorted(filter(None, norms)))
        which = f" ({listed(modules)})" if modules else ""
        advice = KEEP_ALL if exporter.from_torch else "convert without tf2onnx's optimizers"
        yield (
            f"The exporter folded BatchNorm{which} into "
            f"{listed(node.name or node.input[-1] for node in folded)}, so the model trains "
            f"without it. To keep it, {advice}."
        )
    if not exporter.record and (spelt := list(_spelt_out_batchnorms(nodes, stored))):
        yield (
            f"From {listed(spelt)} on, three nodes subtract a stored mean, scale and shift, as "
            "Keras exports BatchNorm. They will train without the batch's statistics. To keep "
            f"those, write the model in PyTorch and {KEEP_ALL}."
        )
    if lost := [
        name for name in lost_parameters(nodes, stored, exporter, repairs) if name not in norms
    ]:
        yield (
            f"The file lacks the module's parameters {listed(lost)}, so they will not be trained. "
            "The exporter deletes a bias of zeros, merges equal tensors and leaves out unused "
            f"ones. To keep those that are used, {KEEP_ALL}."
        )
    copies = [*_copies(stored, exporter, repairs), *_folded_twice(nodes, stored, exporter, repairs)]
    if copies:
        yield (
            f"{copies[0][0]!r} is a copy of {copies[0][1]!r}, and the two will train apart"
            + f", as will {len(copies) - 1} more such pair(s)" * (len(copies) > 1)
            + f". If they were one tied parameter, {KEEP_ALL}."
        )
    if guessed := [x for x in repairs.transposes.items() if x[0] not in exporter.folded_from]:
        yield (
            f"{guessed[0][0]!r} is a copy of {guessed[0][1]!r}, transposed, so the two train as "
            f"one tied parameter. If they were two with equal values, {KEEP_ALL}."
        )
    joined = {name for node in nodes if node.op_type == "LSTM" for name in node.input}
    if blends := [name for name in stored if name in exporter.blends and name not in joined]:
        yield (
            f"The exporter computed {listed(blends)} from several tensors, as in weight "
            f"normalisation or pruning, and only the result will train. To keep them, {KEEP_ALL}."
        )
    if exporter.from_tensorflow and _has_no_bias(nodes, stored):
        yield (
            "No layer has a bias. tf2onnx deletes biases of zeros, as an untrained Keras model's "
            "are. If it had any, give them a small bias_initializer and convert again."
        )


def _spelt_out_batchnorms(
    nodes: Collection[onnx.NodeProto], stored: Collection[str]
) -> Iterator[str]:
    """Finds Sub, Mul and Add with stored operands, and gives the name of each Sub."""
    aliases = (x for x in nodes if x.op_type == "Identity" and any(y in stored for y in x.input))
    stored = {*stored, *(name for node in aliases for name in node.output)}
    with_stored = [x for x in nodes if x.output and len(x.input) == 2 and x.input[1] in stored]
    centres = {x.output[0]: x for x in with_stored if x.op_type == "Sub"}
    scales = {x.output[0]: centres.get(x.input[0]) for x in with_stored if x.op_type == "Mul"}
    for shift in with_stored:
        if shift.op_type == "Add" and (centre := scales.get(shift.input[0])):
            yield centre.name or centre.output[0]


def _has_no_bias(nodes: Collection[onnx.NodeProto], stored: Mapping[str, Array]) -> bool:
    first_bias = {"Add": 0, "BatchNormalization": 2, "Conv": 2, "Gemm": 2, "LSTM": 3}
    inputs = (
        x for node in nodes for x in node.input[first_bias.get(node.op_type, len(node.input)) :]
    )
    return not any(name in stored and stored[name].ndim for name in inputs)


def _folded_twice(
    nodes: Collection[onnx.NodeProto],
    stored: Mapping[str, Array],
    exporter: Exporter,
    repairs: Repairs,
) -> Iterator[tuple[str, str]]:
    """A parameter with two uses may have been folded for each. Attention's three slices differ."""
    first: dict[str, str] = {}
    for name, (origin, *_) in exporter.folded_from.items():
        apart = name in stored and name not in repairs.transposes and "in_proj" not in origin
        if apart and first.setdefault(origin, name) != name:
            yield name, first[origin]
    for node in nodes if exporter.merges_by_identity else ():
        source = node.input[0] if node.op_type == "Identity" and node.input and node.output else ""
        if "::" in source and source in stored and stored[source].ndim > 1 and stored[source].any():
            yield node.output[0], source


def _has_folded_batchnorm(
    node: onnx.NodeProto, exporter: Exporter, stored: Mapping[str, Array]
) -> bool:
    if exporter.from_tensorflow and node.op_type in ("Conv", "Mul"):  # Keras 3 has no such operator
        names = " ".join([node.name, *node.input[1:]])
        if (
            "batchnorm/mul" in names
            and "batch_norm" in names
            and not stored.keys().isdisjoint(node.input)
        ):
            return True
    if node.op_type not in ("Conv", "Gemm") or len(node.input) < 3:
        return False
    if exporter.is_dynamo:
        return "batch_norm" in exporter.call(node)[0]
    if exporter.from_torch:  # folding makes a new weight and bias, which have no module's name
        unnamed = all(x in stored and _UNNAMED.fullmatch(x) for x in node.input[1:])
        return node.op_type == "Conv" and unnamed and not _all_numbered(node, stored)
    return node.input[1].endswith("_fused_bn")


def _all_numbered(node: onnx.NodeProto, stored: Mapping[str, Array]) -> bool:
    """Whether every tensor has a number for a name, as the oldest exporters left them."""
    return node.input[1].isdigit() and all(map(str.isdigit, stored))


def lost_parameters(
    nodes: Collection[onnx.NodeProto],
    stored: Mapping[str, Array],
    exporter: Exporter,
    repairs: Repairs,
) -> list[str]:
    """The module's parameters that the file's metadata lists, but that the file lacks."""
    if exporter.record:
        return []
    kept = {
        *stored,
        *repairs.copies,
        *(x for origins in exporter.folded_from.values() for x in origins),
    }
    calls = [
        (exporter.module_of(node), list(filter(None, exporter.call(node)[1]))) for node in nodes
    ]
    cited = {name for _, names in calls for name in names}
    # A tied parameter goes by one of its names, so the other's module reads a stranger's tensor.
    borrowers = {module for module, names in calls for x in names if x.rpartition(".")[0] != module}
    return [
        name
        for name, kind in exporter.kinds.items()
        if kind == "PARAMETER"
        and name not in kept
        and (name in cited or name.rpartition(".")[0] not in borrowers - {""})
    ]


def _copies(
    stored: Mapping[str, Array], exporter: Exporter, repairs: Repairs
) -> Iterator[tuple[str, str]]:
    """Tensors that constant folding made of a parameter that is also there itself."""
    for name, origins in exporter.folded_from.items():
        if name in stored and name not in repairs.transposes and stored[name].size > 1:
            yield from ((name, origin) for origin in origins if origin in stored)
    if not exporter.is_dynamo:
        yield from (x for x in transposed_pairs(stored) if x[0] not in repairs.transposes)
