"""The rows of a kernel's tables, as `templates/engine/sequence.hpp` defines them."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from bapipe_hls._fpga.isa import entries
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.tasks import Burst, Phase


class BurstRow(NamedTuple):
    place: str
    first: int
    beats: int
    word: int
    advances: list[int]
    low: int
    high: int


class Tables:
    def __init__(self, program: Program) -> None:
        self._program, layout = program, program.layout
        self.instructions = {name: list(self._instructions(name)) for name in layout.blocks}
        self.fetches: list[BurstRow] = []
        self.spills: list[BurstRow] = []
        self.phases: list[tuple[str, str, list[int]]] = []
        self._ranges = {}
        for name, blocks in layout.blocks.items():
            first = len(self.phases)
            for block in blocks:
                for phase in block.phases:
                    repeats = block.steps > 1 and phase is block.phases[-1]
                    scan = [block.steps, len(block.phases)] if repeats else [0, 0]
                    self.phases.append(
                        (name, phase.tasks[0].owner, self._phase(name, phase) + scan)
                    )
            self._ranges[name] = [first, len(self.phases)]

    def _instructions(self, routine: str) -> Iterator[tuple[str, str, list[tuple[str, int | str]]]]:
        program = self._program
        for task in (task for phase in program.layout.phases(routine) for task in phase.tasks):
            fields = entries(program.instructions[task], partial(program.chip.locate, routine))
            yield task.owner, task.primitive.note, list(fields)

    def _phase(self, routine: str, phase: Phase) -> list[int]:
        places = self._program.entries
        row = [places[phase.tasks[0]].start, places[phase.tasks[-1]].stop]
        for table, bursts in ((self.fetches, phase.fetches), (self.spills, phase.spills)):
            row += [len(table), len(table) + len(bursts)]
            table += [self._burst(routine, burst) for burst in bursts]
        return [*row, math.prod(phase.counts), phase.counts[1]]

    def _burst(self, routine: str, burst: Burst) -> BurstRow:
        program, (buffer, start, size, advances) = self._program, burst.band
        place, floats = program.layout.locate_far(routine, buffer)
        low, beats = floats // program.shape.beat_lanes, partial(program.beats, burst)
        word = 2 * program.chip.bands[burst.near][0] // program.shape.lanes
        steps = list(map(beats, advances))
        return BurstRow(
            place, low + beats(start), beats(size), word, steps, low, low + beats(buffer.size)
        )

    def action(self, routine: str, micro_batch: int) -> list[int | str]:
        layout, beat = self._program.layout, self._program.shape.beat_lanes
        mail = layout.mail[routine]
        return [
            *self._ranges[routine],
            mail.from_host.size // beat,
            mail.to_host // beat,
            mail.awaits,
            layout.chip.stash_address(micro_batch),
            layout.dram_stash_address(micro_batch) // beat,
            layout.inbox_address(micro_batch) // beat,
            micro_batch * layout.network.samples,
        ]
