"""Cuts work on flat runs of values, such as messages and pools of parameters, into bands."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.tasks import with_accesses
from bapipe_hls._ir.primitive import Access, Bands, Op, Primitive, whole
from bapipe_hls._ir.views import Buffer, View

# Both halves of a ping-pong memory this deep, at two of its words to one of ours, fill a block RAM.
_LEAST_WORDS = 256
_OPERANDS = 4  # Adam's
_BURST_VALUES = 1024  # about what DRAM could have moved in a burst's latency


def moved(note: str, target: View, source: View | float) -> Primitive:
    """min(a, infinity) copies every bit, even of NaN and of -0."""
    operand = whole(source) if isinstance(source, View) else source
    return Primitive(Op.MINIMUM, target.shape, whole(target), (operand, math.inf), note)


def run_of(buffer: Buffer, start: int = 0, size: int | None = None) -> View:
    return View(buffer, (buffer.size if size is None else size,), (1,), 0, start)


def band_room(network: Network) -> int:
    """The floats that flat work may fetch for one turn."""
    if band_values := network.tier.band_values:
        return max(band_values // 2, _OPERANDS * network.lanes)
    return _LEAST_WORDS * network.lanes


def chunked(primitives: Sequence[Primitive], network: Network) -> Iterator[Primitive]:
    """They have one loop, of one length. Each chunk goes through all of them."""
    (size,), lanes, band_values = primitives[0].extents, network.lanes, network.tier.band_values
    chunk = room = band_room(network)
    if band_values:  # long chunks hide latency, and short ones start and end a phase sooner
        chunk = min(max(_LEAST_WORDS * lanes, math.isqrt(size * _BURST_VALUES)), room // _OPERANDS)
        chunk = 1 << chunk.bit_length() - 1
    for start, count, length in ((0, size // chunk, chunk), (size - size % chunk, 1, size % chunk)):
        # A stage that uses DRAM only for messages reads and writes its bands a word at a time.
        width = length if band_values else lanes
        if count and length:
            shape = (count, length // width, width)
            for primitive in primitives:
                cut = with_accesses(primitive, partial(_part, start, shape))
                yield replace(cut, extents=shape, bands=Bands((0,) * (count > 1), room))


def _part(start: int, shape: tuple[int, ...], source: Access) -> Access:
    if not source.loops:
        return source
    strides = (shape[1] * shape[2], shape[2], 1)
    return whole(View(source.buffer, shape, strides, 2, source.view.offset + start))
