"""Maps, reductions and moves as instructions for the vector unit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bapipe_hls._fpga.isa import (
    LEVELS,
    OPERANDS,
    Function,
    Instruction,
    Loop,
    Read,
    Track,
    Unit,
    points,
)
from bapipe_hls._fpga.shape import REUSE_DISTANCE, EngineShape
from bapipe_hls._fpga.units.cursors import Tracks, check_depth, split_rows
from bapipe_hls._ir.primitive import Access, Primitive, along
from bapipe_hls._ir.views import Home


def lower_vector(primitive: Primitive, shape: EngineShape) -> Instruction:
    out, lane = primitive.out, primitive.out.lane_loop
    if not primitive.runs_in_lanes(lane):
        lane = None
    sources = {OPERANDS[i]: x for i, x in enumerate(primitive.operands) if isinstance(x, Access)}
    indices = {track: x.address for track, x in (*sources.items(), (Track.OUT, out))}
    if draw := primitive.draw:
        indices[Track.A], indices[Track.B] = draw.element, draw.sample
    lengths, steps = {}, {}
    if lane is not None:
        indices[Track.LANE], lengths[Track.LANE] = along(lane), primitive.extents[lane]
        steps[lane] = shape.vector_lanes
    tracks = Tracks(primitive, indices, lengths)

    # In the order of the output's addresses, which a narrow instruction must keep to.
    order = sorted(out.loops, key=lambda loop: -abs(tracks.stride(loop, Track.OUT)))
    kept = tracks.nest(order, steps)
    base = Instruction(
        unit=Unit.VECTOR,
        buffers={track: x.buffer for track, x in (*sources.items(), (Track.OUT, out))},
        origins=tracks.origins,
        limits=tracks.limits,
        sums=tracks.nest(primitive.reduced, {}),
        function=Function[primitive.op.name],
        narrow=lane is None,
        folds=1 if lane is None else shape.vector_folds,
        by_max=primitive.by_max,
        salt=draw.salt if draw else 0,
        in_place=bool(primitive.resumes),
        resumes=sum(1 << primitive.rounds.index(loop) for loop in primitive.resumes),
        advances=tracks.advances,
    )
    candidates = [
        _blocked(base, primitive, lane, rows, outer)
        for rows, outer in _blockings(kept, list(sources), in_order=lane is None)
    ]
    best = min(candidates, key=lambda i: (len(i.outer) > LEVELS, vector_iterations(i)))
    check_depth(primitive.note, best.outer, best.sums)
    return best


def _blockings(
    kept: list[Loop], sources: list[Track], in_order: bool
) -> Iterator[tuple[list[Loop], list[Loop]]]:
    """All loops as one block; and for each operand, the block over which it can be held."""
    yield kept, []
    for track in sources:
        still = [loop for loop in kept if loop.strides[track] == 0]
        if still and len(still) < len(kept) and (not in_order or still == kept[: len(still)]):
            yield still, [loop for loop in kept if loop.strides[track] != 0]


def _blocked(
    base: Instruction, primitive: Primitive, lane: int | None, rows: list[Loop], outer: list[Loop]
) -> Instruction:
    rows, rest = split_rows(rows, keeps_partials=bool(base.sums))

    def read(track: int, source: Access) -> Read:
        moves = any(loop.strides[track] for loop in rows) or bool(primitive.edges_of(source))
        one_value = lane is None or source.lane_loop != lane
        return Read(moves, one_value, from_band=source.buffer.home is Home.FETCHED)

    operands = [
        read(i, x) if isinstance(x, Access) else x for i, x in enumerate(primitive.operands)
    ]
    instruction = replace(base, rows=rows, outer=rest + outer, operands=operands)
    if not base.sums:
        return instruction
    distance = REUSE_DISTANCE + base.folds - 1  # the first fold reads, and the last writes
    return replace(instruction, idle_cycles=max(0, distance - busy_block_cycles(instruction)))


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
    later = (points(instruction.sums) - 1) * (
        busy_block_cycles(instruction) + instruction.idle_cycles
    )
    first = busy_block_cycles(instruction, instruction.in_place)
    return points(instruction.outer) * (first + later)
