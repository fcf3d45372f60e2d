"""The elementwise functions, as formulas over the few functions that the vector unit has.

A new one needs a line in `FORMULAS`, under the name that its reader gives it. Its gradient, its
instructions and its torch form all follow from the formula.
"""

import math
import zlib
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.graph import Layer
from bapipe_hls._graph.operations import Map
from bapipe_hls._ir.builder import Builder, lane_of
from bapipe_hls._ir.primitive import Draw, Index, Op, along
from bapipe_hls._ir.rules.moves import broadcast
from bapipe_hls._ir.rules.registry import decomposes
from bapipe_hls._ir.views import View, row_major

X = View | float  # an operand of a formula
_TINY = float(np.finfo(np.float32).tiny)
_MOST_MULTIPLIED = 8  # whole exponents up to this are products
# Abramowitz and Stegun, formula 7.1.26, whose error is below 1.5e-7.
_ERF_P, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERF_SERIES_BELOW, _ERF_SERIES = 0.25, (-1 / 42, 1 / 10, -1 / 3, 1.0)


class _VectorOps:
    """The vector unit's functions, which `Op` defines. Each call records one primitive."""

    def __init__(self, build: Builder, note: str, rank: int) -> None:
        self._build, self._note, self._rank = build, note, rank
        self.fma = partial(self.apply, Op.MULTIPLY_ADD)
        self.maximum = partial(self.apply, Op.MAXIMUM)
        self.minimum = partial(self.apply, Op.MINIMUM)
        self.if_greater = partial(self.apply, Op.IF_GREATER)
        self.if_equal = partial(self.apply, Op.IF_EQUAL)
        self.divide = partial(self.apply, Op.DIVIDE)

    def apply(self, op: Op, first: X, *others: X) -> View:
        if not isinstance(first, View) and not any(isinstance(x, View) for x in others):
            first = self._build.constant([first], -1, self._rank)
        return self._build.map(self._note, op, first, *others)

    def detached(self, x: X) -> View:
        """A copy through which no gradient flows."""
        return self._build.detached(self.fma(x, 1.0))

    def polynomial(self, x: View, terms: Sequence[float]) -> X:
        """The highest power's coefficient comes first."""
        total: X = terms[0]
        for term in terms[1:]:
            total = self.fma(total, x, term)
        return total


def _where(u: _VectorOps, condition: X, chosen: X, other: X) -> View:
    if chosen == 0:
        return u.if_equal(condition, 0.0, other)
    first = u.if_greater(condition, 0.0, chosen)
    return first if other == 0 else u.fma(first, 1.0, u.if_equal(condition, 0.0, other))


def _abs(u: _VectorOps, x: X) -> View:
    return u.fma(x, _sign(u, x))


def _sign(u: _VectorOps, x: X) -> View:
    return u.fma(u.if_greater(x, 0.0, 1.0), 1.0, u.if_greater(0.0, x, -1.0))


def _floor(u: _VectorOps, x: X) -> View:
    whole = u.apply(Op.TRUNCATE, x)
    return u.fma(u.if_greater(whole, x, -1.0), 1.0, whole)


def _ceil(u: _VectorOps, x: X) -> View:
    whole = u.apply(Op.TRUNCATE, x)
    return u.fma(u.if_greater(x, whole, 1.0), 1.0, whole)


def _round(u: _VectorOps, x: X) -> View:
    """A half goes to the even number."""
    whole, sign = u.apply(Op.TRUNCATE, x), _sign(u, x)
    rest = u.fma(u.fma(whole, -1.0, x), sign)
    odd = u.fma(u.apply(Op.TRUNCATE, u.fma(whole, 0.5)), -2.0, whole)  # with the sign of x
    step = u.fma(u.if_equal(rest, 0.5, odd), 1.0, u.if_greater(rest, 0.5, sign))
    return u.fma(step, 1.0, whole)


def _div(u: _VectorOps, a: X, b: X) -> View:
    """The divider takes one value a cycle, so a divisor that is broadcast is inverted first."""
    if isinstance(b, float) and abs(b) > _TINY:
        return u.fma(a, 1 / b)
    if isinstance(a, View) and isinstance(b, View) and math.prod(b.shape) < math.prod(a.shape):
        return u.fma(a, u.divide(1.0, b))
    return u.divide(a, b)


