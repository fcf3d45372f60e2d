"""How long the MAC array takes over a product: the passes of `array_control.hpp`."""

from typing import NamedTuple

from bapipe_hls._fpga.instructions import Instruction, Track, points
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._ir.products import Orientation
from bapipe_hls._ir.views import Home, ceil_div

PACK = "kPack"  # the mode that quantises weights
_AMONG_TENSORS = (Home.ACTIVATION, Home.FETCHED, Home.PASSING)  # which the array reads by one port


class _TileCycles(NamedTuple):
    alone: int  # from the first read of B to the last result
    period: int  # what each further tile adds, without idling


def _is_turned(instruction: Instruction) -> bool:
    return instruction.mode == Orientation.TURNED_STREAM.value


def _tile_cycles(instruction: Instruction, shape: EngineShape) -> _TileCycles:
    fill, group = instruction.fill, instruction.group
    packed, turns_a = instruction.packed is not None, _is_turned(instruction)
    by_columns = instruction.mode == Orientation.TURNED_TILE.value
    turns_b = shape.block_float and not packed and not by_columns
    b_in_state = not packed and instruction.buffers[Track.B].home not in _AMONG_TENSORS
    own_way = packed or (b_in_state and not shape.block_float)
    overlaps = (turns_a or own_way) and not (b_in_state and instruction.in_place)

    load = fill + (not turns_b)
    columns = min(shape.rows, instruction.limits[Track.LANE] + 1)
    turn = turns_b * max(columns + 1, turns_a * fill)
    groups = turns_a * (points(instruction.rows) - turns_b) * group
    alone = load + turn + groups + group
    return _TileCycles(alone, alone - overlaps * min(load, group))


def tile_count(instruction: Instruction) -> int:
    """How many tiles add up to one result."""
    return ceil_div(points(instruction.sums), instruction.fill if _is_turned(instruction) else 1)


def busy_tile_cycles(instruction: Instruction, shape: EngineShape) -> int:
    """From one tile to the next."""
    return _tile_cycles(instruction, shape).period


def array_cycles(instruction: Instruction, shape: EngineShape) -> int:
    alone, period = _tile_cycles(instruction, shape)
    tiles = points(instruction.outer) * tile_count(instruction)
    return alone + (tiles - 1) * (period + instruction.idle) + shape.array_depth


def array_partial_rows(instruction: Instruction) -> int:
    if instruction.in_place or instruction.mode == PACK or tile_count(instruction) == 1:
        return 0
    return instruction.group * (points(instruction.rows) if _is_turned(instruction) else 1)
