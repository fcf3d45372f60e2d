"""Maps the model's parameters to and from the copies that the runs of layers hold.

A copy is a `Weight`: parts of one or more parameters, arranged as a layer needs them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from bapipe_hls._backends.torch.layers.lowering import operands_of
from bapipe_hls._backends.torch.spec import NetSpec
from bapipe_hls._executor.backend import Piece
from bapipe_hls._graph.weights import Floats, Part, Role, Weight, overlap
from bapipe_host.packing import Array, rearranged

Ties = Mapping[str, tuple[int, ...]]  # for a parameter with several copies, the runs that hold any


def by_role(net: NetSpec, weight: Weight) -> tuple[Weight, Weight]:
    """Splits a weight into its trained parts and the rest."""
    trained = tuple(part for part in weight.parts if net.roles[part.name] is Role.TRAINED)
    rest = tuple(part for part in weight.parts if part not in trained)
    return Weight(weight.shape, trained), Weight(weight.shape, rest)


def weights_of(net: NetSpec, layers: range) -> list[Weight]:
    """The distinct weights that those layers read."""
    operands = (x for position in layers for x in operands_of(net.layers[position]))
    return list(dict.fromkeys(x for x in operands if isinstance(x, Weight)))


def trained_copies(net: NetSpec, layers: range) -> list[Weight]:
    copies = (by_role(net, weight)[0] for weight in weights_of(net, layers))
    return list(dict.fromkeys(copy for copy in copies if copy.parts))


def assembled(copy: Weight, values: Mapping[str, Array]) -> Floats:
    """A copy's values, from the parameters' values."""
    total = np.zeros(copy.shape, np.float32)
    for part in copy.parts:
        total += rearranged(np.asarray(values[part.name]), part.steps, hole=0)
    return total


def pieces_of(copies: Iterable[tuple[Weight, Array]]) -> Iterator[Piece]:
    """Takes copies apart, given the values that each holds."""
    for copy, values in copies:
        for part in copy.parts:
            positions, origins = part.origins() if part.steps else (slice(None), slice(None))
            yield Piece(part, origins, values.ravel()[positions])


def ties_of(net: NetSpec, runs: Sequence[range]) -> Ties:
    """The parameters whose copies must share their gradients. The parts of a split layer share a
    parameter but none of its values, so they are not tied."""
    holders: dict[str, list[tuple[int, Part]]] = defaultdict(list)
    for run, layers in enumerate(runs):
        for part in (part for copy in trained_copies(net, layers) for part in copy.parts):
            holders[part.name].append((run, part))
    return {
        name: tuple(sorted({run for run, _ in held}))
        for name, held in holders.items()
        if len(held) > 1 and overlap([part for _, part in held])
    }
