"""Puts a routine into phases, with its messages at either end."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.chunks import chunked, moved, run_of
from bapipe_hls._fpga.passes.fusion import IsFar, grouped, rectified, touched
from bapipe_hls._fpga.passes.paging import Pager
from bapipe_hls._fpga.passes.routines import Section
from bapipe_hls._fpga.passes.state import State
from bapipe_hls._fpga.tasks import Band, Block, Burst, Phase, Task, band_of, joined, written_band
from bapipe_hls._ir.primitive import Access, Primitive
from bapipe_hls._ir.views import Buffer, Home, round_up

Copies = Mapping[Buffer, Buffer]  # from a buffer to its place in a message, or in DRAM


class Piece(NamedTuple):
    """Groups of tasks that run in turn, once for each step."""

    groups: list[list[Task]]
    steps: int = 1


class Stager:
    def __init__(self, network: Network, state: State, paged: int = 0) -> None:
        self.pager, self._network, self._state = Pager(network, state, paged), network, state

    def is_far(self, buffer: Buffer) -> bool:
        return (
            buffer.home in (Home.MESSAGE, Home.PARKED)
            or buffer in self._state.in_dram
            or self._network.tier.holds(buffer)
        )

    def layers(self, sections: Sequence[Section], later: Iterable[Buffer]) -> list[Piece]:
        """`later` are the buffers that outlast these layers' pass."""
        uses = Counter(b for _, part in sections for p in part for b in touched(p)) + Counter(later)
        tasks = rectified((Task(owner, p) for owner, part in sections for p in part), uses)
        pieces = []
        for scan, run in groupby(tasks, lambda task: task.primitive.scan):
            near = (
                replace(task, primitive=p, rectifies=task.rectifies and p.op is task.primitive.op)
                for task in run
                for p in self.pager.on_chip(task.primitive)
            )
            groups = list(grouped(near, self.is_far, uses, self._network.lanes))
            pieces += [Piece(groups, scan.steps)] if scan else [Piece([x]) for x in groups]
        return pieces

    def pools(self, owner: str, primitives: Iterable[Primitive]) -> list[Piece]:
        """For primitives with one loop."""
        cut: list[Primitive] = []
        for (is_far, _), run in groupby(primitives, lambda p: (self._reaches_far(p), p.extents)):
            alike = list(run)
            cut += chunked(alike, self._network) if is_far else alike
        return self.ready(owner, cut)

    def _reaches_far(self, primitive: Primitive) -> bool:
        return any(map(self.is_far, touched(primitive)))

    def ready(self, owner: str, primitives: Iterable[Primitive]) -> list[Piece]:
        """For primitives that have their bands, and whose results all last."""
        tasks = [Task(owner, p) for p in primitives]
        uses = Counter({task.primitive.out.buffer: len(tasks) + 1 for task in tasks})
        return [Piece([x]) for x in grouped(tasks, self.is_far, uses, self._network.lanes)]

    def copies(self, owner: str, note: str, pairs: Iterable[tuple[Buffer, Buffer]]) -> list[Piece]:
        """Each pair is a target and its source."""
        moves = (moved(note, run_of(target), run_of(source)) for target, source in pairs)
        return self.ready(owner, (p for move in moves for p in chunked([move], self._network)))

    def blocks(
        self, pieces: Sequence[Piece], later: Container[Buffer], sends: Copies
    ) -> list[Block]:
        """Each of `sends` leaves in its turn as soon as it is whole, if it can while it is made."""
        last_write, last_use = dict[Buffer, int](), dict[Buffer, int]()
        for index, piece in enumerate(pieces):
            for task in (task for group in piece.groups for task in group):
                last_write[task.primitive.out.buffer] = index
                last_use |= dict.fromkeys(touched(task.primitive), index)
        waiting, blocks = list(sends), list[Block]()

        def send_whole_ones(before: int) -> None:
            while waiting and last_write.get(waiting[0], -1) < before:
                buffer = waiting.pop(0)
                for piece in self.copies("message", "send", [(sends[buffer], buffer)]):
                    self._append(blocks, piece, [sends[buffer]], {})

        for index, piece in enumerate(pieces):
            send_whole_ones(index)
            rides = (
                waiting and last_write[waiting[0]] == index and self._in_order(piece, waiting[0])
            )
            sent = {waiting[0]: sends[waiting.pop(0)]} if rides else {}
            wanted = {
                b
                for b in (task.primitive.out.buffer for group in piece.groups for task in group)
                if b.home is not Home.ACTIVATION
                or (b in later or b in waiting or last_use[b] > index or piece.steps > 1)
            }
            self._append(blocks, piece, wanted, sent)
        send_whole_ones(len(pieces))
        return blocks

    def _in_order(self, piece: Piece, buffer: Buffer) -> bool:
        """Whether the piece writes all of a buffer in DRAM, from its start to its end."""
        if piece.steps > 1 or not self.is_far(buffer):
            return False
        (tasks,), lanes = piece.groups, self._network.lanes
        writer = next(task.primitive for task in tasks if task.primitive.out.buffer is buffer)
        band = written_band(writer, lanes)
        reach = band.size
        for step, count in zip(band.advances[:0:-1], writer.band_counts[::-1], strict=True):
            reach = reach * count if count == 1 or step == reach else 0
        return reach == buffer.size and covers(band, tasks, lanes)

    def _append(
        self, blocks: list[Block], piece: Piece, wanted: Container[Buffer], sent: Copies
    ) -> None:
        """Neighbours that stay on chip share a phase."""
        if not blocks or piece.steps > 1 or blocks[-1].steps > 1:
            blocks.append(Block(steps=piece.steps))
        phases, network = blocks[-1].phases, self._network
        for tasks in piece.groups:
            phase = PhaseBuilder(
                tasks, self.is_far, wanted, sent, network.tier.bf16, network.lanes
            ).build()
            if phases and phases[-1].is_plain and phase.is_plain:
                phases[-1].tasks.extend(phase.tasks)
            else:
                phases.append(phase)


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
    to leave as part of a message, and `bf16` those that are rounded to bf16."""

    def __init__(
        self,
        tasks: Sequence[Task],
        is_far: IsFar,
        wanted: Container[Buffer],
        sent: Mapping[Buffer, Buffer],
        bf16: Container[Buffer],
        lanes: int,
    ) -> None:
        self._tasks, self._is_far, self._lanes = tasks, is_far, lanes
        self._wanted, self._sent, self._bf16 = wanted, sent, bf16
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
        stores_bf16 = band.buffer in self._bf16
        self._done.append(
            replace(task, primitive=p, stores_bf16=stores_bf16, echo=echo, written=band)
        )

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
