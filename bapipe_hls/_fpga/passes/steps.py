"""Keeps the products of a recurrent layer's step on chip, until its cell has used them.

A product wants all the step's samples in one band, and the cell wants a few at a time, so that it
fits one phase. What passes between the two would otherwise go through DRAM.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from bapipe_hls._fpga.network import Network
from bapipe_hls._graph.weights import resized
from bapipe_hls._ir.primitive import Access, Index, Op, Primitive, Scan
from bapipe_hls._ir.views import Buffer

_Use = tuple[Primitive, Access]
_SHARE_OF_A_BAND = 3 / 4  # for all of one scan's; the cell's own bands take the rest


def keep_steps_on_chip(network: Network) -> Network:
    tier, layers = network.tier, (network.training.layers, network.prediction.layers)
    primitives = list(chain(*chain(*layers, network.backward)))
    products = (p for p in primitives if p.scan and p.op is Op.PRODUCT and not tier.is_lean)
    if not (results := {p.out.buffer for p in products if tier.holds(p.out.buffer)}):
        return network
    uses = defaultdict[Buffer, list[_Use]](list)
    for p in primitives:
        for x in (x for x in (p.out, *p.inputs) if x.buffer in results):
            uses[x.buffer].append((p, x))
    places, taken = dict[Buffer, Buffer](), Counter[Scan | None]()
    for buffer, own in reversed(uses.items()):
        size, scan = _one_step(own), own[0][0].scan
        if size and taken[scan] + size <= _SHARE_OF_A_BAND * (tier.band_values or 0):
            places[buffer] = Buffer(size)
            taken[scan] += size

    def on_chip(p: Primitive) -> list[Primitive]:
        def moved(x: Access) -> Access:
            if x.buffer not in places:
                return x
            axis = _time_axis(p, x)
            assert axis is not None
            view = replace(x.view.over(places[x.buffer]), strides=resized(x.view.strides, axis, 0))
            return x._replace(view=view)

        return [p.with_accesses(moved) if p.scan else p]

    pinned = tier.pinned.union(places.values())
    return replace(network.rewritten(on_chip), tier=replace(tier, pinned=pinned))


def _time_axis(p: Primitive, x: Access) -> int | None:
    loop = p.rounds[0]
    return next((axis for axis, index in enumerate(x.indices) if loop in dict(index.terms)), None)


def _one_step(uses: Sequence[_Use]) -> int | None:
    """The values that a step has of a tensor, if they lie together and no other step needs them."""
    (first, written), *_ = uses
    if not first.scan:
        return None
    size, steps = written.buffer.size // first.scan.steps, set[Index]()
    for p, x in uses:
        if p.scan is not first.scan or (axis := _time_axis(p, x)) is None:
            return None
        if x.view.strides[axis] != size or x.view.offset >= size:
            return None
        steps.add(x.indices[axis])
    return size if len(steps) == 1 else None
