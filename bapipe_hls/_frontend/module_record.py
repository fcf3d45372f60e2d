"""What `from_torch` notes in a model's metadata, since ONNX has no place for it."""

from typing import Literal

import onnx
from pydantic import BaseModel, ValidationError

from bapipe_hls._errors import InputError
from bapipe_hls._graph.graph import Argument

_KEY = "bapipe_hls.module"


class ModuleRecord(BaseModel):
    version: Literal[1] = 1
    state: dict[str, str]  # for each key of the module's state_dict, its initializer
    frozen: list[str]  # the initializers that get no gradient
    arguments: list[Argument] = []
    warnings: list[str] = []


def write_record(proto: onnx.ModelProto, record: ModuleRecord) -> None:
    proto.metadata_props.add(key=_KEY, value=record.model_dump_json())


def read_record(proto: onnx.ModelProto) -> ModuleRecord | None:
    text = next((entry.value for entry in proto.metadata_props if entry.key == _KEY), None)
    try:
        record = None if text is None else ModuleRecord.model_validate_json(text)
    except ValidationError:
        raise InputError(
            f"Its metadata {_KEY!r} is damaged, or newer than version 1. Upgrade bapipe-hls, or "
            "export it again."
        ) from None
    # A tool that rewrites the graph may keep the metadata, which then no longer describes it.
    stored = {tensor.name for tensor in proto.graph.initializer}
    return record if record and stored.issuperset(record.state.values()) else None
