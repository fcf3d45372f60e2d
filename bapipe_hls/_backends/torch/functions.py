"""The elementwise functions in torch. Integers and truth values are held as floats."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bapipe_hls._backends.torch.call import Call, Mode, ranked
from bapipe_hls._graph import operations as ops


def larger(a: Tensor, b: Tensor) -> Tensor:
    """On a tie the second takes the whole gradient, as in the kernels."""
    return torch.where(a <= b, b, a)


def smaller(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a >= b, b, a)


def _clip(x: Tensor, low: Any, high: Any) -> Tensor:
    """The bounds are both numbers, or both tensors."""
    if isinstance(low, Tensor):
        return smaller(larger(x, low), high)
    return functional.hardtanh(x, low, high) if low < high else x.clamp(low, high)


def _truth(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*operands).float()


# Each takes the operands and then the constants.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": lambda *terms: reduce(torch.add, terms),
    "And": _truth(torch.logical_and),
    "Ceil": torch.ceil,
    "Clamp": torch.clamp,
    "Clip": _clip,
    "Detach": torch.detach,
    "Div": torch.div,
    "Elu": functional.elu,
    "Equal": _truth(torch.eq),
    "Erf": torch.erf,
    "ExactDiv": torch.div,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Gelu": functional.gelu,
    "GeluByTanh": lambda x: functional.gelu(x, approximate="tanh"),
    "Greater": _truth(torch.gt),
    "GreaterOrEqual": _truth(torch.ge),
    "HardSigmoid": lambda x, alpha, beta: functional.hardtanh(x * alpha + beta, 0.0, 1.0),
    "HardSwish": functional.hardswish,
    "IsNaN": _truth(torch.isnan),
    "LeakyRelu": functional.leaky_relu,
    "Less": _truth(torch.lt),
    "LessOrEqual": _truth(torch.le),
    "Log": torch.log,
    "Max": lambda *terms: reduce(larger, terms),
    "Min": lambda *terms: reduce(smaller, terms),
    "Modulo": torch.remainder,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "NonZero": _truth(Tensor.bool),
    "Not": _truth(torch.logical_not),
    "Or": _truth(torch.logical_or),
    "Pow": torch.pow,
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Remainder": torch.fmod,
    "Round": torch.round,
    "Selu": lambda x, alpha, gamma: functional.elu(x, alpha) * gamma,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Softplus": functional.softplus,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Truncate": lambda x: x.detach().trunc(),
    "Where": lambda condition, chosen, other: torch.where(condition != 0, chosen, other),
    "WholeDiv": lambda a, b: ((a - torch.fmod(a, b)) / b).detach(),
}


def evaluate(function: ops.Map, *operands: Tensor | float) -> Tensor:
    return FUNCTIONS[function.function](*operands, *function.constants)


def elementwise(call: Call, _: Mode, operation: ops.Map, *operands: Tensor) -> Tensor:
    shape, low, high = call.layer.shape, call.literal(1), call.literal(2)
    given = [ranked(x, len(shape) + 1) for x in operands]
    if operation.function == "Clip" and low is not None and high is not None:
        return _clip(given[0], low, high)
    return evaluate(operation, *given)