def _remainder(u: _VectorOps, a: X, b: X) -> View:
    """With the sign of `a`. A quotient that was rounded up to a whole number is put right."""
    size, modulus = _abs(u, a), _abs(u, b)
    quotient = u.apply(Op.TRUNCATE, u.divide(size, modulus))
    left = u.fma(u.fma(quotient, modulus), -1.0, size)
    return u.fma(u.fma(u.if_greater(0.0, left, modulus), 1.0, left), _sign(u, a))


def _modulo(u: _VectorOps, a: X, b: X) -> View:
    """With the sign of `b`."""
    left = _remainder(u, a, b)
    return u.fma(u.if_greater(0.0, u.fma(left, b), b), 1.0, left)


def _power(u: _VectorOps, x: X, exponent: X) -> View:
    if exponent == 0.5:
        return u.apply(Op.SQRT, x)
    if isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= _MOST_MULTIPLIED:
        if exponent < 0:
            return u.divide(1.0, _power(u, x, -exponent))
        if exponent < 2:
            return u.fma(x, exponent, 1 - exponent)
        return u.fma(_power(u, x, exponent - 1) if exponent > 2 else x, x)
    size = u.apply(Op.EXP, u.fma(u.apply(Op.LOG, u.maximum(_abs(u, x), _TINY)), exponent))
    # A negative base gives +1 for an even exponent, -1 for an odd one, and NaN for a fraction.
    parity = u.detached(u.if_greater(0.0, x, _abs(u, _remainder(u, exponent, 2.0))))
    fraction = u.fma(u.apply(Op.TRUNCATE, parity), -1.0, parity)
    sign = u.fma(parity, -2.0, u.apply(Op.SQRT, u.fma(u.if_greater(fraction, 0.0, 2.0), -1.0, 1.0)))
    # Zero to the power of zero is 1; to a positive power, 0.
    vanishes = u.if_equal(x, 0.0, u.if_greater(exponent, 0.0, 1.0))
    return u.fma(size, u.if_equal(vanishes, 0.0, sign))


def _erf(u: _VectorOps, x: X) -> View:
    """An approximation's derivative is worse than its value, so the true slope is attached."""
    at = u.detached(x)
    sign = _sign(u, at)
    size = u.fma(at, sign)
    bell = u.apply(Op.EXP, u.fma(u.fma(at, -1.0), at))
    t = u.divide(1.0, u.fma(size, _ERF_P, 1.0))
    far = u.fma(u.fma(u.polynomial(t, [*(-term for term in _ERF_TERMS), 0.0]), bell, 1.0), sign)
    small = u.if_greater(_ERF_SERIES_BELOW, size, at)
    scale = 2 / math.sqrt(math.pi)
    series = u.polynomial(u.apply(Op.SQUARE, small), [scale * term for term in _ERF_SERIES])
    value = u.fma(series, small, u.if_equal(small, 0.0, far))
    return u.fma(u.fma(at, -1.0, x), u.fma(bell, scale), value)


def _gelu(u: _VectorOps, x: X) -> View:
    return u.fma(x, u.fma(_erf(u, u.fma(x, math.sqrt(0.5))), 0.5, 0.5))


def _gelu_by_tanh(u: _VectorOps, x: X) -> View:
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(z)) / 2 is logistic(2z)
    inner = u.fma(x, u.fma(u.apply(Op.SQUARE, x), 0.044715 * scale, scale))
    return u.fma(x, u.apply(Op.LOGISTIC, inner))


def _leaky(u: _VectorOps, x: X, slope: X) -> View:
    positive = u.maximum(x, 0.0)
    return u.fma(u.fma(positive, -1.0, x), slope, positive)


def _selu(u: _VectorOps, x: X, alpha: float, gamma: float = 1.0) -> View:
    positive = u.maximum(x, 0.0)
    below = u.fma(u.apply(Op.EXP, u.fma(positive, -1.0, x)), 1.0, -1.0)
    return u.fma(below, alpha * gamma, positive if gamma == 1 else u.fma(positive, gamma))


def _hard_sigmoid(u: _VectorOps, x: X, alpha: float, beta: float) -> View:
    return u.minimum(u.maximum(u.fma(x, alpha, beta), 0.0), 1.0)


def _softplus(u: _VectorOps, x: X) -> View:
    top = u.detached(u.maximum(x, 0.0))
    first, second = (u.apply(Op.EXP, u.fma(top, -1.0, term)) for term in (x, 0.0))
    return u.fma(u.apply(Op.LOG, u.fma(first, 1.0, second)), 1.0, top)


def _not(u: _VectorOps, x: X) -> View:
    return u.if_equal(x, 0.0, 1.0)


