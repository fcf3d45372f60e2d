"""Feeds a data set to a Trainer, and scores the result."""

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bapipe_hls._executor.batch import Batch
from bapipe_hls._ir.views import ceil_div
from bapipe_hls._planner.plan import Plan
from bapipe_hls._training.checkpoint import Position
from bapipe_hls._training.keeping import Keeper
from bapipe_hls._training.trainer import (
    Trainer,
    graph_to_train,
    lone_sample_fault,
)


class Progress(NamedTuple):
    steps: int
    loss: float | None  # of the last step
    samples_per_second: float | None  # of this run's steps alone, if it took any


@dataclass(frozen=True)
class Epochs:
    data: Batch
    plan: Plan
    seed: int
    shuffle: bool

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in (*self.data.inputs.values(), self.data.targets):
            digest.update(np.ascontiguousarray(array, "<f4").data)
        return digest.hexdigest()

    @cached_property
    def _needs_pairs(self) -> bool:
        return lone_sample_fault(graph_to_train(self.plan), self.plan._arrangement.recipe) != ""

    def _span(self, at: int) -> slice:
        """Of the batch that starts there. BatchNorm may be unable to train on a lone last sample,
        which then takes one from the batch before; or shares one, if that has none to spare."""
        rest, size = len(self.data) - at, self.plan.batch
        if self._needs_pairs and rest == size + 1 and size > 2:
            return slice(at, at + size - 1)
        shared = self._needs_pairs and rest == 1 and at > 0
        return slice(at - shared, at + min(size, rest))

    def at(self, epoch: int, sample: int = 0) -> Position:
        return Position(epoch, sample, len(self.data), self.shuffle, self.seed)

    def steps_until(self, epoch: int, start: Position) -> int:
        if start.epoch >= epoch:
            return 0
        first, later = (ceil_div(len(self.data) - x, self.plan.batch) for x in (start.sample, 0))
        return first + (epoch - start.epoch - 1) * later

    def batches(self, start: Position) -> Iterator[tuple[Batch, Position]]:
        """Without end, each with the position after it. `start` has its own epoch's order."""
        count, at = len(self.data), start
        while True:
            epoch, random = at.epoch, np.random.default_rng([at.seed, at.epoch])
            order = random.permutation(count) if at.shuffle else np.arange(count)
            while at.epoch == epoch:
                span = self._span(at.sample)
                at = at._replace(sample=span.stop) if span.stop < count else self.at(epoch + 1)
                yield self.data[order[span]], at


def train(
    trainer: Trainer,
    batches: Iterator[tuple[Batch, Position]],
    steps: int,
    keeper: Keeper,
    on_step: Callable[[Progress], None],
    stops: Callable[[], bool],
) -> Progress:
    """Until the trainer has taken that many steps in all, or one of its processes `stops`."""
    samples, seconds = 0, 0.0
    progress = Progress(trainer.steps, trainer._counts.loss, None)
    while trainer.steps < steps and not trainer._pipeline.in_any_process(stops()):
        (batch, position), start = next(batches), time.perf_counter()
        loss = trainer.step(batch.inputs, batch.targets)
        samples, seconds = samples + len(batch), seconds + (taken := time.perf_counter() - start)
        trainer._position, progress = position, Progress(trainer.steps, loss, samples / seconds)
        keeper.count(taken)
        on_step(progress)  # first, as a copy of the weights would be in the step's timeline
        keeper.keep_up()
    return progress


def score(trainer: Trainer, data: Batch) -> dict[str, float | None]:
    """The loss's metric, under its key."""
    value = trainer._loss.score(trainer.predict(data.inputs), data.targets)
    return {"accuracy": None, trainer._loss.metric.key: value}
