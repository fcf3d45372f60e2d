"""Makes primitives work on copies on chip of the parameters and gradients that lie in DRAM.

A resident copy is refreshed after each update. A paged one is brought into a window for each
primitive that reads it. A gradient is always paged: in, added to, and out again.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.chunks import band_room, chunked, flat_range, move
from bapipe_hls._fpga.stage import LAYER_ROUTINES, StageCode
from bapipe_hls._fpga.tasks import Block, Phase, Task, block_of
from bapipe_hls._graph.weights import resized
from bapipe_hls._ir.primitive import Access, Bands, Index, Op, Primitive, whole
from bapipe_hls._ir.views import Buffer, Home, View, ceil_div, round_up

# A gradient of this many windows, whose weights are used this seldom in a micro-batch, takes half
# a window: its stage will run out of memory before it runs out of time.
_CROWDING, _FEW_USES = 4, 512


def page_weights(stage: StageCode) -> StageCode:
    if stage.state.dram_size:
        stage = stage.rewritten(_with_copies, only=LAYER_ROUTINES)
    return stage.rewritten(_with_refreshes, only=stage.routines)


def _with_copies(stage: StageCode, name: str) -> Iterator[Block]:
    def paged(phase: Phase) -> tuple[Phase, ...]:
        (task,) = phase.tasks
        if not any(buffer in stage.state.in_dram for buffer in task.buffers):
            return (phase,)
        return block_of(
            replace(task, primitive=p, rectifies=task.rectifies and p.op is task.primitive.op)
            for p in _on_chip(stage, task.primitive)
        ).phases

    for block in stage.blocks[name]:
        yield Block(tuple(new for old in block.phases for new in paged(old)), block.steps)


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


def _on_chip(stage: StageCode, primitive: Primitive) -> Iterator[Primitive]:
    """The primitive on copies, between the primitives that page those in and out."""
    network, in_dram, copies = stage.network, stage.state.in_dram, {}
    for master in dict.fromkeys(x.buffer for x in primitive.inputs if x.buffer in in_dram):
        if master in stage.paging.resident:
            copies[master] = stage.paging.resident[master]
        elif master is not primitive.out.buffer:
            copies[master] = Buffer(master.size, Home.WINDOW, master.tiled)
            yield from _filled(stage, copies[master], master)
    primitive = primitive.with_accesses(lambda x: x.over(copies.get(x.buffer, x.buffer)))
    if primitive.out.buffer not in in_dram:
        yield primitive
        return
    room = network.tier.band_values or 0
    uses = math.prod(primitive.extents) // primitive.out.buffer.size
    if primitive.out.buffer.size >= _CROWDING * room and uses < _FEW_USES:
        room //= 2
    for part in _parts(primitive, room, network.lanes):
        yield from _through_window(part, network)


def _through_window(primitive: Primitive, network: Network) -> Iterator[Primitive]:
    """For a primitive that adds to a gradient in DRAM."""
    gradient, lanes = primitive.out.buffer, network.lanes
    reached = primitive.out.span(primitive.extents)
    start, end = reached.start - reached.start % lanes, round_up(reached.stop, lanes)
    if primitive.op is not Op.PRODUCT:  # it may read the gradient elsewhere
        start, end = 0, gradient.size
    window, there = Buffer(end - start, Home.WINDOW), flat_range(gradient, start, end - start)

    def change(x: Access) -> Access:
        view = replace(x.view, buffer=window, offset=x.view.offset - start)
        return x._replace(view=view) if x.buffer is gradient else x

    yield from chunked([move("fetch the gradient", flat_range(window), there)], network)
    yield primitive.with_accesses(change)
    yield from chunked([move("spill the gradient", there, flat_range(window))], network)


def _filled(stage: StageCode, copy: Buffer, master: Buffer) -> Iterator[Primitive]:
    if stage.paging.is_packed(master):
        return _quantised(stage, copy, master)
    return chunked([move("fetch weights", flat_range(copy), flat_range(master))], stage.network)


def _quantised(stage: StageCode, copy: Buffer, master: Buffer) -> Iterator[Primitive]:
    """Each primitive's loops are matrices, strips of rows, rows and columns."""
    assert master.tiled
    (matrices, rows, columns), lanes = master.tiled, stage.network.lanes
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
        view = View(master, shape, (rows * pitch, strip * pitch, pitch, 1), 3, first * pitch)
        bands = Bands(tuple(i for i in (0, 1) if room and shape[i] > 1), room)
        if count and length:
            out, note = whole(view.over(copy)), "quantise weights"
            yield Primitive(Op.QUANTISE, shape, out, (whole(view),), note, bands=bands)


def _parts(product: Primitive, room: int, lanes: int) -> Iterator[Primitive]:
    """A weight gradient in runs of its rows, each of which fits the window."""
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
        size = round_up(ceil_div(extent, ceil_div(extent, most)), unit)
        for first in range(0, extent, size):
            yield from _parts(
                _restricted(product, loop, first, min(size, extent - first)), room, lanes
            )


def _restricted(primitive: Primitive, loop: int, first: int, count: int) -> Primitive:
    """The primitive over only some values of one loop.

    An axis that the loop alone indexes is sliced, so that words still run along it.
    """

    def change(x: Access) -> Access:
        axis = next((i for i, index in enumerate(x.indices) if index.loop == loop), None)
        if axis is None or x.view.shape[axis] != primitive.extents[loop]:
            return x.substituted({loop: Index(((loop, 1),), first)})
        view, offset = x.view, x.view.offset + first * x.view.strides[axis]
        return x._replace(view=replace(view, shape=resized(view.shape, axis, count), offset=offset))

    return replace(primitive.with_accesses(change), extents=resized(primitive.extents, loop, count))
