"""The cycle-level model: how long the engine takes over instructions and phases.

A pipelined loop takes its iterations plus its depth. The checked emulation counts the same cycles
by running the loops, and `bapipe verify` holds the two equal.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._fpga import shape as depths
from bapipe_hls._fpga.array_timing import array_cycles
from bapipe_hls._fpga.extras import Extras
from bapipe_hls._fpga.instructions import Instruction, Read, Unit, entry_count, points
from bapipe_hls._fpga.shape import EngineShape

Cycles = TypeVar("Cycles", int, NDArray[np.int64])
FULL_PACE = 256  # a beat in every cycle


def _point_cycles(reads: Sequence[Read], output: bool) -> int:
    fetched = sum(read.from_band for read in reads)
    return max(fetched, len(reads) - fetched + output, 1)


def busy_block_cycles(instruction: Instruction, reads_output: bool = False) -> int:
    reads = [operand for operand in instruction.operands if isinstance(operand, Read)]
    each_point = _point_cycles([read for read in reads if read.each_point], reads_output)
    rows = points(instruction.rows)
    folding = rows * (instruction.folds - 1)
    return _point_cycles(reads, reads_output) + (rows - 1) * each_point + folding


def vector_iterations(instruction: Instruction) -> int:
    later = (points(instruction.sums) - 1) * (busy_block_cycles(instruction) + instruction.idle)
    first = busy_block_cycles(instruction, instruction.in_place)
    return points(instruction.outer) * (first + later)


def fetch_cycles(instruction: Instruction) -> int:
    return entry_count(instruction) + depths.FETCH_DEPTH


def run_cycles(instruction: Instruction, shape: EngineShape, extras: Extras) -> int:
    match instruction.unit:
        case Unit.VECTOR:
            return vector_iterations(instruction) + extras.vector_depth
        case Unit.ARRAY:
            return array_cycles(instruction, shape)
        case Unit.LOOKUP:
            row = points(instruction.rows) * (1 + instruction.in_place)
            return points(instruction.outer) * (1 + row + 2 * depths.LOOKUP_DEPTH)


def instruction_cycles(instruction: Instruction, shape: EngineShape, extras: Extras) -> int:
    return fetch_cycles(instruction) + run_cycles(instruction, shape, extras)


class Paces(NamedTuple):
    """The cycles that 256 beats take: of the DRAM bank, and of each stream link that there is."""

    dram: int = FULL_PACE
    to_next: int = FULL_PACE
    to_previous: int = FULL_PACE


def paced(beats: Cycles, pace: int) -> Cycles:
    return -(-beats * pace // FULL_PACE)


def burst_cycles(beats: int, link_pace: int | None = None) -> int:
    """To or from DRAM, or else onto a link."""
    moving = beats + depths.DRAM_LATENCY if link_pace is None else paced(beats, link_pace)
    return moving + depths.MOVER_DEPTH


class Mover(NamedTuple, Generic[Cycles]):
    """What the reader or the writer does for one band."""

    cycles: Cycles
    dram_beats: Cycles


def phase_cycles(
    bands: Cycles, reader: Mover[Cycles], engine: Cycles, writer: Mover[Cycles], dram_pace: int
) -> Any:
    """The three work on successive bands. A round lasts as long as the slowest of them, or as the
    bank needs for both movers. The search passes arrays, with an entry for each phase."""
    reading, writing = (
        np.maximum(x.cycles, paced(x.dram_beats, dram_pace)) for x in (reader, writer)
    )
    filling, draining = np.maximum(reading, engine), np.maximum(writing, engine)
    bank = paced(reader.dram_beats + writer.dram_beats, dram_pace)
    full = np.maximum(np.maximum(filling, draining), bank)
    between = np.where(bands == 1, engine, filling + (bands - 2) * full + draining)
    return reading + between + writing + depths.PHASE_DEPTH
