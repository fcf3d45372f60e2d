"""An ONNX file in memory."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from bapipe_hls._errors import InputError, about
from bapipe_hls._files import PathLike, read_bytes
from bapipe_hls._frontend.limits import MAX_FILE_BYTES, within_memory
from bapipe_hls._frontend.side_files import external_tensors, read_side_files
from bapipe_hls._frontend.source import Source, source_of
from bapipe_hls._frontend.structure import check_counts

_PIPEDREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*\w+ -- ")


@dataclass(frozen=True, eq=False)
class Model:
    """An ONNX model from `load` or `from_torch`. Pass it to `plan`."""

    path: Path | None  # None for one from `from_torch`
    _name: str
    _files: tuple[Path, ...] = field(repr=False)  # itself, and its side files
    _digest: str = field(repr=False)
    _proto: onnx.ModelProto = field(repr=False)
    _pipedream: str | None = field(default=None, repr=False)  # the text, if it is such a profile

    @cached_property
    def _source(self) -> Source:
        if self._pipedream is not None:
            raise InputError("It is a PipeDream profile, which has times and sizes but no tensors.")
        with within_memory():
            return source_of(self._proto)


def load(path: PathLike) -> Model:
    """Reads an ONNX file, and the side files that hold its weights; or PipeDream's `graph.txt`."""
    path = Path(path)
    with within_memory(path):
        return _model_in(read_bytes(path, "model", MAX_FILE_BYTES), path)


def _model_in(content: bytes, path: Path) -> Model:
    digest, files = hashlib.sha256(content), (path.absolute(),)
    if _PIPEDREAM_START.match(content):
        text = content.decode("utf-8-sig", errors="replace")
        return Model(path.absolute(), path.name, files, digest.hexdigest(), onnx.ModelProto(), text)
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    with about(path):
        check_counts(proto.graph)
    if not proto.graph.node or not _is_text(proto):
        raise InputError(f"{path} is not an ONNX model, or is damaged. Export it again.")
    external = external_tensors(proto.graph)
    with about(path):
        sides = read_side_files(external, path.absolute().parent)
    for tensor in external:
        digest.update(tensor.raw_data)
    return Model(path.absolute(), path.name, (*files, *sides), digest.hexdigest(), proto)


def _is_text(message: Message) -> bool:
    """Protobuf hands over a string that is not UTF-8 as bytes, and says nothing."""
    for described in message.DESCRIPTOR.fields:
        if described.type not in (described.TYPE_STRING, described.TYPE_MESSAGE):
            continue
        value = getattr(message, described.name)
        if isinstance(value, Message):
            items: Iterable[object] = [value] if message.HasField(described.name) else []
        else:
            items = [value] if isinstance(value, str | bytes) else value
        if not all(_is_text(x) if isinstance(x, Message) else isinstance(x, str) for x in items):
            return False
    return True
