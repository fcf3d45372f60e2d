"""The elementwise functions, dropout and noise, and the choices that must match the kernels' own.

Integers and truth values are held as floats.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bapipe_hls._backends.torch.layers.context import LayerContext, Mode, with_ndim
from bapipe_hls._graph import operations as ops
from bapipe_hls._ir.rules.noise import NOISE_BITS, salt_of


def maximum(a: Tensor, b: Tensor) -> Tensor:
    """On a tie the second takes the whole gradient, as in the kernels."""
    return torch.where(a <= b, b, a)


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a >= b, b, a)


def first_maximum(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The maximum over some axes. On a tie the first takes the gradient, as in the kernels."""
    last = tuple(range(-len(axes), 0))
    return x.movedim(tuple(sorted(axes)), last).flatten(last[0]).max(-1).values


def checked_indices(mode: Mode, positions: Tensor, count: int) -> Tensor:
    """Indices into a table of `count` rows.

    One outside the table is wrapped and noted as a fault, since on a GPU it would end the process.
    """
    mode.faults.append(((positions < -count) | (positions >= count)).any())
    return positions.long().remainder(count)


def _clip(x: Tensor, low: Any, high: Any) -> Tensor:
    """The bounds are either both numbers or both tensors."""
    if isinstance(low, Tensor):
        return minimum(maximum(x, low), high)
    return functional.hardtanh(x, low, high) if low < high else x.clamp(low, high)


def _as_float(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*operands).float()


# Each takes the layer's operands and then its constants. A function that is missing here runs as
# its primitives.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": lambda *terms: reduce(torch.add, terms),
    "And": _as_float(torch.logical_and),
    "Atan": torch.atan,
    "Ceil": torch.ceil,
    "Celu": functional.celu,
    "Clamp": torch.clamp,
    "Clip": _clip,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Detach": torch.detach,
    "Div": torch.div,
    "Elu": functional.elu,
    "Equal": _as_float(torch.eq),
    "Erf": torch.erf,
    "ExactDiv": torch.div,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Gelu": functional.gelu,
    "GeluByTanh": lambda x: functional.gelu(x, approximate="tanh"),
    "Greater": _as_float(torch.gt),
    "GreaterOrEqual": _as_float(torch.ge),
    "HardSigmoid": lambda x, alpha, beta: functional.hardtanh(x * alpha + beta, 0.0, 1.0),
    "HardSwish": functional.hardswish,
    "IsNaN": _as_float(torch.isnan),
    "LeakyRelu": functional.leaky_relu,
    "Less": _as_float(torch.lt),
    "LessOrEqual": _as_float(torch.le),
    "Log": torch.log,
    "Max": lambda *terms: reduce(maximum, terms),
    "Min": lambda *terms: reduce(minimum, terms),
    "Mish": functional.mish,
    "Modulo": torch.remainder,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "NonZero": _as_float(Tensor.bool),
    "Not": _as_float(torch.logical_not),
    "Or": _as_float(torch.logical_or),
    "Pow": torch.pow,
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Remainder": torch.fmod,
    "Round": torch.round,
    "Selu": lambda x, alpha, gamma: functional.elu(x, alpha) * gamma,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "ThresholdedRelu": lambda x, alpha: functional.threshold(x, alpha, 0.0),
    "Truncate": lambda x: x.detach().trunc(),
    "Where": lambda condition, chosen, other: torch.where(condition != 0, chosen, other),
    "WholeDiv": lambda a, b: ((a - torch.fmod(a, b)) / b).detach(),
}


def evaluate(function: ops.Map, *operands: Tensor | float) -> Tensor:
    return FUNCTIONS[function.function](*operands, *function.constants)


def elementwise(context: LayerContext, _: Mode, operation: ops.Map, *operands: Tensor) -> Tensor:
    shape, low, high = context.layer.shape, context.literal(1), context.literal(2)
    given = [with_ndim(x, len(shape) + 1) for x in operands]
    if operation.function == "Clip" and low is not None and high is not None:
        return _clip(given[0], low, high)
    return evaluate(operation, *given)


_DRAW_BITS = 23


def _signed(bits: int) -> int:
    """The low 32 bits, as a signed integer."""
    return (bits + 2**31) % 2**32 - 2**31


def _shifted(x: Tensor, by: int) -> Tensor:
    """A logical right shift. Torch shifts only signed integers, so the sign's copies are masked."""
    return (x >> by).bitwise_and_(2 ** (32 - by) - 1)


def _scrambled(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, which the kernels use too."""
    for by, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = _shifted(x, by).bitwise_xor_(x).mul_(_signed(factor))
    return _shifted(x, 16).bitwise_xor_(x)


def dropout_mask(mode: Mode, salt: int, ratio: float, samples: Tensor, elements: Tensor) -> Tensor:
    """Whether each element of each sample is kept, exactly as the kernels draw it.

    `samples` and `elements` are int32 positions, which broadcast against each other.
    """
    key = _signed((mode.seed ^ salt) + mode.first_sample)
    bits = _scrambled(_scrambled(samples + key) ^ elements)
    least = math.ceil(float(np.float32(ratio)) * 2**_DRAW_BITS)
    kept: Tensor = _shifted(bits, 32 - _DRAW_BITS) >= least
    return kept


def dropout(context: LayerContext, mode: Mode, operation: ops.Dropout, x: Tensor) -> Tensor:
    if not mode.training or operation.ratio == 0:
        return x
    samples, elements = (
        torch.arange(count, dtype=torch.int32, device=x.device)
        for count in (len(x), math.prod(x.shape[1:]))
    )
    kept = dropout_mask(mode, salt_of(context.layer), operation.ratio, samples[:, None], elements)
    kept = kept.view(x.mT.shape).mT if operation.by_columns else kept.view(x.shape)
    return x * kept * (1 / (1 - operation.ratio))


def noise(context: LayerContext, mode: Mode, operation: ops.Noise, like: Tensor) -> Tensor:
    """The kernels' own numbers. Bits are drawn one after another, to bound the memory."""
    shape, device = (len(like), *context.layer.shape), like.device
    if not mode.training or operation.scale == 0:
        return torch.full(shape, operation.mean, device=device)
    samples = torch.arange(len(like), dtype=torch.int32, device=device)[:, None]
    firsts = torch.arange(math.prod(shape[1:]), dtype=torch.int32, device=device) * NOISE_BITS

    def uniform(stream: int) -> Tensor:
        total = torch.full(shape, 0.5 ** (NOISE_BITS + 1), device=device)
        for bit in range(NOISE_BITS):
            won = dropout_mask(mode, salt_of(context.layer, stream), 0.5, samples, firsts + bit)
            total.add_(won.view(shape), alpha=0.5 ** (bit + 1))
        return total

    values = uniform(0)
    if operation.normal:
        values = (-2 * values.log()).sqrt() * ((uniform(1) - 0.5) * math.pi).sin()
    return values * operation.scale + operation.offset
