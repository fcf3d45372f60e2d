"""Makes primitives work on copies on chip of the parameters and gradients that lie in DRAM.

A resident copy is refreshed after each update. A paged one is brought into a window for each
primitive that reads it, or once for a whole scan. A gradient is always paged: in, added to, and
out again.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.chunks import band_room, chunked, flat_range, move
from bapipe_hls._fpga.passes.pieces import even_size, nested, restricted
from bapipe_hls._fpga.passes.streaming import streamed
from bapipe_hls._fpga.stage import LAYER_ROUTINES, StageCode
from bapipe_hls._fpga.tasks import Block, Phase, Task, band_of, block_of
from bapipe_hls._ir.primitive import Access, Bands, Index, Op, Primitive, Scan, along, whole
from bapipe_hls._ir.views import Buffer, Home, View, ceil_div, round_up

# A gradient of this many windows, whose weights are used this seldom in a micro-batch, takes half
# a window: its stage will run out of memory before it runs out of time.
_CROWDING, _FEW_USES = 4, 512
_WORDS_FOR_A_FLOAT = 5  # of multiply-adds, which a typical array does while DRAM moves one float
_MOST_HALVES = 5  # of a band, in a gradient's window

_Filled = dict[tuple[Buffer, int, int], Buffer]  # a window, by its master, its start and its size


def page_weights(stage: StageCode) -> StageCode:
    if stage.state.dram_size:
        stage = stage.rewritten(_with_copies, only=LAYER_ROUTINES)
    return stage.rewritten(_with_refreshes)


def _with_copies(stage: StageCode, name: str) -> Iterator[Block]:
    latest: _Filled = {}

    def paged(phase: Phase, copies: Mapping[Buffer, Buffer]) -> tuple[Phase, ...]:
        (task,) = phase.tasks
        if not any(b in stage.state.in_dram for b in task.buffers - stage.network.tier.tables):
            return (phase,)
        far = [b for b in task.buffers if b in stage.state.in_dram]
        if len(far) == 1 and far[0] not in copies and (phases := streamed(task, stage.network)):
            latest.clear()
            return phases
        return block_of(
            replace(task, primitive=p, rectifies=task.rectifies and p.op is task.primitive.op)
            for p in _on_chip(stage, task.primitive, copies, latest)
        ).phases

    for block in stage.blocks[name]:
        latest.clear()
        if block.steps > 1:
            owners = {x.buffer: task.owner for task in block.tasks for x in task.primitive.inputs}
            held = {
                b: Buffer(b.size, Home.WINDOW, b.tiled) for b in owners if b in stage.paging.held
            }
            if held:
                yield block_of(Task(owners[b], p) for b in held for p in _filled(stage, held[b], b))
            copies = {**stage.paging.resident, **held}
            yield Block(tuple(x for old in block.phases for x in paged(old, copies)), block.steps)
            continue
        phases = (new for old in block.phases for new in paged(old, stage.paging.resident))
        for scan, run in groupby(phases, lambda phase: phase.tasks[0].primitive.scan):
            yield Block(tuple(run), scan.steps if scan else 1)


def _with_refreshes(stage: StageCode, name: str) -> Iterator[Block]:
    """A routine that changes parameters ends by making their working and packed copies again."""
    refreshes: list[Primitive] = []
    for master in stage.routines[name].refreshes:
        if master in stage.paging.resident:
            refreshes += _filled(stage, stage.paging.resident[master], master)
        elif master in stage.state.on_chip and stage.paging.is_packed(master):
            refreshes += _quantised(stage, master, master)
    yield from stage.blocks[name]
    if refreshes:
        yield block_of(Task("weights", primitive) for primitive in refreshes)


def _on_chip(
    stage: StageCode, primitive: Primitive, copies: Mapping[Buffer, Buffer], latest: _Filled
) -> Iterator[Primitive]:
    """The primitive on copies, between the primitives that page in and out what `copies` lacks.

    It keeps `latest`, since neighbours often read the same weights, as a strided gradient's do.
    """
    network, in_dram = stage.network, stage.state.in_dram
    for master in dict.fromkeys(x.buffer for x in primitive.inputs if x.buffer in in_dram):
        if master in copies:
            primitive = _moved(primitive, master, copies[master], 0)
        elif master is not primitive.out.buffer:
            window, start = _window_for(primitive, master, network)
            if (key := (master, start, window.size)) not in latest:
                yield from _filled(stage, window, master, start)
                latest.clear()
            window = latest.setdefault(key, window)
            primitive = _moved(primitive, master, window, start)
    if primitive.out.buffer not in in_dram:
        yield primitive
        return
    latest.clear()
    may_scan = network.tier.is_lean and not primitive.scan
    room = stage.gradient_values or _least_room(primitive, network)
    if stage.gradient_values and network.shares_its_fetch(primitive):
        room = primitive.out.buffer.size
    for part in _parts(primitive, room, network.lanes, may_scan):
        scans = may_scan and part.scan
        yield from (_in_turns if scans else _through_window)(part, network)


def _least_room(primitive: Primitive, network: Network) -> int:
    """How much of a gradient is summed at once, where weights need the chip. Each such part fetches
    all the operands again, so it should keep the array busy for as long as that takes."""
    tier, size = network.tier, primitive.out.buffer.size
    room, uses = tier.band_values or 0, max(math.prod(primitive.extents) // size, 1)
    if size >= _CROWDING * room and uses < _FEW_USES:
        return room // 2
    if tier.is_lean:
        return room
    fetched = sum(tier.floats(x.buffer) for x in primitive.inputs if tier.holds(x.buffer))
    return min(
        max(room, _WORDS_FOR_A_FLOAT * network.lanes * fetched // uses), _MOST_HALVES * room // 2
    )


def _moved(primitive: Primitive, master: Buffer, copy: Buffer, start: int) -> Primitive:
    """On a copy of the master's values from `start` on."""

    def change(x: Access) -> Access:
        if x.buffer is not master:
            return x
        return x._replace(view=replace(x.view, buffer=copy, offset=x.view.offset - start))

    return primitive.with_accesses(change)


