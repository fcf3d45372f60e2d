"""What a layer's lowering may know besides its operands.

Every tensor has an axis of samples in front. That axis has size 1 in weights, and in whatever is
computed from weights alone.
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
    """How one micro-batch's forward pass runs. The default is prediction."""

    training: bool = False
    batch_statistics: bool = False  # BatchNorm normalises by the micro-batch's own statistics
    tracks: bool = False  # BatchNorm updates its running statistics; a recomputation must not
    seed: int = 0
    first_sample: int = 0  # its place in a full batch, by which dropout draws its masks
    # Layers append a flag for each check of their input. The flags stay on the device.
    faults: list[Tensor] = field(default_factory=list)
    linear: Callable[..., Tensor] = (
        functional.linear
    )  # the run's module may put its own in its place


@dataclass(frozen=True)
class LayerContext:
    """One layer of a run, with the device that it runs on."""

    layer: Layer
    device: torch.device
    net: NetSpec
    tables: dict[object, Tensor] = field(default_factory=dict)

    def literal(self, position: int) -> float | None:
        """The value of that operand, if it is a single number that can never change."""
        operand = self.layer.optional(position)
        return self.net.literals.get(operand) if isinstance(operand, Weight) else None

    def table(
        self, key: object, make: Callable[[], ArrayLike], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """A constant tensor on the device. It is made once, since a copy to a GPU makes the host
        wait."""
        if key not in self.tables:
            self.tables[key] = torch.tensor(make(), dtype=dtype, device=self.device)
        return self.tables[key]


def with_sample_shape(x: Tensor, sample_shape: Shape) -> Tensor:
    shape = (len(x), *sample_shape)
    return x if x.shape == shape else x.reshape(shape)


def with_ndim(x: Tensor, ndim: int) -> Tensor:
    """Inserts axes of size 1 after the samples, as broadcasting would add them."""
    return with_sample_shape(x, (*(1,) * (ndim - x.ndim), *x.shape[1:]))
