"""Primitives as the engine runs them: tasks, in phases, in blocks.

A task becomes one instruction. A phase takes band after band through its tasks, while the reader
fetches the next band and the writer spills the last. A block repeats its phases for a scan.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bapipe_hls._fpga.isa import FlagUse
from bapipe_hls._ir.primitive import Access, Index, Primitive, along
from bapipe_hls._ir.views import Buffer, Home, View, round_up

_MOST_SLACK = 4  # a written band may be widened this many times, to meet its neighbours


class Band(NamedTuple):
    """The words of a buffer that one iteration of a primitive's rounds works on."""

    buffer: Buffer
    start: int  # in the first iteration; a window's padding can make it negative
    size: int
    advances: tuple[int, ...]  # how far it moves with each of the three rounds

    @property
    def end(self) -> int:
        return self.start + self.size

    def holds(self, other: "Band") -> bool:
        inside = self.start <= other.start and other.end <= self.end
        return inside and self.advances == other.advances

    def overlaps(self, other: "Band") -> bool:
        alike = self.buffer is other.buffer and self.advances == other.advances
        return alike and self.start < other.end and other.start < self.end

    def lies_apart(self, counts: Sequence[int]) -> bool:
        """Whether no two of that many outer and inner bands share a word."""
        reach = self.size
        for step, count in zip(self.advances[:0:-1], counts[::-1], strict=True):
            if count > 1 and abs(step) < reach:
                return False
            reach += abs(step) * (count - 1)
        return True

    def misses(self, other: "Band", counts: Sequence[int]) -> bool:
        """Whether, in each step of a scan, none of its bands meets any of the other's."""
        steps = zip(self.advances[1:], counts, strict=True)
        reach = sum(abs(step) * (count - 1) for step, count in steps)
        gap = max(self.start - other.end, other.start - self.end)
        return self.advances == other.advances and self.advances[0] != 0 and gap >= reach

    def rebased(self, source: Access, primitive: Primitive, on_chip: Buffer) -> Access:
        """The same access, into a buffer that holds this band alone.

        The indices stay, so that padding is still found. One more axis for each round takes
        the band's advance away.
        """
        (view, indices), loops = source, zip(primitive.rounds, self.advances, strict=True)
        moving = {loop: step for loop, step in loops if loop is not None and step}
        shape = (*view.shape, *(primitive.extents[loop] for loop in moving))
        strides = (*view.strides, *(-step for step in moving.values()))
        moved = View(on_chip, shape, strides, view.lane, view.offset - self.start)
        return Access(moved, (*indices, *map(along, moving)))


def reach(source: Access, primitive: Primitive, extents: tuple[int, ...]) -> range:
    """The addresses that an access needs. They include padding only along an axis that is cut."""
    span, view = source.span(extents), source.view
    start, stop = span.start, span.stop
    for index, size, stride in zip(source.indices, view.shape, view.strides, strict=True):
        if len(index.terms) > 1 and all(loop not in primitive.rounds for loop, _ in index.terms):
            places = index.span(extents)
            ends = [stride * (min(max(at, 0), size - 1) - at) for at in (places[0], places[-1])]
            start, stop = start + ends[stride < 0], stop + ends[stride >= 0]
    return range(start, stop)


def band_of(source: Access, primitive: Primitive, lanes: int) -> Band:
    reached, strides = reach(source, primitive, primitive.inner_extents), dict(source.address.terms)
    start = reached.start - reached.start % lanes
    advances = tuple(0 if loop is None else strides.get(loop, 0) for loop in primitive.rounds)
    return Band(source.buffer, start, round_up(reached.stop, lanes) - start, advances)


def joined(bands: Iterable[Band]) -> list[Band]:
    """With those that overlap, and move together, made into one."""
    result: list[Band] = []
    for band in bands:
        for other in [x for x in result if x.overlaps(band)]:
            result.remove(other)
            start, end = min(band.start, other.start), max(band.end, other.end)
            band = band._replace(start=start, size=end - start)
        result.append(band)
    return result


