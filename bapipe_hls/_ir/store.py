"""The lasting tensors of a network: parameters in the layouts that layers need, and constants."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Floats, Role, Weight, bounded
from bapipe_hls._ir.tier import Tier
from bapipe_hls._ir.views import Buffer, Home, View, lane_view

_HOMES = {Role.TRAINED: Home.TRAINED, Role.STATISTIC: Home.STATISTIC}


@dataclass(frozen=True)
class Copy:
    """One layout of a parameter. The host sums the gradients of a parameter's copies."""

    weight: Weight
    view: View
    partner: Buffer | None  # its gradient, or its pending statistics


class Store:
    def __init__(self, graph: Graph, lanes: int, tier: Tier | None = None) -> None:
        self.lanes, self.tier = lanes, tier or Tier()
        self.copies: dict[Buffer, Copy] = {}
        self.constants: dict[Buffer, tuple[View, Floats]] = {}
        self.loss = lane_view((1,), 0, lanes, Home.SCALARS)
        self._graph = graph
        self._views: dict[object, View] = {}

    def home(self, name: str) -> Home:
        return _HOMES.get(self._graph.parameters[name].role, Home.FIXED)

    def literal(self, weight: Weight) -> float | None:
        return literal(self._graph, weight)

    def parameter(self, weight: Weight, lane: int, tiled: bool = False, owner: str = "") -> View:
        """A tiled one feeds the array: its last two axes are summed over and kept, in turn.
        Each `owner` gets a copy of its own."""
        key = (weight, lane, tiled, owner)
        if key not in self._views:
            homes = set(map(self.home, weight.names))
            home = homes.pop() if len(homes) == 1 else Home.FIXED
            view = lane_view(weight.shape, lane, self.lanes, home)
            if tiled:
                *matrices, rows, columns = weight.shape
                view = view.over(replace(view.buffer, tiled=(math.prod(matrices), rows, columns)))
            partner_home = {Home.TRAINED: Home.GRADIENT, Home.STATISTIC: Home.PENDING}.get(home)
            partner = Buffer(view.buffer.size, partner_home) if partner_home else None
            self.copies[view.buffer] = Copy(weight, view, partner)
            self._views[key] = view
        return self._views[key]

    def partner(self, view: View) -> View | None:
        partner = self.copies[view.buffer].partner if view.buffer in self.copies else None
        return view.over(partner) if partner else None

    def constant(self, values: ArrayLike, lane: int = -1) -> View:
        array = np.asarray(values, np.float32)
        key = (array.shape, lane % array.ndim, array.tobytes())
        if key not in self._views:
            view = lane_view(array.shape, lane % array.ndim, self.lanes, Home.FIXED)
            self.constants[view.buffer] = (view, array)
            self._views[key] = view
        return self._views[key]


def literal(graph: Graph, weight: Weight) -> float | None:
    """The weight's value, if it is one number that no user can change."""
    parameter = graph.parameters[weight.parts[0].name]
    if math.prod(weight.shape) == parameter.value.size == 1 and parameter.role is Role.CONSTANT:
        return float(bounded(parameter.value).item())
    return None
