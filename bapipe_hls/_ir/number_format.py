"""The number formats in which the array multiplies. Everything outside the array is float32.

A new format is one object here, and one policy struct in `templates/engine/formats.hpp`.
"""

from typing import NamedTuple

import numpy as np

from bapipe_host.packing import Array

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


class NumberFormat(NamedTuple):
    name: str  # as `--precision` and plan files spell it
    policy: str  # its struct in `formats.hpp`
    bits: int  # of a value that enters a multiplier: a whole float, or a mantissa with its sign
    # Block floating point. A block is one memory word of an activation, or a square of that many
    # rows of a weight matrix. The array then keeps a packed copy of its weights.
    shares_exponents: bool
    macs_per_dsp: int | None  # for integer mantissas; floats take AMD's cores, of several DSPs each
    bf16_in_dram: bool  # whether large activations may be rounded to bf16 on their way to DRAM

    @property
    def packed_bytes(self) -> int:
        """What the packed copy of a weight takes, beside its float32 master."""
        return self.bits // 8 if self.shares_exponents else 0

    def rounded(self, values: Array, block_axes: tuple[int, ...]) -> Array:
        """As the array's quantisers round them, where a block lies along `block_axes`."""
        if not self.shares_exponents:
            return values
        magnitudes, magnitude_bits = np.abs(values.astype(np.float64)), self.bits - 1
        magnitudes[magnitudes < _SMALLEST_NORMAL] = 0
        _, exponents = np.frexp(magnitudes.max(axis=block_axes, keepdims=True))
        unit = np.ldexp(1.0, exponents - magnitude_bits)
        mantissas = np.minimum(np.floor(magnitudes / unit + 0.5), 2**magnitude_bits - 1)
        return np.asarray(np.copysign(mantissas * unit, values))


BFP16 = NumberFormat("bfp16", "Bfp16", 16, shares_exponents=True, macs_per_dsp=1, bf16_in_dram=True)
FP32 = NumberFormat(
    "fp32", "Fp32", 32, shares_exponents=False, macs_per_dsp=None, bf16_in_dram=False
)

NUMBER_FORMATS = {number_format.name: number_format for number_format in (BFP16, FP32)}