def written_band(primitive: Primitive, lanes: int) -> Band:
    """The band of the output, widened to the start of the next band where that is near.

    Primitives that fill in one another's gaps, as the parts of a strided gradient do, then have
    the same band.
    """
    band = band_of(primitive.out, primitive, lanes)
    whole = band.buffer.size
    for step, count in zip(band.advances[1:], primitive.band_counts, strict=True):
        if count > 1 and not 0 < step * count <= whole:
            return band
        whole = step if count > 1 else whole
    has_gaps = band.buffer.home is Home.ACTIVATION and not primitive.scan
    fits = has_gaps and band.start + band.size <= whole <= _MOST_SLACK * band.size
    return band._replace(start=0, size=whole) if fits else band


class Halo(NamedTuple):
    """The rows beside its own band that a map computes too, for a window that follows."""

    before: int = 0
    after: int = 0

    def around(self, primitive: Primitive) -> Primitive:
        """With those rows in each band. Those beyond the image are padding, and come out as 0."""
        if not any(self):
            return primitive
        band, extents = primitive.bands.loops[-1], list(primitive.extents)
        terms = next(x.terms for x in primitive.out.indices if band in dict(x.terms))
        if len(terms) == 1:  # a band is a single row, so it has no loop over its rows yet
            change = {band: Index(((band, 1), (len(extents), 1)), -self.before)}
            return primitive.substituted(change, (*extents, 1 + sum(self)))
        row = next(loop for loop, _ in terms if loop != band)
        extents[row] += sum(self)
        return primitive.substituted({row: Index(((row, 1),), -self.before)}, extents)


NO_HALO = Halo()


@dataclass(frozen=True, eq=False, slots=True)
class Task:
    """A primitive, and what the engine does to its results as it stores them."""

    owner: str  # a layer's name, or what it is for
    primitive: Primitive
    rectifies: bool = False  # a fused ReLU
    flag_use: FlagUse = FlagUse.RAISES_FLAG
    sent_as: Buffer | None = None  # its output's place in a message, until that has a burst
    halo: Halo = NO_HALO  # until `add_bursts` widens the primitive by it
    # `add_bursts` sets these where the output lies off chip.
    stores_bf16: bool = False
    echo: Buffer | None = None  # a band for the writer that gets the results too
    written: "Burst | None" = None  # the band that its output on chip stands for

    @property
    def buffers(self) -> set[Buffer]:
        """What its primitive reads and writes."""
        return {x.buffer for x in (self.primitive.out, *self.primitive.inputs)}


class Burst(NamedTuple):
    """One band's move between DRAM, or a message, and the chip."""

    band: Band
    on_chip: Buffer
    skip: int = 0  # the values of a halo that lie before the band on chip


@dataclass(frozen=True, eq=False, slots=True)
class Phase:
    tasks: tuple[Task, ...]
    counts: tuple[int, ...] = (1, 1)  # of outer and inner bands
    fetches: tuple[Burst, ...] = ()
    spills: tuple[Burst, ...] = ()

    @property
    def is_plain(self) -> bool:
        return self.counts == (1, 1) and not self.fetches and not self.spills


@dataclass(frozen=True, eq=False, slots=True)
class Block:
    """Phases that run in order, once for each step of a scan."""

    phases: tuple[Phase, ...]
    steps: int = 1

    @property
    def tasks(self) -> list[Task]:
        return [task for phase in self.phases for task in phase.tasks]


def block_of(tasks: Iterable[Task], steps: int = 1) -> Block:
    """With each task in a phase of its own."""
    return Block(tuple([Phase((task,), task.primitive.band_counts) for task in tasks]), steps)


def covers(band: Band, tasks: Sequence[Task], lanes: int) -> bool:
    """Whether the tasks write all of the band before any of them reads what another has."""
    values = 0
    for p in (task.primitive for task in tasks):
        if values and any(x.buffer is band.buffer for x in p.inputs):
            break
        if p.out.buffer is band.buffer and not p.adds_to_out:
            extents, lane = p.inner_extents, p.out.lane_loop
            view = p.out.view
            is_alone = lane is None and view.lane is not None and view.shape[view.lane] == 1
            values += (lanes if is_alone else 1) * math.prod(  # a value may have a word to itself
                round_up(extents[i], lanes) if i == lane else extents[i] for i in p.out.loops
            )
    return values >= band.size
