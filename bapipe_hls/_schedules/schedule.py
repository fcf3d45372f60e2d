"""What a schedule is: the order of one stage's passes, and what it asks of a cluster."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from bapipe_hls._schedules.actions import Action, most_in_flight
from bapipe_hls._schedules.simulator import StageTimes

Recomputes = Literal["never", "if needed", "always"]


class Schedule(NamedTuple):
    name: str
    order: Callable[[int, int, int], Iterable[Action]]  # from the stage, stages and micro-batches
    rank: float = math.inf  # among equally fast plans, the lowest is preferred
    recomputes: Recomputes = "if needed"
    streams: bool = False  # results leave while they are computed
    splits_backward: bool = False
    replicates: bool = False  # each stage has the whole model, and some of the micro-batches
    # Given the stages' times and the micro-batches: orders that need no more memory than `order`.
    adapted: Callable[[Sequence[StageTimes], int], Sequence[Sequence[Action]]] | None = None
    # From the stage and stages: the most micro-batches that `order` holds, however many there are.
    # It spares the search of a large cluster from listing every stage's order to count them.
    holds: Callable[[int, int], float] | None = None

    def in_flight(self, stage: int, stages: int, micro_batches: int) -> int:
        if self.holds is None:
            return most_in_flight(self.order(stage, stages, micro_batches))
        return int(min(self.holds(stage, stages), micro_batches))
