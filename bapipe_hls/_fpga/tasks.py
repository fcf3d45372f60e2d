"""Primitives as the engine runs them: in phases, between bursts to and from DRAM."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bapipe_hls._ir.primitive import Access, Primitive, along
from bapipe_hls._ir.views import Buffer, Home, View, round_up

_MOST_SLACK = 4  # a written band may be widened this many times, to meet its neighbours


class Band(NamedTuple):
    """The words of a buffer that one turn works on."""

    buffer: Buffer
    start: int
    size: int
    advances: tuple[int, ...]  # with each turn of the primitive's rounds

    @property
    def end(self) -> int:
        return self.start + self.size

    def holds(self, other: "Band") -> bool:
        inside = self.start <= other.start and other.end <= self.end
        return inside and self.advances == other.advances

    def overlaps(self, other: "Band") -> bool:
        alike = self.buffer is other.buffer and self.advances == other.advances
        return alike and self.start < other.end and other.start < self.end

    def rebased(self, source: Access, primitive: Primitive, near: Buffer) -> Access:
        """The access, into a buffer that has this band alone. The indices stay, for the sake of
        edges. One more axis for each round takes the band's advance away."""
        (view, indices), rounds = source, zip(primitive.rounds, self.advances, strict=True)
        moving = {loop: step for loop, step in rounds if loop is not None and step}
        shape = (*view.shape, *(primitive.extents[loop] for loop in moving))
        strides = (*view.strides, *(-step for step in moving.values()))
        moved = View(near, shape, strides, view.lane, view.offset - self.start)
        return Access(moved, (*indices, *map(along, moving)))


def band_of(source: Access, primitive: Primitive, lanes: int) -> Band:
    reached, strides = source.span(primitive.turn_extents), dict(source.address.terms)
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
    """Where it can, it reaches to the next turn's, so that primitives which fill in one another's
    gaps, as the phases of a strided gradient do, have the same band."""
    band = band_of(primitive.out, primitive, lanes)
    whole = band.buffer.size
    for step, count in zip(band.advances[1:], primitive.band_counts, strict=True):
        if count > 1 and not 0 < step * count <= whole:
            return band
        whole = step if count > 1 else whole
    has_gaps = band.buffer.home is Home.ACTIVATION and not primitive.scan
    fits = has_gaps and band.start + band.size <= whole <= _MOST_SLACK * band.size
    return band._replace(start=0, size=whole) if fits else band


@dataclass(frozen=True, eq=False, slots=True)
class Task:
    owner: str  # a layer's name, or what it is for
    primitive: Primitive
    rectifies: bool = False
    flag_use: str = ""  # by the engine's name
    stores_bf16: bool = False
    echo: Buffer | None = None  # a band that gets its results too
    written: Band | None = None  # what its output stands for


class Burst(NamedTuple):
    band: Band
    near: Buffer


@dataclass(frozen=True, eq=False)
class Phase:
    tasks: list[Task]
    counts: tuple[int, ...] = (1, 1)  # of outer and inner bands
    fetches: Sequence[Burst] = ()
    spills: Sequence[Burst] = ()

    @property
    def is_plain(self) -> bool:
        return self.counts == (1, 1) and not self.fetches and not self.spills


@dataclass(frozen=True, eq=False)
class Block:
    """Phases that run in turn, once for each step of a scan."""

    phases: list[Phase] = field(default_factory=list)
    steps: int = 1


def with_accesses(primitive: Primitive, change: Callable[[Access], Access]) -> Primitive:
    operands = tuple(change(x) if isinstance(x, Access) else x for x in primitive.operands)
    return replace(primitive, out=change(primitive.out), operands=operands)
