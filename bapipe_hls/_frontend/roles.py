"""Decides which stored tensors learn. ONNX does not say, so the evidence is weighed in order:
the user's options, the exporter's marks, the use that a layer makes of it, its name, its values.
"""

import math
import re
from enum import Enum
from typing import NamedTuple

import numpy as np

from bapipe_hls._frontend.arrays import Array, compact
from bapipe_hls._graph.weights import HUGE, Init, Role


class Kind(Enum):
    """What a layer does with a stored tensor."""

    WEIGHT = "weight"  # an input that operators have for their parameters
    STATISTIC = "statistic"
    TERM = "term"  # added to an activation
    FACTOR = "factor"
    FILL = "fill"  # joined to an activation, as a class token is
    STATE = "state"  # an LSTM starts from it
    ON_INPUT = "on input"  # combined with the model's input before any layer's weights
    OTHER = "other"


class Use(NamedTuple):
    """A layer's use of a stored tensor, and how `--reinit` would initialise it."""

    kind: Kind
    what: str = ""  # for a weight: "the bias", say
    init: Init = Init()


BIAS = Use(Kind.WEIGHT, "the bias")
SCALE = Use(Kind.WEIGHT, "the scale", Init(centre=1.0))
OTHER = Use(Kind.OTHER)


def weights(fan_in: int, gain: float = 1.0) -> Use:
    """A product's weights. Their initial values scale the activations' variance by `gain`."""
    return Use(Kind.WEIGHT, "the weights", Init(bound=math.sqrt(3 * gain / max(fan_in, 1))))


class RoleChoice(NamedTuple):
    """Whether a tensor is trained, with the reason that `bapipe inspect` prints."""

    role: Role
    reason: str
    doubtful: bool = False  # other models use such a tensor the other way


def _frozen(reason: str, doubtful: bool = False) -> RoleChoice:
    return RoleChoice(Role.FROZEN, reason, doubtful)


_LEARNED_NAME = re.compile(
    r"(weight|bias|kernel|gamma|beta|token|embed(ding)?s?)(_\w+)?$"
    r"|ReadVariableOp|group_normalization"  # Keras
    r"|\.[wb]_\d+$",  # Paddle
    re.I,
)
_FIXED_NAME = re.compile(r"(^|(?<!log)[._/])(mean|std|var|variance|mask)$", re.I)
_SAMPLED_ROWS, _WIDEST = 16, 2**16  # of a table of positions


def by_values(array: Array) -> RoleChoice | None:
    """Freezes a tensor whose values show that it cannot be a parameter, whatever its use."""
    if array.ndim == 0:
        return _frozen("a single number, such as a scale or a ratio", doubtful=True)
    if array.size and max(compact(array).max(), -float(compact(array).min())) >= HUGE:
        return _frozen("a mask: it holds infinity")
    if _is_sinusoidal(np.squeeze(compact(array))):
        return _frozen("a table of sines and cosines, which encodes positions")
    return None


def _is_sinusoidal(array: Array) -> bool:
    if array.ndim != 2 or array.shape[1] % 2 or not 4 <= array.shape[1] <= _WIDEST:
        return False
    squares, half = np.square(array[:_SAMPLED_ROWS], dtype=float), array.shape[1] // 2
    pairs = (squares[:, ::2] + squares[:, 1::2], squares[:, :half] + squares[:, half:])
    return len(np.unique(squares)) > 2 and any(np.allclose(pair, 1, atol=1e-3) for pair in pairs)


def by_use(name: str, array: Array, use: Use, op_type: str, from_parameter: bool) -> RoleChoice:
    """Decides by a layer's use of the tensor, and by its name. `from_parameter` says that the
    exporter computed it from a parameter."""
    values = compact(array)
    uniform = values.min() == values.max()
    is_table = sum(size > 1 for size in array.shape) > 1
    is_named = bool(_LEARNED_NAME.search(name)) or from_parameter
    is_mask = is_table and not uniform and not from_parameter and _has_two_values(values)
    if _FIXED_NAME.search(name) or (is_mask and not (is_named and use.kind is Kind.WEIGHT)):
        return _frozen("a mask or a statistic, by its name or its values", use.kind is Kind.WEIGHT)
    if use.kind is Kind.WEIGHT:
        return RoleChoice(Role.TRAINED, f"{use.what} of {_a(op_type)}")
    if use.kind is Kind.STATE and uniform:
        return _frozen(f"an LSTM's {'constant' if values.any() else 'zero'} state", doubtful=True)
    if from_parameter:
        return RoleChoice(Role.TRAINED, "the exporter computed it from a parameter")
    if is_named:
        return RoleChoice(Role.TRAINED, "named as a parameter is")
    if use.kind is Kind.ON_INPUT:
        return _frozen("applied straight to the input, as a mean or a scale is", doubtful=True)
    if use.kind is Kind.OTHER or array.size == 1:
        return _frozen(f"a constant of {_a(op_type)}", doubtful=True)
    if use.kind in (Kind.FILL, Kind.STATE):
        return (
            _frozen("a constant filling", doubtful=True)
            if uniform
            else RoleChoice(Role.TRAINED, "a learned token or state", True)
        )
    if is_table and values.any():
        return _frozen("a table, such as one of positions", doubtful=True)
    return RoleChoice(Role.TRAINED, "a bias" if use.kind is Kind.TERM else "a scale", doubtful=True)


def _a(op_type: str) -> str:
    return f"an {op_type}" if op_type.startswith((*"AEIOU", "LSTM")) else f"a {op_type}"


def _has_two_values(values: Array) -> bool:
    return bool(((values == values.min()) | (values == values.max())).all())
