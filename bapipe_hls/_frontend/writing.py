"""Writes an ONNX model, with a side file if it is too large for one."""

import glob
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import onnx

from bapipe_hls._files import explained, is_special, replacing

# Protobuf holds 2 GiB in a message, and the nodes need some of that.
SINGLE_FILE_BYTES = 2**31 - 2**26
_SMALL_BYTES = 1024  # such a tensor may set a shape, which ONNX's tools look for in the model
_TAG_DIGITS = 12


def tensors_of(proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The initializers and the nodes' own tensors, each with the name that the graph reads."""
    yield from ((tensor.name, tensor) for tensor in proto.graph.initializer)
    for node in proto.graph.node:
        name = "".join(node.output[:1])
        yield from ((name, x.t) for x in node.attribute if x.HasField("t"))


def digest_of(proto: onnx.ModelProto) -> str:
    """Of a model of any size. If it fits one file, this is that file's SHA-256."""
    if _fits(proto):
        return hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest()
    return _digest(*_split(proto))


def write_model(
    path: Path, proto: onnx.ModelProto, like: Path | None = None, inputs: Iterable[Path] = ()
) -> str:
    """Returns the digest that `load` will find. A new file gets the permissions of `like`.

    A side file is named after its content. So the old model stays whole until the new one is, and
    no other model's side file is ever replaced. The old one is removed, unless it is in `inputs`.
    """
    with explained(f"write {path}"):
        stale = _own_side_files(path) - {x.resolve() for x in inputs}
        if _fits(proto):
            content, parts = proto.SerializeToString(deterministic=True), list[bytes]()
        else:
            graph, parts = _split(proto)
            side = _write_side_file(path, graph, parts, like)
            content, stale = graph.SerializeToString(deterministic=True), stale - {side}
        with replacing(path, like) as file:
            file.write(content)
    for side in stale:
        with suppress(OSError):
            side.unlink()
    return _sha256([content, *parts])


def _fits(proto: onnx.ModelProto) -> bool:
    return sum(len(x.raw_data) or x.ByteSize() for _, x in tensors_of(proto)) <= SINGLE_FILE_BYTES


def _split(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, list[bytes]]:
    """A copy without its large tensors' bytes, and those in the order of the side file."""
    graph, offset = onnx.ModelProto(), 0
    graph.CopyFrom(proto)
    parts = []
    for _, tensor in tensors_of(graph):
        if len(content := tensor.raw_data) >= _SMALL_BYTES:
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="offset", value=str(offset))
            tensor.external_data.add(key="length", value=str(len(content)))
            parts.append(content)
            offset += len(content)
    return graph, parts


def _digest(graph: onnx.ModelProto, parts: Sequence[bytes]) -> str:
    return _sha256([graph.SerializeToString(deterministic=True), *parts])


def _sha256(parts: Sequence[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _write_side_file(
    path: Path, graph: onnx.ModelProto, parts: Sequence[bytes], like: Path | None
) -> Path:
    """Also names it in `graph`."""
    if is_special(path):
        raise OSError("a model of this size needs a side file. Give a file name, not a pipe")
    target = path.resolve()
    side = target.with_name(f"{target.name}.{_digest(graph, parts)[:_TAG_DIGITS]}.data")
    with replacing(side, target if target.exists() else like) as file:
        file.writelines(parts)
    for _, tensor in tensors_of(graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.external_data.add(key="location", value=side.name)
    return side


def _own_side_files(path: Path) -> set[Path]:
    """Those that were written here for the model that is about to be replaced."""
    target = path.resolve()
    found = set(target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * _TAG_DIGITS}.data"))
    content = target.read_bytes() if found and target.is_file() else b""
    return {side for side in found if side.name.encode() in content}
