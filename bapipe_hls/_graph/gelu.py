"""Finds GELU where a file spells it out, as exporters do before opset 20."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Graph, Layer, Operand
from bapipe_hls._graph.weights import Role, Weight

_ROUNDING = 1e-6  # of a constant in the file
_MUL, _DIV, _ADD, _ERF = map(ops.Map, ("Mul", "Div", "Add", "Erf"))


class _Part(NamedTuple):
    """A tensor that is factor * x ** power * (erf(x / sqrt(2)) + 1), or a beginning of that."""

    x: str
    factor: float = 1.0
    power: int = 1
    plus: int | None = None  # what has been added to the erf, if there is one yet
    layers: tuple[int, ...] = ()  # that have made it from x


def with_whole_gelus(graph: Graph) -> Graph:
    """The last layer of each computes it, and those before pass their input on. So the layers keep
    their names and their places, which plans refer to."""
    readers = Counter(x for layer in graph.layers for x in layer.inputs if isinstance(x, str))
    shapes = {name: port.shape for name, port in graph.inputs.items()}
    layers, parts = list(graph.layers), dict[str, _Part]()
    for at, layer in enumerate(graph.layers):
        shapes |= zip(layer.outputs, layer.shapes, strict=True)
        if (part := _part_of(graph, layer, parts)) and shapes.get(part.x) == layer.shape:
            part = part._replace(layers=(*part.layers, at))
            if (part.power, part.plus) == (1, 1) and _is(part.factor, 0.5):
                _rewrite(layers, part)
            elif readers[layer.outputs[0]] == 1:
                parts[layer.outputs[0]] = part
    return replace(graph, layers=tuple(layers))


def _is(number: float, expected: float) -> bool:
    return math.isclose(number, expected, rel_tol=_ROUNDING)


def number_of(graph: Graph, operand: Operand | None) -> float | None:
    if not isinstance(operand, Weight) or math.prod(operand.shape) != 1:
        return None
    stored = graph.parameters[operand.parts[0].name]
    is_literal = stored.role is Role.CONSTANT and stored.value.size == 1
    return float(stored.value.item()) if is_literal else None


def _part_of(graph: Graph, layer: Layer, parts: dict[str, _Part]) -> _Part | None:
    """The layer's result as a part of a GELU, if it can be one."""
    if layer.operation not in (_MUL, _DIV, _ADD, _ERF) or len(layer.inputs) > 2:
        return None
    tensors = [parts.get(x, _Part(x)) for x in layer.inputs if isinstance(x, str)]
    numbers = [x for x in (number_of(graph, operand) for operand in layer.inputs) if x]
    match tensors, numbers:
        case [part], [] if layer.operation == _ERF and part.plus is None:
            is_scaled = _is(part.factor, math.sqrt(0.5))
            return part._replace(factor=1.0, power=0, plus=0) if is_scaled else None
        case [part], [1.0] if layer.operation == _ADD and (part.factor, part.plus) == (1, 0):
            return part._replace(plus=1)
        case [part], [number] if layer.operation == _MUL:
            return part._replace(factor=part.factor * number)
        case [part], [number] if layer.operation == _DIV and isinstance(layer.inputs[0], str):
            return part._replace(factor=part.factor / number)
        case [one, other], [] if layer.operation == _MUL and one.x == other.x:
            if {(x.power, x.plus) for x in tensors} == {(1, None), (0, 1)}:
                layers = tuple(sorted(one.layers + other.layers))
                return _Part(one.x, one.factor * other.factor, 1, 1, layers)
    return None


def _rewrite(layers: list[Layer], gelu: _Part) -> None:
    source = gelu.x
    for at in gelu.layers:
        operation = ops.Map("Gelu") if at == gelu.layers[-1] else ops.Reshape()
        layers[at] = replace(layers[at], operation=operation, inputs=(source,))
        source = layers[at].outputs[0]
