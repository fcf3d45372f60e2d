"""Reductions, and the layers that normalise by them, in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bapipe_hls._backends.torch.layers.call import Call, Mode, ranked, shaped
from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.weights import MASKED


def first_maximum(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Among equal values the first takes the whole gradient, as in the kernels."""
    last = tuple(range(-len(axes), 0))
    return x.movedim(tuple(sorted(axes)), last).flatten(last[0]).max(-1).values


def reduction(call: Call, _: Mode, operation: ops.Reduce, x: Tensor) -> Tensor:
    x, axes = (x, operation.axes) if operation.axes else (x.unsqueeze(-1), (-1,))
    match operation.function:
        case "mean":
            result = x.mean(axes)
        case "sum":
            result = x.sum(axes)
        case "max":
            result = first_maximum(x, axes)
        case "norm":
            result = torch.linalg.vector_norm(x, dim=axes)
    return shaped(result, call.layer.shape)


def batch_norm(
    call: Call, mode: Mode, operation: ops.BatchNorm, x: Tensor, *per_channel: Tensor
) -> Tensor:
    gain, shift, *running = (vector.squeeze(0) for vector in per_channel)
    from_batch, given = mode.batch_statistics and not operation.held, running
    _, share, calls = call.net.trackings[call.layer.name] if from_batch else (1.0, 0.0, 1)
    # Torch moves whichever it is given. One call of several only adds its share to the running
    # statistics, and its stage wears them down once for each micro-batch.
    if from_batch and (calls > 1 or not mode.tracks):
        given = list(map(torch.zeros_like, running))
    images, (mean, variance), epsilon = x.flatten(0, 1), given, operation.epsilon
    # An axis of one leaves the strides open to doubt. Torch's CPU kernel may then read an image
    # whose channels are last in the order of its gradient, whose channels are not.
    if images.ndim > 3 and 1 in (len(images), *images.shape[2:]):
        images = images.flatten(2)
    out = functional.batch_norm(images, mean, variance, gain, shift, from_batch, share, epsilon)
    if calls > 1 and mode.tracks:
        torch._foreach_add_(running, given)
    return out.view(x.shape)


def layer_norm(
    call: Call, _: Mode, operation: ops.LayerNorm, x: Tensor, *affine: Tensor
) -> Sequence[Tensor]:
    shape, epsilon = x.shape[operation.axes[0] :], operation.epsilon
    if all(t.numel() == shape.numel() and t.shape[-len(shape) :] == shape for t in affine):
        gain, shift, *_rest = (*(t.reshape(shape) for t in affine), None, None)
        result = functional.layer_norm(x, shape, gain, shift, epsilon)
    else:
        result = functional.layer_norm(x, shape, eps=epsilon)
        result = result * ranked(affine[0], x.ndim)
        result = result + ranked(affine[1], x.ndim) if affine[1:] else result
    if not any(call.layer.outputs[1:]):
        return [result]
    variance, mean = torch.var_mean(x, operation.axes, correction=0, keepdim=True)
    return [result, mean, torch.rsqrt(variance + epsilon)]


def softmax(call: Call, mode: Mode, operation: ops.Softmax, x: Tensor) -> Tensor:
    """Several axes are always the last ones. In float32, torch rounds the logarithm of a nearly
    certain class to zero, which suits a loss but not a prediction."""
    axis = operation.axes[0]
    rows = x.flatten(axis) if len(operation.axes) > 1 else x
    axis = -1 if len(operation.axes) > 1 else axis
    if operation.masked:
        return (rows.softmax(axis) * (rows.amax(axis, keepdim=True) > MASKED)).reshape(x.shape)
    if not operation.log:
        return rows.softmax(axis).reshape(x.shape)
    exact = rows.log_softmax(axis) if mode.training else rows.double().log_softmax(axis).float()
    return exact.reshape(x.shape)
