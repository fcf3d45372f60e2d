"""An arrangement on FPGAs, and the kernels that follow from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from bapipe_hls._cluster.cluster import Site
from bapipe_hls._cluster.units import format_size
from bapipe_hls._errors import InputError
from bapipe_hls._fpga.compile import compile_program, compile_stage
from bapipe_hls._fpga.kernel import Kernel, place
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.messages import Streams
from bapipe_hls._fpga.passes.routines import PASSES, Passes
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.tasks import Task
from bapipe_hls._fpga.units.engine import instruction_cycles
from bapipe_hls._fpga.units.memories import capacity_bytes
from bapipe_hls._fpga.units.movers import FULL_PACE, Paces, paced
from bapipe_hls._ir.views import Buffer
from bapipe_hls._planner.allocation import addressable_bytes, buffer_bytes, largest_buffer_bytes
from bapipe_hls._planner.arrangement import Arrangement, Splits, Stage, Use, Work
from bapipe_hls._planner.ports import beside_the_kernel, dram_pace, link_pace
from bapipe_hls._planner.routes import host_all_reduce
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._schedules.registry import SCHEDULES
from bapipe_hls._schedules.simulator import StageTimes


def message_bytes(network: Network, buffers: Sequence[Buffer]) -> int:
    return 4 * sum(map(network.tier.floats, buffers))


def task_cycles(program: Program, runs: Mapping[str, int]) -> Iterator[tuple[Task, int, int]]:
    """With each routine run that often: each task, its turns, and the engine's cycles in all."""
    for name, count in runs.items():
        for block in program.layout.blocks.get(name, ()):
            for phase, task in ((x, task) for x in block.phases for task in x.tasks):
                turns = count * block.steps * math.prod(phase.counts)
                each = instruction_cycles(program.instructions[task], program.shape, program.extras)
                yield task, turns, turns * each