def _reached(primitive: Primitive, master: Buffer, lanes: int) -> tuple[int, int]:
    """The start and the end of the words that the primitive reads or writes in that buffer."""
    own = (x for x in (primitive.out, *primitive.inputs) if x.buffer is master)
    spans = [x.span(primitive.extents) for x in own]
    start, end = max(min(x.start for x in spans), 0), max(x.stop for x in spans)
    return start - start % lanes, min(round_up(end, lanes), master.size)


def _window_for(primitive: Primitive, master: Buffer, network: Network) -> tuple[Buffer, int]:
    """A window, and where in the master it starts.

    A part of the array's weights is whole matrices, or whole squares of the rows of one.
    """
    lanes = network.lanes
    if master.size <= (network.tier.window_values or master.size):
        return Buffer(master.size, Home.WINDOW, master.tiled), 0
    start, end = _reached(primitive, master, lanes)
    if not master.tiled:
        return Buffer(end - start, Home.WINDOW), start
    _, rows, columns = master.tiled
    pitch = round_up(columns, lanes)
    matrix, first = divmod(start // pitch, rows)
    last = ceil_div(end, pitch) - matrix * rows
    if last > rows:
        first, shape = 0, (ceil_div(last, rows), rows, columns)
    else:
        first -= first % lanes
        shape = (1, min(round_up(last, lanes), rows) - first, columns)
    return Buffer(shape[0] * shape[1] * pitch, Home.WINDOW, shape), (matrix * rows + first) * pitch


def _through_window(primitive: Primitive, network: Network) -> Iterator[Primitive]:
    """For a primitive that adds to a gradient in DRAM."""
    gradient = primitive.out.buffer
    start, end = _reached(primitive, gradient, network.lanes)
    window, there = Buffer(end - start, Home.WINDOW), flat_range(gradient, start, end - start)
    yield from chunked([move("fetch the gradient", flat_range(window), there)], network)
    yield _moved(primitive, gradient, window, start)
    yield from chunked([move("spill the gradient", there, flat_range(window))], network)


def _in_turns(product: Primitive, network: Network) -> Iterator[Primitive]:
    """The same for a scan, each of whose steps adds to the next part of the gradient."""
    band, scan = band_of(product.out, product, network.lanes), product.scan
    assert scan
    window, there = Buffer(band.size, Home.WINDOW), flat_range(band.buffer, band.start, band.size)

    def moves(note: str, target: View, source: View) -> Iterator[Primitive]:
        for chunk in chunked([move(note, target, source)], network):
            # The scan's loop must have the product's number, so that the two share one Scan.
            extents = (*chunk.extents, *(1,) * (scan.loop - len(chunk.extents)), scan.steps)
            yield replace(chunk.with_accesses(advancing), extents=extents, scan=scan)

    def advancing(x: Access) -> Access:
        if x.buffer is window:
            return x
        shape, strides = (*x.view.shape, scan.steps), (*x.view.strides, band.advances[0])
        return Access(replace(x.view, shape=shape, strides=strides), (*x.indices, along(scan.loop)))

    yield from moves("fetch the gradient", flat_range(window), there)
    in_window = replace(product, out=product.out.substituted({scan.loop: Index()}))
    yield _moved(in_window, band.buffer, window, band.start)
    yield from moves("spill the gradient", there, flat_range(window))


def _filled(stage: StageCode, copy: Buffer, master: Buffer, start: int = 0) -> Iterator[Primitive]:
    if stage.paging.is_packed(master):
        return _quantised(stage, copy, master, start)
    source = flat_range(master, start, copy.size)
    return chunked([move("fetch weights", flat_range(copy), source)], stage.network)


def _quantised(
    stage: StageCode, copy: Buffer, master: Buffer, start: int = 0
) -> Iterator[Primitive]:
    """Each primitive's loops are matrices, strips of rows, rows and columns."""
    assert copy.tiled
    (matrices, rows, columns), lanes = copy.tiled, stage.network.lanes
    pitch, squares, room = round_up(columns, lanes), rows - rows % lanes, 0
    strip = max(squares, lanes)
    if master in stage.state.in_dram:
        room = band_room(stage.network)
        strip = min(strip, max(room // (pitch * lanes), 1) * lanes)
    for first, count, length in (
        (0, squares // strip, strip),  # whole strips
        (squares - squares % strip, 1, squares % strip),  # the whole squares after them
        (squares, 1, rows - squares),  # the rows that make no square
    ):
        shape = (matrices, count, length, columns)
        view = View(copy, shape, (rows * pitch, strip * pitch, pitch, 1), 3, first * pitch)
        bands = Bands(tuple(i for i in (0, 1) if room and shape[i] > 1), room)
        if count and length:
            source = whole(replace(view, buffer=master, offset=start + view.offset))
            yield Primitive(
                Op.QUANTISE, shape, whole(view), (source,), "quantise weights", bands=bands
            )


def _parts(product: Primitive, room: int, lanes: int, may_scan: bool) -> Iterator[Primitive]:
    """A weight gradient in runs of its rows, each of which fits the window.

    If it `may_scan`, equal runs are the steps of a scan, and so take only one instruction.
    """
    out = product.out
    strides = {i: step for i, step in out.address.terms if product.extents[i] > 1}
    loop = max(strides, key=strides.__getitem__, default=out.lane_loop)
    unit = lanes if any(x.lane_loop == loop for x in product.inputs) else 1
    if loop is None or loop == out.lane_loop or product.op is not Op.PRODUCT:
        yield product
        return
    if len(out.span(product.extents)) <= room or product.extents[loop] <= unit:
        yield product
    else:
        extent, most = product.extents[loop], max(room // (strides[loop] * unit), 1) * unit
        size, done = round_up(ceil_div(extent, ceil_div(extent, most)), unit), 0
        is_last_cut = strides[loop] * unit <= room or unit == lanes
        if may_scan and is_last_cut and out.loops.isdisjoint(product.bands.loops):
            size = even_size(extent, most, unit)
            if (steps := extent // size) > 1:
                done = steps * size
                scanned, outer = nested(
                    restricted(product, loop, 0, done, lanes), loop, size, lanes
                )
                yield replace(scanned, scan=Scan(outer, steps))
        for first in range(done, extent, size):
            yield from _parts(
                restricted(product, loop, first, min(size, extent - first), lanes),
                room,
                lanes,
                may_scan,
            )
