"""A model without its large tensors, by which a checkpoint recognises the model that it is for."""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from bapipe_hls._errors import InputError
from bapipe_hls._frontend.model import Model
from bapipe_hls._frontend.saving import tensors_of
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Floats, Role

_KEPT_VALUES = 256
_KEPT_CONSTANTS = 2**18  # a constant may be as long as the example batch, which is free to change
_CONSTANTS_BYTES = 2**24  # of all that are kept, since a checkpoint's header has a limit
_STACK_TRACE = "pkg.torch.onnx.stack_trace"  # long, and with the paths of the user's files
_DIGEST = "sha256"


def outline_of(model: Model, graph: Graph, changing: Collection[str]) -> bytes:
    """A tensor that is left out has its digest in its place, unless it is trained."""
    proto, source = onnx.ModelProto(), model._source
    proto.CopyFrom(model._proto)
    weights = {name for name, x in graph.parameters.items() if x.role is not Role.CONSTANT}
    turned = {x for x, original in source.repairs.transposes.items() if original in changing}
    fixed = source.read.difference(changing, turned)
    room = _CONSTANTS_BYTES
    for name, tensor in tensors_of(proto):
        size, is_constant = math.prod(tensor.dims), name in fixed and name not in weights
        if is_constant and size <= _KEPT_CONSTANTS and tensor.ByteSize() <= room:
            room -= tensor.ByteSize()
        elif size > _KEPT_VALUES:
            gap = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            gap.data_location = onnx.TensorProto.EXTERNAL
            if name in fixed:
                gap.external_data.add(key=_DIGEST, value=_tensor_digest(tensor))
            tensor.CopyFrom(gap)
    for node in proto.graph.node:
        node.ClearField("doc_string")
        for entry in [x for x in node.metadata_props if x.key == _STACK_TRACE]:
            node.metadata_props.remove(entry)
    content: bytes = proto.SerializeToString(deterministic=True)
    return content


def filled(outline: bytes, model: Model, values: Mapping[str, Floats]) -> Model:
    """The outline's model, with its large tensors from `model`; or, if only they have one of that
    name, from the trained `values`."""
    try:
        proto = onnx.ModelProto.FromString(outline)
    except DecodeError:
        raise InputError("its record of that model is damaged") from None
    by_name = dict(tensors_of(model._proto))
    gaps = [x for x in tensors_of(proto) if x[1].data_location == onnx.TensorProto.EXTERNAL]
    shapes = {tuple(gap.dims) for _, gap in gaps if gap.external_data}
    by_digest = {_tensor_digest(x): x for x in by_name.values() if tuple(x.dims) in shapes}
    for name, gap in gaps:
        found, own_name = by_name.get(name), gap.name
        if gap.external_data:
            if (found := by_digest.get(gap.external_data[0].value)) is None:
                raise InputError(f"its {name!r}, which is not trained, had other values")
        elif found is None and name in values:
            found = numpy_helper.from_array(values[name])
        if found is not None and found.dims == gap.dims:
            gap.CopyFrom(found)
            gap.name = own_name
    return replace(model, _proto=proto)


def _tensor_digest(tensor: onnx.TensorProto) -> str:
    try:
        content = numpy_helper.to_array(tensor).tobytes()
    except (ValueError, TypeError, KeyError):  # the importer refuses a damaged one that is read
        return ""
    return hashlib.sha256(f"{tensor.data_type} {list(tensor.dims)} ".encode() + content).hexdigest()
