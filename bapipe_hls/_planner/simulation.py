"""What a plan would achieve. Every figure here is modelled."""

from dataclasses import dataclass

from bapipe_hls._fpga.layout import Layout
from bapipe_hls._planner.arrangement import Arrangement
from bapipe_hls._planner.design import Design
from bapipe_hls._planner.plan import Plan, checked_plan
from bapipe_hls._planner.profiled import ProfiledDesign


@dataclass(frozen=True)
class StageSummary:
    """The figures from `dram_bytes` on are None unless the stage is on an FPGA."""

    device: str
    layers: tuple[str, ...]
    micro_batches: int
    in_flight: int
    recomputes: bool
    forward_seconds: float  # for one micro-batch
    backward_seconds: float  # with the weights' gradients, and any recomputation
    peak_memory_bytes: int
    dram_bytes: int | None = None  # large activations and state, and messages from stream links
    dsp: int | None = None
    bram18: int | None = None
    uram: int | None = None
    lut: int | None = None
    clock_mhz: int | None = None
    cycles_per_step: int | None = None
    weights_on_chip: float | None = None
    array_rows: int | None = None
    array_columns: int | None = None
    vector_lanes: int | None = None


@dataclass(frozen=True)
class Simulation:
    """Modelled figures for one training step."""

    schedule: str
    micro_batches: int
    step_seconds: float
    samples_per_second: float
    bottleneck_seconds: float  # the busiest stage or link, for one micro-batch
    bottleneck: str
    bubble: float  # the share of a step for which the average stage waits
    basis: str  # where the layers' times come from
    stages: tuple[StageSummary, ...]


def simulate(plan: Plan) -> Simulation:
    """Times one step of `plan`."""
    chosen = checked_plan(plan)._arrangement
    basis = "the cycle model"
    if isinstance(chosen, ProfiledDesign):
        assumed = ", assuming that a split layer's time is in proportion to its channels"
        basis = chosen.profile.basis + assumed * bool(chosen.splits)
    return Simulation(
        chosen.schedule,
        chosen.micro_batches,
        chosen.step_seconds,
        plan.batch / chosen.step_seconds,
        *chosen.bottleneck,
        chosen.bubble,
        basis,
        tuple(_summary(chosen, index) for index in range(len(chosen.stages))),
    )


def _summary(chosen: Arrangement, index: int) -> StageSummary:
    stage, times = chosen.stages[index], chosen.times[index]
    count = chosen.share_of(index)
    common = (
        stage.site.device.name,
        tuple(chosen.names_of(stage)),
        count,
        chosen.in_flight[index],
        stage.recomputes,
        times.forward,
        times.busy - times.forward,
    )
    if isinstance(chosen, ProfiledDesign):
        return StageSummary(*common, chosen.memory_bytes(index))
    assert isinstance(chosen, Design)
    kernel = chosen.kernels[index]
    return StageSummary(
        *common,
        peak_memory_bytes=sum(memory.used_bytes for memory in kernel.memories),
        dram_bytes=4 * kernel.program.layout.dram_size,
        **kernel.resources._asdict(),
        clock_mhz=stage.site.board.clock.mhz,
        cycles_per_step=kernel.program.step_cycles(count),
        weights_on_chip=_on_chip_share(kernel.program.layout),
        array_rows=stage.shape.rows,
        array_columns=stage.shape.columns,
        vector_lanes=stage.shape.vector_lanes,
    )


def _on_chip_share(layout: Layout) -> float:
    total = sum(buffer.size for buffer in layout.state.members)
    return 1 - sum(buffer.size for buffer in layout.pager.paged) / max(total, 1)
