"""Working copies on chip of the parameters that lie in DRAM.

A resident copy is refreshed after each update. A paged one is brought into a window for each
primitive that reads it. A gradient is always paged: in, added to, and out again.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.chunks import band_room, chunked, moved, run_of
from bapipe_hls._fpga.passes.state import State
from bapipe_hls._fpga.tasks import with_accesses
from bapipe_hls._graph.weights import resized
from bapipe_hls._ir.primitive import Access, Bands, Index, Op, Primitive, whole
from bapipe_hls._ir.views import Buffer, Home, View, ceil_div, round_up

# A gradient of this many windows, whose weights are used this seldom in a micro-batch, takes half
# a window: its stage will run out of memory before it runs out of time.
_CROWDING, _FEW_USES = 4, 512


class Pager:
    def __init__(self, network: Network, state: State, paged: int) -> None:
        """The `paged` smallest parameters in DRAM have no resident copy."""
        self._network, self._state = network, state
        far = sorted((b for b in state.members if b in state.in_dram), key=lambda b: b.size)
        self.paged = far[:paged]
        self.resident = {b: Buffer(b.size, Home.WORKING, b.tiled) for b in far[paged:]}

    def is_packed(self, buffer: Buffer) -> bool:
        """Whether the array reads it from the memory of bfp16 weights."""
        return self._network.recipe.number_format.shares_exponents and buffer.tiled is not None

    def refresh(self, parameters: Iterable[Buffer]) -> Iterator[Primitive]:
        for master in parameters:
            if master in self.resident:
                yield from self._brought(self.resident[master], master)
            elif master in self._state.on_chip and self.is_packed(master):
                yield from self._quantised(master, master)

    def on_chip(self, primitive: Primitive) -> Iterator[Primitive]:
        far = self._state.in_dram
        if primitive.out.buffer not in far and not any(x.buffer in far for x in primitive.inputs):
            yield primitive
            return
        copies = {}
        for master in dict.fromkeys(x.buffer for x in primitive.inputs if x.buffer in far):
            if master in self.resident:
                copies[master] = self.resident[master]
            elif master is not primitive.out.buffer:
                copies[master] = Buffer(master.size, Home.WINDOW, master.tiled)
                yield from self._brought(copies[master], master)
        primitive = with_accesses(primitive, lambda x: x.over(copies.get(x.buffer, x.buffer)))
        if primitive.out.buffer not in far:
            yield primitive
            return
        room = self._network.tier.band_values or 0
        uses = math.prod(primitive.extents) // primitive.out.buffer.size
        if primitive.out.buffer.size >= _CROWDING * room and uses < _FEW_USES:
            room //= 2
        for part in _parts(primitive, room, self._network.lanes):
            yield from self._through_window(part)

    def _through_window(self, primitive: Primitive) -> Iterator[Primitive]:
        gradient, lanes = primitive.out.buffer, self._network.lanes
        reached = primitive.out.span(primitive.extents)
        start, end = reached.start - reached.start % lanes, round_up(reached.stop, lanes)
        if primitive.op is not Op.PRODUCT:  # it may read the gradient elsewhere
            start, end = 0, gradient.size
        window, there = Buffer(end - start, Home.WINDOW), run_of(gradient, start, end - start)

        def change(x: Access) -> Access:
            near = replace(x.view, buffer=window, offset=x.view.offset - start)
            return x._replace(view=near) if x.buffer is gradient else x

        yield from chunked([moved("fetch the gradient", run_of(window), there)], self._network)
        yield with_accesses(primitive, change)
        yield from chunked([moved("spill the gradient", there, run_of(window))], self._network)

    def _brought(self, copy: Buffer, master: Buffer) -> Iterator[Primitive]:
        if self.is_packed(master):
            return self._quantised(copy, master)
        return chunked([moved("fetch weights", run_of(copy), run_of(master))], self._network)

    def _quantised(self, copy: Buffer, master: Buffer) -> Iterator[Primitive]:
        """Its loops are matrices, strips of rows, rows and columns."""
        assert master.tiled
        (matrices, rows, columns), lanes = master.tiled, self._network.lanes
        pitch, squares, room = round_up(columns, lanes), rows - rows % lanes, 0
        strip = max(squares, lanes)
        if master in self._state.in_dram:
            room = band_room(self._network)
            strip = min(strip, max(room // (pitch * lanes), 1) * lanes)
        for first, count, length in (
            (0, squares // strip, strip),
            (squares - squares % strip, 1, squares % strip),
            (squares, 1, rows - squares),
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
    """An axis that the loop alone indexes is sliced, so that words still run along it."""

    def change(x: Access) -> Access:
        axis = next((i for i, index in enumerate(x.indices) if index.loop == loop), None)
        if axis is None or x.view.shape[axis] != primitive.extents[loop]:
            return x.substituted({loop: Index(((loop, 1),), first)})
        view, offset = x.view, x.view.offset + first * x.view.strides[axis]
        return x._replace(view=replace(view, shape=resized(view.shape, axis, count), offset=offset))

    return replace(
        with_accesses(primitive, change), extents=resized(primitive.extents, loop, count)
    )
