"""A stage's parameters, gradients and optimizer state: on chip, in DRAM, and as the host sees them.

Buffers of one kind lie end to end in a pool, so that one instruction can cover them all.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.streaming import strip_of
from bapipe_hls._ir.views import Buffer, Home, end_to_end, round_up
from bapipe_hls._recipe.registry import OPTIMIZERS


class Pools(NamedTuple):
    on_chip: Buffer
    in_dram: Buffer


@dataclass(frozen=True, eq=False)
class State:
    """Addresses and sizes count values. They are given for each pool and for each of its members.

    The image is all of the state as the host loads and stores it. Trained parameters come first in
    it, and their gradients and moments follow in the same order. In each pool, the copies that are
    tied or replicated come first.
    """

    members: tuple[Buffer, ...]  # the parameters, running statistics and constants
    trained: Pools
    gradients: Pools
    moments: tuple[Pools, ...]
    statistics: Buffer
    pending: Buffer
    shared: frozenset[Buffer]  # the members that are tied or replicated
    # For each of the stage's runs, the parts of the two pools of gradients and of the pending
    # statistics that belong to the shared members which it is the first to use.
    shared_parts: tuple[tuple[Buffer, ...], ...]
    loss: Buffer
    scalars: Buffer  # the optimizer's settings
    image: tuple[Buffer, ...]  # each is one transfer
    offsets: Mapping[Buffer, int]  # in the image
    on_chip: Mapping[Buffer, int]
    in_dram: Mapping[Buffer, int]
    chip_size: int
    dram_size: int

    @property
    def size(self) -> int:
        return self.chip_size + self.dram_size


@dataclass(frozen=True, eq=False)
class Paging:
    """How the parameters in DRAM reach the chip."""

    paged: tuple[Buffer, ...]  # each is brought in for every primitive that reads it
    held: frozenset[Buffer]  # each is brought in once for all the steps of a scan
    resident: Mapping[Buffer, Buffer]  # each has a working copy, refreshed after every update
    packs_weights: bool  # the number format shares exponents

    def is_packed(self, buffer: Buffer) -> bool:
        """Whether the array reads it from the memory of packed weights."""
        return self.packs_weights and buffer.tiled is not None


class _Allocator:
    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.on_chip: dict[Buffer, int] = {}
        self.in_dram: dict[Buffer, int] = {}
        self.chip_size = self.dram_size = 0
        self.pools: list[Buffer] = []

    def pool(self, home: Home, members: Sequence[Buffer], in_dram: bool = False) -> Buffer:
        pool = Buffer(sum(member.size for member in members), home)
        addresses = self.in_dram if in_dram else self.on_chip
        start = self.dram_size if in_dram else self.chip_size
        for buffer, place in {pool: 0, **end_to_end(members)}.items():
            addresses[buffer] = start + place
            self.offsets[buffer] = self.chip_size + self.dram_size + place
        if in_dram:
            self.dram_size += pool.size
        else:
            self.chip_size += pool.size
        self.pools.append(pool)
        return pool

    def part_of(self, pool: Buffer, members: Sequence[Buffer]) -> Buffer:
        """The part of a pool that some neighbouring members fill."""
        part, first = Buffer(sum(x.size for x in members), pool.home), next(iter(members), pool)
        addresses = self.in_dram if pool in self.in_dram else self.on_chip
        addresses[part], self.offsets[part] = addresses[first], self.offsets[first]
        return part

    def both(self, home: Home, on_chip: Sequence[Buffer], in_dram: Sequence[Buffer]) -> Pools:
        return Pools(self.pool(home, on_chip), self.pool(home, in_dram, in_dram=True))


def place_state(
    network: Network, used: Sequence[Buffer], shared: Sequence[Collection[Buffer]] = ()
) -> State:
    """For a stage whose primitives use those buffers. `shared` has each run's shared copies."""
    store, tier, optimizer = network.store, network.tier, OPTIMIZERS[network.recipe.optimizer]
    first_run = {b: run for run, own in reversed(list(enumerate(shared))) for b in own}
    used = sorted(used, key=lambda buffer: first_run.get(buffer, len(shared)))

    def members(home: Home, in_dram: bool) -> list[Buffer]:
        found = (buffer for buffer in used if buffer.home is home)
        return [b for b in found if in_dram == (tier.holds_state and tier.is_large(b.size))]

    def partners(buffers: list[Buffer]) -> list[Buffer]:
        return [partner for buffer in buffers if (partner := store.copies[buffer].partner)]

    def shared_part(run: int, pool: Buffer, masters: list[Buffer]) -> Buffer:
        return memory.part_of(pool, partners([b for b in masters if first_run.get(b) == run]))

    small, large = members(Home.TRAINED, False), members(Home.TRAINED, True)
    small_fixed, large_fixed = members(Home.FIXED, False), members(Home.FIXED, True)
    running = [buffer for buffer in used if buffer.home is Home.STATISTIC]
    settings = Buffer(round_up(optimizer.scalar_count, network.lanes), Home.SCALARS)

    memory = _Allocator()
    trained = memory.both(Home.TRAINED, small, large)
    gradients = memory.both(Home.GRADIENT, partners(small), partners(large))
    moments = tuple(
        Pools(
            memory.pool(Home.MOMENT, [Buffer(trained.on_chip.size, Home.MOMENT)], tier.is_lean),
            memory.pool(Home.MOMENT, [Buffer(trained.in_dram.size, Home.MOMENT)], in_dram=True),
        )
        for _ in optimizer.moments
    )
    statistics = memory.pool(Home.STATISTIC, running)
    pending = memory.pool(Home.PENDING, partners(running))
    memory.both(Home.FIXED, small_fixed, large_fixed)
    loss = memory.pool(Home.SCALARS, [store.loss.buffer])
    scalars = memory.pool(Home.SCALARS, [settings])
    image = tuple(pool for pool in memory.pools if pool.size)
    if not memory.dram_size:  # then one transfer can move it all
        image = (whole := Buffer(memory.chip_size, Home.FIXED),)
        memory.offsets[whole] = memory.on_chip[whole] = 0
    return State(
        (*small, *large, *running, *small_fixed, *large_fixed),
        trained,
        gradients,
        moments,
        statistics,
        pending,
        frozenset(first_run),
        tuple(
            tuple(map(partial(shared_part, run), (*gradients, pending), (small, large, running)))
            for run in range(len(shared))
        ),
        loss,
        scalars,
        image,
        memory.offsets,
        memory.on_chip,
        memory.in_dram,
        memory.chip_size,
        memory.dram_size,
    )


