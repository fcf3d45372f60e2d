"""What a layer can compute. Axis numbers are negative: they count from the last axis."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Reduction = Literal["sum", "mean", "max", "min", "norm", "l1", "squares", "logsumexp"]
# The elementwise operators whose results are truth values.
PREDICATES = (
    "And",
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "IsNaN",
    "Less",
    "LessOrEqual",
    "Not",
    "Or",
)


class Operation:
    pass


@dataclass(frozen=True)
class WindowAxis:
    size: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int


Window = tuple[WindowAxis, ...]


@dataclass(frozen=True)
class Conv(Operation):
    window: Window
    groups: int


@dataclass(frozen=True)
class ConvTranspose(Operation):
    """The window lies on the output, as it does on the input of the Conv that this transposes."""

    window: Window
    groups: int


@dataclass(frozen=True)
class MaxPool(Operation):
    window: Window


@dataclass(frozen=True)
class AveragePool(Operation):
    window: Window
    counts_padding: bool


@dataclass(frozen=True)
class MatMul(Operation):
    """alpha * a @ b, plus beta * c if there is a third input. It broadcasts as NumPy does."""

    alpha: float = 1.0
    beta: float = 1.0
    transposes: tuple[bool, bool] = (False, False)
    by_columns: bool = False  # its result is best kept so; see `attention.py`


@dataclass(frozen=True)
class Map(Operation):
    """An elementwise function, by its ONNX name. Integers and truth values are held as floats."""

    function: str
    constants: tuple[float, ...] = ()


@dataclass(frozen=True)
class Reduce(Operation):
    function: Reduction
    axes: tuple[int, ...]


@dataclass(frozen=True)
class BatchNorm(Operation):
    epsilon: float
    momentum: float | None  # ONNX's: the share of the old statistics that is kept; or an average
    held: bool = False  # it uses its running statistics in training too


@dataclass(frozen=True)
class LayerNorm(Operation):
    """Gives the result, the mean and the inverse deviation. Scale and shift broadcast."""

    axes: tuple[int, ...]
    epsilon: float


@dataclass(frozen=True)
class InstanceNorm(Operation):
    epsilon: float


@dataclass(frozen=True)
class ResponseNorm(Operation):
    size: int
    alpha: float
    beta: float
    bias: float


@dataclass(frozen=True)
class Softmax(Operation):
    axes: tuple[int, ...]
    log: bool
    masked: bool = False  # a row may be minus infinity throughout, and then gives zeros


@dataclass(frozen=True)
class Dropout(Operation):
    ratio: float
    by_columns: bool = False  # the mask numbers each matrix's elements down its columns


@dataclass(frozen=True)
class Noise(Operation):
    """offset + scale * a standard normal number, or one that is uniform from 0 to 1. Prediction
    takes the mean. The operand only says whether each sample has numbers of its own."""

    normal: bool
    offset: float
    scale: float

    @property
    def mean(self) -> float:
        return self.offset if self.normal else self.offset + self.scale / 2


@dataclass(frozen=True)
class Reshape(Operation):
    pass


@dataclass(frozen=True)
class Transpose(Operation):
    order: tuple[int, ...]


@dataclass(frozen=True)
class Expand(Operation):
    pass


@dataclass(frozen=True)
class Slice(Operation):
    """For each output, the positions kept along each axis. It may then drop axes of size 1."""

    kept: tuple[tuple[range, ...], ...]


@dataclass(frozen=True)
class Concat(Operation):
    axis: int


@dataclass(frozen=True)
class Pad(Operation):
    """Fills with its second input. A negative width crops."""

    widths: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Gather(Operation):
    axis: int
    padding_row: int | None = None


class Taps(NamedTuple):
    """Place i along the axis becomes the sum over k of shares[k, i] * x[positions[k, i]]."""

    axis: int
    positions: NDArray[np.int64]
    shares: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Resample(Operation):
    axes: tuple[Taps, ...]


@dataclass(frozen=True)
class Recurrent(Operation):
    """Its inputs and outputs are ONNX's. It has a direction for each of `backwards`."""

    gates: ClassVar[int]
    backwards: tuple[bool, ...]
    functions: tuple[Map, ...]  # each direction's, in ONNX's order
    batch_first: bool


@dataclass(frozen=True)
class Lstm(Recurrent):
    """The gates are input, output, forget and candidate. The functions are the first three gates',
    the candidate's and the output's."""

    gates = 4


@dataclass(frozen=True)
class Gru(Recurrent):
    """The gates are update, reset and candidate. The functions are the first two gates' and the
    candidate's."""

    gates = 3
    linear_before_reset: bool  # as in torch


@dataclass(frozen=True)
class Rnn(Recurrent):
    gates = 1
