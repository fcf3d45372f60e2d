"""The LSTM: torch's fused operator where that applies, and otherwise a loop over the steps.

In this file a sequence is [time, batch, features] and a state is [direction, batch, features]. The
batch axis has every sequence of every sample.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bapipe_hls._backends.torch.layers.context import LayerContext, Mode
from bapipe_hls._backends.torch.layers.functions import evaluate
from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer, Operand
from bapipe_hls._graph.weights import Weight, joined

_W, _R, _B, _LENGTHS, _H, _C, _PEEPHOLES = range(1, 8)  # positions among ONNX's inputs
_TORCH_GATES = (0, 2, 3, 1)  # ONNX's are input, output, forget and candidate
_DEFAULT_FUNCTIONS = (ops.Map("Sigmoid"), ops.Map("Tanh"), ops.Map("Tanh"))


def _is_fused(layer: Layer, operation: ops.Lstm) -> bool:
    return (
        operation.functions == _DEFAULT_FUNCTIONS * len(operation.backwards)
        and layer.optional(_LENGTHS) is layer.optional(_PEEPHOLES) is None
        and not any(isinstance(layer.optional(position), str) for position in (_W, _R, _B))
    )


def lstm_operands(layer: Layer, operation: ops.Lstm) -> Sequence[Operand | None]:
    """The input, the initial hidden and cell states, and then the other operands. For the fused
    operator, the weights are rearranged into torch's order of gates."""
    first = [layer.optional(position) for position in (0, _H, _C)]
    if not _is_fused(layer, operation):
        return [
            *first,
            *(layer.optional(position) for position in (_W, _R, _B, _LENGTHS, _PEEPHOLES)),
        ]
    size, weights = layer.shapes[0][-1], []
    for direction in range(len(operation.backwards)):
        for position, first_gate in ((_W, 0), (_R, 0), (_B, 0), (_B, 4)):
            if isinstance(whole := layer.optional(position), Weight):
                own = whole.sliced(0, range(direction, direction + 1)).reshaped(whole.shape[1:])
                starts = ((first_gate + gate) * size for gate in _TORCH_GATES)
                weights.append(joined([own.sliced(0, range(at, at + size)) for at in starts], 0))
    return [*first, *weights]


def lstm(
    context: LayerContext, mode: Mode, operation: ops.Lstm, x: Tensor, *others: Tensor | None
) -> Sequence[Tensor]:
    """Runs in float32 even under autocast: oneDNN has no bf16 LSTM on many processors, and bf16
    cannot count more than 256 steps."""
    widened = [None if t is None else t.float() for t in others]
    with torch.autocast(x.device.type, enabled=False):
        return _lstm(context, mode, operation, x.float(), widened)


def _lstm(
    context: LayerContext,
    mode: Mode,
    operation: ops.Lstm,
    x: Tensor,
    others: Sequence[Tensor | None],
) -> Sequence[Tensor]:
    samples = max(len(t) for t in (x, *others) if t is not None)
    order = (2, 0, 1, 3) if operation.batch_first else (1, 0, 2, 3)

    def time_first(t: Tensor) -> Tensor:
        return t.expand(samples, *t.shape[1:]).permute(order).flatten(1, 2)

    def samples_first(t: Tensor) -> Tensor:
        return torch.unflatten(t, 1, (samples, -1)).movedim(0, 2 if operation.batch_first else 1)

    x, count, size = time_first(x), len(operation.backwards), context.layer.shape[-1]
    states = [
        x.new_zeros(count, x.shape[1], size) if t is None else time_first(t) for t in others[:2]
    ]
    if _is_fused(context.layer, operation):
        every, hidden, cell = _fused(mode, operation, x, states, others[2:])
    else:
        runs = [_looped(operation, i, x, states, samples, others[2:]) for i in range(count)]
        every = torch.cat([run[0] for run in runs], -1)
        hidden, cell = (torch.stack([run[position] for run in runs]) for position in (1, 2))
    every = torch.unflatten(samples_first(every), -1, (count, size))
    return (
        every if operation.batch_first else every.transpose(2, 3),
        samples_first(hidden),
        samples_first(cell),
    )


def _fused(
    mode: Mode,
    operation: ops.Lstm,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor | None],
) -> tuple[Tensor, Tensor, Tensor]:
    count, flips = len(operation.backwards), operation.backwards == (True,)
    flat = [weight.squeeze(0) for weight in weights if weight is not None]
    first = [state.contiguous() for state in states]
    x, has_biases = x.flip(0) if flips else x, len(flat) == 4 * count
    every, hidden, cell = torch.lstm(
        x, first, flat, has_biases, 1, 0.0, mode.training, count == 2, False
    )
    return every.flip(0) if flips else every, hidden, cell


def _looped(
    operation: ops.Lstm,
    index: int,
    x: Tensor,
    states: Sequence[Tensor],
    samples: int,
    others: Sequence[Tensor | None],
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs one direction. Returns every step's output, and the last hidden and cell states."""
    w, r, b, lengths, peepholes = others
    assert w is not None
    assert r is not None
    gate, activate_candidate, activate_cell = operation.functions[3 * index :][:3]
    hidden, cell = (state[index] for state in states)
    terms = x @ w[0, index].T
    terms = terms if b is None else terms + b[0, index].view(2, -1).sum(0)
    peephole = hidden.new_zeros(3) if peepholes is None else peepholes[0, index].view(3, -1)
    ends = x.new_full((1, 1), len(x)) if lengths is None else lengths.expand(samples, -1)
    steps, outputs = list(enumerate(terms.unbind())), {}
    for step, given in reversed(steps) if operation.backwards[index] else steps:
        into, out, forget, candidate = torch.addmm(given, hidden, r[0, index].T).chunk(4, -1)
        added = evaluate(gate, into + peephole[0] * cell) * evaluate(activate_candidate, candidate)
        new_cell = evaluate(gate, forget + peephole[2] * cell) * cell + added
        new_hidden = evaluate(gate, out + peephole[1] * new_cell) * evaluate(
            activate_cell, new_cell
        )
        running = ends.reshape(-1, 1) > step  # a sequence that has ended keeps its state
        hidden, cell = new_hidden.where(running, hidden), new_cell.where(running, cell)
        outputs[step] = hidden * running
    return torch.stack([outputs[step] for step, _ in steps]), hidden, cell
