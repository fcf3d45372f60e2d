"""`manifest.json`: all that a host must know to drive a project's kernels.

Offsets, strides and lengths count float32 values.
"""

import json
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, get_args, get_origin

FORMAT = "bapipe-manifest"
VERSION = 6


class ManifestError(ValueError):
    pass


@dataclass(frozen=True)
class TensorLayout:
    """Where a tensor lies in a message or in the state memory."""

    offset: int
    shape: list[int]
    strides: list[int]
    # For an input whose last axis goes as windows: their stride, dilation and padding before. The
    # last two axes of `shape` are then the windows and their taps.
    windows: list[int] = field(default_factory=list)
    bf16: bool = False  # two values to a float; `offset` still counts floats
    turned: bool = False  # the input's last two axes change places before it goes as windows


@dataclass(frozen=True)
class Rearrangement:
    kind: str  # "reshape", "transpose", "slice" or "pad"
    by: list[int]


@dataclass(frozen=True)
class ParameterCopy:
    """A parameter as one stage stores it. Its gradient lies likewise in the gradient messages."""

    name: str
    role: str
    shape: list[int]  # in the model; `steps` lead from there to the placement's shape
    steps: list[Rearrangement]
    placement: TensorLayout
    momentum: float  # the share of a running statistic that a micro-batch leaves, or else 1
    # If it is tied or replicated, the offset of its gradient or pending value in the `load_shared`
    # message, which is the stage's `store_shared` messages end to end. Otherwise -1.
    shared_offset: int = -1


@dataclass(frozen=True)
class Constant:
    placement: TensorLayout
    values: list[float]


@dataclass(frozen=True)
class KernelAction:
    """One row of the kernel's action table."""

    name: str
    micro_batch: int
    values_in: int
    values_out: int
    modelled_cycles: int
    run: int = 0  # of layers, for a pass or a `store_shared`
    position: int = 0  # of its micro-batch among the stage's own; it picks the stash and the inbox


@dataclass(frozen=True)
class ScheduledAction:
    kind: str
    micro_batch: int
    run: int = 0


@dataclass(frozen=True)
class RunManifest:
    """One of a stage's runs of layers."""

    number: int  # in the order of the forward pass
    layers: int  # how many of the stage's it has
    # If the stage skips micro-batches, its `forward` message has each of these to the power of the
    # number just skipped. The offset counts from the end of what the run before has sent.
    momenta: list[float] = field(default_factory=list)
    decay_offset: int = 0


@dataclass(frozen=True)
class Inbox:
    """Where one pass's message lies in its stage's DRAM, for the stage's first micro-batch."""

    action: str
    run: int
    offset: int
    values: int


@dataclass(frozen=True)
class Receiver:
    """Drains a stream link into its stage's DRAM."""

    name: str  # of its compute unit
    sender: int  # the stage at the link's other end
    side: str  # "previous" or "next": which of the kernel's two links that is
    pitch: int  # from one micro-batch's inboxes to the next's
    inboxes: list[Inbox]

    @property
    def kinds(self) -> int:
        """How many messages it takes for each micro-batch of a step."""
        return sum(inbox.action != "predict" for inbox in self.inboxes)


@dataclass(frozen=True)
class StageManifest:
    kernel: str
    digest: str  # of the kernel's sources
    device: str
    board: int
    region: int
    layers: list[str]
    dram_values: int  # the size of `buf_spill`, which only the kernels read and write
    beat_values: int
    receivers: list[Receiver]  # neighbours that have none talk through the host
    actions: list[KernelAction]
    schedule: list[ScheduledAction]
    parameters: list[ParameterCopy]
    constants: list[Constant]
    runs: list[RunManifest]
    micro_batches: list[int]  # those of a step that it takes
    fetch_ports: int = 1  # with 2, the kernel also has `buf_twin`

    def receiver_from(self, side: str) -> Receiver | None:
        return next((x for x in self.receivers if x.side == side), None)


@dataclass(frozen=True)
class Ports:
    """What the host adds to the messages of the first and last runs of layers, and takes from them.

    The offsets of what the loss needs count from the end of what the run before has sent.
    """

    training_inputs: dict[str, TensorLayout]
    targets: TensorLayout
    target_weights: TensorLayout
    prediction_inputs: dict[str, TensorLayout]
    prediction: TensorLayout
    smoothing: TensorLayout  # a weight for each class, where the targets are labels; or empty


