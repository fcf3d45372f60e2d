"""What a schedule is: the order of one stage's passes, and what that order asks of a cluster."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from bapipe_hls._schedules.actions import Action, Kind, most_in_flight
from bapipe_hls._schedules.placement import Placement
from bapipe_hls._schedules.simulator import StageTimes

Recomputes = Literal["never", "if needed", "always"]
ActionLists = Sequence[Sequence[Action]]  # one for each stage


class Schedule(NamedTuple):
    """`order(stage, stages, micro_batches)` gives the passes of one stage of a pipeline.

    An order knows nothing of the placement. It numbers the stage's own micro-batches from 0, and
    its own runs of layers too. `action_lists` turns those into the step's numbers.
    """

    name: str
    order: Callable[[int, int, int], Iterable[Action]]
    preference: float = math.inf  # among equally fast plans, the lowest is preferred
    recomputes: Recomputes = "if needed"
    streams: bool = False  # results leave while they are computed
    splits_backward: bool = False  # the weights' gradients have a pass of their own
    # Fits all stages' orders to their times, given the number of micro-batches. The result may need
    # no more memory than `order` does.
    adapted: Callable[[Sequence[StageTimes], int], ActionLists] | None = None
    # `holds(stage, stages)` is the most micro-batches that `order` ever has in flight. It is
    # optional, and spares the search of a large cluster from listing every order to count them.
    holds: Callable[[int, int], float] | None = None

    def in_flight(self, stage: int, stages: int, micro_batches: int) -> int:
        """The most micro-batches whose activations a stage of a pipeline holds at once."""
        if self.holds is None:
            return most_in_flight(self.order(stage, stages, micro_batches))
        return int(min(self.holds(stage, stages), micro_batches))

    def action_lists(
        self, placement: Placement, recomputes: Sequence[bool], times: Sequence[StageTimes] = ()
    ) -> list[Sequence[Action]]:
        """A whole step for every stage. `recomputes` says which stages recompute.

        Without `times`, a schedule that adapts to them gives the order that sets its memory.
        """
        if times and self.adapted:
            orders = enumerate(self.adapted(times, placement.micro_batches))
            return [_whole_step(order, placement, stage) for stage, order in orders]
        return [_stage_list(self, placement, i, again) for i, again in enumerate(recomputes)]


@lru_cache(maxsize=256)
def _stage_list(
    schedule: Schedule, placement: Placement, stage: int, recomputes: bool
) -> Sequence[Action]:
    runs = placement.runs_of(stage)
    depth, count = len(placement.runs) // len(runs), len(placement.micro_batches_of(stage))
    order = schedule.order(runs[0], depth, count)
    return _whole_step(_with_recomputation(order) if recomputes else order, placement, stage)


def _with_recomputation(order: Iterable[Action]) -> Iterator[Action]:
    """A recomputation needs no gradient, so it comes before the wait for one."""
    for action in order:
        if action.kind is Kind.BACKWARD:
            yield Action(Kind.RECOMPUTE, action.micro_batch, False, action.run)
        yield action


def _whole_step(order: Iterable[Action], placement: Placement, stage: int) -> Sequence[Action]:
    runs = placement.runs_of(stage)
    taken = [placement.micro_batches_of(stage, run) for run in runs]
    passes = (Action(x.kind, taken[x.run][x.micro_batch], x.paired, runs[x.run]) for x in order)
    return (*placement.with_transfers(passes), *placement.ending(stage))
