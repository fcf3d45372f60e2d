"""Estimates a whole kernel's DSPs, LUTs and flip-flops, by counting its parts."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from bapipe_hls._fpga import shape as depths
from bapipe_hls._fpga.isa import LEVELS, Instruction, Unit, entry_count, points
from bapipe_hls._fpga.shape import ADDER_KINDS, EngineShape, Extras
from bapipe_hls._fpga.units import parts
from bapipe_hls._fpga.units.array import array_cycles
from bapipe_hls._fpga.units.memories import geometry
from bapipe_hls._fpga.units.movers import control_port
from bapipe_hls._fpga.units.parts import Cost, total
from bapipe_hls._fpga.units.vector import vector_iterations
from bapipe_hls._ir.primitive import Op
from bapipe_hls._ir.views import ceil_div, round_up

_Count = tuple[float, Cost]  # a lane of 16 bits counts as half of a float's
# The tracks in use in each of a unit's cursors. A cursor's counters count as one more.
_ARRAY_TRACKS, _VECTOR_TRACKS, _LOOKUP_TRACKS = (6, 5, 5), (7, 7, 7), (4, 4)


class Logic(NamedTuple):
    dsp: int
    lut: int


@cache
def logic_of(shape: EngineShape, extras: Extras) -> Logic:
    """Flip-flops are left out: a test shows that DSPs or LUTs always run out first."""
    dsp, lut, _ = total((1, cost) for cost in breakdown(shape, extras).values())
    return Logic(dsp, lut)


def breakdown(shape: EngineShape, extras: Extras) -> dict[str, Cost]:
    return {
        "multipliers": total(_multipliers(shape)),
        "array's feed": total(_feed(shape)),
        "vector unit": total([*_vector_lanes(shape), *_narrow_unit(extras)]),
        "memory ports": total(_memory_ports(shape, extras)),
        "control": total(_control(shape, extras)),
        "DRAM ports": total(_dram_ports(shape, extras)),
    }


def _adder(shape: EngineShape, kind: int = ADDER_KINDS) -> Cost:
    return parts.FABRIC_ADD if shape.fabric_adders >= kind else parts.FLOAT_ADD


def _multipliers(shape: EngineShape) -> list[_Count]:
    macs = shape.rows * shape.columns
    if not shape.number_format.shares_exponents:
        return [(macs, parts.FLOAT_MULTIPLY), (macs, _adder(shape)), (macs, parts.FLOAT_CELL)]
    blocks = macs // shape.lanes
    return [(macs, parts.INTEGER_MAC), (blocks, parts.TO_FLOAT), (blocks, _adder(shape))]


def _rotator(ways: int, bits: float) -> _Count:
    return bits * ceil_div((ways - 1).bit_length(), 2), parts.ROTATOR_BIT


def _next_up(costs: Mapping[int, Cost], size: int, count: float) -> _Count:
    """The cost of the next size that was synthesised, or in proportion to the largest."""
    known = min((known for known in costs if known >= size), default=max(costs))
    return count * max(1, size / known), costs[known]


def _feed(shape: EngineShape) -> Iterator[_Count]:
    """What lies between the memories and the multipliers."""
    rows, columns = shape.rows, shape.columns
    turned = round_up(columns, rows) if shape.number_format.shares_exponents else rows
    line, bits = max(turned, columns), shape.number_format.bits
    yield _next_up(parts.TRANSPOSER_BANK, rows, turned)
    yield _rotator(rows, 2 * turned * 32)
    yield _rotator(line, line * bits)  # onto the tile's diagonals
    # Tensors or state; turned or not; a gradient or a partial sum.
    yield max(rows, columns) + turned + columns, parts.CHOICE
    # A gradient waits for its adder.
    yield columns * ceil_div(shape.array_depth, parts.DELAY_CYCLES), parts.DELAY
    if shape.number_format.shares_exponents:
        yield line / 2, parts.CHOICE  # stored weights or a quantised line
        yield line, parts.QUANTISER
        yield line // shape.lanes + 1, parts.CHOICE  # a square of weights: its exponents, its place


def _vector_lanes(shape: EngineShape) -> list[_Count]:
    lane = [
        (1, parts.FLOAT_MULTIPLY),
        (1, _adder(shape, 1)),
        (2, parts.DELAY),
        (1, parts.LANE_SELECTS),
    ]
    width, built = shape.vector_lanes, shape.vector_lanes // shape.vector_folds
    counts: list[_Count] = [(n * built, cost) for n, cost in lane]
    # A lane without arithmetic still takes its operands, and four of them are chosen by fold.
    return [*counts, ((2 + 4) * (width - built), parts.CHOICE), (width, parts.ROUNDER)]


def _narrow_unit(extras: Extras) -> list[_Count]:
    """Logistic and tanh share the exp and the divider; tanh adds its series."""
    ops = {*extras.narrow_ops, *((Op.EXP, Op.DIVIDE) if extras.squashes else ())}
    series = 5 * (Op.TANH in ops)
    return [
        *((1, cost) for op, cost in parts.NARROW.items() if op in ops),
        (extras.squashes + series, parts.FLOAT_ADD),
        (series, parts.FLOAT_MULTIPLY),
    ]


def _memory_ports(shape: EngineShape, extras: Extras) -> Iterator[_Count]:
    """Each unit has its own multiplexers for each memory that it reads or writes."""
    word, wide, banks = shape.lanes, max(shape.rows, shape.columns), shape.banks("tensors")
    for read in [wide, shape.vector_lanes, *[word] * (Unit.LOOKUP in extras.units)]:
        yield _next_up(parts.READ_LANE, banks, 2 * read)  # the tensors and the state
        yield _next_up(parts.WRITE_LANE, banks, 2 * banks * word)
    # Partial sums start in the first bank, so nothing is rotated.
    yield shape.columns + shape.vector_lanes, parts.READ_LANE[1]
    yield shape.columns + shape.vector_lanes, parts.WRITE_LANE[1]
    if shape.number_format.shares_exponents:  # the array reads and writes packed weights
        yield _next_up(parts.READ_LANE, banks, wide / 2)
        yield _next_up(parts.WRITE_LANE, banks, banks * word / 2)
    if extras.uses_dram:
        for read, written in ((wide, shape.columns), (shape.vector_lanes, shape.vector_lanes)):
            yield from _band_ports(read, written, banks, word)
        yield shape.columns, parts.ROUNDER
    else:  # only messages pass through the bands, a word at a time
        yield from _band_ports(word, word, 1, word)


def _band_ports(read: int, written: int, words: int, lanes: int) -> Iterator[_Count]:
    """A band's banks are half a word wide, as it may hold 16-bit values."""
    yield _next_up(parts.READ_LANE, 2 * words, read)
    yield _next_up(parts.WRITE_LANE, 2 * words, words * lanes)
    yield read + written / 2, parts.CHOICE  # between 16 and 32 bits


