"""What each small part of a kernel costs. `docs/resources.md` gives the sources."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bapipe_hls._ir.primitive import Op


class Cost(NamedTuple):
    dsp: int
    lut: int
    ff: int


# From Vitis reports for UltraScale+ at 3.33 ns.
FLOAT_ADD, FABRIC_ADD = Cost(2, 198, 318), Cost(0, 338, 243)
FLOAT_MULTIPLY, FLOAT_EXP = Cost(3, 78, 143), Cost(7, 748, 316)
AXI_PORT, AXI_PORT_BITS = Cost(0, 8001, 4567), 512
AXI_CONTROL, MOVER = Cost(0, 168, 106), Cost(0, 898, 1618)

# From `benchmarks/yosys_logic.py`, rounded up.
INTEGER_MAC = Cost(1, 33, 65)  # with its shadow register and its share of the adder tree
TO_FLOAT, QUANTISER = Cost(0, 208, 206), Cost(0, 129, 76)
ROTATOR_BIT = Cost(0, 1, 1)  # for two stages
TRANSPOSER_BANK = {  # by the array's rows
    16: Cost(0, 61, 32),
    32: Cost(0, 81, 32),
    64: Cost(0, 126, 32),
    128: Cost(0, 241, 32),
}
READ_LANE = {1: Cost(0, 33, 32), 2: Cost(0, 49, 32), 4: Cost(0, 66, 32)}  # by banks
WRITE_LANE = {1: Cost(0, 32, 32), 2: Cost(0, 32, 32), 4: Cost(0, 65, 32)}
CHOICE = Cost(0, 32, 32)  # a multiplexer between two floats
DELAY, DELAY_CYCLES = Cost(0, 32, 0), 32  # a shift register that delays a float by up to that long
CURSOR_TRACK = Cost(0, 290, 160)  # one track's adders and registers in a cursor
LANE_SELECTS = Cost(0, 273, 192)  # a vector lane's comparator and multiplexers
ROUNDER = Cost(0, 7, 16)  # from float32 to bf16

# Allowances, which no synthesis run has checked.
FLOAT_CELL = Cost(0, 1, 64)  # INTEGER_MAC's enable and two registers, for 32 bits
ARGUMENT = Cost(0, 64, 38)  # 32 more bits in the control port: near half of AXI_CONTROL
SEQUENCER = Cost(0, 4000, 8000)  # with the instruction's registers and the units' flags
LOOKUP_CONTROL, INTEGER_MULTIPLY = Cost(0, 500, 500), Cost(3, 100, 200)
AURORA_CORE = Cost(0, 6000, 12_000)
NARROW = {
    Op.EXP: FLOAT_EXP,
    Op.LOG: Cost(13, 800, 800),
    Op.DIVIDE: Cost(0, 1000, 1500),
    Op.SQRT: Cost(0, 600, 900),
    Op.TRUNCATE: Cost(0, 200, 200),
    Op.DROPOUT: Cost(14, 600, 700),
}

Count = tuple[float, Cost]  # how many of a part; a 16-bit lane counts as half of a float's


def float_adder(in_fabric: bool) -> Cost:
    return FABRIC_ADD if in_fabric else FLOAT_ADD


def scaled_to(costs: Mapping[int, Cost], size: int, count: float) -> Count:
    """At the cost of the next size that was synthesised, or in proportion to the largest."""
    known = min((known for known in costs if known >= size), default=max(costs))
    return count * max(1, size / known), costs[known]


def total(counts: Iterable[Count]) -> Cost:
    scaled = [[count * amount for amount in cost] for count, cost in counts]
    return Cost(*(math.ceil(sum(amounts)) for amounts in zip((0, 0, 0), *scaled, strict=True)))
