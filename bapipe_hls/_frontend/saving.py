"""A model with new values: as its own ONNX graph, and by the names that its module had."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from bapipe_hls._frontend.model import Model
from bapipe_hls._frontend.values import Array
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Floats, Role

_COUNTER, _MEAN = "num_batches_tracked", "running_mean"


def with_values(model: Model, values: Mapping[str, Floats]) -> bytes:
    serialised: bytes = trained_proto(model, values).SerializeToString()
    return serialised


def trained_proto(model: Model, values: Mapping[str, Array]) -> onnx.ModelProto:
    """The user's own graph with `values` under the same tensor names."""
    proto, source = onnx.ModelProto(), model._source
    proto.CopyFrom(model._proto)
    graph, repairs = proto.graph, source.repairs
    for (node, index), name in repairs.uses.items():
        graph.node[node].input[index : index + 1] = [name]
    # What was merged with a tensor that has changed keeps its old value.
    arrays = {name: source.stored[name] for name in repairs.copies if name in source.stored}
    if source.exporter.merges_by_identity:
        merged = (
            node for node in graph.node if node.op_type == "Identity" and node.input and node.output
        )
        arrays |= {
            x.output[0]: source.stored[x.input[0]]
            for x in merged
            if x.input[0] in source.stored and x.input[0] in values
        }
    arrays = repairs.zeros | arrays | dict(values)
    for name, original in repairs.transposes.items():
        arrays[name] = values.get(original, source.stored[original]).T
    _store(
        proto, {name: numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()}
    )
    return proto


def _store(proto: onnx.ModelProto, tensors: dict[str, onnx.TensorProto]) -> None:
    graph = proto.graph
    for tensor in graph.initializer:
        if tensor.name in tensors:
            tensor.CopyFrom(tensors.pop(tensor.name))
    # What is left is new, or came out of a node (Constant, ConstantOfShape or Identity).
    for position in reversed(range(len(graph.node))):
        if any(name in tensors for name in graph.node[position].output):
            del graph.node[position]
    for name, tensor in tensors.items():
        graph.initializer.append(tensor)
        if proto.ir_version < onnx.IR_VERSION_2019_1_22:  # every initializer had to be an input
            graph.input.append(
                onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            )


def with_counters(
    model: Model, graph: Graph, values: Mapping[str, Floats], micro_batches: int
) -> dict[str, Array]:
    """Adds the `num_batches_tracked` that the file keeps beside running statistics among `values`.
    Each call of a BatchNorm counts once in each of the `micro_batches`."""
    tensors = {tensor.name: tensor for tensor in model._proto.graph.initializer}
    record, counted = model._source.exporter.record, dict[str, Array](values)
    names = record.state if record else {name: name for name in tensors}
    for key, name in names.items():
        mean = names.get(key.removesuffix(_COUNTER) + _MEAN, "")
        if key.endswith(_COUNTER) and mean in values:
            before, calls = numpy_helper.to_array(tensors[name]), graph.call_counts.get(mean, 0)
            counted[name] = np.asarray(before + calls * micro_batches, before.dtype)
    return counted


def state_of(
    model: Model, graph: Graph, values: Mapping[str, Floats], micro_batches: int
) -> dict[str, Array]:
    """`values` are those that changed, and BatchNorm has tracked `micro_batches` meanwhile."""
    stored = {n: p.value for n, p in graph.parameters.items() if p.role is not Role.CONSTANT}
    record = model._source.exporter.record
    if record is None:
        return {name: np.array(values.get(name, value)) for name, value in stored.items()}
    tensors = {tensor.name: tensor for tensor in model._proto.graph.initializer}
    changed = with_counters(model, graph, values, micro_batches)
    return {
        key: np.array(changed[name] if name in changed else numpy_helper.to_array(tensors[name]))
        for key, name in record.state.items()
    }
