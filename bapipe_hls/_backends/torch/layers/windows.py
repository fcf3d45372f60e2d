"""Convolution and pooling in torch. An image is [samples, images, channels, places...]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from bapipe_hls._backends.torch.layers.call import Call, Mode
from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.operations import Window, WindowAxis
from bapipe_hls._ir.rules.windows import average_shares

_COLOURS = 4
_ByRank = dict[int, Callable[..., Tensor]]
_CONV: _ByRank = {1: functional.conv1d, 2: functional.conv2d}
_MAX_POOL: _ByRank = {1: functional.max_pool1d, 2: functional.max_pool2d}
_AVERAGE_POOL: _ByRank = {1: functional.avg_pool1d, 2: functional.avg_pool2d}


def _columns(window: Window) -> tuple[list[int], list[int], list[int]]:
    return [x.size for x in window], [x.stride for x in window], [x.dilation for x in window]


def _padded(
    call: Call, x: Tensor, window: Window, fill: float, pools: bool
) -> tuple[Tensor, list[int]]:
    """The images, and the padding that is left to torch's operator. That pads both ends alike, and
    in a pool by at most half a window."""
    images, widths, suits = x.flatten(0, 1), list[int](), True
    for axis, length, places in zip(window, x.shape[3:], call.layer.shape[2:], strict=True):
        span, before = (axis.size - 1) * axis.dilation + 1, axis.pad_before
        widths[:0] = before, (places - 1) * axis.stride + span - length - before
        suits &= (length + 2 * before - span) // axis.stride + 1 == places
        suits &= not pools or 2 * before <= axis.size
    if suits:
        return images, [axis.pad_before for axis in window]
    return functional.pad(images, widths, value=fill), [0] * len(window)


def _may_miss(axis: WindowAxis, padding: int, length: int) -> bool:
    """Whether a window may lie beside the image, or straddle it."""
    return padding > (axis.size - 1) * axis.dilation or (padding > 0 and axis.dilation > length)


def _convolve(
    images: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    window: Window,
    padding: list[int],
    groups: int,
) -> Tensor:
    """A CPU is spared two kinds of convolution that oneDNN fails on when the channels are last, as
    any input's may be. It writes outside its workspace for a strided window of one place, and calls
    a null kernel for a window that has nothing but padding."""
    sizes, strides, dilations = _columns(window)
    if images.device.type == "cpu":
        if any(map(_may_miss, window, padding, images.shape[2:])):
            widths = [width for width in reversed(padding) for _ in range(2)]
            images, padding = functional.pad(images, widths), [0] * len(window)
        if max(sizes) == 1 and max(strides) > 1:
            steps = (slice(None, None, stride) for stride in (1, 1, *strides))
            images = images[tuple(steps)]
            strides = [1] * len(window)
    return _CONV[len(sizes)](images, filters, bias, strides, padding, dilations, groups)


def conv(
    call: Call,
    mode: Mode,
    operation: ops.Conv,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    images, padding = _padded(call, x, operation.window, 0.0, pools=False)
    bias = None if bias is None else bias.squeeze(0)
    filters = filters.squeeze(0)
    # On a CPU, pools are vectorised and oneDNN reorders less if the channels are last. Later layers
    # keep that order. Reordering the input would give autograd a second copy of it to save.
    reorders = images.ndim == 4 and images.device.type == "cpu"
    if reorders and images.shape[1] <= _COLOURS:  # these are small, and the output follows them
        filters = filters.contiguous(memory_format=torch.channels_last)
    out = _convolve(images, filters, bias, operation.window, padding, operation.groups)
    out = out.contiguous(memory_format=torch.channels_last) if reorders else out
    return torch.unflatten(out, 0, x.shape[:2])


def max_pool(call: Call, _: Mode, operation: ops.MaxPool, x: Tensor) -> Tensor:
    images, padding = _padded(call, x, operation.window, -math.inf, pools=True)
    sizes, strides, dilations = _columns(operation.window)
    out = _MAX_POOL[len(sizes)](images, sizes, strides, padding, dilations)
    return torch.unflatten(out, 0, x.shape[:2])


def average_pool(call: Call, _: Mode, operation: ops.AveragePool, x: Tensor) -> Tensor:
    """Over whole windows, and then scaled where some of a window does not count."""
    images, padding = _padded(call, x, operation.window, 0.0, pools=True)
    (sizes, strides, dilations), channels = _columns(operation.window), x.shape[2]
    taps = math.prod(sizes)
    if max(dilations) == 1:
        out = _AVERAGE_POOL[len(sizes)](images, sizes, strides, padding)
    else:
        even = images.new_full((channels, 1, *sizes), 1 / taps)
        out = _convolve(images, even, None, operation.window, padding, channels)
    if images.shape[2:] != x.shape[3:] or any(
        w.pad_before or w.pad_after for w in operation.window
    ):
        lengths, places = x.shape[3:], call.layer.shape[2:]
        out = out * call.table("shares", lambda: taps * average_shares(operation, lengths, places))
    return torch.unflatten(out, 0, x.shape[:2])


def response_norm(call: Call, _: Mode, operation: ops.ResponseNorm, x: Tensor) -> Tensor:
    """ONNX puts the longer half of an even window after the channel, and torch before it."""
    size, squares = operation.size, torch.square(x).flatten(0, 1).flatten(2).unsqueeze(1)
    padded = functional.pad(squares, [0, 0, (size - 1) // 2, size // 2])
    means = functional.avg_pool2d(padded, (size, 1), 1).reshape(x.shape)
    return x * (means * operation.alpha + operation.bias).pow(-operation.beta)
