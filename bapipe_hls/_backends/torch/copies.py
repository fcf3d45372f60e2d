"""A stage holds each weight as its layer needs it. These map such copies to and from parameters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from bapipe_hls._backends.torch.layers.lowering import operands_of
from bapipe_hls._backends.torch.spec import NetSpec
from bapipe_hls._graph.weights import Floats, Part, Role, Weight, overlap
from bapipe_host.packing import Array, rearranged

Ties = Mapping[str, tuple[int, ...]]  # for a parameter with several copies, the stages with any


def by_role(net: NetSpec, weight: Weight) -> tuple[Weight, Weight]:
    """Its trained parts, and the rest."""
    trained = tuple(part for part in weight.parts if net.roles[part.name] is Role.TRAINED)
    rest = tuple(part for part in weight.parts if part not in trained)
    return Weight(weight.shape, trained), Weight(weight.shape, rest)


def weights_of(net: NetSpec, layers: range) -> list[Weight]:
    operands = (x for position in layers for x in operands_of(net.layers[position]))
    return list(dict.fromkeys(x for x in operands if isinstance(x, Weight)))


def trained_copies(net: NetSpec, layers: range) -> list[Weight]:
    copies = (by_role(net, weight)[0] for weight in weights_of(net, layers))
    return list(dict.fromkeys(copy for copy in copies if copy.parts))


def assembled(copy: Weight, values: Mapping[str, Array]) -> Floats:
    total = np.zeros(copy.shape, np.float32)
    for part in copy.parts:
        total += rearranged(np.asarray(values[part.name]), part.steps, hole=0)
    return total


def pieces_of(
    copies: Iterable[tuple[Weight, Array]],
) -> Iterator[tuple[Part, Array | slice, Array]]:
    """Each part's values, with their flat places in its parameter."""
    for copy, held in copies:
        for part in copy.parts:
            places, origins = part.origins() if part.steps else (slice(None), slice(None))
            yield part, origins, held.ravel()[places]


def ties_of(net: NetSpec, stages: Sequence[range]) -> Ties:
    """The parts of a split layer share a parameter but none of its values, and are not tied."""
    holders: dict[str, list[tuple[int, Part]]] = defaultdict(list)
    for stage, layers in enumerate(stages):
        for part in (part for copy in trained_copies(net, layers) for part in copy.parts):
            holders[part.name].append((stage, part))
    return {
        name: tuple(sorted({stage for stage, _ in held}))
        for name, held in holders.items()
        if len(held) > 1 and overlap([part for _, part in held])
    }
