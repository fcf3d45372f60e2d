"""The cycle-level model: how long the engine takes over instructions and phases.

A pipelined loop takes its iterations plus its depth. The checked emulation counts the same cycles
by running the loops, and `bapipe verify` holds the two equal.
"""

from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._fpga import shape as depths
from bapipe_hls._fpga.units import parts
from bapipe_hls._fpga.units.memories import bram18_blocks
from bapipe_hls._fpga.units.parts import Count, total
from bapipe_hls._resources import Resources

Cycles = TypeVar("Cycles", int, NDArray[np.int64])
FULL_PACE = 256  # a beat in every cycle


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


_LINK_LANES = 16
_STAGE_ARGUMENTS, _RECEIVER_ARGUMENTS = 11, 6  # in 32-bit words


def _beside_a_stage(counts: Iterable[Count], buffer_depths: Iterable[int]) -> Resources:
    dsp, lut, _ = total(counts)
    return Resources(dsp, lut, sum(int(bram18_blocks(depth, 512)) for depth in buffer_depths), 0)


def control_port(words: int) -> list[Count]:
    """The reported one has a pointer, which is two words of arguments."""
    return [(1, parts.AXI_CONTROL), (words - 2, parts.ARGUMENT)]


# The writer's loop for its links, which chooses among at most four words of a band.
SENDER = _beside_a_stage([(1, parts.MOVER), (_LINK_LANES, parts.READ_LANE[4])], [])
# A link's FIFO of 32 words, and a receiver kernel with its port's buffer.
_RECEIVING = [(_LINK_LANES + 1, parts.DELAY), (1, parts.MOVER), *control_port(_RECEIVER_ARGUMENTS)]
RECEIVER = _beside_a_stage([*_RECEIVING, (1, parts.AXI_PORT)], [512])
NARROW_RECEIVER = _beside_a_stage(
    [*_RECEIVING, (1 / 2, parts.AXI_PORT), (_LINK_LANES / 2, parts.CHOICE)], [512]
)
# One AuroraFlow core, with the FIFOs that its README gives for receiving and sending.
AURORA = _beside_a_stage([(1, parts.AURORA_CORE)], [1024, 128])
