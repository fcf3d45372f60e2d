"""Dropout with the kernels' masks, which torch's generators cannot give."""

import math

import numpy as np
import torch
from torch import Tensor

from bapipe_hls._backends.torch.call import Call, Mode
from bapipe_hls._graph import operations as ops
from bapipe_hls._ir.rules.elementwise import salt_of

_DRAW_BITS = 23


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _shifted(x: Tensor, by: int) -> Tensor:
    """Torch shifts only signed integers, so the copies of the sign are masked."""
    return (x >> by).bitwise_and_(2 ** (32 - by) - 1)


def _scrambled(x: Tensor) -> Tensor:
    for by, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = _shifted(x, by).bitwise_xor_(x).mul_(_signed(factor))
    return _shifted(x, 16).bitwise_xor_(x)


def survivors(mode: Mode, salt: int, ratio: float, samples: Tensor, elements: Tensor) -> Tensor:
    """Whether each element of each sample is kept. Both are int32 numbers, and broadcast."""
    key = _signed((mode.seed ^ salt) + mode.first_sample)
    bits = _scrambled(_scrambled(samples + key) ^ elements)
    least = math.ceil(float(np.float32(ratio)) * 2**_DRAW_BITS)
    kept: Tensor = _shifted(bits, 32 - _DRAW_BITS) >= least
    return kept


def dropout(call: Call, mode: Mode, operation: ops.Dropout, x: Tensor) -> Tensor:
    if not mode.training or operation.ratio == 0:
        return x
    samples, elements = (
        torch.arange(count, dtype=torch.int32, device=x.device)
        for count in (len(x), math.prod(x.shape[1:]))
    )
    kept = survivors(mode, salt_of(call.layer), operation.ratio, samples[:, None], elements)
    return x * kept.view(x.shape) * (1 / (1 - operation.ratio))
