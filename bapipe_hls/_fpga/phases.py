"""Turns a group of tasks into a phase: every operand in DRAM becomes a band on chip."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from bapipe_hls._fpga.chunks import moved, run_of
from bapipe_hls._fpga.groups import IsFar
from bapipe_hls._fpga.tasks import Band, Burst, Phase, Task, band_of, joined, written_band
from bapipe_hls._ir.ir import Access, Primitive
from bapipe_hls._ir.views import Buffer, Home, round_up


def covers(band: Band, tasks: Sequence[Task], lanes: int) -> bool:
    """Whether the tasks write all of the band before any of them reads what another has."""
    values = 0
    for p in (task.primitive for task in tasks):
        if values and any(x.buffer is band.buffer for x in p.inputs):
            break
        if p.out.buffer is band.buffer and not p.adds_to_out:
            extents, lane = p.turn_extents, p.out.lane_loop
            values += math.prod(
                round_up(extents[i], lanes) if i == lane else extents[i] for i in p.out.loops
            )
    return values >= band.size


class PhaseBuilder:
    """`wanted` are the buffers that something else will read, `sent` has each buffer that is also
    to leave as part of a message, and `halved` those that are rounded to bf16."""

    def __init__(
        self,
        tasks: Sequence[Task],
        is_far: IsFar,
        wanted: Container[Buffer],
        sent: Mapping[Buffer, Buffer],
        halved: Container[Buffer],
        lanes: int,
    ) -> None:
        self._tasks, self._is_far, self._lanes = tasks, is_far, lanes
        self._wanted, self._sent, self._halved = wanted, sent, halved
        self._fetches: dict[Band, Buffer] = {}
        self._spills: list[Burst] = []
        self._written: dict[Buffer, tuple[Band, Buffer, Buffer | None]] = {}
        self._done: list[Task] = []
        self._reads = joined(self._bands_read())

    def _bands_read(self) -> Iterator[Band]:
        written: set[Buffer] = set()
        for p in (task.primitive for task in self._tasks):
            far = (x for x in p.inputs if x.buffer not in written and self._is_far(x.buffer))
            yield from (band_of(x, p, self._lanes) for x in far)
            written.add(p.out.buffer)

    def build(self) -> Phase:
        for index, task in enumerate(self._tasks):
            self._add(task, self._tasks[index:])
        fetches = [Burst(*pair) for pair in self._fetches.items()]
        return Phase(self._done, self._tasks[0].primitive.band_counts, fetches, self._spills)

    def _add(self, task: Task, rest: Sequence[Task]) -> None:
        p = task.primitive
        operands = tuple(self._read(x, p) if isinstance(x, Access) else x for x in p.operands)
        if not self._is_far(p.out.buffer):
            self._done.append(replace(task, primitive=replace(p, operands=operands)))
            return
        if p.out.buffer not in self._written:
            self._open(written_band(p, self._lanes), rest)
        band, near, echo = self._written[p.out.buffer]
        p = replace(p, out=band.rebased(p.out, p, near), operands=operands)
        shortens = band.buffer in self._halved
        self._done.append(replace(task, primitive=p, shortens=shortens, echo=echo, written=band))

    def _read(self, source: Access, primitive: Primitive) -> Access:
        if source.buffer in self._written:
            band, near, _ = self._written[source.buffer]
        elif self._is_far(source.buffer):
            own = band_of(source, primitive, self._lanes)
            band = next(x for x in self._reads if x.buffer is own.buffer and x.holds(own))
            near = self._fetched(band)
        else:
            return source
        return band.rebased(source, primitive, near)

    def _fetched(self, band: Band) -> Buffer:
        if band not in self._fetches:
            self._fetches[band] = Buffer(band.size, Home.FETCHED)
        return self._fetches[band]

    def _open(self, band: Band, rest: Sequence[Task]) -> None:
        """Finds a place for a band that the first of `rest` is about to write."""
        buffer, spilled = band.buffer, Buffer(band.size, Home.SPILLED)
        targets = [buffer] * (buffer in self._wanted)
        if buffer in self._sent:
            targets.append(self._sent[buffer])
        self._spills += [Burst(band._replace(buffer=target), spilled) for target in targets]
        later = (x.buffer for task in rest[1:] for x in task.primitive.inputs)
        stays = not targets or buffer in later or rest[0].primitive.adds_to_out
        near = Buffer(band.size, Home.PASSING) if stays else spilled
        echo = spilled if stays and targets else None
        self._written[buffer] = (band, near, echo)
        if not covers(band, rest, self._lanes):  # this may bring what nothing has written yet
            keep = moved("keep the rest", run_of(near), run_of(self._fetched(band)))
            self._done.append(Task(rest[0].owner, keep, flag_use="kLeavesFlag", echo=echo))