@dataclass(frozen=True, eq=False)
class Design(Arrangement):
    network: Network
    # The kernels that the search has laid out: one attempt differs little from the last.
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

    def _stream_ends(self, index: int) -> list[Site | None]:
        """The sites before and after a stage, if a stream link reaches them."""
        stage, count = self.stages[index], len(self.stages)
        sides = (self.stages[i].site if 0 <= i < count else None for i in (index - 1, index + 1))
        return [
            x if x and not stage.share and self.cluster.streams(stage.site, x) else None
            for x in sides
        ]

    def receivers_at(self, site: Site) -> tuple[int, ...]:
        """For each receiver in the site's region, the region of its stage."""
        return tuple(
            other.region
            for index, other in enumerate(stage.site for stage in self.stages)
            if other.position == site.position
            and site.board.receivers_region(other.region) == site.region
            for _ in filter(None, self._stream_ends(index))
        )

    def kernel_for(self, index: int, stage: Stage) -> Kernel:
        """For `stage` in the place of that one."""
        site, ends = stage.site, self._stream_ends(index)
        back, onward = (
            link_pace(self.cluster, site, x, stage.shape.beat_lanes) if x else FULL_PACE
            for x in ends
        )
        splits = SCHEDULES[self.schedule].splits_backward
        passes, streams = (
            Passes(self.in_flight[index], stage.recomputes, splits),
            Streams(*map(bool, ends)),
        )
        paces = Paces(dram_pace(site, stage.shape.beat_lanes), onward, back)
        beside = beside_the_kernel(site, any(streams), self.receivers_at(site))
        key = (stage.layers, passes, streams, stage.paged, stage.shape, paces, site.budget, beside)
        if key not in self.known:
            layout = compile_stage(self.network, stage.layers, passes, streams, stage.paged)
            self.known[key] = place(
                compile_program(layout, stage.shape, paces), site.budget, beside
            )
        return self.known[key]

    def layer_seconds(self, index: int) -> dict[str, float]:
        stage = self.stages[index]
        seconds = dict.fromkeys(self.names_of(stage), 0.0)
        for task, _, cycles in task_cycles(self.kernels[index].program, dict.fromkeys(PASSES, 1)):
            if task.owner in seconds:
                seconds[task.owner] += cycles / stage.site.hertz
        return seconds

    def uses(self, index: int) -> list[Use]:
        kernel, budget = self.kernels[index], self.stages[index].site.budget
        names = map(str.upper, budget._fields)
        return [*map(Use, names, kernel.resources, budget), self._dram(index)]

    @cached_property
    def _buffers(self) -> list[list[int]]:
        return list(map(buffer_bytes, self.programs))

    def _others_in_bank(self, index: int) -> int:
        """The bytes that other stages take of a stage's bank."""
        site = self.stages[index].site
        sharers = (i for i, x in enumerate(self.stages) if i != index and site.shares_bank(x.site))
        return sum(sum(self._buffers[i]) for i in sharers)

    def _dram(self, index: int) -> Use:
        """All that is allocated in a stage's bank, or in its board's contiguous pool."""
        site, used = self.stages[index].site, sum(self._buffers[index])
        allowed = site.board.allocatable_bytes(site.region)
        return Use("DRAM", used + self._others_in_bank(index), allowed, in_bytes=True)

    def excesses(self, index: int) -> list[str]:
        on_chip = self.kernels[index].resources.excesses(self.stages[index].site.budget)
        return on_chip + self.board_excesses(index)

    def kernel_excesses(self, index: int) -> list[str]:
        stage = self.stages[index]
        on_chip = self.kernels[index].resources.excesses(stage.site.budget)
        return on_chip + self._oversized(index, addressable_bytes(stage.shape.beat_lanes))

    def board_excesses(self, index: int) -> list[str]:
        """What the host could not allocate on a real board, however that was booted."""
        stage, others = self.stages[index], self._others_in_bank(index)
        used, room = sum(self._buffers[index]), stage.site.bank_bytes
        if used + others <= room:
            return self._oversized(index, largest_buffer_bytes(stage.site, stage.shape.beat_lanes))
        holder = "board" if stage.site.board.has_pool else "bank"
        shared = f", and other stages take {format_size(others)} of that" * bool(others)
        return [f"{format_size(used)} of DRAM where its {holder} has {format_size(room)}{shared}"]

    def _oversized(self, index: int, limit: int) -> list[str]:
        size = max(self._buffers[index])
        text = f"a buffer of {format_size(size)} in DRAM where one may have {format_size(limit)}"
        return [text] * (size > limit)

    def check_allocatable(self) -> None:
        """Before a project is made or a board is opened. A stored plan may fail this."""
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
                4 * self.micro_batches * layout.inbox_starts["end"],
            )
            return (
                f"{format_size(4 * layout.state.dram_size)} of weights, gradients and optimizer "
                f"state, {format_size(4 * layout.dram.size)} of activations, "
                f"{format_size(inboxes)} for a batch's messages from stream links, and "
                f"{format_size(sum(self._buffers[index]) - tier)} of the host's buffers"
            )
        used = {memory.name: memory.used_bytes for memory in self.kernels[index].memories}
        activations = used["tensors"] + used["fetched"] + used["spilled"]
        return (
            f"{format_size(used['state'] + used['weights'])} of weights, gradients and optimizer "
            f"state and {format_size(activations)} of activations, in whole blocks out of "
            f"{format_size(capacity_bytes(self.stages[index].site.budget))}"
        )

    def work(self, index: int) -> Work:
        stage, network, program = self.stages[index], self.network, self.kernels[index].program
        seconds = {name: cycles / stage.site.hertz for name, cycles in program.cycles.items()}
        for name in ("forward", "backward"):
            seconds[name] += _receiver_cycles(program, name) / stage.site.hertz
        all_reduce = 0.0
        if stage.share and len(self.stages) > 1:
            sites, size = (
                [x.site for x in self.stages],
                4 * program.layout.mail["store_gradients"].to_host,
            )
            all_reduce = host_all_reduce(self.cluster, sites, size)
            all_reduce += seconds["store_gradients"] + seconds["load_gradients"]
        times = StageTimes(
            seconds["forward"],
            seconds["backward"],
            seconds.get("weights", 0.0),
            seconds.get("recompute", 0.0),
            clear=seconds["clear"],
            report=seconds["report"],
            update=seconds["update"],
            all_reduce=all_reduce,
        )
        forward = program.layout.routines["forward"]
        relayed, fed = forward.receives[: forward.relayed], forward.receives[forward.relayed :]
        messages = relayed, network.gradient_cuts[stage.layers.stop], fed
        return Work(times, *(message_bytes(network, x) for x in messages))


def _receiver_cycles(program: Program, routine: str) -> float:
    """A receiver writes to the stage's bank at any time, and holds it up while it is in use."""
    passes = [name for name in PASSES if name in program.cycles]
    in_use = sum(map(program.dram_beats, passes)) * program.paces.dram / FULL_PACE
    beats = program.layout.mail[routine].inbox.size // program.shape.beat_lanes
    return paced(beats, program.paces.dram) * in_use / sum(program.cycles[name] for name in passes)
