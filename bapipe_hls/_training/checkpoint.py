"""The checkpoint file. It holds nothing of the cut, the cluster or the backend."""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from bapipe_hls._errors import InputError, RunError, about
from bapipe_hls._executor.backend import Tensors
from bapipe_hls._files import is_special, remove_partials, replacing
from bapipe_hls._graph.graph import Graph
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_hls._text import listed

_NAME, _FORMAT, _VERSIONS = "checkpoint.safetensors", "bapipe-checkpoint", ("1", "2")
_HEADER_BYTES, _MODEL_BYTES, _MOST_TENSORS = 2**26, 2**27, 200_000
_VALUES, _FROZEN = "value", "frozen"
_DAMAGE = SafetensorError, zlib.error, OSError, ValueError, KeyError, TypeError, AttributeError


class CheckpointWriteError(RunError):
    """The run itself is sound."""


class Position(NamedTuple):
    """Of the next sample in a data set, and what the order of its samples rests on."""

    epoch: int
    sample: int
    samples: int
    shuffle: bool
    seed: int


class Counts(NamedTuple):
    steps: int = 0
    micro_batches: int = 0  # which BatchNorm has tracked
    loss: float | None = None  # of the last step


class Origin(NamedTuple):
    """What was trained, and how."""

    model: bytes  # its outline
    input_shapes: Mapping[str, Sequence[int]]
    criterion: str  # the plan's loss
    lr: float
    weight_decay: float
    seed: int


@dataclass(frozen=True)
class Checkpoint:
    optimizer: str
    values: Tensors  # trained weights and running statistics
    moments: Sequence[Tensors]
    counts: Counts
    position: Position | None
    origin: Origin | None = None  # version 1 has none
    data: str | None = None  # the digest of the data set that `position` is in
    # Tensors that an earlier release trained and this one does not. They replace the model's own.
    frozen: Tensors = field(default_factory=dict)

    @property
    def tensors(self) -> Tensors:
        groups = zip(_groups(self.optimizer), (self.values, *self.moments), strict=True)
        return {
            f"{group}/{name}": np.require(tensor, "<f4", "C")
            for group, tensors in (*groups, (_FROZEN, self.frozen))
            for name, tensor in tensors.items()
        }

    @property
    def record(self) -> dict[str, str]:
        position = self.position and self.position._asdict()
        fields = {**self.counts._asdict(), "position": position}
        record = {"format": _FORMAT, "version": "1", "optimizer": self.optimizer}
        if self.origin:
            fields |= self.origin._asdict() | {"data": self.data}
            model = base64.b64encode(zlib.compress(fields.pop("model"), 1)).decode()
            record |= {"version": "2", "model": model}
        return record | {key: json.dumps(value) for key, value in fields.items()}

    @property
    def digest(self) -> str:
        return _digest(self.record, self.tensors)

    @property
    def seed(self) -> int | None:
        holder = self.origin or self.position
        return holder.seed if holder else None


def _digest(record: Mapping[str, str], tensors: Tensors) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.shape]).encode() + tensor.tobytes())
    return digest.hexdigest()


def non_finite(*groups: Tensors) -> list[str]:
    names = (name for group in groups for name, x in group.items() if not np.isfinite(x).all())
    return list(dict.fromkeys(names))


def _groups(optimizer: str) -> tuple[str, ...]:
    return (_VALUES, *OPTIMIZERS[optimizer].moments)


def checkpoint_file(folder: Path) -> Path:
    return folder / _NAME


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """The caller holds the folder's lock."""
    record, tensors = checkpoint.record, checkpoint.tensors
    content = save(dict(tensors), record | {"sha256": _digest(record, tensors)})
    with writing_checkpoint(folder, checkpoint):
        remove_partials(checkpoint_file(folder))
        with replacing(checkpoint_file(folder)) as file:
            file.write(content)


@contextmanager
def writing_checkpoint(folder: Path, checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointWriteError(
            f"Cannot write the checkpoint of step {checkpoint.counts.steps} in {folder}: "
            f"{error.strerror or error}. Any earlier one there is whole. Make room or mend the "
            "folder, and resume."
        ) from None


def read_checkpoint(folder: Path, graph: Graph | None = None) -> Checkpoint:
    """One that is too large to be for `graph` is refused unread."""
    with about(checkpoint_file(folder)):
        try:
            _check_size(checkpoint_file(folder), graph)
            with safe_open(checkpoint_file(folder), "numpy") as file:
                record = file.metadata() or {}
                _check_version(record)
                names = file.keys()
                tensors = {name: file.get_tensor(name) for name in names}
            checkpoint = _parsed(record, tensors)
            if record.pop("sha256") != _digest(record, tensors):
                raise ValueError("its checksum is wrong")
            if spoiled := non_finite(checkpoint.values, checkpoint.frozen, *checkpoint.moments):
                raise ValueError(f"it has infinity or NaN in {listed(spoiled)}")
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"It cannot be read as a checkpoint ({error}). Put a whole copy back, or start "
                "again in another folder."
            ) from None
    return checkpoint


def _check_size(path: Path, graph: Graph | None) -> None:
    if is_special(path):
        raise ValueError("it is a pipe or a device")
    with path.open("rb") as file:
        if (size := int.from_bytes(file.read(8), "little")) > _HEADER_BYTES:
            raise ValueError(f"its header claims {size:,} bytes; the limit is {_HEADER_BYTES:,}")
        if file.read(size).count(b'"data_offsets"') > _MOST_TENSORS:
            raise ValueError(f"it passes the limit of {_MOST_TENSORS:,} tensors")
    if graph:
        # Version 1 may hold a copy of a tied tensor for each layer that reads it.
        values = sum(x.value.nbytes * max(len(x.users), 1) for x in graph.parameters.values())
        copies = max(len(_groups(name)) for name in OPTIMIZERS)
        if (size := path.stat().st_size) > _HEADER_BYTES + copies * values:
            raise InputError(
                f"It has {size:,} bytes, so it is for a larger model than this one. "
                "Resume with the model that it was made with, or start again in another folder."
            )


def _check_version(record: Mapping[str, str]) -> None:
    if record.get("format") != _FORMAT:
        raise ValueError(f"it lacks the format {_FORMAT!r}")
    if record.get("version") not in _VERSIONS:
        raise InputError(
            f"It has format version {record.get('version')!r}, and this bapipe-hls reads up to "
            f"version {_VERSIONS[-1]}. Upgrade bapipe-hls."
        )


def _parsed(record: Mapping[str, str], tensors: Tensors) -> Checkpoint:
    groups: dict[str, dict[str, np.ndarray]] = {
        x: {} for x in (_FROZEN, *_groups(record["optimizer"]))
    }
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    frozen, values, *moments = groups.values()
    counts = Counts(*(json.loads(record[key]) for key in Counts._fields))
    position = json.loads(record["position"])
    state = record["optimizer"], values, moments, counts, position and Position(**position)
    if record["version"] == "1":
        return Checkpoint(*state)
    inflater = zlib.decompressobj()
    model = inflater.decompress(base64.b64decode(record["model"]), _MODEL_BYTES)
    if not inflater.eof:
        raise ValueError(f"its model is cut short, or passes the limit of {_MODEL_BYTES:,} bytes")
    origin = Origin(model, *(json.loads(record[key]) for key in Origin._fields[1:]))
    return Checkpoint(*state, origin, json.loads(record["data"]), frozen)
