"""Cross-entropy against class numbers, as torch's CrossEntropyLoss."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from bapipe_hls._errors import InputError
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Floats, resized
from bapipe_hls._ir.builder import Builder
from bapipe_hls._ir.primitive import Op
from bapipe_hls._ir.rules.norms import log_probabilities
from bapipe_hls._ir.views import View
from bapipe_hls._recipe.arrays import as_array, checked_samples, first_true, long_axes
from bapipe_hls._recipe.losses import Loss, LossViews, Metric
from bapipe_hls._recipe.probabilities import gives_probabilities
from bapipe_hls._recipe.scores import ends_in_sigmoid, scores_of
from bapipe_host.packing import Array

if TYPE_CHECKING:
    from torch import Tensor

IGNORED_LABEL = -100  # as in torch


class CrossEntropy(Loss):
    """A model that gives probabilities already does not get a second softmax."""

    metric = Metric("Accuracy", "accuracy", ".1%")

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        scores = scores_of(graph)
        self._axis, self.classes, self.target_shape, self.fused = scores
        self._output_shape = graph.output.shape
        self._of_probabilities = gives_probabilities(graph, scores)

    @staticmethod
    def misfit(graph: Graph) -> str | None:
        if not ends_in_sigmoid(graph):
            return None
        return (
            "The output has been through a Sigmoid, and cross-entropy would still treat it as "
            "scores for a softmax. Export the model without the Sigmoid, or use --loss mse."
        )

    def primitives(self, build: Builder, output: View) -> LossViews:
        axis, rank = self._axis, len(output.shape)
        scores = build.laid(output, axis)
        labels, weights = (build.from_host(resized(scores.shape, axis, 1), None) for _ in range(2))
        numbers = build.constant(np.arange(scores.shape[axis]), axis, rank)
        negated = build.fma("negate", weights, -1.0)
        chosen = build.map(
            "one hot", Op.IF_EQUAL, numbers, labels, negated, out=build.new(scores.shape, axis)
        )
        if self._of_probabilities:  # The places that do not count become 1, since they may hold 0.
            unread = build.map("other classes", Op.IF_EQUAL, chosen, 0.0, 1.0)
            logarithms = build.map("log", Op.LOG, build.fma("other classes", scores, 1.0, unread))
        else:
            logarithms = log_probabilities(build, scores, [axis])
        value = build.reduce("loss", range(rank), Op.MULTIPLY_ADD, logarithms, chosen)
        return LossViews(value, labels, weights)

    def on_torch(self, functional: ModuleType, output: "Tensor", targets: "Tensor") -> Any:
        inner = output.shape[self._axis :][1:].numel()
        scores = output.reshape(-1, self.classes, inner).squeeze(-1)
        labels = targets.long().view(-1, inner).squeeze(-1)
        if self._of_probabilities:  # only those that count, since the others may be 0
            counted = labels != IGNORED_LABEL
            chosen = scores.gather(1, labels.where(counted, 0).unsqueeze(1)).squeeze(1)
            return -chosen.where(counted, 1).log().sum()
        return functional.cross_entropy(scores, labels, ignore_index=IGNORED_LABEL, reduction="sum")

    def score(self, outputs: Floats, targets: Floats) -> float:
        choices = outputs.reshape(len(targets), *self._output_shape).argmax(self._axis)
        right = choices.reshape(targets.shape) == targets
        return float(right[targets != IGNORED_LABEL].mean())

    def checked_targets(self, y: object) -> Floats:
        array, classes, shape = as_array("y", y), self.classes, self.target_shape
        if long_axes(array.shape[1:]) != long_axes(shape):
            one_hot = long_axes(array.shape[1:]) == long_axes(self._output_shape)
            advice = " Use argmax on one-hot labels, or plan with --loss mse." if one_hot else ""
            raise InputError(
                f"'y' has shape {list(array.shape)}, but cross-entropy over {classes} classes "
                f"takes class numbers of shape {['samples', *long_axes(shape)]}.{advice}"
            )
        labels = checked_samples("y", array, shape)
        wrong = (labels != np.floor(labels)) | (labels < 0) | (labels >= classes)
        if at := first_true(wrong & (labels != IGNORED_LABEL)):
            raise InputError(
                f"Sample {at[0]} has the label {array.reshape(labels.shape)[at]}, but the model's "
                f"{classes} classes are numbered 0 to {classes - 1}. Only {IGNORED_LABEL} is "
                "ignored."
            )
        return labels

    def check_data_set(self, targets: Floats) -> None:
        if (targets == IGNORED_LABEL).all():
            raise InputError(f"Every label is {IGNORED_LABEL}, which is ignored.")

    @staticmethod
    def target_weights(targets: Floats) -> Array:
        """A weight for each label, which is zero for an ignored one."""
        counts = targets != IGNORED_LABEL
        return np.asarray(counts / max(counts.sum(), 1))


LOSS = CrossEntropy
