"""Chooses common bands for chains of primitives over rows, such as a transformer's.

A dense layer, its activation and a normalisation can take a band through together only if all
three are cut alike. Each has its own best cut, so this weighs that against the trips to DRAM that
a difference would cost. Work on a row's statistics, which stay on chip, is cut too, so that it does
not end a phase. Images, weights' gradients and whatever has no plain bands are left to `bands.py`.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, takewhile
from operator import eq
from typing import NamedTuple

from bapipe_hls._fpga.network import ByLayer, Network
from bapipe_hls._fpga.passes.pieces import nested, partitions
from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import resized
from bapipe_hls._ir.primitive import Bands, Index, Op, Primitive
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import Buffer, Home, round_up

Counts = tuple[int, ...]  # of bands, along the loops that are cut
Costs = Mapping[Counts, float]  # in the cycles of a typical engine, which these describe:
_INSTRUCTION_CYCLES, _BURST_CYCLES = 100, 80
_WORD_CYCLES = 2.5  # to move a word of floats from or to DRAM
_ARRAY_WORDS = 2  # along one side of the array
_SHARING_A_PHASE = 4  # so many primitives share the wait for a phase's first and last band
_NEAR = 24  # primitives; those further apart will not share a phase
_ON_IMAGES = (ops.AveragePool, ops.BatchNorm, ops.Conv, ops.InstanceNorm, ops.MaxPool)


def band_rows(network: Network) -> Network:
    tier, lanes = network.tier, network.lanes
    if tier.band_values is None:
        return network
    of_rows = _works_on_rows(network.graph)

    def banded(layers: ByLayer, read_later: Iterable[Primitive], way: int = 1) -> ByLayer:
        chosen = [layer for layer, is_ours in zip(layers, of_rows, strict=True) if is_ours]
        spilled = {x.buffer for p in read_later for x in p.inputs}
        cut = iter(_cut_alike(list(chain(*chosen[::way])), spilled, tier, lanes))
        pairs = list(zip(layers, of_rows, strict=True))[::way]
        return tuple(tuple(next(cut) for _ in x) if is_ours else x for x, is_ours in pairs)[::way]

    backward = list(chain(*network.backward))
    return replace(
        network,
        training=replace(network.training, layers=banded(network.training.layers, backward)),
        prediction=replace(network.prediction, layers=banded(network.prediction.layers, ())),
        backward=banded(network.backward, (p for p in backward if p.adds_to_out), -1),
    )


def _works_on_rows(graph: Graph) -> list[bool]:
    """For each layer. An image stays one until a layer changes its rank."""
    ranks, found = dict[str, int](), []
    for layer in graph.layers:
        read = {ranks[x] for x in layer.inputs if isinstance(x, str) and x in ranks}
        makes_images = isinstance(layer.operation, _ON_IMAGES)
        if makes_images or len(layer.shape) in read:
            ranks |= dict.fromkeys(layer.outputs, len(layer.shape))
        found.append(not makes_images and not read)
    return found


class _Operand(NamedTuple):
    address: Index
    lane_loop: int | None
    in_dram: bool
    is_bf16: bool


class _Form(NamedTuple):
    """All of a primitive that decides its bands."""

    extents: tuple[int, ...]
    operands: tuple[_Operand, ...]  # the output first
    kept: frozenset[int]  # the loops that index the output
    loops: tuple[int, ...]  # those that may be cut, outermost first
    is_product: bool


def _form_of(p: Primitive, tier: DramTier) -> _Form:
    extents, accesses = p.inner_extents, dict.fromkeys((p.out, *p.inputs))
    largest = max(accesses, key=lambda x: (x.buffer.home is Home.ACTIVATION, len(x.span(extents))))
    order = sorted(largest.address.terms, key=lambda term: -abs(term[1]))
    operands = (
        _Operand(x.address, x.lane_loop, tier.holds(x.buffer), x.buffer in tier.bf16)
        for x in accesses
    )
    loops = tuple(loop for loop, _ in order if extents[loop] > 1)[:2]
    return _Form(extents, tuple(operands), frozenset(p.out.loops), loops, p.op is Op.PRODUCT)


def _is_sound(form: _Form, within: tuple[int, ...], lanes: int) -> bool:
    """Whether words stay whole, bands of the output lie apart, and sums can go on between them."""
    out, in_dram = form.operands[0], [x for x in form.operands if x.in_dram]
    written = len(out.address.span(within)) * out.in_dram
    for loop in (x for x in form.loops if within[x] < form.extents[x]):
        steps = [abs(dict(x.address.terms).get(loop, 0)) * within[loop] for x in (out, *in_dram)]
        if any(step % lanes for step in steps) or steps[0] < written:
            return False
        if loop not in form.kept and (form.is_product or not in_dram):
            return False
        if form.is_product and any(x.lane_loop == loop for x in form.operands):
            return False
    return True


@lru_cache(maxsize=4096)  # a network's layers are much alike
def _costs(form: _Form, room: int, lanes: int) -> Costs:
    """For each cut that fits the room, about the cycles that depend on the cut."""
    extents, costs = form.extents, {}
    for counts in partitions([extents[loop] for loop in form.loops]):
        within, bands = extents, math.prod(counts)
        for loop, count in zip(form.loops, counts, strict=True):
            within = resized(within, loop, extents[loop] // count)
        spans = [len(x.address.span(within)) * x.in_dram for x in form.operands]
        pairs = list(zip(form.operands, spans, strict=True))
        gaps = [max(span - _values(x, within, lanes), 0) for x, span in pairs]
        spilled, *fetched = (span >> x.is_bf16 for x, span in pairs)
        # A band of the output that has gaps must be fetched too.
        if max(sum(fetched) + spilled * bool(gaps[0]), spilled) > room:
            continue
        if not _is_sound(form, within, lanes):
            continue
        largest, wasted = max(spans), sum(gaps)
        # The larger its bands, the likelier it is to overfill a phase.
        floats = largest * (bands * largest / room / 2 + 2 / _SHARING_A_PHASE) + 2 * bands * wasted
        cycles = floats * _WORD_CYCLES / lanes
        cycles += bands * (_INSTRUCTION_CYCLES + _BURST_CYCLES * bool(largest) / _SHARING_A_PHASE)
        if form.is_product:
            cycles += bands * _tile_cycles(form, within, lanes)
        costs[tuple(count for count in counts if count > 1)] = cycles
    return costs


def _values(x: _Operand, extents: Sequence[int], lanes: int) -> int:
    """How many it reads or writes, in whole words."""
    sizes = (
        round_up(extents[i], lanes) if i == x.lane_loop else extents[i] for i, _ in x.address.terms
    )
    return math.prod(sizes)


def _tile_cycles(form: _Form, extents: Sequence[int], lanes: int) -> float:
    """Of a product, each of whose tiles takes at least as long as it needs to load."""
    column = form.operands[0].lane_loop
    held = next(dict(x.address.terms) for x in form.operands[1:] if column in dict(x.address.terms))
    rows = math.prod(extents[loop] for loop in form.kept if loop not in held)
    tiles = math.prod(extents) / rows / (_ARRAY_WORDS * lanes**2)
    is_straight = sum(x.lane_loop == column for x in form.operands) > 1  # it loads by rows
    return tiles * max(rows, lanes if is_straight else _ARRAY_WORDS * lanes)


def _cut_alike(
    primitives: Sequence[Primitive], spilled: Container[Buffer], tier: DramTier, lanes: int
) -> list[Primitive]:
    """The `spilled` tensors go to DRAM whatever the cuts."""
    room = tier.band_values
    assert room
    forms = {
        i: _form_of(p, tier)
        for i, p in enumerate(primitives)
        if not p.adds_to_out and p.op is not Op.LOOKUP and not p.edges and not p.bands.room
    }
    costs = {i: own for i, form in forms.items() if (own := _costs(form, room, lanes))}
    links = list(_links(primitives, {i: forms[i] for i in costs}, spilled, tier, lanes))
    result = list(primitives)
    for i, counts in _cheapest(costs, links).items():
        if counts or any(x.in_dram for x in forms[i].operands):
            result[i] = _cut(primitives[i], forms[i].loops, counts, room, lanes)
    return result


def _cut(p: Primitive, loops: Sequence[int], counts: Counts, room: int, lanes: int) -> Primitive:
    rounds = []
    for loop, count in zip(loops, counts, strict=False):
        size = p.extents[loop] // count
        p, outer = nested(p, loop, size, lanes) if size > 1 else (p, loop)
        rounds.append(outer)
    return replace(p, bands=Bands(tuple(rounds), room))


class _Link(NamedTuple):
    """Two primitives that use one tensor in turn."""

    is_small: bool  # it holds statistics of the rows of a larger one
    distance: int
    earlier: int
    later: int
    cycles: float  # that are lost if their bands differ
    depth: int  # along so many loops, equal counts give them the same bands of the tensor
    fewest: float  # bands, with which one phase has room for both

    def holds_for(self, counts: Counts) -> bool:
        return len(counts) <= self.depth and math.prod(counts) >= self.fewest

    def other_end(self, primitive: int) -> int:
        return self.earlier + self.later - primitive


def _links(
    primitives: Sequence[Primitive],
    forms: Mapping[int, _Form],
    spilled: Container[Buffer],
    tier: DramTier,
    lanes: int,
) -> Iterator[_Link]:
    """Where the users of statistics differ, the tensor that those came from takes the trips."""
    last_use: dict[Buffer, int] = {}
    origins: dict[Buffer, tuple[int, int]] = {}  # its writer, and the floats that depend on it
    for later, form in forms.items():
        p = primitives[later]
        used = dict.fromkeys(x.buffer for x in (*p.inputs, p.out))
        for buffer in (b for b in used if b.home is Home.ACTIVATION):
            earlier, last_use[buffer] = last_use.get(buffer, -_NEAR - 1), later
            if later - earlier > _NEAR or primitives[earlier].scan is not p.scan:
                continue
            has_product = Op.PRODUCT in (p.op, primitives[earlier].op)
            if p.scan and has_product:
                continue  # a step's state and its gates' gradients go through DRAM anyway
            own = tier.floats(buffer) * tier.holds(buffer)
            writer, floats = origins.get(buffer, (-_NEAR - 1, 0))
            goes_anyway = later - writer > _NEAR or (buffer in spilled and own >= floats)
            if trips := own if goes_anyway else 2 * max(floats, own):
                cycles = trips * _WORD_CYCLES / lanes / (p.scan.steps if p.scan else 1)
                cycles /= 1 + has_product  # the array's work hides the trips on its side
                spans = (_spans(primitives[i], forms[i], buffer) for i in (earlier, later))
                depth = len(list(takewhile(bool, map(eq, *spans))))
                fewest = _fewest_bands(primitives[earlier], p, spilled, tier)
                yield _Link(floats > own, later - earlier, earlier, later, cycles, depth, fewest)
        if form.kept.issuperset(form.loops[:1]):
            is_statistic = bool(p.reduced) and p.op is not Op.PRODUCT
            sources = [origins[b][1] for b in used if b in origins and origins[b][1] > b.size]
            is_statistic |= bool(sources) and p.out.buffer.size < max(sources)
            sources += (tier.floats(b) for b in used if tier.holds(b))
            origins[p.out.buffer] = later, max(sources, default=0) * is_statistic


def _fewest_bands(
    first: Primitive, second: Primitive, spilled: Container[Buffer], tier: DramTier
) -> float:
    """With which a phase has room for both results, if the first goes to DRAM too."""
    if first.scan or first.out.buffer not in spilled:
        return 0
    results = {x.out.buffer for x in (first, second) if tier.holds(x.out.buffer)}
    return sum(map(tier.floats, results)) / (tier.band_values or math.inf)


def _spans(p: Primitive, form: _Form, buffer: Buffer) -> list[int]:
    """How far each loop that may be cut runs in that buffer."""
    steps = dict(next(x for x in (p.out, *p.inputs) if x.buffer is buffer).address.terms)
    return [steps.get(loop, 0) * form.extents[loop] for loop in form.loops]


def _forest(members: Iterable[int], links: Sequence[_Link]) -> dict[int, _Link | None]:
    """Each primitive's link to its parent, with parents first. These are the nearest links that
    form no cycle. One that is left out is lost with any link on the path between its ends, so each
    of those bears its cycles too."""
    roots = {i: i for i in members}

    def root(i: int) -> int:
        while roots[i] != i:
            roots[i] = i = roots[roots[i]]
        return i

    neighbours, left_out = defaultdict[int, dict[int, _Link]](dict), []
    for link in sorted(links):
        if root(a := link.earlier) != root(b := link.later):
            roots[root(a)] = root(b)
            neighbours[a][b] = neighbours[b][a] = link
        elif not link.is_small:  # those of its rows' statistics count a tensor many times over
            left_out.append(link)
    upward: dict[int, _Link | None] = {i: None for i in roots if root(i) == i}
    order = list(upward)
    for i in order:
        children = {x: link for x, link in neighbours[i].items() if x not in upward}
        upward |= children
        order += children
    places = {i: place for place, i in enumerate(order)}
    for _, _, a, b, cycles, *_ in left_out:
        while a != b:
            a, b = sorted((a, b), key=places.__getitem__)
            above = upward[b]
            assert above
            upward[b], b = above._replace(cycles=above.cycles + cycles), above.other_end(b)
    return upward


def _cheapest(costs: Mapping[int, Costs], links: Sequence[_Link]) -> dict[int, Counts]:
    """A cut for each primitive. On a forest of links, dynamic programming finds the least sum."""
    upward, totals = _forest(costs, links), {i: dict(own) for i, own in costs.items()}
    for i, link in reversed(upward.items()):
        if link:
            apart, above = min(totals[i].values()) + link.cycles, totals[link.other_end(i)]
            for counts in above:
                alike = totals[i].get(counts, apart) if link.holds_for(counts) else apart
                above[counts] += min(alike, apart)
    chosen: dict[int, Counts] = {}
    for i, link in upward.items():
        own = totals[i]
        if link and (counts := chosen[link.other_end(i)]) in own and link.holds_for(counts):
            own[counts] -= link.cycles
        chosen[i] = min(own, key=own.__getitem__)
    return chosen