# Each takes the vector unit's functions, the layer's operands and then its attributes.
FORMULAS: dict[str, Any] = {
    "Abs": _abs,
    "Add": lambda u, *terms: reduce(lambda a, b: u.fma(a, 1.0, b), terms),
    "And": lambda u, a, b: u.fma(a, b),
    "Ceil": _ceil,
    "Clamp": lambda u, x, low, high: u.minimum(high, u.maximum(low, x)),
    "Clip": lambda u, x, low, high: u.minimum(u.maximum(x, low), high),
    "Detach": lambda u, x: u.detached(x),
    "Div": _div,
    "Elu": _selu,
    "Equal": lambda u, a, b: u.if_equal(a, b, 1.0),
    "Erf": _erf,
    "ExactDiv": lambda u, a, b: u.divide(a, b),
    "Exp": lambda u, x: u.apply(Op.EXP, x),
    "Floor": _floor,
    "Gelu": _gelu,
    "GeluByTanh": _gelu_by_tanh,
    "Greater": lambda u, a, b: u.if_greater(a, b, 1.0),
    "GreaterOrEqual": lambda u, a, b: _not(u, u.if_greater(b, a, 1.0)),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda u, x: u.fma(x, _hard_sigmoid(u, x, 1 / 6, 0.5)),
    "IsNaN": lambda u, x: _not(u, u.if_equal(x, x, 1.0)),
    "LeakyRelu": _leaky,
    "Less": lambda u, a, b: u.if_greater(b, a, 1.0),
    "LessOrEqual": lambda u, a, b: _not(u, u.if_greater(a, b, 1.0)),
    "Log": lambda u, x: u.apply(Op.LOG, x),
    "Max": lambda u, *terms: reduce(u.maximum, terms),
    "Min": lambda u, *terms: reduce(u.minimum, terms),
    "Modulo": _modulo,
    "Mul": lambda u, a, b: u.fma(a, b),
    "Neg": lambda u, x: u.fma(x, -1.0),
    "NonZero": lambda u, x: _not(u, _not(u, x)),
    "Not": _not,
    "Or": lambda u, a, b: u.maximum(a, b),
    "Pow": _power,
    "PRelu": _leaky,
    "Reciprocal": lambda u, x: u.divide(1.0, x),
    "Relu": lambda u, x: u.maximum(x, 0.0),
    "Remainder": _remainder,
    "Round": _round,
    "Selu": _selu,
    "Sigmoid": lambda u, x: u.apply(Op.LOGISTIC, x),
    "Sign": _sign,
    "Softplus": _softplus,
    "Sqrt": lambda u, x: u.apply(Op.SQRT, x),
    "Sub": lambda u, a, b: u.fma(b, -1.0, a),
    "Tanh": lambda u, x: u.apply(Op.TANH, x),
    "Truncate": lambda u, x: u.apply(Op.TRUNCATE, x),
    "Where": _where,
    "WholeDiv": lambda u, a, b: u.divide(u.fma(_remainder(u, a, b), -1.0, a), b),
}


def evaluate(build: Builder, function: Map, *operands: X) -> View:
    """Records the function's formula. At least one operand must be a view."""
    rank = next(len(x.shape) for x in operands if isinstance(x, View))
    unit = _VectorOps(build, function.function.lower(), rank)
    result = FORMULAS[function.function](unit, *operands, *function.constants)
    assert isinstance(result, View)
    return result


@decomposes(ops.Map)
def function(build: Builder, layer: Layer, operation: ops.Map) -> View:
    result = evaluate(build, operation, *build.operands(layer.inputs, len(layer.shape) + 1))
    return broadcast(build, result, (result.shape[0], *layer.shape))


def salt_of(layer: Layer) -> int:
    """A number that sets a dropout layer's masks apart from other layers'."""
    return zlib.crc32(layer.name.encode()) >> 1


@decomposes(ops.Dropout)
def dropout(build: Builder, layer: Layer, operation: ops.Dropout) -> View:
    x = build.tensor(layer.inputs[0])
    if not build.training or operation.ratio == 0:
        return x
    mask = build.new(x.shape, lane_of([x]))
    element = Index(tuple(enumerate(row_major(x.shape)))[1:])
    draw = Draw(salt_of(layer), along(0), element)
    scale = 1 / (1 - operation.ratio)
    build.map("mask", Op.DROPOUT, operation.ratio, 0.0, scale, out=mask, draw=draw)
    return build.fma("drop", x, mask)