def choose_paging(network: Network, state: State, paged: int) -> Paging:
    """So many of the parameters in DRAM are brought in whenever they are read.

    The smallest go first, and those that every step of a scan reads go last, one of each scan in
    turn. A stage that pages at all keeps none of a scan's: the rest are held in its window.
    """
    turns = {b: len(own) - i for own in network.scanned for i, b in enumerate(own)}
    in_dram = [b for b in state.members if b in state.in_dram and b not in network.tier.tables]
    in_dram.sort(key=lambda b: (turns.get(b, 0), b.size))
    held = [b for b in in_dram[paged:] if paged and b in turns]
    resident = {b: Buffer(b.size, Home.WORKING, b.tiled) for b in in_dram[paged:] if b not in held}
    packs = network.recipe.number_format.shares_exponents
    return Paging(tuple(in_dram[:paged]), frozenset(held), resident, packs)


def values_on_chip(network: Network, paging: Paging, packed: bool) -> int:
    """About what the working copies and the windows of parameters take, in one of two memories."""

    def at_once(master: Buffer, in_scan: bool) -> int:
        strip = strip_of(master, network) if in_scan else None
        if strip and master.tiled:
            return master.size // master.tiled[1] * strip
        return min(master.size, network.tier.window_values or master.size)

    def window(masters: Iterable[Buffer], in_scan: bool = True) -> int:
        own = [b for b in masters if paging.is_packed(b) == packed]
        largest = max((at_once(b, in_scan) for b in own if b not in paging.held), default=0)
        return largest + sum(b.size for b in own if b in paging.held)

    scans = list(map(paging.held.union(paging.paged).intersection, network.scanned))
    others = window(set(paging.paged).difference(*scans), in_scan=False)
    resident = sum(b.size for b in paging.resident if paging.is_packed(b) == packed)
    return resident + max([others, *map(window, scans)])
