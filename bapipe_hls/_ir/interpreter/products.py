"""A product as matrices, summed either exactly or with the array's own roundings."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bapipe_hls._ir.interpreter.numbers import padded
from bapipe_hls._ir.number_format import NumberFormat
from bapipe_hls._ir.primitive import Primitive
from bapipe_hls._ir.products import Orientation, Roles
from bapipe_host.packing import Array


def grouped(values: Array, product: Primitive, groups: Sequence[Sequence[int]]) -> Array:
    """From one axis for each loop to one for each group of loops."""
    order = [loop for group in groups for loop in group]
    others = [loop for loop in range(values.ndim) if loop not in order]
    extents = product.extents_of(order)
    sizes = [math.prod(product.extents[loop] for loop in group) for group in groups]
    return np.broadcast_to(values, extents).transpose(order + others).reshape(sizes)


def in_blocks(
    values: Array, product: Primitive, roles: Roles, kept: Sequence[int], tile: int, lanes: int
) -> Array:
    """An operand as [shared, kept, block, lane], with the sum padded to tiles as the array does."""
    flattens = roles.orientation is Orientation.TURNED_STREAM
    summed = ([], roles.summed) if flattens else (roles.summed[:-1], roles.summed[-1:])
    matrices = padded(grouped(values, product, [roles.shared, kept, *summed]), 3, tile)
    return matrices.reshape(*matrices.shape[:2], -1, lanes)


def exact_sum(a: Array, b: Array) -> Array:
    return np.asarray(a.reshape(*a.shape[:2], -1) @ b.reshape(*b.shape[:2], -1).swapaxes(1, 2))


def rounded_sum(start: Array, a: Array, b: Array, tile: int, number_format: NumberFormat) -> Array:
    """In float32: a tree within each tile, and then tile after tile."""
    lanes = a.shape[-1]

    def dot(block: int) -> Array:
        left, right = a[:, :, block], b[:, :, block]
        if number_format.shares_exponents:  # float64 holds a block's integer sum exactly
            return exact_sum(left, right).astype(np.float32)
        return _tree(range(lanes), lambda i: left[:, :, None, i] * right[:, None, :, i])

    total = start
    for first in range(0, a.shape[2], tile // lanes):
        total = total + _tree(range(first, first + tile // lanes), dot)
    return total


def _tree(terms: range, term: Callable[[int], Array]) -> Array:
    if len(terms) == 1:
        return term(terms[0])
    half = len(terms) // 2
    return np.asarray(_tree(terms[:half], term) + _tree(terms[half:], term))
