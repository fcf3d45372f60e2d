"""Puts a routine into phases, with its messages at either end."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from bapipe_hls._fpga.chunks import chunked, moved, run_of
from bapipe_hls._fpga.groups import grouped, rectified, touched
from bapipe_hls._fpga.paging import Pager
from bapipe_hls._fpga.phases import PhaseBuilder, covers
from bapipe_hls._fpga.routines import Section
from bapipe_hls._fpga.state import State
from bapipe_hls._fpga.tasks import Block, Task, written_band
from bapipe_hls._ir.ir import Primitive
from bapipe_hls._ir.network import Network
from bapipe_hls._ir.views import Buffer, Home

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
                tasks, self.is_far, wanted, sent, network.tier.halved, network.lanes
            ).build()
            if phases and phases[-1].is_plain and phase.is_plain:
                phases[-1].tasks.extend(phase.tasks)
            else:
                phases.append(phase)
