"""The LSTM as a scan.

Tensors here are [samples, time, sequences, gate, features]; `sequences` is 1 unless a sample holds
several. The input's products are done for all steps at once, before the scan.
"""

import math
from typing import NamedTuple

import numpy as np

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer
from bapipe_hls._ir.builder import Builder, Source
from bapipe_hls._ir.primitive import Op
from bapipe_hls._ir.rules.elementwise import evaluate
from bapipe_hls._ir.rules.matrices import product, transposed
from bapipe_hls._ir.rules.moves import joined
from bapipe_hls._ir.rules.registry import decomposes
from bapipe_hls._ir.views import View

_X, _W, _R, _B, _LENGTHS, _H, _C, _PEEPHOLES = range(8)
_TIME, _GATE = 1, 3
_GATES = 4  # input, output, forget and candidate, in ONNX's order
_LARGE_AT_ONCE = 64  # this many of the smallest large tensor are about a quarter of a region


class _State(NamedTuple):
    """A state before and after each step: two views of one buffer, one step apart."""

    before: View
    after: View


@decomposes(ops.Lstm)
def lstm(build: Builder, layer: Layer, operation: ops.Lstm) -> list[View | None]:
    x = build.laid(build.source(layer.inputs[_X], -1), -1)
    x = x.transposed((0, 2, 1, 3)) if operation.batch_first else x
    x = build.reshaped(x, (*x.shape[1:3], 1, x.shape[3]))
    directions = [
        _Direction(build, layer, operation, index, x).run()
        for index in range(len(operation.backwards))
    ]
    outputs: list[View | None] = []
    for position, (name, shape) in enumerate(zip(layer.outputs, layer.shapes, strict=True)):
        if not name:
            outputs.append(None)
            continue
        both = joined(build, [(results[position], 1) for results in directions], _GATE)
        order = (0, 2, 1, 3, 4) if operation.batch_first else (0, 1, 3, 2, 4)
        outputs.append(build.reshaped(both.transposed(order), shape))
    return outputs


class _Direction:
    """Records one direction of an LSTM. A backward one runs on a reversed view of the input."""

    def __init__(
        self, build: Builder, layer: Layer, operation: ops.Lstm, index: int, x: View
    ) -> None:
        self._build, self._layer, self._operation, self._index = build, layer, operation, index
        self._steps, self._features = x.shape[_TIME], build.source(layer.inputs[_R]).shape[-1]
        times = range(self._steps)
        self._order = times[::-1] if operation.backwards[index] else times
        self._x = build.sliced(x, _TIME, self._order)

    def run(self) -> list[View]:
        """The output at each step, and the last hidden and cell states."""
        build = self._build
        inputs, recurrent = self._input_terms(), self._matrices(_R)
        hidden, cell = self._state(_H), self._state(_C)
        peepholes = self._vectors(_PEEPHOLES, range(3)) if self._has(_PEEPHOLES) else None
        running = self._running() if self._has(_LENGTHS) else None
        with build.scanning(_TIME, self._steps):
            terms = build.fma("gates", self._times(hidden.before, recurrent), 1.0, inputs)
            output, new_cell = self._cell(terms, cell.before, peepholes)
            for state, new in ((hidden, output), (cell, new_cell)):
                if running:  # a sequence that has ended, or not begun, keeps its state
                    new = evaluate(build, ops.Map("Where"), running, new, state.before)
                build.copied("next state", new, state.after)
        outputs = build.fma("mask", hidden.after, running) if running else hidden.after
        last = range(self._steps - 1, self._steps)
        return [
            build.sliced(outputs, _TIME, self._order),
            *(build.sliced(state.after, _TIME, last) for state in (hidden, cell)),
        ]

    def _cell(self, terms: View, cell: View, peepholes: View | None) -> tuple[View, View]:
        build = self._build
        squash, propose, emit = self._operation.functions[3 * self._index :][:3]

        def part(x: View, gate: int) -> View:
            return build.sliced(x, _GATE, range(gate, gate + 1))

        together = (
            None if peepholes else evaluate(build, squash, build.sliced(terms, _GATE, range(3)))
        )

        def gate(number: int, seen: View) -> View:
            if together:
                return part(together, number)
            assert peepholes
            peeked = build.fma("peephole", seen, part(peepholes, number), part(terms, number))
            return evaluate(build, squash, peeked)

        kept = build.fma("forget", gate(2, cell), cell)
        new_cell = build.fma("cell", gate(0, cell), evaluate(build, propose, part(terms, 3)), kept)
        return build.fma("output", gate(1, new_cell), evaluate(build, emit, new_cell)), new_cell

    def _has(self, position: int) -> bool:
        return self._layer.optional(position) is not None

    def _own(self, position: int, axis: int = 1) -> Source:
        """This direction's part of an input."""
        source = self._build.source(self._layer.inputs[position], -1)
        return self._build.sliced(source, axis, range(self._index, self._index + 1))

    def _matrices(self, position: int) -> list[View]:
        """One tensor for all gates, or one for each if all of them might not fit on chip."""
        build, source = self._build, self._own(position)
        by_gate = transposed(build.reshaped(source, (1, _GATES, self._features, source.shape[-1])))
        tier, parts = build.tier, [by_gate]
        if tier.holds_state and tier.is_large(math.prod(by_gate.shape) // _LARGE_AT_ONCE):
            parts = [build.sliced(by_gate, -3, range(at, at + 1)) for at in range(_GATES)]
        return [build.laid(part, -1, tiled=True) for part in parts]

    def _vectors(self, position: int, gates: range) -> View:
        source = self._own(position)
        shape = (1, 1, source.shape[-1] // self._features, self._features)
        return self._build.laid(
            self._build.sliced(self._build.reshaped(source, shape), _GATE, gates), -1
        )

    def _times(self, x: View, matrices: list[View]) -> View:
        swap = (0, 1, 3, 2, 4)
        parts = [product(self._build, x.transposed(swap), own).transposed(swap) for own in matrices]
        return joined(self._build, [(part, part.shape[_GATE]) for part in parts], _GATE)

    def _input_terms(self) -> View:
        terms = self._times(self._x, self._matrices(_W))
        if not self._has(_B):
            return terms
        first, second = (self._vectors(_B, range(at, at + _GATES)) for at in (0, _GATES))
        return self._build.fma("bias", terms, 1.0, self._build.fma("bias", first, 1.0, second))

    def _state(self, position: int) -> _State:
        build, steps, sequences = self._build, self._steps, self._x.shape[2]
        history = build.new((build.samples, steps + 1, sequences, 1, self._features), -1)
        first: View | float = 0.0
        if self._has(position):
            own = self._own(position, axis=2 if self._operation.batch_first else 1)
            first = build.viewed(build.reshaped(own, (1, sequences, 1, self._features)), -1)
        build.copied("first state", first, build.sliced(history, _TIME, range(1)))
        return _State(*(build.sliced(history, _TIME, range(at, at + steps)) for at in (0, 1)))

    def _running(self) -> View:
        """1 at the steps that lie within each sequence's length."""
        build = self._build
        given = build.source(self._layer.inputs[_LENGTHS])
        lengths = build.viewed(build.reshaped(given, (1, given.shape[-1], 1, 1)), None)
        times = build.constant(np.array(self._order), _TIME, len(lengths.shape))
        return build.map("lengths", Op.IF_GREATER, lengths, times, 1.0)
