"""Moves tensors into and out of flat messages. It does no layer's arithmetic."""

import copy as copying
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bapipe_host.manifest import ParameterCopy, TensorLayout

Array = NDArray[Any]


def window(flat: Array, placement: TensorLayout) -> Array:
    """The tensor as a writable view of `flat`. NumPy refuses one that does not fit in it."""
    size = flat.itemsize
    strides = [stride * size for stride in placement.strides]
    return np.ndarray(placement.shape, flat.dtype, flat.data, placement.offset * size, strides)


def put_samples(flat: Array, placement: TensorLayout, samples: Array) -> None:
    """A short micro-batch repeats its first sample, as zeros may be outside a model's domain."""
    if placement.bf16:
        flat, samples = flat.view("<u2"), bf16_bits(samples)
        placement = replace(placement, offset=2 * placement.offset)
    target = window(flat, placement)
    if placement.turned:
        samples = samples.reshape(len(samples), *target.shape[1:-3], -1, target.shape[-3])
        samples = samples.swapaxes(-1, -2)
    if placement.windows:
        samples = _as_windows(samples.reshape(len(samples), *target.shape[1:-2], -1), placement)
    target[: len(samples)] = samples.reshape(len(samples), *target.shape[1:])
    target[len(samples) :] = target[0]


def bf16_bits(values: Array) -> Array:
    """The bits of the nearest bf16, halves away from zero, as the engine rounds."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + np.where(np.isfinite(values), np.uint32(0x8000), 0)) >> 16, "<u2")


def _as_windows(samples: Array, placement: TensorLayout) -> Array:
    (stride, dilation, before), (count, taps) = placement.windows, placement.shape[-2:]
    reach = dilation * (taps - 1) + 1
    after = max(stride * (count - 1) + reach - before - samples.shape[-1], 0)
    padded = np.pad(samples, [*[(0, 0)] * (samples.ndim - 1), (before, after)])
    return sliding_window_view(padded, reach, -1)[..., : stride * count : stride, ::dilation]


def rearranged(value: Array, steps: Iterable[tuple[str, Sequence[int]]], hole: int) -> Array:
    """Applies a copy's steps. `hole` fills the places that a "pad" step leaves to other tensors."""
    for kind, by in steps:
        if kind == "reshape":
            value = value.reshape(by)
        elif kind == "transpose":
            value = value.transpose(by)
        elif kind == "slice":
            axis, start, step, count = by
            value = value.take(start + step * np.arange(count), axis)
        else:
            widths = [tuple(by[1:]) if axis == by[0] else (0, 0) for axis in range(value.ndim)]
            value = np.pad(value, widths, constant_values=hole)
    return value


class CopyMap:
    """Which of a parameter's values a copy holds, and where."""

    def __init__(self, copy: ParameterCopy) -> None:
        self.copy = copy
        numbers = np.arange(math.prod(copy.shape), dtype=np.int32).reshape(copy.shape)
        origins = rearranged(numbers, ((step.kind, step.by) for step in copy.steps), hole=-1)
        self._present = origins >= 0
        self.origins: Array = origins[self._present]

    def at(self, offset: int) -> "CopyMap":
        """The same copy, in a message that has it at another offset."""
        moved = copying.copy(self)
        moved.copy = replace(self.copy, placement=replace(self.copy.placement, offset=offset))
        return moved

    def put(self, flat: Array, value: Array) -> None:
        window(flat, self.copy.placement)[self._present] = np.ravel(value)[self.origins]

    def fill(self, flat: Array, number: float) -> None:
        np.copyto(window(flat, self.copy.placement), number, where=self._present)

    def take(self, flat: Array) -> Array:
        """The values at `origins`."""
        return np.asarray(window(flat, self.copy.placement)[self._present])
