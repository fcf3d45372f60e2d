"""Cuts the primitives over tensors that lie in DRAM into bands that fit on chip.

A band is a range of the outermost loop or two, such as some rows of one sample's image, and so a
run of addresses in each operand. The primitives of a chain get the same bands where that suits the
array, so that the engine can take a band through all of them before it spills.
A primitive that has no such bands is left to `tiles.py`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import permutations

from bapipe_hls._fpga.network import ByLayer, Network
from bapipe_hls._fpga.passes.pieces import nested, partitions, scratch_like
from bapipe_hls._fpga.passes.tiles import BandError, cut_into_tiles
from bapipe_hls._graph.weights import resized
from bapipe_hls._ir.primitive import Access, Bands, Index, Op, Primitive, Scan
from bapipe_hls._ir.products import busy_share
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import Buffer, Home, round_up

Counts = tuple[int, ...]  # of bands along each loop that may be cut
OPERANDS = 4  # a phase should have room for this many bands of a primitive's largest operand
_FEWEST_WORDS = 3  # of rows: with fewer, the array spends too long on loading tiles
_MOST_ROOM = 3  # times the plan's, for layers whose weights leave the chip nearly empty
_TYPICAL_WORDS = 2  # a typical array multiplies this many squares of words a cycle
_BAND_START_CYCLES = 200


class _Choice:
    """The ways to cut one primitive."""

    def __init__(self, primitive: Primitive, tier: DramTier, lanes: int) -> None:
        self.primitive, self._lanes, self._extents = primitive, lanes, primitive.inner_extents
        self._in_dram = [x for x in (primitive.out, *primitive.inputs) if tier.holds(x.buffer)]
        self._tier = tier
        self.loops = self._outermost() if self._in_dram else []
        self.key = tuple(self._extents[loop] for loop in self.loops)

    def _outermost(self) -> list[int]:
        """The outermost loop or two of the largest operand, preferably of one that is not read
        through overlapping windows."""
        primitive, extents = self.primitive, self._extents

        def size(x: Access) -> tuple[bool, bool, int]:
            plain = not any(_overlaps(index, extents) for index in x.indices)
            return x.buffer.home is Home.ACTIVATION, plain, len(x.span(extents))

        strides = dict(max((primitive.out, *primitive.inputs), key=size).address.terms)
        order = sorted((i for i in strides if extents[i] > 1), key=lambda i: -abs(strides[i]))
        loops: list[int] = []
        while len(loops) < min(2, len(order)) and self._may_cut(order[len(loops)]):
            loops.append(order[len(loops)])
        return loops

    def _may_cut(self, loop: int) -> bool:
        """Words stay whole, and so does a product's sum unless it adds in place."""
        p = self.primitive
        if p.op is Op.LOOKUP:
            adds_on_chip = p.adds_to_out and p.out not in self._in_dram
            return (adds_on_chip or loop in p.out.loops) and loop not in (
                p.out.lane_loop,
                len(p.extents) - 1,
            )
        if p.op is Op.PRODUCT:
            whole_words = all(x.lane_loop != loop for x in (p.out, *p.inputs))
            return whole_words and (p.adds_to_out or loop in p.out.loops)
        return p.out.lane_loop != loop

    def _within(self, counts: Counts) -> tuple[int, ...]:
        extents = self._extents
        for loop, count in zip(self.loops, counts, strict=True):
            extents = resized(extents, loop, extents[loop] // count)
        return extents

    @cached_property
    def _strides(self) -> list[dict[int, int]]:
        return [dict(x.address.terms) for x in (self.primitive.out, *self._in_dram)]

    def _floats(self, counts: Counts) -> tuple[int, int]:
        """What is fetched for one band, and what is spilled."""
        extents, out = self._within(counts), self.primitive.out
        sizes = {x: len(x.span(extents)) >> (x.buffer in self._tier.bf16) for x in self._in_dram}
        fetched = sum(size for x, size in sizes.items() if x != out or self._keeps_the_rest)
        return fetched, sizes.get(out, 0)

    @cached_property
    def _keeps_the_rest(self) -> bool:
        """Whether it writes only some columns, so that room must be left to fetch the others."""
        out, extents = self.primitive.out, self._extents
        if not self._tier.is_lean or out.lane_loop is None:
            return False
        if any(index.terms and index.loop is None for index in out.indices):
            return False
        others = (abs(x) for i, x in out.address.terms if i != out.lane_loop and extents[i] > 1)
        return min(others, default=0) > round_up(extents[out.lane_loop], self._lanes)

    def allows(self, counts: Counts, room: int, operands: int = 1) -> bool:
        """Whether that many of any operand's bands fit the room."""
        if self._tier.is_lean and operands == 1:  # then they must all fit it together
            return self.allows_alone(counts, room)
        extents, bf16 = self._within(counts), self._tier.bf16 if operands > 1 else ()
        sizes = (len(x.span(extents)) >> (x.buffer in bf16) for x in self._in_dram)
        fits = all(size * operands <= room for size in sizes)
        return fits and self._is_sound(counts)

    def allows_alone(self, counts: Counts, room: int) -> bool:
        """With no others to share the room, it may fill it with bf16 values, two to a float."""
        return max(self._floats(counts)) <= room and self._is_sound(counts)

    def may_join(self, counts: Counts, room: int) -> bool:
        """Whether a map can have a product's bands, and leave it some room."""
        is_cut = counts in partitions(self.key)
        return is_cut and self.allows(counts, room, 2) and self.allows_alone(counts, room)

    def _is_sound(self, counts: Counts) -> bool:
        """Whether every band starts on a word, and no two bands of the output overlap."""
        extents = self._within(counts)
        cut = [loop for loop, count in zip(self.loops, counts, strict=True) if count > 1]
        steps = [[abs(x.get(loop, 0)) * extents[loop] for loop in cut] for x in self._strides]
        written = (
            len(self.primitive.out.span(extents)) if self.primitive.out in self._in_dram else 0
        )
        apart = all(step == 0 or step >= written for step in steps[0])
        return apart and all(step % self._lanes == 0 for own in steps for step in own)

    def fewest(self, room: int, operands: int = 1) -> Counts | None:
        return next((x for x in partitions(self.key) if self.allows(x, room, operands)), None)

    def rows(self, counts: Counts) -> int:
        """Of a product: how many stream past a tile, or for a weight gradient are summed."""
        p, extents = self.primitive, self._within(counts)
        loops = p.reduced if p.adds_to_out else p.out.loops - {p.out.lane_loop}
        return math.prod(extents[loop] for loop in loops)

    def quickest(self, room: int) -> Counts | None:
        """For a weight gradient. Tiles of summed rows are padded, and the array waits for the
        first band. The cycles are those of a typical engine."""
        work = math.prod(self._extents) / (_TYPICAL_WORDS * self._lanes**2)

        def cycles(counts: Counts) -> float:
            rows, first = self.rows(counts), 2 * self._floats(counts)[0] / self._lanes
            return (
                work / busy_share(self.primitive, rows, self._lanes)
                + first
                + _BAND_START_CYCLES * math.prod(counts)
            )

        choices = [x for x in partitions(self.key) if self.allows_alone(x, room)]
        return min(choices, key=cycles) if choices else self.fewest(room)

    def cut(self, counts: Counts, room: int) -> Primitive:
        primitive, loops = self.primitive, []
        for loop, count in zip(self.loops, counts, strict=True):
            size = primitive.extents[loop] // count
            if count > 1 and size > 1 and primitive.op is Op.LOOKUP:  # its last loop must stay so
                primitive, loop = nested(primitive, loop, size, self._lanes)
            elif count > 1 and size > 1:
                outer, extents = len(primitive.extents), resized(primitive.extents, loop, size)
                change = {loop: Index(((loop, 1), (outer, size)))}
                primitive, loop = primitive.substituted(change, (*extents, count)), outer
            loops += [loop] * (count > 1)
        return replace(primitive, bands=Bands(tuple(loops), room))

    @property
    def buffers_in_dram(self) -> list[Buffer]:
        return [x.buffer for x in self._in_dram]

    @property
    def needs_bands(self) -> bool:
        return bool(self._in_dram) and not self.primitive.bands.room


def _overlaps(index: Index, extents: Sequence[int]) -> bool:
    positions = 1 + sum(abs(scale) * (extents[loop] - 1) for loop, scale in index.terms)
    return math.prod(extents[loop] for loop, _ in index.terms) > positions


_Cut = tuple[Counts, int]  # and the room that those bands have


def cut_into_bands(network: Network) -> Network:
    """A sum over several bands must stay on chip between them, so its result is pinned there."""
    tier = network.tier
    if (room := tier.band_values) is None:
        return network
    count = len(network.graph.layers)
    both = _banded(
        (*network.training.layers, *network.backward[::-1]), network, room, _FEWEST_WORDS
    )
    # Without BatchNorm's sums, prediction might take larger bands, and so set the memories' sizes.
    words = 1 if network.trains_batchnorm else _FEWEST_WORDS
    prediction = _banded(network.prediction.layers, network, room, words)
    pinned = tier.pinned.union(p.out.buffer for x in (*both, *prediction) for p in x if p.resumes)
    return replace(
        network,
        tier=replace(tier, pinned=pinned, bf16=tier.bf16 - pinned),
        training=replace(network.training, layers=both[:count]),
        backward=both[count:][::-1],
        prediction=replace(network.prediction, layers=prediction),
    )


def _banded(layers: ByLayer, network: Network, room: int, fewest_words: int) -> ByLayer:
    tier, lanes = network.tier, network.lanes
    choices = [[_Choice(p, tier, lanes) for p in layer] for layer in layers]
    in_order, cuts = [choice for layer in choices for choice in layer], dict[_Choice, _Cut]()
    chains = list(_chains(in_order))
    for members in chains:
        cuts |= _together(members, room, fewest_words * lanes, network)
    cuts |= _like_strided_products(in_order, chains, cuts)
    cut = {x: x.cut(*own) for x, own in (cuts | _like_their_readers(in_order, cuts)).items()}

    def pieces(choice: _Choice) -> list[Primitive]:
        if choice in cut or not choice.needs_bands:
            return _with_small_sums(cut.get(choice, choice.primitive), room, lanes)
        return cut_into_tiles(choice.primitive, tier, room, lanes)

    return tuple(tuple(p for choice in layer for p in pieces(choice)) for layer in choices)


def _with_small_sums(p: Primitive, room: int, lanes: int) -> list[Primitive]:
    """A result that is summed over the inner bands would stay on chip. If it is large, the outer
    bands become a scan, each of whose steps sums its own part and then stores it."""
    if p.out.buffer.size <= room or p.scan or not p.resumes or p.resumes != [*p.bands.loops[1:]]:
        return [p]
    outer, inner = p.bands.loops
    scan, out = Scan(outer, p.extents[outer]), p.out.substituted({outer: Index()})
    part = scratch_like(out, p.extents, lanes)
    storing = Primitive(Op.MULTIPLY_ADD, p.extents_of(p.out.loops), p.out, (part, 1.0), p.note)
    return [
        replace(p, out=part, scan=scan, bands=Bands((inner,), p.bands.room)),
        replace(storing, scan=scan, bands=Bands((), p.bands.room)),
    ]


def _chains(choices: Sequence[_Choice]) -> Iterable[list[_Choice]]:
    """The primitives that might share a phase: they have equal outermost loops, they meet in a
    tensor, and no sum over the samples, such as BatchNorm's, lies between them."""
    sums_before: dict[Buffer, int] = {}
    parents: dict[object, object] = {}

    def root(x: object) -> object:
        while (parent := parents.get(x, x)) != x:
            parents[x], x = parents.get(parent, parent), parent
        return x

    readers = Counter(b for x in choices for b in {y.buffer for y in x.primitive.inputs})
    for choice in choices:
        p = choice.primitive
        level = max((sums_before.get(x.buffer, 0) for x in p.inputs), default=0)
        if p.out.buffer.home is Home.ACTIVATION:
            sums_samples = 0 not in p.out.loops and any(0 in x.loops for x in p.inputs)
            sums_before[p.out.buffer] = max(level + sums_samples, sums_before.get(p.out.buffer, 0))
        for buffer in choice.buffers_in_dram:  # a tensor's only reader draws its writer along
            parents[root((choice.key, buffer, level * (readers[buffer] > 1)))] = root(choice)
    chains = defaultdict(list)
    for choice in choices:
        if choice.needs_bands:
            chains[root(choice)].append(choice)
    return chains.values()


def _like_strided_products(
    choices: Sequence[_Choice], chains: Iterable[Sequence[_Choice]], cuts: Mapping[_Choice, _Cut]
) -> dict[_Choice, _Cut]:
    """A strided convolution has fewer rows than the maps on its input's side. If their chain has
    no product of its own, it takes the convolution's bands if it can."""
    products = {x for x in cuts if x.primitive.op is Op.PRODUCT and not x.primitive.adds_to_out}
    writers = {x.primitive.out.buffer: x for x in choices}
    beside: dict[_Choice, _Cut] = {}
    for buffer, reader in _first_readers(choices).items():
        if (writer := writers.get(buffer)) and buffer in writer.buffers_in_dram:
            beside |= {x: cuts[y] for x, y in permutations((writer, reader)) if y in products}
    found: dict[_Choice, _Cut] = {}
    for members in chains:
        maps = [x for x in members if not x.primitive.adds_to_out]
        cut = next(filter(None, map(beside.get, maps)), None)
        if cut and all(x in cuts and x not in products and x.may_join(*cut) for x in maps):
            found |= dict.fromkeys(maps, cut)
    return found


def _first_readers(choices: Sequence[_Choice]) -> dict[Buffer, _Choice]:
    return {x.buffer: choice for choice in reversed(choices) for x in choice.primitive.inputs}


def _like_their_readers(
    choices: Sequence[_Choice], cuts: Mapping[_Choice, _Cut]
) -> dict[_Choice, _Cut]:
    """The maps that fill in a strided gradient have fewer rows than the chain that reads it. They
    take its bands if they can."""
    first_readers, writers = _first_readers(choices), defaultdict[Buffer, list[_Choice]](list)
    for choice in reversed(choices):
        writers[choice.primitive.out.buffer].append(choice)
    found: dict[_Choice, _Cut] = {}
    for buffer, pieces in writers.items():
        if len(pieces) > 1 and (reader := first_readers.get(buffer)) and reader in cuts:
            counts, room = cuts[reader]
            if all(
                x in cuts
                and x.primitive.op is not Op.PRODUCT
                and not x.primitive.out.view.partial
                and counts in partitions(x.key)
                and x.allows_alone(counts, room)
                for x in pieces
            ):
                found |= dict.fromkeys(pieces, cuts[reader])
    return found


def _together(
    members: Sequence[_Choice], room: int, fewest_rows: int, network: Network
) -> dict[_Choice, _Cut]:
    """Cuts a chain into equal bands if it can. It leaves out the primitives that have no bands."""
    tier = network.tier
    products = [x for x in members if x.primitive.op is Op.PRODUCT]
    # In a lean tier one window serves all layers, so small weights leave no room.
    if not tier.is_lean and all(tier.bf16.isdisjoint(x.buffers_in_dram) for x in members):
        weights = (x.buffer.size for c in products for x in c.primitive.inputs if x.buffer.tiled)
        room = max(room, _MOST_ROOM * room - max(weights, default=_MOST_ROOM * room))
    found = {member: _own_counts(member, room) for member in members}
    own = {member: counts for member, counts in found.items() if counts is not None}
    if len(own) < len(found) and not tier.may_tile:
        note = next(x.primitive.note for x in found if x not in own)
        raise BandError(f"A layer's {note!r} has no plain bands of {room:,} values.")
    sharing = [x for x in own if not x.primitive.adds_to_out]
    if not sharing:
        return {member: (counts, room) for member, counts in own.items()}
    # The products' own bands are the largest that fit, so they say how many rows can be had.
    wanted = {x: min(fewest_rows, x.rows(own[x])) for x in products if x in sharing}
    finest = max(own[x] for x in sharing)
    options = [x for x in partitions(members[0].key) if x <= finest][::-1]
    common = next(x for x in options if all(y.rows(x) >= rows for y, rows in wanted.items()))
    for x in own:
        if x in wanted or (x in sharing and common >= own[x]):
            joins = x.allows(common, room) or x.allows_alone(common, room)
        elif x in sharing:
            joins = x.may_join(common, room)
        else:
            is_busy = x.rows(common) >= min(fewest_rows, x.rows(own[x]))
            joins = (
                network.shares_its_fetch(x.primitive) and is_busy and x.allows_alone(common, room)
            )
        own[x] = common if joins else own[x]
    for product in (x for x in wanted if x.rows(own[x]) < network.lanes):
        # The phases of a strided gradient fill in one another's bands.
        siblings = [x for x in sharing if x.primitive.out.buffer is product.primitive.out.buffer]
        roomy = (
            x for x in partitions(product.key) if all(y.allows_alone(x, room) for y in siblings)
        )
        own |= dict.fromkeys(siblings, min(next(roomy, own[product]), own[product]))
    return {member: (counts, room) for member, counts in own.items()}


def _own_counts(choice: _Choice, room: int) -> Counts | None:
    """The bands that would suit this primitive alone."""
    p, counts = choice.primitive, None
    if p.op is Op.PRODUCT and p.adds_to_out:
        counts = choice.quickest(room)
    elif p.op is not Op.PRODUCT and p.inputs:
        counts = choice.fewest(room, OPERANDS)
    return choice.fewest(room) if counts is None else counts
