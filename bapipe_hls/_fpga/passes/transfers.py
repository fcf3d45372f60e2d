"""Adds a routine's copies: its messages, and the activations that it parks."""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

from bapipe_hls._fpga.isa import FlagUse
from bapipe_hls._fpga.passes.chunks import chunked, flat_range, move
from bapipe_hls._fpga.passes.fusion import fused_blocks
from bapipe_hls._fpga.stage import StageCode
from bapipe_hls._fpga.tasks import Band, Block, Task, band_of, block_of, covers, written_band
from bapipe_hls._ir.primitive import Bands
from bapipe_hls._ir.views import Buffer, View

_BATCHES_AT_ONCE = 4  # a batch is this small a part of what may be parked at once


def add_transfers(stage: StageCode) -> StageCode:
    return stage.rewritten(_with_transfers)


def _with_transfers(stage: StageCode, name: str) -> Iterator[Block]:
    routine, messages = stage.routines[name], stage.messages[name]
    # A large tensor that came by a link is read where it lies, in the inbox.
    arriving = {b: x for b, x in messages.inbox.stand_ins.items() if not stage.is_off_chip(b)}
    given, work = dict(messages.from_host.stand_ins), list(stage.blocks[name])
    for buffer in (stage.network.training.lined_up | stage.network.prediction.lined_up) & {*given}:
        users = [i for i, x in enumerate(work) if any(buffer in task.buffers for task in x.tasks)]
        if len(users) == 1 and (block := _reading_the_message(stage, name, work[users[0]], buffer)):
            work[users[0]] = block
            del given[buffer]
    blocks = _copies(stage, "message", "receive", {**arriving, **given})

    earlier, later = stage.used_before(name), stage.used_after(name)
    made = {*routine.receives, *(p.out.buffer for p in routine.primitives)}
    parked = {b: place for b, place in stage.stash_of(name).parked.items() if b in routine.buffers}
    returning = {b: place for b, place in parked.items() if b in earlier}
    leaving = {b: place for b, place in parked.items() if b in made and b in later}
    blocks += _with_parking(stage, work, returning, leaving)

    if routine.clears_flag:
        first = blocks[0].tasks[0]
        blocks[0] = _changed(blocks[0], [first], flag_use=FlagUse.LOWERS_FLAG)
    if routine.sends_flag:
        read = move("read", flat_range(stage.flag), 0.0)
        blocks.append(block_of([Task("flag", read, flag_use=FlagUse.READS_FLAG)]))
    whole = _with_sends(stage, blocks, messages.out.stand_ins)
    if routine.leaves_flag:
        return (_changed(block, block.tasks, flag_use=FlagUse.LEAVES_FLAG) for block in whole)
    return whole


def _reading_the_message(stage: StageCode, name: str, block: Block, buffer: Buffer) -> Block | None:
    """The block, with its one reader of an input fetching that from the host's message.

    If a later pass needs the input too, the same phase spills each band. None if it cannot.
    """
    network, stand_in = stage.network, stage.messages[name].from_host.stand_ins[buffer]
    readers = [task for task in block.tasks if buffer in task.buffers]
    if block.steps > 1 or len(readers) > 1 or buffer in stage.routines[name].sends:
        return None
    reading, counts = readers[0].primitive, block.phases[0].counts
    (source,) = (x for x in reading.inputs if x.buffer is buffer)
    direct = reading.with_accesses(lambda x: x.over(stand_in) if x.buffer is buffer else x)
    (phase,) = _changed(block, readers, primitive=direct).phases
    if buffer not in stage.used_after(name):
        return Block((phase,))
    band = band_of(source, reading, network.lanes)
    written = {
        x.primitive.out.buffer: written_band(x.primitive, network.lanes) for x in phase.tasks
    }
    spilled = (x for x in (band, *written.values()) if stage.is_off_chip(x.buffer))
    floats = sum(x.size >> (x.buffer in network.tier.bf16) for x in spilled)
    if not _tiles(band, counts) or floats > min(reading.bands.room, stage.band_limit):
        return None
    place = View(buffer, (*counts, band.size), (*band.advances[1:], 1), 2)
    bands = Bands(tuple(range(len(reading.bands.loops))), reading.bands.room)
    keeping = replace(move("receive", place, place.over(stand_in)), bands=bands)
    return Block((replace(phase, tasks=(*phase.tasks, Task("message", keeping))),))


