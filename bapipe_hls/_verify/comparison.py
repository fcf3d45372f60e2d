"""When two sets of tensors match."""

import math

import numpy as np

from bapipe_hls._executor.backend import Tensors
from bapipe_host.packing import Array

# A tensor may be off by 1e-4 of its own norm plus 1e-6 of the norm of the whole set.
TOLERANCE = 1e-4
_SHARE_OF_WHOLE = 0.01


def errors(found: Tensors, expected: Tensors) -> dict[str, float]:
    """Each tensor's error, scaled so that TOLERANCE is the most that matches."""
    norms = {name: _norm(value) for name, value in expected.items()}
    floor = _SHARE_OF_WHOLE * math.hypot(*norms.values())
    result = {}
    for name, value in expected.items():
        with np.errstate(invalid="ignore"):
            difference, scale = _norm(found[name].astype(float) - value), norms[name] + floor
        if difference == 0:
            result[name] = 0.0
        else:
            result[name] = difference / scale if scale and math.isfinite(difference) else math.inf
    return result


def same_bits(found: Array, expected: Array) -> bool:
    """Any NaN equals any other, since its sign and payload follow the order of the operands."""
    ours, theirs = (np.where(np.isnan(x), np.nan, x).tobytes() for x in (found, expected))
    return ours == theirs


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(float).ravel()))
