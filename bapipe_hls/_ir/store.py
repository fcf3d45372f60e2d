"""The tensors of a network that outlast a micro-batch: its parameters, constants and total loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Floats, Role, Weight, bounded
from bapipe_hls._ir.views import Buffer, Home, View, lane_view

Constants = Mapping[Buffer, tuple[View, Floats]]
_HOMES = {Role.TRAINED: Home.TRAINED, Role.STATISTIC: Home.STATISTIC}
_PARTNER_HOMES = {Home.TRAINED: Home.GRADIENT, Home.STATISTIC: Home.PENDING}


@dataclass(frozen=True)
class WeightCopy:
    """One layout of a parameter. The host sums the gradients of a parameter's copies."""

    weight: Weight
    view: View
    partner: Buffer | None  # its gradient, or its pending running statistics


@dataclass(frozen=True, eq=False)
class ParameterStore:
    lanes: int  # values in a memory word
    loss: View  # the sum over a step's micro-batches
    copies: Mapping[Buffer, WeightCopy]
    constants: Constants


class ConstantPool:
    """Collects the constants that primitives read. Equal ones share a buffer."""

    def __init__(self, lanes: int, known: Constants) -> None:
        self.lanes, self.constants = lanes, dict(known)
        self._views = {(x.shape, view.lane, x.tobytes()): view for view, x in known.values()}

    def constant(self, values: ArrayLike, lane: int = -1) -> View:
        array = np.asarray(values, np.float32)
        key = (array.shape, lane % array.ndim, array.tobytes())
        if key not in self._views:
            view = lane_view(array.shape, lane % array.ndim, self.lanes, Home.FIXED)
            self.constants[view.buffer] = (view, array)
            self._views[key] = view
        return self._views[key]


class StoreBuilder(ConstantPool):
    """Lays out each parameter when a layer's rule first asks for it."""

    def __init__(self, graph: Graph, lanes: int) -> None:
        super().__init__(lanes, {})
        self.loss = lane_view((1,), 0, lanes, Home.SCALARS)
        self._graph = graph
        self._copies: dict[Buffer, WeightCopy] = {}
        self._parameters: dict[tuple[Weight, int, bool, str], View] = {}

    def finish(self) -> ParameterStore:
        return ParameterStore(self.lanes, self.loss, dict(self._copies), dict(self.constants))

    def home(self, name: str) -> Home:
        return _HOMES.get(self._graph.parameters[name].role, Home.FIXED)

    def parameter(self, weight: Weight, lane: int, tiled: bool = False, owner: str = "") -> View:
        """The weight, with its lanes along that axis. Each `owner` gets a copy of its own.

        A `tiled` one feeds the array, which sums over its last axis but one and keeps the last.
        """
        key = (weight, lane, tiled, owner)
        if key not in self._parameters:
            homes = set(map(self.home, weight.names))
            home = homes.pop() if len(homes) == 1 else Home.FIXED
            view = lane_view(weight.shape, lane, self.lanes, home)
            if tiled:
                *matrices, rows, columns = weight.shape
                view = view.over(replace(view.buffer, tiled=(math.prod(matrices), rows, columns)))
            partner_home = _PARTNER_HOMES.get(home)
            partner = Buffer(view.buffer.size, partner_home) if partner_home else None
            self._copies[view.buffer] = WeightCopy(weight, view, partner)
            self._parameters[key] = view
        return self._parameters[key]

    def partner(self, view: View) -> View | None:
        """The same view of a parameter's gradient, or of its pending statistics."""
        partner = self._copies[view.buffer].partner if view.buffer in self._copies else None
        return view.over(partner) if partner else None


def literal(graph: Graph, weight: Weight) -> float | None:
    """The weight's value, if it is one number that no user can change."""
    parameter = graph.parameters[weight.parts[0].name]
    if math.prod(weight.shape) == parameter.value.size == 1 and parameter.role is Role.CONSTANT:
        return float(bounded(parameter.value).item())
    return None
