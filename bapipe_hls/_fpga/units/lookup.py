"""Lookups, and their gradients, as instructions for the lookup unit."""

from bapipe_hls._fpga.isa import Instruction, Track, Unit
from bapipe_hls._fpga.units.cursors import Tracks, check_depth
from bapipe_hls._ir.primitive import Primitive, along


def lower_lookup(lookup: Primitive, lanes: int) -> Instruction:
    (source, positions), out = lookup.inputs, lookup.out
    lane, chosen = out.lane_loop, len(lookup.extents) - 1
    assert lane is not None
    accesses = {Track.A: source, Track.B: positions, Track.OUT: out}
    tracks = Tracks(
        lookup,
        {**{track: x.address for track, x in accesses.items()}, Track.LANE: along(lane)},
        {Track.LANE: lookup.extents[lane], Track.DEPTH: lookup.extents[chosen]},
    )
    outer = tracks.nest(sorted(positions.loops), {})
    rows = tracks.nest((i for i in range(chosen) if i not in positions.loops), {lane: lanes})
    check_depth(lookup.note, outer, rows)
    return Instruction(
        unit=Unit.LOOKUP,
        buffers={track: x.buffer for track, x in accesses.items()},
        origins=tracks.origins,
        limits=tracks.limits,
        outer=outer,
        rows=rows,
        advances=tracks.advances,
        in_place=lookup.adds_to_out,
        pitch=tracks.stride(chosen, Track.OUT if lookup.adds_to_out else Track.A),
        padding_row_plus_one=0 if lookup.padding_row is None else lookup.padding_row + 1,
    )
