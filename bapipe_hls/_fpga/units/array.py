"""How long the MAC array takes over a product: the passes of `array_control.hpp`."""

import math
from dataclasses import replace
from typing import NamedTuple

from bapipe_hls._fpga.isa import ArrayMode, Instruction, Loop, Track, Unit, points
from bapipe_hls._fpga.shape import REUSE_DISTANCE, EngineShape
from bapipe_hls._fpga.units.cursors import Tracks, check_depth, merged, split_rows
from bapipe_hls._ir.primitive import Primitive, along
from bapipe_hls._ir.products import Orientation, roles_of
from bapipe_hls._ir.views import Home, ceil_div

_MODES = {
    Orientation.STRAIGHT: ArrayMode.STRAIGHT,
    Orientation.TURNED_TILE: ArrayMode.TRANSPOSE_B,
    Orientation.TURNED_STREAM: ArrayMode.TRANSPOSE_A,
}
_AMONG_TENSORS = (Home.ACTIVATION, Home.FETCHED, Home.PASSING)  # which the array reads by one port


class _TileCycles(NamedTuple):
    alone: int  # from the first read of B to the last result
    period: int  # what each further tile adds, without idling


def _is_turned(instruction: Instruction) -> bool:
    return instruction.array_mode is ArrayMode.TRANSPOSE_A


def _tile_cycles(instruction: Instruction, shape: EngineShape) -> _TileCycles:
    fill, group = instruction.tile_lines, instruction.group_rows
    packed, turns_a = instruction.packed is not None, _is_turned(instruction)
    by_columns = instruction.array_mode is ArrayMode.TRANSPOSE_B
    turns_b = shape.number_format.shares_exponents and not packed and not by_columns
    b_in_state = not packed and instruction.buffers[Track.B].home not in _AMONG_TENSORS
    own_way = packed or (b_in_state and not shape.number_format.shares_exponents)
    overlaps = (turns_a or own_way) and not (b_in_state and instruction.in_place)

    load = fill + (not turns_b)
    columns = min(shape.rows, instruction.limits[Track.LANE] + 1)
    turn = turns_b * max(columns + 1, turns_a * fill)
    groups = turns_a * (points(instruction.rows) - turns_b) * group
    alone = load + turn + groups + group
    return _TileCycles(alone, alone - overlaps * min(load, group))


def tile_count(instruction: Instruction) -> int:
    """How many tiles add up to one result."""
    return ceil_div(
        points(instruction.sums), instruction.tile_lines if _is_turned(instruction) else 1
    )


def busy_tile_cycles(instruction: Instruction, shape: EngineShape) -> int:
    """From one tile to the next."""
    return _tile_cycles(instruction, shape).period


def array_cycles(instruction: Instruction, shape: EngineShape) -> int:
    alone, period = _tile_cycles(instruction, shape)
    tiles = points(instruction.outer) * tile_count(instruction)
    return alone + (tiles - 1) * (period + instruction.idle_cycles) + shape.array_depth


def array_partial_rows(instruction: Instruction) -> int:
    if (
        instruction.in_place
        or instruction.array_mode is ArrayMode.PACK_WEIGHTS
        or tile_count(instruction) == 1
    ):
        return 0
    return instruction.group_rows * (points(instruction.rows) if _is_turned(instruction) else 1)


def lower_product(product: Primitive, shape: EngineShape) -> Instruction:
    roles = roles_of(product)
    depth, width = product.extents[roles.depth], product.extents[roles.column]
    tracks = Tracks(
        product,
        {
            Track.A: roles.streamed.address,
            Track.B: roles.held.address,
            Track.OUT: product.out.address,
            Track.LANE: along(roles.column),
            Track.DEPTH: along(roles.depth),
        },
        {Track.LANE: width, Track.DEPTH: depth},
    )
    steps = {roles.column: shape.columns, roles.depth: shape.rows}
    outer = tracks.nest([*roles.shared, roles.column], steps)
    sums, rows = tracks.nest(roles.summed, steps), tracks.nest(roles.rows, steps)

    if roles.orientation is Orientation.TURNED_STREAM:
        fill = min(shape.rows, math.prod(tracks.extents[loop] for loop in roles.summed))
        group, pitch = max(fill, min(shape.rows, depth)), tracks.stride(roles.depth, Track.OUT)
    else:
        rows, rest = split_rows(rows, keeps_partials=bool(sums))
        outer, group = merged([*rest, *outer]), points(rows)
        if roles.orientation is Orientation.STRAIGHT:
            fill, pitch = min(shape.rows, depth), tracks.stride(roles.depth, Track.B)
        else:
            fill, pitch = min(shape.columns, width), tracks.stride(roles.column, Track.B)
    check_depth(product.note, outer, sums, rows)

    held = roles.held.buffer
    instruction = Instruction(
        unit=Unit.ARRAY,
        buffers={Track.A: roles.streamed.buffer, Track.B: held, Track.OUT: product.out.buffer},
        packed=Track.B if shape.number_format.shares_exponents and held.tiled else None,
        origins=tracks.origins,
        limits=tracks.limits,
        outer=outer,
        sums=sums,
        rows=rows,
        array_mode=_MODES[roles.orientation],
        in_place=product.adds_to_out,
        tile_lines=fill,
        group_rows=group,
        pitch=pitch,
        advances=tracks.advances,
    )
    if tile_count(instruction) == 1:
        return instruction
    distance = shape.in_place_distance if product.adds_to_out else REUSE_DISTANCE
    return replace(instruction, idle_cycles=max(0, distance - busy_tile_cycles(instruction, shape)))


_ROW, _COLUMN = 2, 3


def lower_quantise(primitive: Primitive, shape: EngineShape) -> Instruction:
    """Its rows are whole squares, or fewer than one."""
    ends = {Track.B: primitive.inputs[0], Track.OUT: primitive.out}
    *_, rows, columns = primitive.extents
    fill, indices = min(shape.lanes, rows), {track: x.address for track, x in ends.items()}
    assert rows % fill == 0
    lengths = {Track.LANE: columns, Track.DEPTH: fill}
    tracks = Tracks(primitive, indices | {Track.LANE: along(_COLUMN)}, lengths)
    return Instruction(
        unit=Unit.ARRAY,
        buffers={track: x.buffer for track, x in ends.items()},
        packed=Track.OUT,
        origins=tracks.origins,
        limits=tracks.limits,
        outer=tracks.nest(range(_COLUMN + 1), {_ROW: shape.lanes, _COLUMN: shape.columns}),
        sums=[Loop(2, (0,) * len(Track))],
        array_mode=ArrayMode.PACK_WEIGHTS,
        tile_lines=fill,
        group_rows=1,
        pitch=tracks.stride(_ROW, Track.B),
        advances=tracks.advances,
    )
