"""A stage's program as the rows of its kernel's tables, which `_fpga/isa.py` defines."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from bapipe_hls._fpga import encoding, isa
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.tasks import Burst, Phase, Task
from bapipe_host.manifest import KernelAction


class EncodedPhase(NamedTuple):
    routine: str
    phase: Phase
    steps: int  # of the scan that it is in, or else 1
    row: isa.PhaseRow
    instructions: dict[Task, list[encoding.Entry]]


@dataclass(frozen=True)
class KernelTables:
    program: Program
    phases: list[EncodedPhase]
    fetches: list[isa.BurstRow]
    spills: list[isa.BurstRow]
    phase_rows: dict[str, range]  # each routine's part of `phases`

    def action(self, action: KernelAction) -> isa.ActionRow:
        layout, beat = self.program.layout, self.program.shape.beat_lanes
        routine, position = layout.routine_for(action.name, action.run), action.position
        messages, phases = layout.messages[routine], self.phase_rows[routine]
        return isa.ActionRow(
            first_phase=phases.start,
            end_phase=phases.stop,
            beats_in=messages.from_host.size // beat,
            beats_out=messages.to_host // beat,
            awaits=messages.awaits,
            stash=layout.chip.slots(routine).address(position),
            dram_stash=layout.dram_stash_address(routine, position) // beat,
            inbox=layout.inbox_address(position) // beat,
            first_sample=action.micro_batch * layout.network.samples,
        )


def encode_tables(program: Program) -> KernelTables:
    phases: list[EncodedPhase] = []
    fetches: list[isa.BurstRow] = []
    spills: list[isa.BurstRow] = []
    phase_rows = {}
    for routine, blocks in program.layout.blocks.items():
        first = len(phases)
        for block, phase in ((x, phase) for x in blocks for phase in x.phases):
            ends_scan = block.steps > 1 and phase is block.phases[-1]
            row = isa.PhaseRow(
                first_entry=program.entries[phase.tasks[0]].start,
                end_entry=program.entries[phase.tasks[-1]].stop,
                first_fetch=len(fetches),
                end_fetch=len(fetches) + len(phase.fetches),
                first_spill=len(spills),
                end_spill=len(spills) + len(phase.spills),
                bands=math.prod(phase.counts),
                inner_bands=phase.counts[1],
                scan_steps=block.steps if ends_scan else 0,
                scan_phases=len(block.phases) if ends_scan else 0,
            )
            entries = {x: program.encoded[x] for x in phase.tasks}
            phases.append(EncodedPhase(routine, phase, block.steps, row, entries))
            fetches += [_burst_row(program, routine, burst) for burst in phase.fetches]
            spills += [_burst_row(program, routine, burst) for burst in phase.spills]
        phase_rows[routine] = range(first, len(phases))
    return KernelTables(program, phases, fetches, spills, phase_rows)


def _burst_row(program: Program, routine: str, burst: Burst) -> isa.BurstRow:
    band, beats = burst.band, partial(program.beats, burst)
    place, floats = program.layout.locate_off_chip(routine, band.buffer)
    low = floats // program.shape.beat_lanes
    scan, outer, inner = map(beats, band.advances)
    if band.buffer in program.layout.network.tier.tables:
        place, inner = isa.Place.TABLE_ROW, beats(band.size)
    first_float, is_bf16 = program.chip.bands[burst.on_chip]
    return isa.BurstRow(
        place=place,
        first=low + beats(band.start),
        beats=beats(band.size),
        # A band memory's word has half as many floats as the engine has lanes.
        word=2 * (first_float + (burst.skip >> is_bf16)) // program.shape.lanes,
        advance=(scan, outer, inner),
        low=low,
        high=low + beats(band.buffer.size),
    )
