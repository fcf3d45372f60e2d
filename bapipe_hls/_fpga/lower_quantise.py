"""Weights as instructions for the array's quantisers."""

from bapipe_hls._fpga.array_timing import PACK
from bapipe_hls._fpga.instructions import Instruction, Loop, Track, Unit
from bapipe_hls._fpga.loops import Tracks
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._ir.primitive import Primitive, along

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
        Unit.ARRAY,
        primitive.note,
        {track: x.buffer for track, x in ends.items()},
        Track.OUT,
        tracks.origins,
        tracks.limits,
        outer=tracks.nest(range(_COLUMN + 1), {_ROW: shape.lanes, _COLUMN: shape.columns}),
        sums=[Loop(2, (0,) * len(Track))],
        mode=PACK,
        fill=fill,
        group=1,
        pitch=tracks.stride(_ROW, Track.B),
        advances=tracks.advances,
    )
