"""The plan file's keys. The plan's own times and resources are worked out again when it is read."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from bapipe_hls._cluster.cluster import Link
from bapipe_hls._cluster.tables import Mhz, Rate, Table
from bapipe_hls._fpga.shape import ADDER_KINDS
from bapipe_hls._planner.gpu_model.measured import MOST_RUNS, Measurement

VERSION = 5
MOST_WORKERS = 4096  # this version of the format allows 1,024 boards of four regions
_Width = Annotated[int, Field(gt=0, le=1 << 16)]  # far more than any chip holds


class ModelRecord(Table):
    path: str
    sha256: str


class StageRecord(Table):
    board: NonNegativeInt
    region: NonNegativeInt
    array_rows: _Width | None = None
    array_columns: _Width | None = None
    vector_lanes: _Width | None = None
    fabric_adders: Annotated[int, Field(ge=0, le=ADDER_KINDS)] = 0
    vector_folds: Annotated[int, Field(ge=1, le=2)] = 1
    function_lanes: _Width = 1
    paged: NonNegativeInt = 0
    gradient_values: PositiveInt | None = None
    recomputes: bool = False
    micro_batches: PositiveInt | None = None  # a replica's share
    layers: Annotated[list[str], Field(min_length=1)]
    later_layers: list[str] = Field(default_factory=list)  # its second run, if it holds two


class RunnerUpRecord(Table):
    name: str
    stages: int | None = None
    micro_batches: int | None = None
    step_seconds: float | None = None
    reason: str


class PlanRecord(Table):
    format: str
    version: int
    model: ModelRecord
    cluster: str
    # For each kind of built-in FPGA, by its name.
    clock_mhz: dict[str, Mhz] = Field(default_factory=dict, max_length=MOST_WORKERS)
    # Those that are unlike the built-in ones, other than in their clocks.
    devices: list[dict[str, Any]] = Field(default_factory=list, max_length=MOST_WORKERS)
    links: list[Link | None] = Field(default_factory=list, max_length=MOST_WORKERS)
    addresses: list[str | None] = Field(default_factory=list)
    commands: list[str | None] = Field(default_factory=list)
    what_if_rate: Rate | None = None
    batch: PositiveInt
    micro_batches: PositiveInt
    schedule: str
    precision: str
    optimizer: str
    loss: str
    batchnorm: str
    freeze: tuple[str, ...]
    unfreeze: tuple[str, ...] = ()
    input_shapes: dict[str, tuple[PositiveInt, ...]]
    lanes: Literal[4, 8, 16, 32] | None = None
    band_values: PositiveInt | None = None
    state_in_dram: bool = False
    window_values: PositiveInt | None = None
    splits: dict[str, tuple[PositiveInt, ...]] = Field(default_factory=dict)
    stages: Annotated[list[StageRecord], Field(min_length=1, max_length=MOST_WORKERS)]
    runners_up: list[RunnerUpRecord] = Field(default_factory=list, max_length=MOST_WORKERS)
    runners_up_of: str | None = None  # the `digest` of the plan that they lost to
    profile: list[Measurement] = Field(default_factory=list, max_length=MOST_RUNS)

    def digest(self, step_seconds: float) -> str:
        """It changes with any edit but to a path or an address, and with the cost model."""
        unseen = {"version", "model", "addresses", "commands", "runners_up", "runners_up_of"}
        text = self.model_dump_json(exclude=unseen, exclude_defaults=True)
        return hashlib.sha256(f"{text} {step_seconds:.6g}".encode()).hexdigest()[:16]
