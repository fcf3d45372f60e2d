"""Undoes an exporter's merging, copying and deleting of parameters, where the file shows it."""

import hashlib
import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from bapipe_hls._frontend.arrays import Array, is_uniform
from bapipe_hls._frontend.source.exporter import ABSENT, Exporter
from bapipe_hls._frontend.source.structure import STATISTICS, Names, Nodes, Place

# For an operator and the torch function behind it, which argument each input is.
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
_BIAS = 2  # among the inputs of Conv and Gemm, and the arguments of conv2d and linear


@dataclass
class Repairs:
    """The changes that make a file's tensors the module's own again."""

    copies: dict[str, str] = field(default_factory=dict)  # new tensors, and what each was merged in
    uses: dict[Place, str] = field(default_factory=dict)  # the inputs that read another tensor
    transposes: dict[str, str] = field(default_factory=dict)  # tensors that are another one, turned
    zeros: dict[str, Array] = field(default_factory=dict)  # the biases that were deleted

    def rewired(self, position: int, node: onnx.NodeProto) -> onnx.NodeProto:
        inputs = [self.uses.get((position, i), name) for i, name in enumerate(node.input)]
        if (position, len(inputs)) in self.uses:
            inputs.append(self.uses[position, len(inputs)])
        if inputs == list(node.input):
            return node
        changed = onnx.NodeProto()
        changed.CopyFrom(node)
        changed.input[:] = inputs
        return changed


def find_repairs(
    nodes: Nodes, stored: Mapping[str, Array], exporter: Exporter, taken: set[str]
) -> Repairs:
    """Finds merged, transposed and deleted parameters, and enters the new ones in `exporter`."""
    places: dict[str, list[Place]] = {}
    for position, node in nodes.items():
        if node.op_type != "Identity" or not exporter.merges_by_identity:
            for index, name in enumerate(node.input):
                if name in stored and stored[name].dtype.kind == "f":
                    places.setdefault(name, []).append((position, index))
    repairs, names = Repairs(), Names(taken)
    for name, uses in places.items():
        if len(uses) > 1:
            owners = _owners(name, is_uniform(stored[name]), uses, nodes, exporter)
            _untie(name, owners, exporter, repairs, names)
    _tie_transposes(stored, exporter, repairs)
    for position, node in nodes.items():
        if (bias := _deleted_bias(node, stored, exporter)) and bias[0] not in taken:
            repairs.uses[position, _BIAS] = bias[0]
            repairs.zeros[bias[0]] = np.zeros(bias[1], np.float32)
    return repairs


def _tie_transposes(stored: Mapping[str, Array], exporter: Exporter, repairs: Repairs) -> None:
    """Constant folding stores a tied head's weight a second time, transposed."""
    for name, (original, *others) in exporter.folded_from.items():
        copy = stored.get(repairs.copies.get(name, name))
        whole = stored.get(original) if not others else None
        if copy is not None and whole is not None and np.array_equal(copy, whole.T):
            repairs.transposes[name] = original
            exporter.confirmed_ties.add(original)
    # The legacy exporter folds a Linear's transpose into a tensor with a name of its own making.
    for name, original in transposed_pairs(stored) if exporter.merges_by_identity else ():
        if "::" in name and "::" not in original:
            repairs.transposes[name] = original
            exporter.aliases.setdefault(original, []).append(name)


def transposed_pairs(stored: Mapping[str, Array]) -> Iterator[tuple[str, str]]:
    """Each matrix that holds exactly the values of an earlier one, transposed, and that one."""
    matrices = {
        name: x
        for name, x in stored.items()
        if x.ndim == 2 and x.dtype == np.float32 and x.size > 1 and x.min() != x.max()
    }
    shapes = {x.shape for x in matrices.values()}
    paired = {name: x for name, x in matrices.items() if x.shape[::-1] in shapes}
    plain = {(x.shape, _digest(x)): name for name, x in paired.items()}
    seen: set[str] = set()
    for name, x in reversed(paired.items()):
        original = plain.get((x.T.shape, _digest(x.T)))
        if original not in (None, name) and name not in seen and not np.array_equal(x, x.T):
            assert original is not None
            seen.add(original)
            yield name, original


def _digest(array: Array) -> bytes:
    return hashlib.blake2b(np.ascontiguousarray(array).data).digest()


