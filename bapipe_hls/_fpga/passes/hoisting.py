"""Lays out an attention's queries, keys and values by heads as soon as each is made.

Such a copy then shares the phase of the dense layer before it, and its gradient shares that layer's
too. Beside the attention, whose bands are a few heads, it would take trips to DRAM of its own.
It also takes over the scaling of the scores, which are far more.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain

from bapipe_hls._fpga.network import ForwardPass, Network
from bapipe_hls._ir.primitive import Access, Index, Op, Operand, Primitive
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import Buffer, Home


def hoist_copies(network: Network) -> Network:
    if network.tier.band_values is None:
        return network
    training, prediction = (
        _hoisted(_scaled_early(x), network.tier) for x in (network.training, network.prediction)
    )
    return replace(network, training=training, prediction=prediction)


def _readers(forward: ForwardPass) -> dict[Buffer, list[Primitive]]:
    readers = defaultdict[Buffer, list[Primitive]](list)
    for p in chain(*forward.layers):
        for x in p.inputs:
            readers[x.buffer].append(p)
    return {**readers, forward.output.buffer: []}


def _scaled_early(forward: ForwardPass) -> ForwardPass:
    """A copy multiplies anyway, so it takes over the factor on its product's result."""
    readers, changed = _readers(forward), dict[int, Primitive | None]()

    def only_reader(p: Primitive) -> Primitive | None:
        own = readers.get(p.out.buffer, [])
        return own[0] if len(own) == 1 and id(own[0]) not in changed else None

    for copy in chain(*forward.layers):
        is_plain = _rearranges(copy) and copy.abc[1:] == (1.0, 0.0) and id(copy) not in changed
        product = only_reader(copy) if is_plain else None
        scaling = only_reader(product) if product and _multiplies_activations(product) else None
        if product and scaling and (factor := _factor(scaling, product)) is not None:
            changed[id(copy)] = replace(copy, operands=(copy.operands[0], factor))
            changed[id(product)] = replace(product, out=product.out.over(scaling.out.buffer))
            changed[id(scaling)] = None
    layers = (filter(None, (changed.get(id(p), p) for p in layer)) for layer in forward.layers)
    return replace(forward, layers=tuple(map(tuple, layers)))


def _factor(p: Primitive, product: Primitive) -> Operand | None:
    """The fixed number by which it multiplies all of the product's result, if it does no more."""
    a, b, c = p.abc
    if (p.op, c) != (Op.MULTIPLY_ADD, 0.0) or p.scan or p.reduced or p.detached or p.normalises:
        return None
    source, factor = (a, b) if _is_number(b) else (b, a)
    fits = (
        isinstance(source, Access)
        and _is_number(factor)
        and not (product.scan or source.view.partial)
        and (source.buffer.size, _steps(source, p)) == (p.out.buffer.size, _steps(p.out, p))
    )
    if isinstance(factor, Access):
        factor = factor._replace(indices=(Index(),) * len(factor.indices))
    return factor if fits else None


def _steps(x: Access, p: Primitive) -> dict[int, int]:
    return {loop: step for loop, step in x.address.terms if p.extents[loop] > 1}


def _is_number(x: Operand) -> bool:
    return not isinstance(x, Access) or (x.buffer.home is Home.FIXED and max(x.view.shape) == 1)


def _hoisted(forward: ForwardPass, tier: DramTier) -> ForwardPass:
    """A tensor's copies move only if nothing else reads it, so that no more crosses any cut."""
    readers = _readers(forward)
    made_in = {p.out.buffer: at for at, layer in enumerate(forward.layers) for p in layer}

    def is_for_heads(p: Primitive) -> bool:
        products = readers.get(p.out.buffer) or [p]
        return _rearranges(p) and all(map(_multiplies_activations, products))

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
    source, *others = p.abc
    return (
        p.op is Op.MULTIPLY_ADD
        and isinstance(source, Access)
        and all(map(_is_number, others))
        and not (p.scan or p.reduced or p.out.view.partial)
        and _steps(source, p).keys() == _steps(p.out, p).keys()
        and _steps(source, p) != _steps(p.out, p)
    )


def _multiplies_activations(p: Primitive) -> bool:
    return p.op is Op.PRODUCT and all(x.buffer.home is Home.ACTIVATION for x in p.inputs)
