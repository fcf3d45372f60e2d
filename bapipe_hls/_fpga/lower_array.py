"""Products as instructions for the MAC array."""

import math
from dataclasses import replace

from bapipe_hls._fpga.array_timing import busy_tile_cycles, tile_count
from bapipe_hls._fpga.instructions import Instruction, Track, Unit, points
from bapipe_hls._fpga.loops import Tracks, check_depth, merged, split_rows
from bapipe_hls._fpga.passes.reductions import REUSE_DISTANCE
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._ir.primitive import Primitive, along
from bapipe_hls._ir.products import Orientation, roles_of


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
        Unit.ARRAY,
        product.note,
        {Track.A: roles.streamed.buffer, Track.B: held, Track.OUT: product.out.buffer},
        Track.B if shape.block_float and held.tiled else None,
        tracks.origins,
        tracks.limits,
        outer,
        sums,
        rows,
        mode=roles.orientation.value,
        in_place=product.adds_to_out,
        fill=fill,
        group=group,
        pitch=pitch,
        advances=tracks.advances,
    )
    if tile_count(instruction) == 1:
        return instruction
    distance = shape.in_place_distance if product.adds_to_out else REUSE_DISTANCE
    return replace(instruction, idle=max(0, distance - busy_tile_cycles(instruction, shape)))
