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
# A group of the array, by its side. The float one is without its multipliers and adders.
INTEGER_GROUP = {
    4: Cost(16, 243, 864),
    8: Cost(64, 519, 3182),
    16: Cost(256, 1200, 12_480),
    32: Cost(1024, 4277, 42_762),
}
PAIRED_GROUP = {  # with two products in a DSP, by the bits of its wider port
    27: {
        4: Cost(8, 155, 480),
        8: Cost(32, 335, 1694),
        16: Cost(128, 832, 6440),
        32: Cost(512, 2999, 21_978),
    },
    25: {4: Cost(8, 157, 480), 8: Cost(32, 467, 1598), 16: Cost(128, 1735, 5824)},
}
FLOAT_GROUP = {4: Cost(0, 669, 1447), 8: Cost(0, 2386, 4936), 16: Cost(0, 9013, 18_065)}
CONVERTER = {  # of one column, by the bits of a mantissa and the blocks in the column
    16: {1: Cost(0, 187, 216), 2: Cost(0, 494, 452), 3: Cost(0, 853, 647), 4: Cost(0, 1112, 927)},
    8: {1: Cost(0, 128, 148), 2: Cost(0, 365, 333), 3: Cost(0, 621, 482), 4: Cost(0, 803, 663)},
}
DRAIN_LANE = Cost(0, 39, 34)
QUANTISER = {8: Cost(0, 66, 36), 16: Cost(0, 103, 61)}  # by the bits of a mantissa
ROTATOR_BIT = Cost(0, 1, 1)  # for two stages
_TRANSPOSER_LUTS = {16: (24, 26, 35, 56), 24: (32, 34, 43, 72), 32: (56, 58, 75, 112)}
TRANSPOSER_BANK = {  # by its bits, and then by the array's rows
    bits: {16 << i: Cost(0, luts, 2 * bits + 1) for i, luts in enumerate(by_rows)}
    for bits, by_rows in _TRANSPOSER_LUTS.items()
}
_READ_LUTS = {(1, 0): 33, (2, 0): 33, (4, 0): 65, (8, 0): 97, (1, 2): 33, (2, 2): 49, (3, 2): 50}
_READ_LUTS |= {(2, 4): 50, (4, 4): 82, (6, 4): 147, (4, 8): 98, (8, 8): 193, (12, 8): 243}
_READ_LUTS |= {(3, 0): 33, (5, 0): 65}
# By how many floats and how many bf16 values the lane chooses among.
READ_LANE = {offers: Cost(0, luts, 33) for offers, luts in _READ_LUTS.items()}
STEER_LANE = {2: Cost(0, 32, 32), 4: Cost(0, 32, 32), 8: Cost(0, 96, 32)}  # by its inputs
WRITERS = Cost(0, 32, 0)  # for a lane of a bank that several loops write
PIECES_BYTE = {4: Cost(0, 8, 8), 8: Cost(0, 24, 8), 13: Cost(0, 47, 8), 16: Cost(0, 70, 8)}
CHOICE = Cost(0, 32, 32)  # a multiplexer between two floats
REGISTER = Cost(0, 0, 32)
# A shift register that delays a float by up to so long, with a register at its end.
DELAY, DELAY_CYCLES = Cost(0, 32, 32), 32
_LEVEL_LUTS = {4: 11, 8: 22, 12: 34, 16: 45, 20: 53, 24: 66, 32: 84}
CURSOR_LEVEL = {bits: Cost(0, luts, bits + 1) for bits, luts in _LEVEL_LUTS.items()}
CURSOR_TRACK = {bits: Cost(0, 36 + 2 * bits, 32 + bits) for bits in _LEVEL_LUTS}
FIELD, ORIGIN = Cost(0, 3, 32), Cost(0, 34, 32)  # of the instruction that is fetched
DISTANCE = Cost(0, 91, 64)  # what an entry adds to an origin
VECTOR_LANE = Cost(0, 137, 257)  # its operands, and its way out
LANE_SELECTS = Cost(0, 161, 100)  # the comparator and multiplexers around a lane's arithmetic
LANE_MAXIMUM, LANE_MASK, LANE_CLIP = Cost(0, 79, 33), Cost(0, 2, 1), Cost(0, 54, 65)
VECTOR_CONTROL = Cost(0, 214, 151)
CURVE_LANE, CURVE_OCTAVES, COIN = Cost(4, 659, 330), Cost(2, 32, 0), Cost(0, 495, 505)
ROUNDER = Cost(0, 19, 32)  # from float32 to bf16
STREAM_PORT = Cost(0, 520, 1028)

# Allowances, which no synthesis run has checked.
ARGUMENT = Cost(0, 64, 38)  # 32 more bits in the control port: near half of AXI_CONTROL
SEQUENCER = Cost(0, 4000, 4544)  # with the array's flags, and copies of all but the loops' fields
LOOKUP_CONTROL, INTEGER_MULTIPLY = Cost(0, 500, 500), Cost(3, 100, 200)
AURORA_CORE = Cost(0, 6000, 12_000)
NARROW = {
    Op.LOG: Cost(13, 800, 800),
    Op.DIVIDE: Cost(0, 1000, 1500),
    Op.SQRT: Cost(0, 600, 900),
    Op.TRUNCATE: Cost(0, 200, 200),
}

Count = tuple[float, Cost]  # how many of a part; a 16-bit lane counts as half of a float's


def charged_luts(cost: Cost) -> int:
    """Its LUTs, or as large a share of their cap as its flip-flops take of theirs, if that is more.

    A region has two flip-flops for each LUT, and the caps are 50% and 70%. So whatever keeps to the
    cap on LUTs by this count keeps to both.
    """
    return max(cost.lut, -(-cost.ff * 70 // (2 * 50)))


def float_adder(in_fabric: bool) -> Cost:
    return FABRIC_ADD if in_fabric else FLOAT_ADD


def waiting(words: float, cycles: int) -> Count:
    """The delay lines in which so many words wait so long."""
    return words * math.ceil(cycles / DELAY_CYCLES), DELAY


def choice_among(words: int) -> Count:
    """A multiplexer that picks one word. A LUT chooses among four, and so takes three away."""
    return math.ceil((words - 1) / 3), CHOICE


def scaled_to(costs: Mapping[int, Cost], size: int, count: float) -> Count:
    """At the cost of the next size that was synthesised, or in proportion to the largest."""
    known = min((known for known in costs if known >= size), default=max(costs))
    return count * max(1, size / known), costs[known]


def total(counts: Iterable[Count]) -> Cost:
    scaled = [[count * amount for amount in cost] for count, cost in counts]
    return Cost(*(math.ceil(sum(amounts)) for amounts in zip((0, 0, 0), *scaled, strict=True)))
