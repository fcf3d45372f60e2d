"""A stage's program as the rows of its kernel's tables, which `_fpga/isa.py` defines."""

import math
from functools import partial
from typing import NamedTuple

from bapipe_hls._fpga import isa
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.tasks import Burst, Phase, Task


class EncodedInstruction(NamedTuple):
    owner: str  # the name of its layer, or what it is for
    note: str
    entries: list[isa.Entry]


class EncodedPhase(NamedTuple):
    routine: str
    owner: str  # of its first instruction
    row: isa.PhaseRow


class Tables:
    def __init__(self, program: Program) -> None:
        self._program, layout = program, program.layout
        self.instructions = {
            routine: [
                self._encode(routine, x) for phase in layout.phases(routine) for x in phase.tasks
            ]
            for routine in layout.blocks
        }
        self.fetches: list[isa.BurstRow] = []
        self.spills: list[isa.BurstRow] = []
        self.phases: list[EncodedPhase] = []
        self._phase_rows: dict[str, range] = {}
        for routine, blocks in layout.blocks.items():
            first = len(self.phases)
            for block in blocks:
                for phase in block.phases:
                    row = self._add_bursts(routine, phase)
                    if block.steps > 1 and phase is block.phases[-1]:
                        row = row._replace(scan_steps=block.steps, scan_phases=len(block.phases))
                    self.phases.append(EncodedPhase(routine, phase.tasks[0].owner, row))
            self._phase_rows[routine] = range(first, len(self.phases))

    def _encode(self, routine: str, task: Task) -> EncodedInstruction:
        locate = partial(self._program.chip.locate, routine)
        entries = isa.encode(isa.link(self._program.instructions[task], locate))
        return EncodedInstruction(task.owner, task.primitive.note, entries)

    def _add_bursts(self, routine: str, phase: Phase) -> isa.PhaseRow:
        """Appends the phase's bursts to their tables, and returns the row that points at them."""
        first_fetch, first_spill = len(self.fetches), len(self.spills)
        self.fetches += [self._burst(routine, burst) for burst in phase.fetches]
        self.spills += [self._burst(routine, burst) for burst in phase.spills]
        return isa.PhaseRow(
            first_entry=self._program.entries[phase.tasks[0]].start,
            end_entry=self._program.entries[phase.tasks[-1]].stop,
            first_fetch=first_fetch,
            end_fetch=len(self.fetches),
            first_spill=first_spill,
            end_spill=len(self.spills),
            bands=math.prod(phase.counts),
            inner_bands=phase.counts[1],
            scan_steps=0,
            scan_phases=0,
        )

    def _burst(self, routine: str, burst: Burst) -> isa.BurstRow:
        program, band = self._program, burst.band
        place, floats = program.layout.locate_far(routine, band.buffer)
        low, beats = floats // program.shape.beat_lanes, partial(program.beats, burst)
        scan, outer, inner = map(beats, band.advances)
        return isa.BurstRow(
            place=isa.Place.of(place),
            first=low + beats(band.start),
            beats=beats(band.size),
            # A band memory's word has half as many floats as the engine has lanes.
            word=2 * program.chip.bands[burst.near][0] // program.shape.lanes,
            advance=(scan, outer, inner),
            low=low,
            high=low + beats(band.buffer.size),
        )

    def action(self, routine: str, micro_batch: int) -> isa.ActionRow:
        layout, beat = self._program.layout, self._program.shape.beat_lanes
        mail = layout.mail[routine]
        return isa.ActionRow(
            first_phase=self._phase_rows[routine].start,
            end_phase=self._phase_rows[routine].stop,
            beats_in=mail.from_host.size // beat,
            beats_out=mail.to_host // beat,
            awaits=isa.Awaits.of(mail.awaits),
            stash=layout.chip.stash_address(micro_batch),
            dram_stash=layout.dram_stash_address(micro_batch) // beat,
            inbox=layout.inbox_address(micro_batch) // beat,
            first_sample=micro_batch * layout.network.samples,
        )
