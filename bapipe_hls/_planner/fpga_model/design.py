"""An execution plan on FPGAs. It compiles each stage's kernel, so its costs are exact."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from bapipe_hls._cluster.cluster import Worker
from bapipe_hls._cluster.units import format_size
from bapipe_hls._errors import InputError
from bapipe_hls._fpga.compile import compile_network, compile_program, compile_stage
from bapipe_hls._fpga.depths import fastest_mhz
from bapipe_hls._fpga.isa import Place
from bapipe_hls._fpga.kernel import Kernel, place
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.sharing import shared_copies
from bapipe_hls._fpga.stage import EACH_MICRO_BATCH, EACH_STEP, PassSchedule, Run, kind_of
from bapipe_hls._fpga.tasks import Task
from bapipe_hls._fpga.units.engine import instruction_cycles
from bapipe_hls._fpga.units.memories import BANDS, capacity_bytes, table_blocks
from bapipe_hls._fpga.units.movers import FULL_PACE, Paces, paced
from bapipe_hls._graph.graph import Graph
from bapipe_hls._ir.views import Buffer, Home
from bapipe_hls._planner.execution import (
    ExecutionPlan,
    ResourceUse,
    Splits,
    Stage,
    StageCost,
    moved_to,
)
from bapipe_hls._planner.fpga_model.ports import (
    addressable_bytes,
    beside_the_kernel,
    buffer_bytes,
    dram_pace,
    largest_buffer_bytes,
    link_pace,
)
from bapipe_hls._planner.routes import (
    handing_back,
    stream_edges,
    takes_sums_ahead,
    with_launches,
    with_store,
)
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._resources import Resources
from bapipe_hls._schedules.actions import Action
from bapipe_hls._schedules.registry import DATA_PARALLEL
from bapipe_hls._schedules.simulator import StageTimes

_WORTH_FITTING = 1.08  # times its cycles. A kernel that would lose more had better be cut again.


class NetworkOptions(NamedTuple):
    """The planner's choices that hold for all the stages of a design."""

    lanes: int  # the values in a word
    band_values: int | None  # the size of a band, if large activations lie in DRAM
    state_in_dram: bool  # whether large weights' gradients and optimizer state lie there too
    window_values: int | None = None  # a larger weight is paged in parts

    @staticmethod
    def of(network: Network) -> "NetworkOptions":
        tier = network.tier
        return NetworkOptions(network.lanes, tier.band_values, tier.holds_state, tier.window_values)

    def compiled(
        self, graph: Graph, recipe: Recipe, samples: int, may_tile: bool = True
    ) -> Network:
        return compile_network(graph, recipe, samples, *self, may_tile)


def message_bytes(network: Network, buffers: Sequence[Buffer]) -> int:
    return 4 * sum(map(network.tier.floats, buffers))


def task_cycles(program: Program, calls: Mapping[str, int]) -> Iterator[tuple[Task, int, int]]:
    """Each task, how often it runs, and its cycles in all. `calls` counts each kind of routine."""
    for name in program.layout.routines_of(calls):
        for block in program.layout.blocks[name]:
            for phase, task in ((x, task) for x in block.phases for task in x.tasks):
                turns = calls[kind_of(name)] * block.steps * math.prod(phase.counts)
                each = instruction_cycles(program.instructions[task], program.shape, program.depths)
                yield task, turns, turns * each