def _with_parking(
    stage: StageCode,
    blocks: Sequence[Block],
    returning: Mapping[Buffer, Buffer],
    leaving: Mapping[Buffer, Buffer],
) -> Iterator[Block]:
    """A few activations move at the routine's ends. Many move in batches, each just before its
    first use or just after its last, so that the chip holds only some of them at a time."""
    uses = [(b, i) for i, block in enumerate(blocks) for task in block.tasks for b in task.buffers]
    first_use, after_use = dict(reversed(uses)), {buffer: i + 1 for buffer, i in uses}
    most = stage.network.tier.most_parked_at_once
    # What a routine only passes on has no use in it.
    taken = _batches({b: first_use.get(b, 0) for b in returning}, most, min, 0)
    put = _batches({b: after_use.get(b, 0) for b in leaving}, most, max, len(blocks))
    for index in range(len(blocks) + 1):
        yield from _copies(stage, "stash", "take back", {b: returning[b] for b in taken[index]})
        yield from _copies(stage, "stash", "park", {leaving[b]: b for b in put[index]})
        yield from blocks[index : index + 1]


def _batches(
    times: Mapping[Buffer, int], most: int, choose: Callable[[list[int]], int], otherwise: int
) -> defaultdict[int, list[Buffer]]:
    """The buffers that move at each time. `choose` picks a batch's time from its members'."""
    if sum(buffer.size for buffer in times) <= most:
        return defaultdict(list, {otherwise: list(times)})
    batches, order = defaultdict[int, list[Buffer]](list), sorted(times, key=times.__getitem__)
    ends = zip(order, accumulate(buffer.size for buffer in order), strict=True)
    for _, run in groupby(ends, lambda pair: pair[1] * _BATCHES_AT_ONCE // most):
        batch = [buffer for buffer, _ in run]
        batches[choose([times[buffer] for buffer in batch])] += batch
    return batches


def _copies(
    stage: StageCode, owner: str, note: str, sources: Mapping[Buffer, Buffer]
) -> list[Block]:
    """Fills each buffer in `sources` from the one that it maps to."""
    pairs = (pair for pair in sources.items() if pair[0] is not pair[1])
    moves = (move(note, flat_range(to), flat_range(source)) for to, source in pairs)
    tasks = [Task(owner, chunk) for x in moves for chunk in chunked([x], stage.network)]
    return fused_blocks(stage, block_of(tasks))


def _with_sends(
    stage: StageCode, blocks: Sequence[Block], stand_ins: Mapping[Buffer, Buffer]
) -> Iterator[Block]:
    """A message leaves in order, so each tensor goes as soon as it and those before it are whole.

    If its last block writes it from start to end, it needs no copy: each band leaves as it is made.
    """
    last_write = {x.primitive.out.buffer: i for i, block in enumerate(blocks) for x in block.tasks}
    waiting = deque(stand_ins)

    def send_whole_ones(before: int) -> Iterator[Block]:
        while waiting and last_write.get(waiting[0], -1) < before:
            buffer = waiting.popleft()
            yield from _copies(stage, "message", "send", {stand_ins[buffer]: buffer})

    for index, block in enumerate(blocks):
        yield from send_whole_ones(index)
        if waiting and last_write[waiting[0]] == index and _in_order(stage, block, waiting[0]):
            buffer = waiting.popleft()
            writers = [task for task in block.tasks if task.primitive.out.buffer is buffer]
            yield _changed(block, writers, sent_as=stand_ins[buffer])
        else:
            yield block
    yield from send_whole_ones(len(blocks))


def _in_order(stage: StageCode, block: Block, buffer: Buffer) -> bool:
    """Whether the block writes all of a buffer in DRAM, from its start to its end."""
    if block.steps > 1 or not stage.is_off_chip(buffer):
        return False
    tasks, lanes = block.tasks, stage.network.lanes
    writer = next(task.primitive for task in tasks if task.primitive.out.buffer is buffer)
    band = written_band(writer, lanes)
    return _tiles(band, writer.band_counts) and covers(band, tasks, lanes)


def _tiles(band: Band, counts: Sequence[int]) -> bool:
    """Whether so many outer and inner bands follow one another through their whole buffer."""
    reach = band.size
    for step, count in zip(band.advances[:0:-1], counts[::-1], strict=True):
        reach = reach * count if count == 1 or step == reach else 0
    return reach == band.buffer.size


def _changed(block: Block, chosen: Container[Task], **changes: Any) -> Block:
    """A block of one phase, with those fields changed in the chosen tasks."""
    (phase,) = block.phases
    tasks = tuple(replace(task, **changes) if task in chosen else task for task in phase.tasks)
    return Block((replace(phase, tasks=tasks),))
