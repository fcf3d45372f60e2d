"""Splits a long reduction with few outputs in two, so that the first part keeps the lanes busy.

An addition takes several cycles, so the vector unit returns to the same sum only after
REUSE_DISTANCE others. The first part therefore keeps partial sums apart, and the second adds them.
"""

import math
from dataclasses import replace

from bapipe_hls._graph.weights import resized
from bapipe_hls._primitives.bands import OPERANDS
from bapipe_hls._primitives.ir import Access, Index, Op, Operand, Primitive, access, along
from bapipe_hls._primitives.tier import Tier
from bapipe_hls._primitives.views import ceil_div, divisors, lane_view

# Covers the slowest reported float adder (11 stages), a memory's read and write, and their muxes.
REUSE_DISTANCE = 16
# About what one more instruction costs, in cycles.
_OVERHEAD = 64
_WIDEST_WORDS = 4  # of any vector unit
_FEWEST_TERMS = 16  # in each of a sample's own partial sums, so that they take little memory


def spread(primitive: Primitive, lanes: int, tier: Tier) -> list[Primitive]:
    if primitive.shares:
        return _by_sample(primitive, primitive.shares, lanes, tier)
    reduced = primitive.reduced
    if primitive.op in (Op.PRODUCT, Op.LOOKUP) or not reduced:
        return [primitive]
    kept = [loop for loop in sorted(primitive.out.loops) if primitive.extents[loop] > 1]
    lane = primitive.out.lane_loop
    apart: list[int] = []
    if not primitive.runs_in_lanes(lane) or lane not in kept:
        across = [x.lane_loop for x in primitive.inputs if x.lane_loop in reduced]
        if across and primitive.runs_in_lanes(across[0]) and len(reduced) == 1:
            primitive = _by_words(primitive, across[0], lanes)
            reduced = primitive.reduced
        if across and primitive.runs_in_lanes(across[0]) and len(reduced) > 1:
            lane = across[0]
            apart = [loop for loop in reduced if loop == lane]
    others = [loop for loop in reduced if loop not in apart]
    wide = primitive.runs_in_lanes(lane)
    rows = math.prod(primitive.extents[loop] for loop in kept if not (wide and loop == lane))
    if wide and lane in kept + apart:
        assert lane is not None
        rows *= ceil_div(primitive.extents[lane], _WIDEST_WORDS * lanes)
    loop, ways = _best_split(primitive, others, rows)
    if ways > 1:
        apart.append(len(primitive.extents))
        primitive = _dealt(primitive, loop, ways)
    return _in_two(primitive, kept + apart, lane, lanes) if apart else [primitive]


def _dealt(primitive: Primitive, loop: int, ways: int) -> Primitive:
    """With a new last loop, which takes that many steps of `loop` at a time."""
    extents = (*resized(primitive.extents, loop, primitive.extents[loop] // ways), ways)
    return primitive.substituted({loop: Index(((loop, ways), (len(extents) - 1, 1)))}, extents)


def _by_sample(primitive: Primitive, shares: Access, lanes: int, tier: Tier) -> list[Primitive]:
    """The first part keeps the samples apart too, and the second weights them as it adds them."""
    lane, (x,) = primitive.out.lane_loop, primitive.inputs
    assert lane is not None
    samples = together = primitive.extents[0]
    if tier.band_values and tier.holds(x.buffer):
        together = min(samples, max(1, samples * tier.band_values // (OPERANDS * x.buffer.size)))
    apart = [0, lane]
    if within := primitive.reduced[1:]:
        rows = together * ceil_div(primitive.extents[lane], _WIDEST_WORDS * lanes)
        terms = math.prod(primitive.extents[loop] for loop in within)
        loop, ways = _best_split(primitive, within, rows, max(1, terms // _FEWEST_TERMS))
        if ways > 1:
            apart.append(len(primitive.extents))
            primitive = _dealt(primitive, loop, ways)
    parts, finish = _in_two(replace(primitive, shares=None), apart, lane, lanes)
    return [parts, *spread(replace(finish, operands=(parts.out, shares)), lanes, tier)]


def _by_words(primitive: Primitive, loop: int, lanes: int) -> Primitive:
    """A long loop along the lanes becomes one over words, and one within a word."""
    words, rest = divmod(primitive.extents[loop], lanes)
    if rest or words < REUSE_DISTANCE:
        return primitive

    def change(x: Operand) -> Operand:
        if not isinstance(x, Access) or x.lane_loop != loop:
            return x
        view = x.view
        assert view.lane is not None
        shape = (*resized(view.shape, view.lane, lanes), words)
        view = replace(view, shape=shape, strides=(*view.strides, lanes))
        return Access(view, (*x.indices, along(len(primitive.extents))))

    extents = (*resized(primitive.extents, loop, lanes), words)
    return replace(primitive, extents=extents, operands=tuple(map(change, primitive.operands)))


def _best_split(
    primitive: Primitive, loops: list[int], rows: int, most: float = math.inf
) -> tuple[int, int]:
    """The loop to split, and how many partial sums to keep. Bands want the outer loops whole."""
    blocks = math.prod(primitive.extents[loop] for loop in loops)

    def cycles(choice: tuple[int, int]) -> int:
        ways = choice[1]
        second = ways * max(rows, REUSE_DISTANCE) + _OVERHEAD if ways > 1 else 0
        return blocks // ways * max(rows * ways, REUSE_DISTANCE) + second

    choices = ((loop, d) for loop in loops[::-1] for d in divisors(primitive.extents[loop]))
    return min((x for x in choices if x[1] <= most), key=cycles)


def _in_two(
    primitive: Primitive, loops: list[int], lane: int | None, lanes: int
) -> list[Primitive]:
    """The first part keeps `loops` apart, and the second finishes the reduction."""
    shape = tuple(primitive.extents[loop] for loop in loops)
    view = lane_view(shape, loops.index(lane) if lane in loops else len(loops) - 1, lanes)
    partial = access(view, *loops)
    extents = primitive.extents_of(loops)
    finish = replace(primitive, op=Op.MULTIPLY_ADD, extents=extents, operands=(partial, 1.0))
    return [replace(primitive, out=partial, note=f"{primitive.note}, in parts"), finish]