@dataclass(frozen=True, eq=False)
class FpgaDesign(ExecutionPlan):
    """The stages of one compiled network, and the kernel of each."""

    network: Network
    # Kernels that are already compiled. The search shares them, as its attempts differ little.
    known: dict[object, Kernel] = field(default_factory=dict, repr=False)

    @property
    def recipe(self) -> Recipe:
        return self.network.recipe

    @property
    def samples(self) -> int:
        return self.network.samples

    @cached_property
    def layer_names(self) -> Sequence[str]:
        return [layer.name for layer in self.network.graph.layers]

    @property
    def splits(self) -> Splits:
        return self.network.graph.splits

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [self.kernel_for(index, stage) for index, stage in enumerate(self.stages)]

    @property
    def programs(self) -> list[Program]:
        return [kernel.program for kernel in self.kernels]

    @property
    def basis(self) -> str:
        return "the cycle model"

    def memory_bytes(self, index: int) -> int:
        return sum(memory.used_bytes for memory in self.kernels[index].memories)

    @cached_property
    def stream_peers(self) -> list[list[int | None]]:
        """For each stage, the stages that its links `to_previous` and `to_next` lead to, if any."""
        peers: list[list[int | None]] = [[None, None] for _ in self.stages]
        workers, runs_of = [stage.worker for stage in self.stages], self.placement.runs_of
        for stage, peer in stream_edges(self.cluster, self.placement, workers):
            peers[stage][runs_of(peer)[0] > runs_of(stage)[0]] = peer
        return peers

    def _stream_ends(self, index: int) -> list[Worker | None]:
        return [None if x is None else self.stages[x].worker for x in self.stream_peers[index]]

    def _runs(self, index: int, stage: Stage) -> tuple[Run, ...]:
        """The stage's runs of layers, as the compiler takes them."""
        before, after = self.stream_peers[index]
        ways = {before: Place.PREVIOUS_STAGE, after: Place.NEXT_STAGE, index: Place.INBOX}
        taken = self.placement.micro_batches_of(index)
        skips = self.network.trains_batchnorm and taken[-1] - taken[0] >= len(taken)

        def way(run: int, step: int) -> Place:
            peers = self.placement.peers(index, run, step)
            return ways.get(peers[0], Place.HOST) if len(peers) == 1 else Place.HOST

        def described(layers: range, run: int) -> Run:
            share, in_flight = len(taken) % self.micro_batches, self.slots[index][run]
            passes = PassSchedule(in_flight, stage.recomputes, self.splits_backward, share)
            return Run(layers, passes, way(run, -1), way(run, 1), run, skips)

        return tuple(map(described, stage.runs, self.placement.runs_of(index)))

    @cached_property
    def _shared(self) -> list[frozenset[Buffer]]:
        """For each stage, its copies of parameters that are tied or replicated."""
        return self._shared_among([x.runs for x in self.stages])

    def _shared_among(self, stages: Sequence[Sequence[range]]) -> list[frozenset[Buffer]]:
        changing = self.network.changing
        held = [{b for run in runs for i in run for b in changing[i]} for runs in stages]
        return shared_copies(held, self.network.tied)

    @cached_property
    def _bytes_ahead(self) -> list[list[int]]:
        """For each run of each stage, the sums that the host uploads during the step. Those of a
        stage that holds a tie wait for its end."""
        distinct = list(dict.fromkeys(x.runs for x in self.stages))
        ties, found = dict(zip(distinct, self._shared_among(distinct), strict=True)), []
        for stage, program in zip(self.stages, self.programs, strict=True):
            is_tied = any(b.home is Home.TRAINED for b in ties[stage.runs])
            each = 4 * (takes_sums_ahead(stage.worker) and not is_tied)
            parts = program.layout.state.shared_parts
            found.append([each * sum(b.size for b in x if b.home is Home.GRADIENT) for x in parts])
        return found

    def receivers_at(self, worker: Worker) -> tuple[int, ...]:
        """For each stream receiver that lies in the worker's region, the region that it serves."""
        return tuple(
            other.region
            for index, other in enumerate(stage.worker for stage in self.stages)
            if other.position == worker.position
            and worker.board.receivers_region(other.region) == worker.region
            for _ in filter(None, self._stream_ends(index))
        )

    def relays_at(self, worker: Worker) -> int:
        """How many streams only pass through the worker's region. v++ links a relay for each."""
        board, count = worker.board, 0
        if board.flow != "vitis" or not board.platform:
            return 0
        cable = board.qsfp.region if board.qsfp else worker.region
        for index, sender in enumerate(stage.worker for stage in self.stages):
            for peer in filter(None, self._stream_ends(index)):
                first = sender.region if sender.position == worker.position else cable
                is_here = peer.position == worker.position
                last = board.receivers_region(peer.region) if is_here else cable
                count += min(first, last) < worker.region < max(first, last)
        return count

    def _paces(self, index: int, stage: Stage) -> Paces:
        back, onward = (
            link_pace(self.cluster, stage.worker, x, stage.shape.beat_lanes) if x else FULL_PACE
            for x in self._stream_ends(index)
        )
        return Paces(dram_pace(stage.worker, stage.shape.beat_lanes), onward, back)

    def kernel_for(self, index: int, stage: Stage) -> Kernel:
        """The kernel that `stage` would have, if it took the place of stage `index`."""
        worker, runs, shared = stage.worker, self._runs(index, stage), self._shared[index]
        paces, sends = self._paces(index, stage), any(self._stream_ends(index))
        beside = beside_the_kernel(worker, sends, self.receivers_at(worker), self.relays_at(worker))
        paged, window = stage.paged, stage.gradient_values
        key = runs, shared, paged, window, stage.shape, paces, worker.budget, beside

        def compiled(band_limit: float) -> Kernel:
            layout = compile_stage(self.network, runs, paged, shared, band_limit, window)
            return place(compile_program(layout, stage.shape, paces), worker.budget, beside)

        if key not in self.known:
            kernel = compiled(math.inf)
            leaner = map(compiled, _band_limits(kernel, worker.budget))
            fitting = (x for x in leaner if not x.resources.excesses(worker.budget))
            most = _WORTH_FITTING * kernel.program.step_cycles(1)
            found = next(fitting, kernel)
            self.known[key] = found if found.program.step_cycles(1) <= most else kernel
        return self.known[key]

    def at_clocks(self, clocks_mhz: Mapping[int, float]) -> "FpgaDesign":
        """The same bitstreams, timed as if they ran at other clocks. It is only for its times.

        `clocks_mhz` has exact rates, by the boards' positions. Other boards keep their own.
        """
        planned = {x.position: x.board.clock.mhz for x in self.cluster.workers}
        cluster = self.cluster.running_at(list({**planned, **clocks_mhz}.values()))
        stages = moved_to(cluster, self).stages
        return _Reclocked(cluster, self.schedule, stages, self.network, built=self)

    def layer_seconds(self, index: int) -> dict[str, float]:
        stage = self.stages[index]
        seconds = dict.fromkeys(self.names_of(stage), 0.0)
        for task, _, cycles in task_cycles(
            self.kernels[index].program, dict.fromkeys(EACH_MICRO_BATCH, 1)
        ):
            if task.owner in seconds:
                seconds[task.owner] += cycles / stage.worker.hertz
        return seconds

    def uses(self, index: int) -> list[ResourceUse]:
        kernel, budget = self.kernels[index], self.stages[index].worker.budget
        names = map(str.upper, budget._fields)
        return [*map(ResourceUse, names, kernel.resources, budget), self._dram(index)]

    @cached_property
    def _buffers(self) -> list[list[int]]:
        return list(map(buffer_bytes, self.programs))

    def _others_in_bank(self, index: int) -> int:
        """The bytes that other stages take of a stage's bank."""
        worker = self.stages[index].worker
        sharers = (
            i for i, x in enumerate(self.stages) if i != index and worker.shares_bank(x.worker)
        )
        return sum(sum(self._buffers[i]) for i in sharers)

    def _dram(self, index: int) -> ResourceUse:
        """All that is allocated in a stage's bank, or in its board's contiguous pool."""
        worker, used = self.stages[index].worker, sum(self._buffers[index])
        allowed = worker.board.allocatable_bytes(worker.region)
        return ResourceUse("DRAM", used + self._others_in_bank(index), allowed, in_bytes=True)

    def chip_excesses(self, index: int) -> list[str]:
        return self.kernels[index].resources.excesses(self.stages[index].worker.budget)

    def excesses(self, index: int) -> list[str]:
        return self.chip_excesses(index) + self.board_excesses(index)

    def kernel_excesses(self, index: int) -> list[str]:
        limit = addressable_bytes(self.stages[index].shape.beat_lanes)
        return self.chip_excesses(index) + self._oversized(index, limit)

    def board_excesses(self, index: int) -> list[str]:
        """What the host could not allocate on a real board, however that was booted."""
        stage, others = self.stages[index], self._others_in_bank(index)
        used, room = sum(self._buffers[index]), stage.worker.bank_bytes
        if used + others <= room:
            return self._oversized(
                index, largest_buffer_bytes(stage.worker, stage.shape.beat_lanes)
            )
        holder = "board" if stage.worker.board.has_pool else "bank"
        shared = f", and other stages take {format_size(others)} of that" * bool(others)
        return [f"{format_size(used)} of DRAM where its {holder} has {format_size(room)}{shared}"]

    def _oversized(self, index: int, limit: int) -> list[str]:
        size = max(self._buffers[index])
        text = f"a buffer of {format_size(size)} in DRAM where one may have {format_size(limit)}"
        return [text] * (size > limit)

    def clock_warnings(self) -> Iterator[str]:
        for stage in self.stages:
            board, clock = stage.worker.board, stage.shape.clock
            if clock.mhz > (fastest := fastest_mhz(clock.family)):
                yield (
                    f"The rate assumes II=1 at {clock.mhz:g} MHz on the {board.name}, but by the "
                    f"delays of Vitis the engine is known to keep that only up to {fastest:g} MHz. "
                    "Run `bapipe verify --static`, or plan with a slower --clock."
                )

    def check_allocatable(self) -> None:
        """Refuses a design whose buffers no real board could allocate, as a stored one's may be."""
        for index in range(len(self.stages)):
            if excesses := self.board_excesses(index):
                raise InputError(
                    f"This plan cannot run on real boards: {self.describe_stage(index)} needs "
                    f"{' and '.join(excesses)}. Plan again. Until then it runs only in emulation."
                )

    def memory_use(self, index: int) -> str:
        if self.board_excesses(index):
            layout = self.programs[index].layout
            tier, inboxes = (
                4 * layout.dram_size,
                4 * layout.inboxes * layout.inbox_size,
            )
            return (
                f"{format_size(4 * layout.state.dram_size)} of weights, gradients and optimizer "
                f"state, {format_size(4 * layout.dram.size)} of activations, "
                f"{format_size(inboxes)} for a batch's messages from stream links, and "
                f"{format_size(sum(self._buffers[index]) - tier)} of the host's buffers"
            )
        used = {memory.name: memory.used_bytes for memory in self.kernels[index].memories}
        tables = capacity_bytes(Resources(0, 0, int(table_blocks(self.programs[index].tables)), 0))
        activations = used["tensors"] + used["fetched"] + used["spilled"]
        return (
            f"{format_size(used['state'] + used['weights'])} of weights, gradients and optimizer "
            f"state, {format_size(activations)} of activations and {format_size(tables)} of "
            "instruction tables, in whole blocks out of "
            f"{format_size(capacity_bytes(self.stages[index].worker.budget))}"
        )

    def costs(self, index: int) -> Sequence[StageCost]:
        program, worker = self.programs[index], self.stages[index].worker
        first, *later = (self._run_cost(index, run) for run in program.layout.runs)
        clear, report, update = (program.cycles[name] / worker.hertz for name in EACH_STEP)
        receivers = sum(program.layout.streams) * worker.board.host.launch_seconds
        exchange = self._exchange_seconds if program.layout.state.shared else 0.0
        is_all_reduce = self.schedule_name == DATA_PARALLEL
        times = first.times._replace(
            clear=clear + receivers,
            report=report,
            update=update,
            all_reduce=exchange * is_all_reduce,
            exchange=exchange * (not is_all_reduce),
        )
        return [
            x._replace(times=with_launches(x.times, worker, not number, self.splits_backward))
            for number, x in enumerate([first._replace(times=times), *later])
        ]

    def _run_cost(self, index: int, run: Run) -> StageCost:
        program, worker = self.programs[index], self.stages[index].worker
        cost, layout = _passes_cost(program, run, worker), program.layout
        if (name := layout.routine_for("store_shared", run.number)) not in layout.routines:
            return cost
        size, seconds = 4 * layout.messages[name].to_host, program.cycles[name] / worker.hertz
        ahead = self._bytes_ahead[index][layout.runs.index(run)]
        times = with_store(cost.times, self.cluster, worker, size, seconds, ahead)
        return cost._replace(times=times)

    @cached_property
    def _exchange_seconds(self) -> float:
        """When all stages have reported, those that share anything get the rest of their sums."""
        sizes, loading = [], 0.0
        for stage, program, ahead in zip(
            self.stages, self.programs, self._bytes_ahead, strict=True
        ):
            if program.layout.state.shared:
                whole = 4 * program.layout.messages["load_shared"].from_host.size
                sizes.append((stage.worker, whole - sum(ahead)))
                loading = max(loading, program.cycles["load_shared"] / stage.worker.hertz)
        return handing_back(self.cluster, sizes) + loading