UNREAD = TensorLayout(0, [0], [1])


@dataclass(frozen=True)
class BatchNormPort:
    """How the host keeps a short micro-batch's padding out of BatchNorm's statistics."""

    # In the first stage's `forward` message: one over the number of real samples, or 0 for padding.
    # It is empty where the kernels read none, as in micro-batches of one sample.
    shares: TensorLayout
    needs_pairs: bool  # a lone sample would give some BatchNorm one value a channel


@dataclass(frozen=True)
class Manifest:
    batch: int
    micro_batches: int
    schedule: str
    precision: str
    optimizer: str
    loss: str
    lanes: int
    ports: Ports
    stages: list[StageManifest]
    files: dict[str, str]  # the SHA-256 of every other file of the project
    batchnorm: BatchNormPort | None = None

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n"


def parse_manifest(text: str | bytes) -> Manifest:
    """Version 2 added `batchnorm`. Version 3 added `ports.smoothing`, and changed the messages of
    the loss and the update. Version 4 added runs of layers, and the exchange of shared copies.
    Version 5 added `fetch_ports`, and version 6 `turned`."""
    try:
        data = json.loads(text)
        if data["format"] != FORMAT or (version := data["version"]) not in range(1, VERSION + 1):
            raise ValueError(f"it is {data['format']!r}, version {data['version']!r}")
        if version < 6:
            _add_turned(data)
        if version < 3:
            data["ports"]["smoothing"] = asdict(UNREAD)
        if version < 4:
            _add_runs(data)
        for stage in data["stages"] if version < 5 else ():
            stage["fetch_ports"] = 1
        given = version == 2 or (version > 2 and data["batchnorm"] is not None)
        port = _restore(BatchNormPort, data["batchnorm"]) if given else None
        manifest: Manifest = _restore(Manifest, data, batchnorm=port)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ManifestError(f"Not a version 1 to {VERSION} bapipe-hls manifest: {error}") from None
    return manifest


def _add_turned(part: Any) -> None:
    """To every `TensorLayout` within it."""
    if isinstance(part, dict) and isinstance(part.get("bf16"), bool):
        part["turned"] = False
    elif isinstance(part, dict | list):
        for inner in part.values() if isinstance(part, dict) else part:
            _add_turned(inner)


def _add_runs(data: dict[str, Any]) -> None:
    """Before version 4, each stage held one run: the whole model, or its own part of a pipeline."""
    stages, is_pipeline = data["stages"], data["schedule"] != "dp"
    for index, stage in enumerate(stages):
        run = index if is_pipeline else 0
        stage["runs"] = [asdict(RunManifest(run, len(stage["layers"])))]
        passes = (x for x in stage["schedule"] if x["kind"] == "forward")
        stage["micro_batches"] = [x["micro_batch"] for x in passes]
        for action in stage["schedule"]:
            action["run"] = run
        for action in stage["actions"]:
            is_pass = action["name"] in ("forward", "recompute", "backward", "weights", "predict")
            action["run"] = run if is_pass else 0
            is_training = is_pass and action["name"] != "predict"
            action["position"] = action["micro_batch"] - is_training * stage["micro_batches"][0]
        for copy in stage["parameters"]:
            copy["shared_offset"] = -1
        for x in stage["receivers"]:
            x["side"] = "previous" if x["sender"] < index else "next"
            x["inboxes"] = [asdict(Inbox(k, run, x["offset"], n)) for k, n in x["values"].items()]
    if is_pipeline and len(stages) > 1:
        sent = max(x["values_out"] for x in stages[-2]["actions"] if x["name"] == "forward")
        for port in map(data["ports"].get, ("targets", "target_weights", "smoothing")):
            port["offset"] -= sent if port != asdict(UNREAD) else 0


def _restore(kind: Any, data: Any, **given: object) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        wanted = (x for x in fields(kind) if x.name not in given)
        return kind(**{x.name: _restore(x.type, data[x.name]) for x in wanted}, **given)
    if get_origin(kind) is list:
        return [_restore(get_args(kind)[0], item) for item in data]
    if get_origin(kind) is dict:
        return {key: _restore(get_args(kind)[1], item) for key, item in data.items()}
    if not isinstance(data, kind):
        raise TypeError(f"{data!r} is not {kind.__name__}")
    return data
