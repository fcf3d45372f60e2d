"""Stored tensors, and the rearrangements through which layers see them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bapipe_host.packing import rearranged

Shape = tuple[int, ...]
Floats = NDArray[np.float32]
Step = tuple[str, tuple[int, ...]]  # as `rearranged` reads it

# The kernels take no infinity, and sums of masks must stay finite. So finite values end at HUGE,
# and INFINITY stands for the real one. Softmax gives neither any weight. Whatever is below
# MASKED counts as minus infinity, as two of the least floats add up to it in torch.
HUGE, INFINITY = 1e30, 1e33
MASKED = -1.5 * HUGE


def bounded(values: Floats) -> Floats:
    """Clips finite values to HUGE, and replaces infinities with INFINITY."""
    clipped = np.clip(values, -HUGE, HUGE)
    if (infinite := np.isinf(values)).any():
        clipped = np.where(infinite, np.sign(values) * np.float32(INFINITY), clipped)
    return np.asarray(clipped)


class Role(Enum):
    TRAINED = "trained"
    FROZEN = "frozen"
    STATISTIC = "statistic"
    CONSTANT = "constant"  # a literal of the graph, or computed from the file


class Init(NamedTuple):
    """`--reinit` draws a tensor's values uniformly from within `bound` of `centre`."""

    centre: float = 0.0
    bound: float = 0.0


@dataclass(frozen=True)
class Parameter:
    """A tensor that the file stores, whether or not it is trained."""

    value: Floats
    role: Role
    reason: str
    users: tuple[str, ...]  # layers
    tied: bool  # several of them read the same values
    init: Init
    padding_row: int | None = None  # of an embedding; it gets no gradient there
    names: tuple[str, ...] = ()  # all that a user may call it, as where it is tied


class Part(NamedTuple):
    """A stored tensor, and the steps that bring it to its place in a `Weight`."""

    name: str
    shape: Shape  # as stored
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Part":
        replaces = step[0] == "reshape" and self.steps and self.steps[-1][0] == "reshape"
        return self._replace(steps=(*self.steps[: -1 if replaces else None], step))

    @property
    def places(self) -> NDArray[np.bool_]:
        """Where it lies in its weight."""
        return rearranged(np.broadcast_to(True, self.shape), self.steps, hole=False)

    def origins(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The flat places that it fills in its weight, and where each lies in the stored tensor."""
        numbers = np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)
        origins = rearranged(numbers, self.steps, hole=-1).ravel()
        places = np.flatnonzero(origins >= 0).astype(np.int32)
        return places, origins[places]


def overlap(parts: Sequence[Part]) -> bool:
    """Whether two parts of one stored tensor hold the same value of it."""
    seen = np.zeros(math.prod(parts[0].shape), bool)
    for _, origins in map(Part.origins, parts):
        if seen[origins].any():
            return True
        seen[origins] = True
    return False


@dataclass(frozen=True)
class Weight:
    """An operand made of stored tensors. Each part fills some of its places, and none overlap."""

    shape: Shape
    parts: tuple[Part, ...]

    @staticmethod
    def of(name: str, shape: Shape) -> "Weight":
        return Weight(shape, (Part(name, shape),))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(part.name for part in self.parts))

    def _then(self, shape: Shape, kind: str, *by: int) -> "Weight":
        return Weight(shape, tuple(part.then((kind, by)) for part in self.parts))

    def reshaped(self, shape: Shape) -> "Weight":
        return self if shape == self.shape else self._then(shape, "reshape", *shape)

    def transposed(self, order: tuple[int, ...]) -> "Weight":
        return self._then(tuple(self.shape[axis] for axis in order), "transpose", *order)

    def padded(self, axis: int, before: int, after: int) -> "Weight":
        """With places that no part fills."""
        shape = resized(self.shape, axis, before + self.shape[axis] + after)
        return self._then(shape, "pad", axis % len(shape), before, after)

    def sliced(self, axis: int, kept: range) -> "Weight":
        if kept == range(self.shape[axis]):
            return self
        shape = resized(self.shape, axis, len(kept))
        result = self._then(shape, "slice", axis % len(shape), kept.start, kept.step, len(kept))
        return _pruned(result) if len(self.parts) > 1 else result


@lru_cache(maxsize=1024)  # the planner decomposes each layer many times
def _pruned(weight: Weight) -> Weight:
    return Weight(weight.shape, tuple(part for part in weight.parts if part.places.any()))


def joined(weights: Sequence[Weight], axis: int) -> Weight:
    """The weights concatenated along an axis."""
    total, before = sum(weight.shape[axis] for weight in weights), 0
    shape = resized(weights[0].shape, axis, total)
    parts: list[Part] = []
    for weight in weights:
        after = total - before - weight.shape[axis]
        parts += weight.padded(axis, before, after).parts
        before += weight.shape[axis]
    return Weight(shape, tuple(parts))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