def _control(shape: EngineShape, extras: Extras) -> Iterator[_Count]:
    looks_up = Unit.LOOKUP in extras.units
    cursors = [*_ARRAY_TRACKS, *_VECTOR_TRACKS, *_LOOKUP_TRACKS * looks_up]
    yield sum(cursors) + len(cursors), parts.CURSOR_TRACK
    yield LEVELS * (_ARRAY_TRACKS[1] + 1), parts.CHOICE  # the array rewinds its sums cursor
    yield 1, parts.SEQUENCER
    if looks_up:
        yield shape.lanes, parts.FLOAT_ADD
        yield from [(1, parts.LOOKUP_CONTROL), (1, parts.INTEGER_MULTIPLY)]
    yield 3, parts.INTEGER_MULTIPLY  # each process moves its addresses on from band to band


def _dram_ports(shape: EngineShape, extras: Extras) -> Iterator[_Count]:
    """A narrower port is taken to shrink, down to 64 bits. Each mover has a loop for the host's
    buffer and one for the stage's own, and each loop its way into the bands."""
    yield max(32 * shape.beat_lanes, 64) / parts.AXI_PORT_BITS, parts.AXI_PORT
    yield from control_port(11)
    band = geometry(shape, "fetched", extras)
    parcel = max(shape.beat_lanes, band.word_values)
    yield 4, parts.MOVER
    yield _next_up(parts.READ_LANE, band.banks, 2 * parcel)
    yield 2 * parcel, parts.CHOICE  # a parcel goes to every bank, and only their enables differ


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
