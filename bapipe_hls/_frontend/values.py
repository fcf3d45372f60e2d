"""What the importer knows about a tensor. Shapes here are ONNX's, at the traced batch size."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._graph.weights import Shape, Weight

if TYPE_CHECKING:
    from bapipe_hls._frontend.node import Node

Array = NDArray[Any]


class BatchAxis(NamedTuple):
    """Where the samples lie. An axis may merge them with others, as in [batch x heads]."""

    axis: int  # from the end
    inner: int = 1  # places along the axis from one sample to the next


@dataclass(frozen=True)
class Activation:
    """A tensor that depends on the model's input.

    In a file made for one sample, the batch may be nowhere: the whole tensor is then the sample's.
    """

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    batch: BatchAxis | None
    made_by: str = ""  # an operator
    raw: bool = True  # it has met no layer's weights yet
    input_name: str | None = None  # of the model input whose values it holds, all and unchanged


@dataclass(frozen=True, eq=False)
class Known:
    """A tensor whose value the file settles. It has either a `weight` or a `recipe`."""

    name: str
    array: Array
    weight: Weight | None  # stored tensors and constants, rearranged
    learnable: bool = False  # it depends on a tensor that may be trained
    recipe: "Node | None" = None  # the node that the kernels must run, if a layer reads its value
    holds_batch: NDArray[np.bool_] | None = None  # the places that would change with the batch size
    changes: bool = False  # it depends on a tensor that an earlier trace has found to change

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def batch(self) -> None:
        return None

    @property
    def depends_on_batch(self) -> bool:
        return self.holds_batch is not None and bool(self.holds_batch.any())


Value = Activation | Known


def compact(array: Array) -> Array:
    """Without the copies that broadcasting has made, which take no memory until they are read."""
    return np.asarray(array[tuple(slice(None if stride else 1) for stride in array.strides)])


def is_uniform(array: Array) -> bool:
    values = compact(array)
    return not values.size or bool(values.min() == values.max())
