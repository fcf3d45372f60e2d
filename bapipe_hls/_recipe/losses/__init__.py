"""The losses. Each is one file here, which sets `LOSS` to its subclass of `Loss`.

The file's name is the loss's name, and `mse.py` is the shortest example. A loss writes no gradient:
reverse mode derives that from its primitives, and autograd from its torch form. To test it, add an
entry to the table in tests/recipe/test_losses.py.

Every loss is a mean over the targets that count. The host sends a weight with the targets: one over
the count that the mean divides by, or zero for an ignored label and for the padding of a short
batch. So the kernels only add up weighted terms.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Floats, Shape
from bapipe_hls._ir.builder import Builder
from bapipe_hls._ir.primitive import Op
from bapipe_hls._ir.views import View
from bapipe_hls._recipe.arrays import checked_samples
from bapipe_host.packing import Array

if TYPE_CHECKING:
    from torch import Tensor


class Metric(NamedTuple):
    """What held-out data is scored by."""

    title: str
    key: str = "eval_loss"  # in the output of `--json`
    format: str = ".6g"


class LossViews(NamedTuple):
    """A micro-batch's share of the loss, and the two tensors that the host sends for it."""

    value: View
    targets: View
    weights: View


class Loss(ABC):
    """A loss on one model's output. Unless a subclass says otherwise, its targets are real numbers
    in the output's shape, and they all count.

    It is sent to torch's worker processes, so it keeps what it needs of the graph, not the graph.
    """

    metric: ClassVar[Metric]

    def __init__(self, graph: Graph) -> None:
        """Raises InputError if the loss cannot be taken of this model's output."""
        self.target_shape: Shape = graph.output.data_shape  # for one sample
        self.classes = 0  # how many there are, if the targets are class numbers
        # The layers whose place the loss takes in training, such as a trailing Softmax. Each has
        # the multiple of its last input that then stands for its result.
        self.fused: Mapping[str, float] = {}

    def __repr__(self) -> str:
        """The processes of a run compare this text, so it must hold no address."""
        return f"{type(self).__name__}({vars(self)})"

    @staticmethod
    def misfit(graph: Graph) -> str | None:
        """Why the model would not train soundly with this loss, if it would not."""
        return None

    @abstractmethod
    def primitives(self, build: Builder, output: View) -> LossViews:
        """Records the loss of one micro-batch, for the kernels and the reference interpreter."""

    @abstractmethod
    def on_torch(self, functional: ModuleType, output: "Tensor", targets: "Tensor") -> Any:
        """The sum over the targets that count, as a tensor; the backend makes it a mean.

        `functional` is torch.nn.functional. It is passed in, since planning must not need torch.
        """

    @abstractmethod
    def score(self, outputs: Floats, targets: Floats) -> float:
        """The `metric` of the model's predictions."""

    def checked_targets(self, y: object) -> Floats:
        """The user's `y`, with one row of `target_shape` for each sample."""
        return checked_samples("y", y, self.target_shape)

    def check_data_set(self, targets: Floats) -> None:  # noqa: B027
        """Refuses checked targets that one batch may have, but a whole data set may not."""

    @staticmethod
    def target_weights(targets: Floats) -> Array:
        """For a whole batch, in the shape of `LossViews.weights`: here, one for each sample."""
        return np.full(len(targets), 1 / targets.size)


def targets_like(build: Builder, output: View) -> tuple[View, View]:
    """Targets in the output's shape, and a weight for each sample."""
    targets = build.from_host(output.shape, output.lane)
    return targets, build.new((build.samples, *(1,) * (len(output.shape) - 1)), 0)


def weighted_sum(build: Builder, note: str, weights: View, op: Op, *operands: View | float) -> View:
    """Sums `op` of the operands over each sample, and then over the samples by their weights."""
    sums = build.reduce(note, range(1, len(weights.shape)), op, *operands)
    return build.reduce("loss", (0,), Op.MULTIPLY_ADD, sums, weights)


def add_loss(build: Builder, loss: Loss, output: View) -> LossViews:
    """Records the loss, and adds this micro-batch's share of it to the step's total."""
    views, total = loss.primitives(build, output), build.store.loss
    build.map("total loss", Op.MULTIPLY_ADD, total.over(views.value.buffer), 1.0, total, out=total)
    return views
