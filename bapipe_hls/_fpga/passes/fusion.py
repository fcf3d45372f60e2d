"""Chooses which primitives take each band through together, so that it need not leave the chip."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from bapipe_hls._fpga.tasks import Band, Task, band_of, joined, written_band
from bapipe_hls._ir.primitive import Op, Primitive
from bapipe_hls._ir.views import Buffer, Home

IsFar = Callable[[Buffer], bool]
_MOST_OVERTAKEN = 16


def touched(primitive: Primitive) -> set[Buffer]:
    return {x.buffer for x in (primitive.out, *primitive.inputs)}


def rectified(tasks: Iterable[Task], uses: Counter[Buffer]) -> list[Task]:
    """A ReLU rides on the multiply-add before it, if nothing else needs that one's result."""
    result: list[Task] = []
    for task in tasks:
        p, before = task.primitive, result[-1].primitive if result else None
        if (
            before
            and (before.op, p.op) == (Op.MULTIPLY_ADD, Op.MAXIMUM)
            and p.operands == (before.out, 0.0)
            and uses[before.out.buffer] == 2
            and not (before.reduced or result[-1].rectifies)
            and (p.extents, p.rounds, p.scan) == (before.extents, before.rounds, before.scan)
            and p.out.lane_loop == before.out.lane_loop
        ):
            fused = replace(before, out=p.out, note=f"{before.note}, and ReLU")
            result[-1] = replace(result[-1], primitive=fused, rectifies=True)
        else:
            result.append(task)
    return result


class _Footprint:
    """What a task reads and writes. Windows share their memory, so they count as one buffer."""

    def __init__(self, task: Task, is_far: IsFar, lanes: int) -> None:
        p = task.primitive
        self.task, self.counts, self.buffers = task, p.band_counts, touched(p)
        self.reads = {_identity(x.buffer) for x in p.inputs}
        self.writes = _identity(p.out.buffer)
        self.read_bands = [band_of(x, p, lanes) for x in p.inputs if is_far(x.buffer)]
        self.written = written_band(p, lanes) if is_far(p.out.buffer) else None
        self.is_plain = self.counts == (1, 1) and not self.read_bands and not self.written


def _identity(buffer: Buffer) -> object:
    return Home.WINDOW if buffer.home is Home.WINDOW else buffer


class _Order:
    """Some tasks' reads and writes, which a later task may not overtake."""

    def __init__(self) -> None:
        self._reads: set[object] = set()
        self._writes: set[object] = set()

    def add(self, task: _Footprint) -> None:
        self._reads |= task.reads
        self._writes.add(task.writes)

    def clashes(self, task: _Footprint) -> set[object]:
        changed = (
            {task.writes} if task.writes in self._reads or task.writes in self._writes else set()
        )
        return changed | (task.reads & self._writes)


class _Group:
    def __init__(self, first: _Footprint, uses: Counter[Buffer]) -> None:
        self.members: list[_Footprint] = []
        self._order, self._uses, self._own_uses = _Order(), uses, Counter[Buffer]()
        self._fetched: list[Band] = []
        self._written: dict[Buffer, Band] = {}
        self._counts, self._room = first.counts, first.task.primitive.bands.room
        self.add(first)

    def add(self, task: _Footprint) -> None:
        self.members.append(task)
        self._order.add(task)
        self._own_uses.update(task.buffers)
        self._fetched = self._fetches_with(task)
        if task.written:
            self._written[task.written.buffer] = task.written

    def _fetches_with(self, task: _Footprint) -> list[Band]:
        more = (band for band in task.read_bands if band.buffer not in self._written)
        return joined([*self._fetched, *more])

    def takes(self, task: _Footprint) -> bool:
        if task.is_plain or task.counts != self._counts or not self._agrees(task):
            return False
        written = self._written | ({task.written.buffer: task.written} if task.written else {})
        spilled = sum(
            band.size
            for buffer, band in written.items()
            if self._own_uses[buffer] + (buffer in task.buffers) < self._uses[buffer]
        )
        fits = spilled <= self._room or written == self._written
        return fits and sum(band.size for band in self._fetches_with(task)) <= self._room

    def _agrees(self, task: _Footprint) -> bool:
        """Whatever it shares with the group, it must need only the same band of."""
        own = task.written
        far = {band.buffer for band in (*task.read_bands, *filter(None, [own]))}
        if self._counts != (1, 1) and not self._order.clashes(task) <= far:
            return False
        if own and any(b.buffer is own.buffer and not own.holds(b) for b in self._fetched):
            return False
        if own and self._written.get(own.buffer, own) != own:
            return False
        return all(self._written.get(band.buffer, band).holds(band) for band in task.read_bands)


def _with_its_kin(task: _Footprint, later: Iterable[_Footprint]) -> list[_Footprint]:
    """Tasks that fill in one band stay together, or each group would have to fetch the rest."""
    return [task, *takewhile(lambda x: task.written and x.written == task.written, later)]


def grouped(
    tasks: Iterable[Task], is_far: IsFar, uses: Counter[Buffer], lanes: int
) -> Iterator[list[Task]]:
    """A task may overtake those that cannot join its group. One that stays on chip is alone."""
    pending = deque(_Footprint(task, is_far, lanes) for task in tasks)
    while pending:
        first = pending.popleft()
        if first.is_plain:
            yield [first.task]
            continue
        group = _Group(first, uses)
        overtaken, order = list[_Footprint](), _Order()
        while pending and len(overtaken) < _MOST_OVERTAKEN:
            task = pending.popleft()
            if not order.clashes(task) and all(map(group.takes, _with_its_kin(task, pending))):
                group.add(task)
            else:
                overtaken.append(task)
                order.add(task)
        pending.extendleft(reversed(overtaken))
        yield [member.task for member in group.members]
