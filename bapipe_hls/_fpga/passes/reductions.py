"""Splits a long reduction with few outputs in two, so that the first part keeps the lanes busy.

An addition takes several cycles, so the vector unit returns to the same sum only after
about 16 others. The first part therefore keeps partial sums apart, and the second adds them.
"""

import math
from dataclasses import replace

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.bands import OPERANDS
from bapipe_hls._graph.weights import resized
from bapipe_hls._ir.primitive import Access, Index, Op, Operand, Primitive, access, along
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import ceil_div, divisors, lane_view

# About what one more instruction costs, in cycles.
_REUSE = 16  # the engine's own distance depends on its clock, which is not known yet
_OVERHEAD = 64
_WIDEST_WORDS = 4  # of any vector unit
_FEWEST_TERMS = 16  # in each of a sample's own partial sums, so that they take little memory

_Split = tuple[int, int]  # a loop, and how many partial sums to keep along it


def split_reductions(network: Network) -> Network:
    return network.rewritten(lambda primitive: _split(primitive, network.lanes, network.tier))


def _split(primitive: Primitive, lanes: int, tier: DramTier) -> list[Primitive]:
    if primitive.shares:
        return _by_sample(primitive, primitive.shares, lanes, tier)
    reduced = primitive.reduced
    if primitive.op in (Op.PRODUCT, Op.LOOKUP) or not reduced:
        return [primitive]
    kept = [loop for loop in sorted(primitive.out.loops) if primitive.extents[loop] > 1]
    lane = primitive.out.lane_loop
    apart: list[int] = []  # the reduced loops along which the first part keeps its sums apart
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
    together = max(1, _samples_in_a_band(primitive, tier))
    extents = resized(primitive.extents, 0, together)
    rows = math.prod(extents[loop] for loop in kept if not (wide and loop == lane))
    if apart and tier.band_values and 0 in kept:  # a band may hold only a few long rows
        length = math.prod(primitive.extents[loop] for loop in reduced)
        rows = min(rows, max(1, tier.band_values // (OPERANDS * length)))
    elif wide and lane in kept and tier.band_values and reduced == [len(extents) - 1]:
        assert lane is not None  # or a few matrices, as it does of an attention's heads
        matrix = primitive.extents[lane] * primitive.extents[-1]
        rows = min(rows, max(1, tier.band_values // (OPERANDS * matrix)))
    if wide and lane in kept + apart:
        assert lane is not None
        rows *= ceil_div(primitive.extents[lane], _WIDEST_WORDS * lanes)
    choices = _splits(primitive, others)
    if tier.bands_by_sample and others[1:] and together < primitive.extents[0]:
        choices = [choice for choice in choices if choice[0] != 0]
    loop, ways = _best_split(primitive, others, rows, choices)
    if ways > 1:
        apart.append(len(primitive.extents))
        primitive = _interleaved(primitive, loop, ways)
    return _in_two(primitive, kept + apart, lane, lanes) if apart else [primitive]


def _interleaved(primitive: Primitive, loop: int, ways: int) -> Primitive:
    """With a new last loop, which takes that many steps of `loop` at a time."""
    extents = (*resized(primitive.extents, loop, primitive.extents[loop] // ways), ways)
    return primitive.substituted({loop: Index(((loop, ways), (len(extents) - 1, 1)))}, extents)


def _samples_in_a_band(primitive: Primitive, tier: DramTier) -> int:
    """About how many whole samples a band holds."""
    samples = primitive.extents[0]
    far = [x.buffer.size for x in primitive.inputs if tier.holds(x.buffer)]
    if not far or tier.band_values is None:
        return samples
    return min(samples, samples * tier.band_values // (OPERANDS * max(far)))


def _by_sample(primitive: Primitive, shares: Access, lanes: int, tier: DramTier) -> list[Primitive]:
    """The first part keeps the samples apart too, and the second weights them as it adds them."""
    lane, together = primitive.out.lane_loop, max(1, _samples_in_a_band(primitive, tier))
    assert lane is not None
    apart = [0, lane]
    if within := primitive.reduced[1:]:
        rows = together * ceil_div(primitive.extents[lane], _WIDEST_WORDS * lanes)
        terms = math.prod(primitive.extents[loop] for loop in within)
        choices = [x for x in _splits(primitive, within) if x[1] <= max(1, terms // _FEWEST_TERMS)]
        loop, ways = _best_split(primitive, within, rows, choices)
        if ways > 1:
            apart.append(len(primitive.extents))
            primitive = _interleaved(primitive, loop, ways)
    parts, finish = _in_two(replace(primitive, shares=None), apart, lane, lanes)
    return [parts, *_split(replace(finish, operands=(parts.out, shares)), lanes, tier)]


def _by_words(primitive: Primitive, loop: int, lanes: int) -> Primitive:
    """A long loop along the lanes becomes one over words, and one within a word."""
    words, rest = divmod(primitive.extents[loop], lanes)
    if rest or words < _REUSE:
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


def _splits(primitive: Primitive, loops: list[int]) -> list[_Split]:
    """Bands want the outer loops whole, so the inner ones come first."""
    return [(loop, d) for loop in loops[::-1] for d in divisors(primitive.extents[loop])]


def _best_split(primitive: Primitive, loops: list[int], rows: int, choices: list[_Split]) -> _Split:
    blocks = math.prod(primitive.extents[loop] for loop in loops)

    def cycles(choice: _Split) -> int:
        ways = choice[1]
        second = ways * max(rows, _REUSE) + _OVERHEAD if ways > 1 else 0
        return blocks // ways * max(rows * ways, _REUSE) + second

    return min(choices, key=cycles)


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
