"""The last pass, and its result: a stage's instructions, with the cycles that they take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from bapipe_hls._fpga.encoding import Entry, encode
from bapipe_hls._fpga.instruction_table import InstructionTable
from bapipe_hls._fpga.isa import Instruction, Place, link
from bapipe_hls._fpga.layout import ChipMap, Layout
from bapipe_hls._fpga.shape import Depths, EngineFeatures, EngineShape, depths_of, features_for
from bapipe_hls._fpga.stage import EACH_MICRO_BATCH, EACH_STEP, LAYER_ROUTINES
from bapipe_hls._fpga.tasks import Burst, Phase, Task
from bapipe_hls._fpga.units.engine import instruction_cycles, lower_primitive, partial_rows
from bapipe_hls._fpga.units.memories import TableLengths
from bapipe_hls._fpga.units.movers import (
    Mover,
    Paces,
    beats_of_each_port,
    burst_cycles,
    phase_cycles,
)
from bapipe_hls._fpga.widths import widths_of


def lower_stage(layout: Layout, shape: EngineShape, paces: Paces) -> "Program":
    tasks = (task for phase in layout.phases() for task in phase.tasks)
    return Program(layout, shape, paces, {task: lower(task, shape) for task in tasks})


def lower(task: Task, shape: EngineShape) -> Instruction:
    """The primitive's instruction, with what the task adds to it."""
    instruction = lower_primitive(task.primitive, shape)
    return replace(
        instruction,
        rectifies=instruction.rectifies or task.rectifies,
        stores_bf16=task.stores_bf16,
        flag_use=task.flag_use,
        echo=task.echo,
    )


@dataclass(frozen=True, eq=False)
class Program:
    layout: Layout
    shape: EngineShape
    paces: Paces
    instructions: Mapping[Task, Instruction]  # in the order of the kernel's table

    @property
    def chip(self) -> ChipMap:
        return self.layout.chip_map

    @cached_property
    def encoded(self) -> Mapping[Task, list[Entry]]:
        """Each instruction's entries, with the addresses of its buffers."""
        return {
            task: encode(link(self.instructions[task], partial(self.chip.locate, routine)))
            for routine in self.layout.blocks
            for phase in self.layout.phases(routine)
            for task in phase.tasks
        }

    @cached_property
    def table(self) -> InstructionTable[Task]:
        return InstructionTable(self.encoded)

    @property
    def entries(self) -> Mapping[Task, range]:
        """Each instruction's place in the table."""
        return self.table.places

    @cached_property
    def tables(self) -> TableLengths[int]:
        phases, passes = self.layout.phases(), self.layout.routines_of(LAYER_ROUTINES)
        return TableLengths(
            sum(map(len, self.encoded.values())),
            len(phases),
            sum(len(x.fetches) for x in phases),
            sum(len(x.spills) for x in phases),
            self.layout.network.micro_batches * len(passes),
            (self.table.length, len(self.table.forms), len(self.table.dictionary)),
        )

    def beats(self, burst: Burst, values: int) -> int:
        """How many beats of the DRAM port that many values of the burst's tensor take."""
        return (values >> self.layout.is_bf16(burst.band.buffer)) // self.shape.beat_lanes

    def _mover(self, routine: str, phase: Phase, spills: bool) -> Mover[int]:
        links = {Place.NEXT_STAGE: self.paces.to_next, Place.PREVIOUS_STAGE: self.paces.to_previous}
        cycles = dram_beats = 0
        for burst in phase.spills if spills else phase.fetches:
            beats = self.beats(burst, burst.band.size)
            place = self.layout.locate_off_chip(routine, burst.band.buffer)[0]
            ports = 1 if spills or place is Place.HOST else self.fetch_ports
            beats = beats_of_each_port(beats, self.shape) if ports > 1 else beats
            cycles += burst_cycles(beats, self.depths, spills, links.get(place))
            dram_beats += ports * beats * (place not in links)
        return Mover(cycles, dram_beats)

    def phase_cycles(self, routine: str, phase: Phase) -> int:
        own = (self.instructions[task] for task in phase.tasks)
        engine = sum(instruction_cycles(i, self.shape, self.depths) for i in own)
        reader, writer = (self._mover(routine, phase, spills) for spills in (False, True))
        return int(phase_cycles(math.prod(phase.counts), reader, engine, writer, self.paces.dram))

    @cached_property
    def cycles(self) -> Mapping[str, int]:
        """For one run of each routine."""
        return {
            name: sum(
                x.steps * self.phase_cycles(name, phase) for x in blocks for phase in x.phases
            )
            for name, blocks in self.layout.blocks.items()
        }

    def dram_beats(self, routine: str) -> int:
        return sum(
            block.steps
            * math.prod(x.counts)
            * sum(self._mover(routine, x, spills).dram_beats for spills in (False, True))
            for block in self.layout.blocks[routine]
            for x in block.phases
        )

    def step_cycles(self, micro_batches: int) -> int:
        once, each = (
            sum(self.cycles[name] for name in self.layout.routines_of(kinds))
            for kinds in (EACH_STEP, EACH_MICRO_BATCH)
        )
        return once + micro_batches * each

    @cached_property
    def features(self) -> EngineFeatures:
        primitives = (task.primitive for x in self.layout.phases() for task in x.tasks)
        tier = self.layout.network.tier
        features = features_for(primitives, tier.band_values is not None)
        return features._replace(
            chooses_rows=not tier.tables.isdisjoint(self.layout.state.in_dram),
            widths=widths_of(self.instructions.values()),
        )

    @cached_property
    def fetch_ports(self) -> int:
        return self.shape.fetch_ports(self.features)

    @cached_property
    def depths(self) -> Depths:
        return depths_of(self.shape, self.features)

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        """What each memory must hold, in values.

        An empty memory is built from registers, so those that sums pass through are never empty.
        """
        rows = max(map(partial_rows, self.instructions.values()))
        slot = self.shape.banks("partials") * self.shape.lanes
        least = {name: max(self.chip.sizes[name], 1) for name in ("tensors", "state")}
        return {**self.chip.sizes, **least, "partials": max(rows, 1) * slot}
