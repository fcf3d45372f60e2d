"""What the lowering of a layer may know besides its operands.

Every tensor has an axis of samples in front. It has size 1 in weights, and in whatever is computed
from weights alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from bapipe_hls._backends.torch.spec import NetSpec
from bapipe_hls._graph.graph import Layer
from bapipe_hls._graph.weights import Shape, Weight


@dataclass(frozen=True)
class Mode:
    """Of one pass over one micro-batch."""

    training: bool = False
    batch_statistics: bool = False
    tracks: bool = False  # it moves BatchNorm's running statistics, which a recomputation must not
    seed: int = 0
    first_sample: int = 0  # its place in a full batch, by which dropout draws its masks
    faults: list[Tensor] = field(default_factory=list)  # truth values, left on the device
    linear: Callable[..., Tensor] = functional.linear


@dataclass(frozen=True)
class Call:
    layer: Layer
    device: torch.device
    net: NetSpec
    tables: dict[object, Tensor] = field(default_factory=dict)

    def literal(self, position: int) -> float | None:
        operand = self.layer.optional(position)
        return self.net.literals.get(operand) if isinstance(operand, Weight) else None

    def table(
        self, key: object, make: Callable[[], ArrayLike], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Made once, since a copy to a GPU makes the host wait."""
        if key not in self.tables:
            self.tables[key] = torch.tensor(make(), dtype=dtype, device=self.device)
        return self.tables[key]


def shaped(x: Tensor, sample_shape: Shape) -> Tensor:
    shape = (len(x), *sample_shape)
    return x if x.shape == shape else x.reshape(shape)


def ranked(x: Tensor, rank: int) -> Tensor:
    """With axes of size 1 after the samples, as broadcasting would add them."""
    return shaped(x, (*(1,) * (rank - x.ndim), *x.shape[1:]))
