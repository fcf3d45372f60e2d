"""The layers that move values without computing on them, in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bapipe_hls._backends.torch.layers.call import Call, Mode, ranked, shaped
from bapipe_hls._graph import operations as ops


def reshape(call: Call, _: Mode, operation: ops.Reshape, x: Tensor) -> Tensor:
    return shaped(x, call.layer.shape)


def transpose(call: Call, _: Mode, operation: ops.Transpose, x: Tensor) -> Tensor:
    return x.permute(0, *operation.order)


def expand(call: Call, _: Mode, operation: ops.Expand, x: Tensor) -> Tensor:
    return ranked(x, len(call.layer.shape) + 1).expand(len(x), *call.layer.shape)


def slices(call: Call, _: Mode, operation: ops.Slice, x: Tensor) -> list[Tensor | None]:
    outputs = zip(call.layer.outputs, operation.kept, call.layer.shapes, strict=True)
    return [shaped(_kept(x, ranges), shape) if name else None for name, ranges, shape in outputs]


def _kept(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """Torch slices forwards only."""
    backwards = [axis for axis, kept in enumerate(ranges, start=1) if kept.step < 0]
    parts = (slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1, abs(r.step)) for r in ranges)
    x = x[(slice(None), *parts)]
    return x.flip(backwards) if backwards else x


def concat(call: Call, _: Mode, operation: ops.Concat, *pieces: Tensor) -> Tensor:
    samples = max(map(len, pieces))
    return torch.cat([x.expand(samples, *x.shape[1:]) for x in pieces], operation.axis)


def pad(call: Call, _: Mode, operation: ops.Pad, x: Tensor, fill: Tensor) -> Tensor:
    widths = [width for pair in reversed(operation.widths) for width in pair]
    if (value := call.literal(1)) is not None:
        return functional.pad(x, widths, value=value)
    inside = functional.pad(x.new_ones(x.shape[1:], dtype=torch.bool), widths)
    return torch.where(inside, functional.pad(x, widths), shaped(fill, (1,) * inside.ndim))


def rows_at(mode: Mode, positions: Tensor, count: int) -> Tensor:
    """A position outside the table is noted and wrapped: on a GPU it would end the process."""
    mode.faults.append(((positions < -count) | (positions >= count)).any())
    return positions.long().remainder(count)


def gather(
    call: Call, mode: Mode, operation: ops.Gather, table: Tensor, positions: Tensor
) -> Tensor:
    axis, added = operation.axis + table.ndim, positions.ndim - 1
    by_row, count = table.movedim(axis, 1) if axis > 1 else table, table.shape[axis]
    rows = rows_at(mode, positions, count)
    if len(table) > 1:
        starts = torch.arange(0, len(table) * count, count, device=table.device)
        rows = rows + ranked(starts, rows.ndim)
    padding_row = operation.padding_row if len(table) == 1 else None
    found = functional.embedding(rows, by_row.reshape(len(table) * count, -1), padding_row)
    found = found.reshape(*rows.shape, *by_row.shape[2:])
    return found.movedim(tuple(range(1, 1 + added)), tuple(range(axis, axis + added)))


def resample(call: Call, _: Mode, operation: ops.Resample, x: Tensor) -> Tensor:
    for number, taps in enumerate(operation.axes):
        positions = call.table(("positions", number), taps.positions.flatten, torch.int64)
        x = x.index_select(taps.axis, positions)
        if len(taps.shares) > 1:
            shares = call.table(("shares", number), taps.shares.copy)
            shares = shares.view(*shares.shape, *(1,) * (-taps.axis - 1))
            x = (torch.unflatten(x, taps.axis, taps.shares.shape) * shares).sum(taps.axis - 1)
    return x