def _deleted_bias(
    node: onnx.NodeProto, stored: Mapping[str, Array], exporter: Exporter
) -> tuple[str, int] | None:
    """The name and size of a bias of zeros that dynamo deleted. The node's metadata cites it."""
    if node.op_type not in ("Conv", "Gemm") or len(node.input) != _BIAS:
        return None
    function, arguments = exporter.call(node)
    name = arguments[_BIAS] if len(arguments) > _BIAS else None
    weight = stored.get(node.input[1])
    if not name or exporter.kinds.get(name) != "PARAMETER" or weight is None or weight.ndim < 2:
        return None
    if node.op_type == "Conv":
        return (name, len(weight)) if function.startswith("conv") else None
    is_turned = any(x.name == "transB" and x.i for x in node.attribute)
    return (name, weight.shape[not is_turned]) if function == "linear" else None


def _origin(node: onnx.NodeProto, index: int, exporter: Exporter) -> str | None:
    """The module's tensor that an input stood for."""
    function, arguments = exporter.call(node)
    if node.op_type == "BatchNormalization" and len(arguments) != len(node.input):
        return None
    for (op_type, part), positions in _ARGUMENTS.items():
        is_given = index in positions and positions[index] < len(arguments)
        if op_type == node.op_type and part in function and is_given:
            return arguments[positions[index]]
    name = node.input[index]
    own = exporter.folded_from.get(name, [name])
    is_cited = set(own) <= set(arguments) and list(node.input).count(name) == 1
    return own[0] if is_cited else None


def _owners(
    name: str, uniform: bool, uses: list[Place], nodes: Nodes, exporter: Exporter
) -> dict[Place, Hashable]:
    """For each use, the module's tensor; or else a key that is the same for the uses of one tensor;
    or None where nothing shows that it is not `name`."""
    statistics = {
        (position, index)
        for position, index in uses
        if nodes[position].op_type == "BatchNormalization" and index in STATISTICS
    }
    owners: dict[Place, Hashable] = {}
    earlier: dict[Hashable, str | None] = {}
    for place in uses:
        node, index = nodes[place[0]], place[1]
        origin = _origin(node, index, exporter)
        if place in statistics and (arguments := exporter.call(node)[1]):
            # A later call cites the earlier call's results, and not the module's buffers.
            module = (*arguments[1:2], index) if any(arguments[1:2]) else None
            key = module or (exporter.module_of(node), index)
            origin = earlier[key] = origin or earlier.get(key)
        if origin is not None or not (statistics and uniform):  # only fresh ones are equal
            owners[place] = origin
        elif len(statistics) < len(uses):  # no model trains a running statistic
            owners[place] = place
        else:
            owners[place] = (*node.input[1:], index)
    return owners


def _untie(
    name: str, owners: Mapping[Place, Hashable], exporter: Exporter, repairs: Repairs, names: Names
) -> None:
    own, found = exporter.folded_from.get(name, [name]), list(owners.values())
    keeper: Hashable = next((x for x in found if x in own), None)
    if not any(isinstance(x, str) for x in found):
        keeper = found[0]
    made: dict[Hashable, str] = {None: name, keeper: name}
    for place, owner in owners.items():
        if owner not in made:
            wanted = name
            if isinstance(owner, str) and owner != ABSENT:
                wanted = f"{name}:{owner}" if name in exporter.folded_from else owner
            made[owner] = names.new(wanted)
            repairs.copies[made[owner]] = name
            if isinstance(owner, str) and made[owner] != owner:
                exporter.derive(made[owner], [owner])
        if made[owner] != name:
            repairs.uses[place] = made[owner]
    exporter.confirmed_ties.update(
        tensor
        for owner, tensor in made.items()
        if isinstance(owner, str) and (tensor != name or None not in found)
    )


_LATER_CALL = re.compile(r"_\d+$")


def rejoined(nodes: Nodes, stored: Mapping[str, Array], exporter: Exporter) -> dict[Place, str]:
    """Exporters copy a tensor for each call of a module. For each input that reads such a copy,
    this gives the original that it should read."""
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
    """The legacy exporter also folds a parameter once for each call, and links the copies by
    Identity.

    It names a module's second call `fc_1`. That is another module only if a tensor has that name
    too.
    """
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
