"""The two passes that fuse tasks: a ReLU into an instruction, and several tasks into one phase.

The tasks of a phase take each band through together, so it need not leave the chip between them.
Where a window reads beyond a band, the maps that feed it compute that halo too.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, takewhile
from operator import itemgetter

from bapipe_hls._fpga.stage import LAYER_ROUTINES, StageCode, kind_of
from bapipe_hls._fpga.tasks import (
    Band,
    Block,
    Halo,
    Phase,
    Task,
    band_of,
    covers,
    joined,
    written_band,
)
from bapipe_hls._ir.primitive import Op
from bapipe_hls._ir.views import Buffer, Home, ceil_div

_MOST_OVERTAKEN, _MOST_PARTS = 16, 64  # how far ahead a phase looks for tasks that can join it
_MOST_PASSING = 2  # rooms' worth of results that may wait for their readers to join


def fuse_relu(stage: StageCode) -> StageCode:
    return stage.rewritten(_with_fused_relus, only=LAYER_ROUTINES)


def fuse_bands(stage: StageCode) -> StageCode:
    return stage.rewritten(_with_fused_bands)


def _use_counts(stage: StageCode, name: str) -> Counter[Buffer]:
    """How many of the routine's primitives use each buffer, and one more if it outlasts them."""
    routine = stage.routines[name]
    uses = Counter(b for p in routine.primitives for b in {x.buffer for x in (p.out, *p.inputs)})
    uses.update(stage.used_after(name).union(routine.sends))
    return uses


def _with_fused_relus(stage: StageCode, name: str) -> Iterator[Block]:
    uses = _use_counts(stage, name)
    for block in stage.blocks[name]:
        phases: list[Phase] = []
        for phase in block.phases:
            if phases and (fused := _with_relu(phases[-1].tasks[0], phase.tasks[0], uses)):
                phases[-1] = replace(phases[-1], tasks=(fused,))
            else:
                phases.append(phase)
        yield Block(tuple(phases), block.steps)


def _with_relu(first: Task, second: Task, uses: Counter[Buffer]) -> Task | None:
    """The two as one, if they are a multiply-add and a ReLU that alone needs its result."""
    fma, relu = first.primitive, second.primitive
    if (
        (fma.op, relu.op) == (Op.MULTIPLY_ADD, Op.MAXIMUM)
        and relu.operands == (fma.out, 0.0)
        and uses[fma.out.buffer] == 2
        and not (fma.reduced or first.rectifies)
        and (relu.extents, relu.rounds) == (fma.extents, fma.rounds)
        and relu.out.lane_loop == fma.out.lane_loop
    ):
        fused = replace(fma, out=relu.out, note=f"{fma.note}, and ReLU")
        return replace(first, primitive=fused, rectifies=True)
    return None


def _with_fused_bands(stage: StageCode, name: str) -> Iterator[Block]:
    uses = _use_counts(stage, name) if stage.routines[name].run else None
    is_longer = kind_of(name) == "predict" and stage.network.trains_batchnorm
    for block in stage.blocks[name]:
        for part in _by_product(block) if is_longer and block.steps == 1 else [block]:
            yield from fused_blocks(stage, part, uses)


def _by_product(block: Block) -> Iterator[Block]:
    """In training, BatchNorm's sums end a phase after each product. Without such ends, prediction
    would pass more bands along at once, and so set the size of the memory for them."""
    products = accumulate(phase.tasks[0].primitive.op is Op.PRODUCT for phase in block.phases)
    for _, own in groupby(zip(products, block.phases, strict=True), itemgetter(0)):
        yield Block(tuple(phase for _, phase in own))


def fused_blocks(
    stage: StageCode, block: Block, uses: Counter[Buffer] | None = None
) -> list[Block]:
    """The block's tasks in as few phases as will do. Outside a scan, each phase is its own block.

    Without `uses`, every result is taken to be needed afterwards.
    """
    tasks = block.tasks
    if uses is None:
        uses = Counter({task.primitive.out.buffer: len(tasks) + 1 for task in tasks})
    phases: list[Phase] = []
    for is_finished, run in groupby(block.phases, lambda phase: len(phase.tasks) > 1):
        own = list(run)  # a streamed product already shares a phase with its weights
        footprints = (_Footprint(phase.tasks[0], stage) for phase in own)
        phases += own if is_finished else _phases(_with_late_maps(list(footprints), uses), uses)
    if block.steps > 1:
        return [Block(tuple(phases), block.steps)]
    return [Block((phase,)) for phase in phases]


