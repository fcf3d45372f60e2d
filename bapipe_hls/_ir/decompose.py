"""A layer as primitives, by its rule. Gradients follow from them, and no rule writes any."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from bapipe_hls._graph.graph import Graph, Layer, Port
from bapipe_hls._graph.weights import Floats, Shape
from bapipe_hls._ir.builder import Builder, lane_of
from bapipe_hls._ir.primitive import Primitive

# These enter the rules of the operations that the graph itself defines.
from bapipe_hls._ir.rules import (  # noqa: F401
    elementwise,
    matrices,
    moves,
    norms,
    recurrent,
    windows,
)
from bapipe_hls._ir.rules.registry import RULES
from bapipe_hls._ir.store import Store
from bapipe_hls._ir.views import Buffer, Home, View


def decompose(build: Builder, layer: Layer) -> None:
    made = RULES[type(layer.operation)](build, layer, layer.operation)
    views = [made] if isinstance(made, View) else made
    for name, shape, view in zip(layer.outputs, layer.shapes, views, strict=False):
        if name and view:
            assert view.shape[1:] == shape, layer
            if view.buffer.home is not Home.ACTIVATION:  # only activations can cross a cut
                view = build.copied("fetch", view, build.new(view.shape, lane_of([view])))
            build.views[name] = view


class LoneLayer(NamedTuple):
    """A layer's primitives outside any network, with no padding to words."""

    operands: Sequence[Buffer | None]  # each in row-major order
    constants: Mapping[Buffer, tuple[View, Floats]]
    primitives: Sequence[Primitive]
    outputs: Sequence[View | None]


@lru_cache(maxsize=4096)
def decomposed_alone(
    layer: Layer, shapes: tuple[Shape | None, ...], training: bool, batch_statistics: bool
) -> LoneLayer:
    """`shapes` are its operands', with their samples. Weights arrive as activations do."""
    inputs = tuple(f"input {i}" if shape else None for i, shape in enumerate(shapes))
    outputs = tuple(name and f"output {i}" for i, name in enumerate(layer.outputs))
    layer = replace(layer, inputs=inputs, outputs=outputs)
    graph = Graph({}, (layer,), outputs[0], Port(layer.shape, None), {}, ())
    samples = max(shape[0] for shape in shapes if shape)
    build = Builder(graph, Store(graph, lanes=1), samples, training, batch_statistics)
    given = [build.new(shape, -1) if shape else None for shape in shapes]
    build.views |= {name: view for name, view in zip(inputs, given, strict=True) if name and view}
    decompose(build, layer)
    return LoneLayer(
        [view.buffer if view else None for view in given],
        build.store.constants,
        build.take(),
        list(map(build.views.get, outputs)),
    )
