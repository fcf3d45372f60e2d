"""The LSTM, the GRU and the plain RNN, each as a scan.

Tensors here are [samples, time, sequences, gate, features]; `sequences` is 1 unless a sample holds
several. The input's products are done for all steps at once, before the scan. In DRAM, time is
the outermost axis of all that a scan touches, so that the samples of a step are one band.
"""

import math
from collections.abc import Callable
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
from bapipe_hls._ir.views import View, round_up

_X, _W, _R, _B, _LENGTHS, _H, _C, _PEEPHOLES = range(8)
_TIME, _GATE = 1, 3
_LARGE_AT_ONCE = 64  # this many of the smallest large tensor are about a quarter of a region


class _State(NamedTuple):
    """A state before and after each step: two views of one buffer, one step apart."""

    before: View
    after: View


_Step = Callable[..., tuple[View, ...]]  # from the states before a step to those after it


@decomposes(ops.Gru)
@decomposes(ops.Lstm)
@decomposes(ops.Rnn)
def recurrent(build: Builder, layer: Layer, operation: ops.Recurrent) -> list[View | None]:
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
    """Records one direction. A backward one runs on a reversed view of the input."""

    def __init__(
        self, build: Builder, layer: Layer, operation: ops.Recurrent, index: int, x: View
    ) -> None:
        self._build, self._layer, self._operation, self._index = build, layer, operation, index
        self._steps, self._features = x.shape[_TIME], build.source(layer.inputs[_R]).shape[-1]
        times = range(self._steps)
        self._order = times[::-1] if operation.backwards[index] else times
        self._x = build.sliced(x, _TIME, self._order)
        self._gates = range(operation.gates)
        terms = (
            math.prod(x.shape[:-1]) * operation.gates * round_up(self._features, build.store.lanes)
        )
        self._by_time = min(x.shape[:2]) > 1 and build.tier.is_large(terms)
        each = len(operation.functions) // len(operation.backwards)
        self._functions = operation.functions[each * index :][:each]

    def run(self) -> list[View]:
        """The output at each step, and the last of each state."""
        build = self._build
        with build.ordered_by(_TIME if self._by_time else 0):
            outputs, *last = self._scan()
        if self._by_time and self._layer.outputs[0]:
            outputs = self._reordered(outputs)
        return [outputs, *last]

    def _reordered(self, x: View) -> View:
        """In the order of axes that new tensors now have."""
        return self._build.copied("reorder", x, self._build.new(x.shape, -1))

    def _scan(self) -> list[View]:
        build, operation = self._build, self._operation
        if isinstance(operation, ops.Gru):
            step = self._gru(operation.linear_before_reset)
        else:
            step = self._lstm() if isinstance(operation, ops.Lstm) else self._rnn()
        states = [self._state(position) for position in (_H, _C)[: len(self._layer.shapes) - 1]]
        running = self._running() if self._has(_LENGTHS) else None
        with build.scanning(_TIME, self._steps):
            for state, new in zip(states, step(*(x.before for x in states)), strict=True):
                if running:  # a sequence that has ended, or not begun, keeps its state
                    new = evaluate(build, ops.Map("Where"), running, new, state.before)
                build.copied("next state", new, state.after)
        outputs = build.fma("mask", states[0].after, running) if running else states[0].after
        last = range(self._steps - 1, self._steps)
        return [
            build.sliced(outputs, _TIME, self._order),
            *(build.sliced(state.after, _TIME, last) for state in states),
        ]

    def _rnn(self) -> _Step:
        build, matrices = self._build, self._matrices(_R, self._gates)
        (inputs,) = self._input_terms([self._gates])

        def step(hidden: View) -> tuple[View]:
            terms = build.fma("gates", self._times(hidden, matrices), 1.0, inputs)
            return (evaluate(build, self._functions[0], terms),)

        return step

    def _gru(self, linear_before_reset: bool) -> _Step:
        build, (squash, propose) = self._build, self._functions
        (inputs,) = self._input_terms([self._gates], both_biases=not linear_before_reset)
        groups = [self._gates] if linear_before_reset else [range(2), range(2, 3)]
        matrices = [self._matrices(_R, gates) for gates in groups]
        bias = self._vectors(_B, range(3, 6)) if linear_before_reset and self._has(_B) else None

        def step(hidden: View) -> tuple[View]:
            terms = self._times(hidden, matrices[0])
            terms = build.fma("bias", terms, 1.0, bias) if bias else terms
            own, given = (build.sliced(x, _GATE, range(2)) for x in (terms, inputs))
            gates = evaluate(build, squash, build.fma("gates", own, 1.0, given))
            update, reset, given = self._part(gates, 0), self._part(gates, 1), self._part(inputs, 2)
            if linear_before_reset:
                total = build.fma("reset", reset, self._part(terms, 2), given)
            else:
                terms = self._times(build.fma("reset", reset, hidden), matrices[1])
                total = build.fma("candidate", terms, 1.0, given)
            new = evaluate(build, propose, total)
            return (build.fma("update", update, build.fma("update", new, -1.0, hidden), new),)

        return step

    def _lstm(self) -> _Step:
        """Gates whose weights lie apart are never joined."""
        build, matrices = self._build, self._matrices(_R, self._gates)
        groups = [self._gates] if len(matrices) == 1 else [range(x, x + 1) for x in self._gates]
        inputs = self._input_terms(groups)
        peepholes = self._vectors(_PEEPHOLES, range(3)) if self._has(_PEEPHOLES) else None

        def step(hidden: View, cell: View) -> tuple[View, View]:
            products = [self._times(hidden, [own]) for own in matrices]
            pairs = zip(products, inputs, strict=True)
            terms = [build.fma("gates", own, 1.0, given) for own, given in pairs]
            return self._cell(terms, cell, peepholes)

        return step

    def _cell(self, terms: list[View], cell: View, peepholes: View | None) -> tuple[View, View]:
        """`terms` is one tensor with all the gates, or one for each."""
        build, part, (squash, propose, emit) = self._build, self._part, self._functions
        together = None
        if len(terms) == 1:
            if not peepholes:
                together = evaluate(build, squash, build.sliced(terms[0], _GATE, range(3)))
            terms = [part(terms[0], number) for number in self._gates]

        def gate(number: int, seen: View) -> View:
            if together:
                return part(together, number)
            if not peepholes:
                return evaluate(build, squash, terms[number])
            peeked = build.fma("peephole", seen, part(peepholes, number), terms[number])
            return evaluate(build, squash, peeked)

        kept = build.fma("forget", gate(2, cell), cell)
        new_cell = build.fma("cell", gate(0, cell), evaluate(build, propose, terms[3]), kept)
        return build.fma("output", gate(1, new_cell), evaluate(build, emit, new_cell)), new_cell

    def _part(self, x: View, gate: int) -> View:
        return self._build.sliced(x, _GATE, range(gate, gate + 1))

    def _has(self, position: int) -> bool:
        return self._layer.optional(position) is not None

    def _own(self, position: int, axis: int = 1) -> Source:
        """This direction's part of an input."""
        source = self._build.source(self._layer.inputs[position], -1)
        return self._build.sliced(source, axis, range(self._index, self._index + 1))

    def _matrices(self, position: int, gates: range) -> list[View]:
        """One tensor for those gates, or one for each if all of them might not fit on chip."""
        build, source = self._build, self._own(position)
        shape = (1, len(self._gates), self._features, source.shape[-1])
        by_gate = build.sliced(transposed(build.reshaped(source, shape)), -3, gates)
        tier, parts = build.tier, [by_gate]
        if tier.holds_state and tier.is_large(math.prod(by_gate.shape) // _LARGE_AT_ONCE):
            parts = [build.sliced(by_gate, -3, range(at, at + 1)) for at in range(len(gates))]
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

    def _input_terms(self, groups: list[range], both_biases: bool = True) -> list[View]:
        """A tensor for each group of gates."""
        build, count, x = self._build, len(self._gates), self._x
        if self._has(_W):
            x = self._reordered(x) if self._by_time else x
            parts = [self._times(x, self._matrices(_W, gates)) for gates in groups]
        else:  # the layer has been split, and its input is the products of every direction
            by_gate = (*x.shape[1:3], x.shape[-1] // self._features, self._features)
            x, first = build.laid(build.reshaped(x, by_gate), -1), count * self._index
            parts = [build.sliced(x, _GATE, range(first + g.start, first + g.stop)) for g in groups]
            parts = list(map(self._reordered, parts)) if self._by_time else parts
        if not self._has(_B):
            return parts

        def biased(terms: View, gates: range) -> View:
            bias, second = self._vectors(_B, gates), range(count + gates.start, count + gates.stop)
            if both_biases:
                bias = build.fma("bias", bias, 1.0, self._vectors(_B, second))
            return build.fma("bias", terms, 1.0, bias)

        return list(map(biased, parts, groups))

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