class _Footprint:
    """What a task reads and writes, with its halo."""

    def __init__(self, task: Task, stage: StageCode) -> None:
        p, lanes, is_off_chip = (
            task.halo.around(task.primitive),
            stage.network.lanes,
            stage.is_off_chip,
        )
        self.task, self.stage, self.counts, self.buffers = task, stage, p.band_counts, task.buffers
        self.reads = {_identity(x.buffer, stage) for x in p.inputs}
        self.writes = _identity(p.out.buffer, stage)
        self.read_bands = [band_of(x, p, lanes) for x in p.inputs if is_off_chip(x.buffer)]
        find = (lambda *both: band_of(p.out, *both)) if any(task.halo) else written_band
        self.written = find(p, lanes) if is_off_chip(p.out.buffer) else None
        self.fills_a_window = p.out.buffer.home is Home.WINDOW and p.op is not Op.PRODUCT
        is_plain = self.counts == (1, 1) and not self.read_bands and not self.written
        self.is_alone = is_plain or not stage.network.tier.tables.isdisjoint(self.buffers)

    def widened(self, wanted: Band) -> "_Footprint | None":
        """With a halo that reaches as far as that band, if it is a map and that at most doubles
        its work."""
        p, lanes = self.task.primitive, self.stage.network.lanes
        own = band_of(p.out, p, lanes)
        is_map = p.op not in (Op.PRODUCT, Op.LOOKUP) and not p.reduced and not p.edges
        if not is_map or p.scan or not p.bands.loops or self.writes in self.reads:
            return None
        if own != written_band(p, lanes) or not covers(own, [self.task], lanes):
            return None
        band = p.bands.loops[-1]
        index = next(x for x in p.out.indices if band in dict(x.terms))
        rows = dict(index.terms)[band]
        if sorted(step for _, step in index.terms) not in ([1], [1, rows]) or own.size % rows:
            return None
        beyond = own.start - wanted.start, wanted.end - own.end
        halo = Halo(*map(max, self.task.halo, (ceil_div(x, own.size // rows) for x in beyond)))
        if sum(halo) > rows or len(halo.around(p).edges) > 2:
            return None
        result = _Footprint(replace(self.task, halo=halo), self.stage)
        return result if result.written and result.written.holds(wanted) else None


def _identity(buffer: Buffer, stage: StageCode) -> object:
    """The windows in one memory share their place, so they all count as one buffer."""
    return (Home.WINDOW, stage.paging.is_packed(buffer)) if buffer.home is Home.WINDOW else buffer


class _Hazards:
    """Some tasks' reads and writes, to find the dependences of another task on them."""

    def __init__(self, tasks: Iterable[_Footprint] = ()) -> None:
        self._reads: set[object] = set()
        self._writes: set[object] = set()
        for task in tasks:
            self.add(task)

    def add(self, task: _Footprint) -> None:
        self._reads |= task.reads
        self._writes.add(task.writes)

    def clashes(self, task: _Footprint) -> set[object]:
        changed = (
            {task.writes} if task.writes in self._reads or task.writes in self._writes else set()
        )
        return changed | (task.reads & self._writes)


class _Group:
    """The tasks of one phase, while it is being filled."""

    def __init__(self, members: Sequence[_Footprint], uses: Counter[Buffer]) -> None:
        self.members, self.hazards, self._uses = members, _Hazards(members), uses
        self._counts = members[0].counts
        self.is_overfull = False  # it spills too much, unless later tasks use up some results
        self._fetched: list[Band] = []
        self._written: dict[Buffer, Band] = {}
        for task in members:
            more = [band for band in task.read_bands if band.buffer not in self._written]
            self._fetched = joined([*self._fetched, *more]) if more else self._fetched
            if task.written:
                self._written[task.written.buffer] = task.written

    def may_take(self, task: _Footprint) -> bool:
        """Work that fills a window would keep out the product that reads it."""
        is_alike = task.fills_a_window == self.members[0].fills_a_window
        return task.counts == self._counts and not task.is_alone and is_alike

    def joined_by(self, tasks: Iterable[_Footprint]) -> "_Group | None":
        """None unless they all have its bands, and the phase may have room for their bursts."""
        group = self
        for task in tasks:
            wider = group._reaching(task.read_bands) if self.may_take(task) else None
            if not wider or not wider._agrees(task):
                return None
            group = _Group([*wider.members, task], self._uses)
        most = max(x.task.primitive.bands.room for x in group.members)
        room = min(most, group.members[0].stage.band_limit)
        fetched, spilled = group._floats()
        group.is_overfull = spilled > room and (self.is_overfull or group._written != self._written)
        return group if fetched <= room and spilled <= _MOST_PASSING * room else None

    def _floats(self) -> tuple[int, int]:
        """What it fetches for a band, and what it spills."""
        bf16 = self.members[0].stage.network.tier.bf16
        own_uses = Counter(buffer for task in self.members for buffer in task.buffers)
        spilled = [band for b, band in self._written.items() if own_uses[b] < self._uses[b]]
        fetched, kept = (
            sum(x.size >> (x.buffer in bf16) for x in y) for y in (self._fetched, spilled)
        )
        return fetched, kept

    def _reaching(self, bands: Iterable[Band]) -> "_Group | None":
        """With the halos that make its results reach as far as these bands."""
        wanted = [x for x in bands if not self._written.get(x.buffer, x).holds(x)]
        if not wanted:
            return self
        members = list(self.members)
        for at in reversed(range(len(members))):
            for band in [x for x in wanted if x.buffer is members[at].writes]:
                if (own := members[at].written) and own.holds(band):
                    continue
                if not (wider := members[at].widened(band)):
                    return None
                members[at] = wider
                wanted += wider.read_bands
        # A halo is another band's own rows, which must not change while the phase runs.
        writers = Counter(x.writes for x in members)
        for at, task in enumerate(members):
            later = {x.writes for x in members[at:]}
            if any(task.task.halo) and (task.reads & later or writers[task.writes] > 1):
                return None
        return _Group(members, self._uses)

    def _stays_in_its_band(self, buffer: object, task: _Footprint) -> bool:
        """Whether each band has its own part of an activation on chip, such as its rows' sums."""
        if not isinstance(buffer, Buffer) or buffer.home is not Home.ACTIVATION:
            return False
        users = (x.task.halo.around(x.task.primitive) for x in (*self.members, task))
        accesses = ((x, p) for p in users for x in (p.out, *p.inputs) if x.buffer is buffer)
        bands = {band_of(x, p, task.stage.network.lanes) for x, p in accesses}
        return len(bands) == 1 and bands.pop().lies_apart(self._counts)

    def _agrees(self, task: _Footprint) -> bool:
        """Whether it needs only the group's own band of each buffer that they share. A scan's
        step may also write its next state beside the last."""
        own = task.written
        off_chip = {band.buffer for band in (*task.read_bands, *filter(None, [own]))}
        on_chip = self.hazards.clashes(task) - off_chip
        if self._counts != (1, 1) and not all(self._stays_in_its_band(x, task) for x in on_chip):
            return False
        read = (b for b in self._fetched if own and b.buffer is own.buffer)
        if own and not all(own.holds(b) or own.misses(b, self._counts) for b in read):
            return False
        return not own or self._written.get(own.buffer, own) == own


def _with_same_band(task: _Footprint, later: Iterable[_Footprint]) -> list[_Footprint]:
    """Tasks that fill in one band stay together, or each group would have to fetch the rest."""
    return [task, *takewhile(lambda x: task.written and x.written == task.written, later)]


def _awaited(tasks: Iterable[_Footprint], earlier: Sequence[_Footprint]) -> list[_Footprint]:
    """Those of the earlier tasks that must run before these, directly or not."""
    hazards, found = _Hazards(tasks), list[_Footprint]()
    for task in reversed(earlier):
        if hazards.clashes(task):
            hazards.add(task)
            found.insert(0, task)
    return found


def _with_their_sums(awaited: list[_Footprint], earlier: Sequence[_Footprint]) -> list[_Footprint]:
    """A sum of one of their results, such as a bias's gradient, would have to fetch it again."""
    made = {(x.writes, x.counts) for x in awaited if x.written}

    def follows(at: int, task: _Footprint) -> bool:
        p = task.task.primitive
        is_sum = p.op is not Op.PRODUCT and p.reduced and not task.written
        is_theirs = is_sum and any((x, task.counts) in made for x in task.reads)
        return bool(is_theirs) and all(x in awaited for x in _awaited([task], earlier[:at]))

    return (
        [x for at, x in enumerate(earlier) if x in awaited or follows(at, x)] if made else awaited
    )


def _with_late_maps(tasks: Sequence[_Footprint], uses: Counter[Buffer]) -> list[_Footprint]:
    """A map waits for its only reader if its source is spilled anyway, as BatchNorm's is on one
    branch of a residual block. Its own result then stays on chip."""
    result: list[_Footprint] = []
    waiting: list[_Footprint] = []
    for task in tasks:
        if waiting and (due := _awaited([task], waiting)):
            result, waiting = result + due, [x for x in waiting if x not in due]
        p = task.task.primitive
        is_map = p.op not in (Op.PRODUCT, Op.LOOKUP) and not p.reduced and not p.scan
        if is_map and task.written and uses[p.out.buffer] == 2 and len(task.read_bands) == 1:
            source = task.read_bands[0]
            if uses[source.buffer] > 2 and source.size <= task.written.size:
                waiting.append(task)
                continue
        result.append(task)
    return result + waiting


def _phases(tasks: Iterable[_Footprint], uses: Counter[Buffer]) -> Iterator[Phase]:
    """A task may overtake those that cannot join its phase. One that stays on chip is alone,
    and so is a lookup by rows.

    A weight gradient also takes the fetch of its window along, to just before the phase. So does
    a task that reads one of the phase's results, with whatever else it waits for.
    """
    pending = deque(tasks)
    while pending:
        first = pending.popleft()
        if first.is_alone:
            yield Phase((first.task,), first.counts)
            continue
        group, before, pending = _filled(_Group([first], uses), pending, may_overfill=True)
        yield from _phases(before, uses)
        yield Phase(tuple(member.task for member in group.members), first.counts)


def _filled(
    group: _Group, pending: deque[_Footprint], may_overfill: bool
) -> tuple[_Group, list[_Footprint], deque[_Footprint]]:
    """The group with all that can join it, the tasks that must then run first, and the rest."""
    hazards, patience = _Hazards(), _MOST_OVERTAKEN
    overtaken, before = list[_Footprint](), list[_Footprint]()
    fitting = None  # how things stood before the group last became overfull
    while pending and patience:
        task = pending.popleft()
        goes_on = any(x.written and x.writes in task.reads for x in group.members)
        goes_on &= not task.task.primitive.adds_to_out
        may_move = goes_on or task.task.primitive.adds_to_out or not hazards.clashes(task)
        # A stranger that overtook to make an activation would leave its own readers behind.
        is_stranger = all(task.buffers.isdisjoint(x.buffers) for x in group.members)
        if overtaken and is_stranger and task.task.primitive.out.buffer.home is Home.ACTIVATION:
            may_move = False
        if may_move and group.may_take(task):
            together = _with_same_band(task, pending)
            awaited = _with_their_sums(_awaited(together, overtaken), overtaken)
            is_free = goes_on or all(
                x.writes == task.writes and not x.task.primitive.adds_to_out for x in awaited
            )
            is_free &= not any(map(group.hazards.clashes, awaited))
            larger = group.joined_by(together) if is_free else None
            if larger and larger.is_overfull and not group.is_overfull and may_overfill:
                fitting = group, before, deque([*overtaken, task, *pending])
            if larger and (may_overfill or not larger.is_overfull):
                group, before = larger, before + awaited
                overtaken = [x for x in overtaken if x not in awaited]
                hazards = _Hazards(overtaken)
                for _ in together[1:]:
                    pending.popleft()
                continue
        overtaken.append(task)
        hazards.add(task)
        # The many parts of one layer's weight gradient do not count.
        patience -= task.task.owner != group.members[-1].task.owner or len(overtaken) > _MOST_PARTS
    if group.is_overfull and fitting:
        group, earlier, pending = fitting
        group, before, pending = _filled(group, pending, may_overfill=False)
        return group, earlier + before, pending
    pending.extendleft(reversed(overtaken))
    return group, before, pending
