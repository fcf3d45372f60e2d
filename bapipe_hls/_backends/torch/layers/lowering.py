"""Each layer as torch's own operators; or as its primitives, if it has no lowering here."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bapipe_hls._backends.torch.layers import functions, moves, norms, recurrent, windows
from bapipe_hls._backends.torch.layers.call import Call, Mode, ranked, shaped
from bapipe_hls._backends.torch.layers.primitives import run_primitives
from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer, Operand


def _matmul(
    call: Call, mode: Mode, operation: ops.MatMul, a: Tensor, b: Tensor, c: Tensor | None = None
) -> Tensor:
    b, shape = b.unsqueeze(-1) if b.ndim == 2 else b, call.layer.shape
    rank, (turns_a, turns_b) = max(a.ndim, b.ndim), operation.transposes
    a, b = ranked(a, rank).mT if turns_a else ranked(a, rank), ranked(b, rank)
    if b.shape[:-2].numel() > 1:
        out = a @ (b.mT if turns_b else b)
    else:  # one matrix for all, so that its gradient is one product too
        matrix = b.reshape(b.shape[-2:]) if turns_b else b.reshape(b.shape[-2:]).T
        is_plain = operation.alpha == operation.beta == 1 and shape[-1:] == matrix.shape[:1]
        if c is not None and is_plain and c.numel() == c.shape[-1] == len(matrix):
            return shaped(mode.linear(a, matrix, c.reshape(-1)), shape)
        out = mode.linear(a, matrix)
    out = shaped(out if operation.alpha == 1 else out * operation.alpha, shape)
    return out if c is None else torch.add(out, ranked(c, out.ndim), alpha=operation.beta)


_LOWERINGS: dict[type, Callable[..., Tensor | Sequence[Tensor | None]]] = {
    ops.AveragePool: windows.average_pool,
    ops.BatchNorm: norms.batch_norm,
    ops.Concat: moves.concat,
    ops.Conv: windows.conv,
    ops.Dropout: functions.dropout,
    ops.Expand: moves.expand,
    ops.Gather: moves.gather,
    ops.LayerNorm: norms.layer_norm,
    ops.Lstm: recurrent.lstm,
    ops.Map: functions.elementwise,
    ops.MatMul: _matmul,
    ops.MaxPool: windows.max_pool,
    ops.Pad: moves.pad,
    ops.Reduce: norms.reduction,
    ops.Resample: moves.resample,
    ops.Reshape: moves.reshape,
    ops.ResponseNorm: windows.response_norm,
    ops.Slice: moves.slices,
    ops.Softmax: norms.softmax,
    ops.Transpose: moves.transpose,
}


def operands_of(layer: Layer) -> Sequence[Operand | None]:
    """As its lowering takes them. Weights are stored so, and never rearranged during a step."""
    if isinstance(layer.operation, ops.Lstm):
        return recurrent.lstm_operands(layer, layer.operation)
    return layer.inputs


def _is_lowered(operation: ops.Operation) -> bool:
    if isinstance(operation, ops.Map):
        return operation.function in functions.FUNCTIONS
    return type(operation) in _LOWERINGS


def run_layer(call: Call, mode: Mode, operands: Sequence[Tensor | None]) -> dict[str, Tensor]:
    layer = call.layer
    if _is_lowered(layer.operation):
        made = _LOWERINGS[type(layer.operation)](call, mode, layer.operation, *operands)
    else:
        made = run_primitives(call, mode, operands)
    results = zip(layer.outputs, [made] if isinstance(made, Tensor) else made, strict=False)
    return {name: result for name, result in results if name and result is not None}
