"""Hands the layer before a BatchNorm the work that would share its phases.

A BatchNorm must wait for sums over the whole micro-batch, so a phase ends in the middle of it.
With the first half in the layer before, a cut between the two falls where the bands go through DRAM
anyway.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import pairwise

from bapipe_hls._fpga.network import Network
from bapipe_hls._ir.derivatives import fresh_like
from bapipe_hls._ir.primitive import Op, Primitive, buffers_of
from bapipe_hls._ir.views import Buffer

_Halves = tuple[list[Primitive], list[Primitive]]  # what the BatchNorm keeps, and what it hands on


def part_batchnorms(network: Network) -> Network:
    forward, backward = (list(map(list, x)) for x in (network.training.layers, network.backward))
    users = defaultdict[Buffer, set[int]](set)
    for number, p in ((i, p) for i, layer in enumerate(forward) for p in layer):
        for buffer in buffers_of([p]):
            users[buffer].add(number)
    shares = [view.buffer for view in filter(None, [network.training.shares])]
    for number, last in ((i, p) for i, x in enumerate(network.training.layers) for p in x):
        x = last.inputs[0].buffer if last.standardises else None
        if x and network.tier.holds(x) and (maker := min(users[x])) < number:
            forward[number], sums = _without_sums(forward[number], [x, *shares])
            forward[maker] += sums
            if users[x] == {maker, number}:  # or else its gradient is added to another
                backward[number], maps = _without_maps(backward[number], last, network.lanes)
                backward[maker][:0] = maps
    training = replace(network.training, layers=tuple(map(tuple, forward)))
    return replace(network, training=training, backward=tuple(map(tuple, backward)))


def _without_sums(layer: Sequence[Primitive], given: Container[Buffer]) -> _Halves:
    """The sums are those that need only what is `given`, and one another."""
    kept, sums = list[Primitive](), list[Primitive]()
    for p in layer:
        made = {x.out.buffer for x in sums}
        moves = p.reduced and all(x.buffer in given or x.buffer in made for x in p.inputs)
        (sums if moves else kept).append(p)
    return kept, sums


def _without_maps(layer: Sequence[Primitive], forward: Primitive, lanes: int) -> _Halves:
    """The two maps that make the gradient of x, if it has one. The forward pass finds its scale
    after the cut, so that goes back as a copy.

    Where x is a slice or a broadcast, its gradient takes more than those two, and all of it stays.
    """
    x, scale, _ = forward.inputs
    maps = (
        i
        for i, (p, following) in enumerate(pairwise(layer))
        if p.operands[:1] == (x,) and following.operands[1:] == (scale, p.out)
    )
    if (at := next(maps, None)) is None:
        return list(layer), []
    first, second, *rest = layer[at:]
    upstream, _, earlier = second.operands
    returned, channels = fresh_like(scale, lanes), forward.extents_of(scale.loops)
    copying = Primitive(Op.MULTIPLY_ADD, channels, returned, (scale, 1.0), second.note)
    second = replace(second, operands=(upstream, returned, earlier))
    return [*layer[:at], copying, *rest], [first, second]
