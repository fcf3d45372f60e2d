"""What synthesis knows about a number: its value, or else which of its bits can be set."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from bapipe_hls._verify.rules.tree import Category, Type


class Unknown(NamedTuple):
    mask: int  # covers its magnitude
    signed: bool

    @property
    def bits(self) -> int:
        """In two's complement."""
        return self.mask.bit_length() + 1


Value = int | float | Unknown


def _quotient(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        return a / b
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda a, b: a - b * _quotient(a, b),
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "+": operator.pos,
    "-": operator.neg,
    "~": operator.invert,
    "!": operator.not_,
}


@lru_cache(maxsize=1024)
def unknown(of: Type) -> Unknown:
    if of.category is not Category.INTEGER:
        return Unknown(2**64 - 1, True)
    return Unknown(2 ** (of.bits - of.signed) - 1, of.signed)


def cast(value: Value, to: Type) -> Value:
    if isinstance(value, Unknown):
        widest = unknown(to)
        keeps = (
            to.category is Category.INTEGER
            and value.mask <= widest.mask
            and value.signed <= to.signed
        )
        return value if keeps else widest
    if to.category is not Category.INTEGER:
        return float(value) if to.is_number else unknown(to)
    if to.bits == 1:
        return int(bool(value))
    lowest = -(1 << to.bits - 1) if to.signed else 0
    return (int(value) - lowest) % (1 << to.bits) + lowest


def unary(sign: str, value: Value, result: Type) -> Value:
    if isinstance(value, Unknown) or sign not in _UNARY:
        return unknown(result)
    return cast(_UNARY[sign](value), result)


def binary(sign: str, a: Value, b: Value, result: Type) -> Value:
    if sign == ",":
        return b
    if not isinstance(a, Unknown) and not isinstance(b, Unknown):
        try:
            return cast(_BINARY[sign](a, b), result)
        except (ArithmeticError, ValueError):  # undefined in C++, and so perhaps never reached
            return unknown(result)
    if result.category is Category.INTEGER:
        mask = -1
        if sign == "&":
            mask = _ones(a) & _ones(b)
        elif sign == ">>" and isinstance(b, int) and b >= 0:
            mask = _ones(a) >> b
        elif sign == "*" and 0 in (a, b):
            mask = 0
        if mask >= 0:
            return Unknown(mask, False) if mask else 0
    return unknown(result)


def either(values: list[Value], result: Type) -> Value:
    """What is known of a value that is one of these."""
    if len(set(values)) == 1:
        return cast(values[0], result)
    if not values or result.category is not Category.INTEGER:
        return unknown(result)
    mask = 0
    for value in values:
        mask |= value.mask if isinstance(value, Unknown) else abs(int(value))
    signed = any(_ones(value) < 0 for value in values)
    return cast(Unknown((1 << mask.bit_length()) - 1 if signed else mask, signed), result)


def width(value: Value) -> int:
    return value.bits if isinstance(value, Unknown) else int(value).bit_length() + 1


def is_power_of_two(value: Value) -> bool:
    return isinstance(value, int) and abs(value).bit_count() == 1


def takes_one_adder(factor: Value) -> bool:
    """Whether multiplying by it is at most the sum or difference of two shifts."""
    if not isinstance(factor, int):
        return False
    size = abs(factor)
    return size.bit_count() <= 2 or is_power_of_two(size + (size & -size))


def _ones(value: Value) -> int:
    if isinstance(value, Unknown):
        return -1 if value.signed else value.mask
    return int(value)
