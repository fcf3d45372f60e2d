"""Lays out an attention's queries, keys and values by heads as soon as each is made.

Such a copy then shares the phase of the dense layer before it, and its gradient shares that layer's
too. Beside the attention, whose bands are a few heads, it would take trips to DRAM of its own.
"""

from collections import defaultdict
from dataclasses import replace

from bapipe_hls._fpga.network import ForwardPass, Network
from bapipe_hls._ir.primitive import Op, Primitive
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import Buffer, Home


def hoist_copies(network: Network) -> Network:
    if network.tier.band_values is None:
        return network
    return replace(
        network,
        training=_hoisted(network.training, network.tier),
        prediction=_hoisted(network.prediction, network.tier),
    )


def _hoisted(forward: ForwardPass, tier: DramTier) -> ForwardPass:
    """A tensor's copies move only if nothing else reads it, so that no more crosses any cut."""
    readers = defaultdict[Buffer, list[Primitive]](list)
    made_in: dict[Buffer, int] = {}
    for at, layer in enumerate(forward.layers):
        for p in layer:
            made_in[p.out.buffer] = at
            for x in p.inputs:
                readers[x.buffer].append(p)

    def is_for_heads(p: Primitive) -> bool:
        return _rearranges(p) and all(map(_multiplies_activations, readers.get(p.out.buffer, [p])))

    moved = defaultdict[int, list[Primitive]](list)
    for source, at in made_in.items():
        if tier.holds(source) and all(map(is_for_heads, own := readers.get(source, []))):
            moved[at] += own
    gone = {id(p) for own in moved.values() for p in own}
    layers = (
        (*(p for p in layer if id(p) not in gone), *moved[at])
        for at, layer in enumerate(forward.layers)
    )
    return replace(forward, layers=tuple(layers))


def _rearranges(p: Primitive) -> bool:
    """Whether it fills a tensor with another's values in a new order. It may scale them."""
    return (
        p.op is Op.MULTIPLY_ADD
        and len(p.inputs) == 1
        and not (p.scan or p.reduced or p.out.view.partial)
        and p.inputs[0].loops == p.out.loops
        and p.inputs[0].address != p.out.address
    )


def _multiplies_activations(p: Primitive) -> bool:
    return p.op is Op.PRODUCT and all(x.buffer.home is Home.ACTIVATION for x in p.inputs)
