"""Reads the tensors that a model keeps in other files."""

import math
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnx import external_data_helper

from bapipe_hls._errors import InputError
from bapipe_hls._frontend.limits import MAX_FOLDED_BYTES, excess
from bapipe_hls._frontend.structure import nested_nodes


def external_tensors(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    in_nodes = (x.t for node in nested_nodes(graph) for x in node.attribute if x.HasField("t"))
    return list(filter(external_data_helper.uses_external_data, (*graph.initializer, *in_nodes)))


def read_side_files(tensors: Sequence[onnx.TensorProto], folder: Path) -> set[Path]:
    """Nothing is read until every tensor's length has been checked. Returns the files."""
    sizes: dict[Path, int] = {}
    asked = 0
    for tensor in tensors:
        if fault := excess(tensor.dims):
            raise InputError(f"The tensor {tensor.name!r} {fault}.")
        with _explained(tensor):
            place = external_data_helper.ExternalDataInfo(tensor)
            status = (folder / place.location).stat()
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("It is not a regular file.")
            sizes[folder / place.location] = status.st_size
            asked += _length(tensor, place.length, status.st_size - (place.offset or 0))
    if (again := asked - sum(sizes.values())) > MAX_FOLDED_BYTES:
        raise InputError(
            f"Its tensors read {again:,} bytes of their side files again, and the limit is "
            f"{MAX_FOLDED_BYTES:,}. Export it again."
        )
    for tensor in tensors:
        with _explained(tensor):
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return set(sizes)


def _length(tensor: onnx.TensorProto, given: int | None, left: int) -> int:
    """A tensor that gives no length has the rest of its file."""
    most = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = given or left
    if length > most:
        raise ValueError(f"It gives {length:,} bytes to a tensor of {most:,}.")
    if length > left or left < 0:
        raise ValueError(f"It ends {length - left or -left:,} bytes too soon.")
    return length


@contextmanager
def _explained(tensor: onnx.TensorProto) -> Iterator[None]:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    try:
        yield
    except (OSError, KeyError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"It keeps {tensor.name!r} in the side file {location!r}, which cannot be read: "
            f"{error} Put the whole file in the model's folder."
        ) from None