@dataclass(frozen=True, eq=False, kw_only=True)
class _Reclocked(FpgaDesign):
    """Nothing is compiled again. But DRAM and cables keep their speed, and so change their pace."""

    built: FpgaDesign

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [
            replace(kernel, program=replace(kernel.program, paces=self._paces(index, stage)))
            for index, (kernel, stage) in enumerate(
                zip(self.built.kernels, self.stages, strict=True)
            )
        ]

    @cached_property
    def action_lists(self) -> list[Sequence[Action]]:
        return self.built.action_lists


def _band_limits(kernel: Kernel, budget: Resources) -> Iterator[int]:
    """For a kernel that does not fit, the smaller band memories with which it might.

    A cut changes which tasks share a phase, so a stage's bands may outgrow the whole model's.
    So may those that pass from task to task, which lie among the tensors.
    """
    program, sizes = kernel.program, kernel.program.sizes
    if program.features.uses_dram and kernel.resources.excesses(budget):
        powers = {1 << max(sizes[name] - 1, 1).bit_length() - 1 for name in BANDS}
        for limit in sorted(powers, reverse=True):
            smaller = {**sizes, **{name: min(sizes[name], limit) for name in BANDS}}
            smaller["tensors"] = min(sizes["tensors"], max(limit, sizes["tensors"] // 2))
            if not place(program, budget, kernel.beside, smaller).resources.excesses(budget):
                yield limit


def _passes_cost(program: Program, run: Run, worker: Worker) -> StageCost:
    """The passes of one of a kernel's runs of layers, without their launches."""
    layout, network = program.layout, program.layout.network
    seconds = {
        kind_of(name): (program.cycles[name] + _receiver_cycles(program, name)) / worker.hertz
        for name in layout.routines_of(EACH_MICRO_BATCH, run)
    }
    forward = layout.routines[layout.routine_for("forward", run.number)]
    relayed, fed = forward.receives[: forward.relayed], forward.receives[forward.relayed :]
    messages = relayed, network.gradient_cuts[run.layers.stop], fed
    times = StageTimes(
        seconds["forward"],
        seconds["backward"],
        seconds.get("weights", 0.0),
        seconds.get("recompute", 0.0),
    )
    return StageCost(times, *(message_bytes(network, x) for x in messages))


def _receiver_cycles(program: Program, routine: str) -> float:
    """The cycles that a pass loses to a stream receiver.

    A receiver writes to the stage's DRAM bank at any time, so it delays the stage in proportion to
    how busy that bank is.
    """
    if not program.layout.messages[routine].awaits:
        return 0.0
    passes = program.layout.routines_of(EACH_MICRO_BATCH)
    in_use = sum(map(program.dram_beats, passes)) * program.paces.dram / FULL_PACE
    beats = program.layout.messages[routine].inbox.size // program.shape.beat_lanes
    return paced(beats, program.paces.dram) * in_use / sum(program.cycles[name] for name in passes)
