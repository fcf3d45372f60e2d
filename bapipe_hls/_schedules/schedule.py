"""What a schedule is: the order of one stage's passes, and what that order asks of a cluster."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Literal, NamedTuple

from bapipe_hls._schedules.actions import Action, Kind, in_order_of_sending, most_in_flight
from bapipe_hls._schedules.placement import Pipeline, Placement
from bapipe_hls._schedules.simulator import Route, RunTimes, StageTimes, step_length

Recomputes = Literal["never", "if needed", "always"]
ActionLists = Sequence[Sequence[Action]]  # one for each stage
_MOST_ATTEMPTS, _MOST_PASSES = 32, 10_000  # the second counts forward passes, in all attempts


class Schedule(NamedTuple):
    """`order(stage, stages, micro_batches)` gives the passes of one stage of a pipeline.

    An order knows nothing of the placement. It numbers the stage's own micro-batches from 0, and
    its own runs of layers too. `action_lists` turns those into the step's numbers.

    The replicas of a run share one order, and each keeps the passes of its own micro-batches. So
    they cannot deadlock if the order cannot. The order counts every replica as a stage, which keeps
    enough micro-batches in flight to feed them all.
    """

    name: str
    order: Callable[[int, int, int], Iterable[Action]]
    preference: float = math.inf  # among equally fast plans, the lowest is preferred
    recomputes: Recomputes = "if needed"
    streams: bool = False  # results leave while they are computed
    splits_backward: bool = False  # the weights' gradients have a pass of their own
    # Fits all stages' orders to the times of the runs of layers, given the number of micro-batches.
    # The last argument numbers the attempt. The result may need no more memory than `holds` allows.
    adapted: Callable[[Sequence[StageTimes], int, int], ActionLists] | None = None
    # `holds(stage, stages, run)` is the most micro-batches that `order` ever has in flight. It is
    # optional, and spares the search of a large cluster from listing every order to count them.
    holds: Callable[[int, int, int], float] | None = None
    # Given the number of stages, the stage of each run of layers.
    path: Callable[[int], Sequence[int]] = range

    def step(
        self,
        placement: Placement,
        recomputes: Sequence[bool],
        times: RunTimes,
        hurries: bool = False,
    ) -> tuple[float, int]:
        """The `step_length` of its lists for these times."""
        return step_length(
            self.action_lists(placement, recomputes, times, hurries), times, self.streams
        )

    @property
    def runs_in_a_stage(self) -> int:
        return len(self.path(1))

    def in_flight(self, stage: int, stages: int, micro_batches: int, run: int = 0) -> int:
        """The most micro-batches whose activations one of a stage's runs holds at once."""
        if self.holds is None:
            return most_in_flight(
                x for x in self.order(stage, stages, micro_batches) if x.run == run
            )
        return int(min(self.holds(stage, stages, run), micro_batches))

    def lead(self, stage: int, stages: int, micro_batches: int, run: int = 0) -> int:
        """How many forward passes one of a stage's runs makes before its first backward pass."""
        return _lead(self, stage, stages, micro_batches, run)

    def slots(self, placement: Placement, stage: int) -> dict[int, int]:
        """`in_flight` for each of the runs of a placement's stage."""
        runs, (stages, taken) = placement.runs_of(stage), placement.pipelines[stage]
        if len(stages) * len(runs) == len(placement.runs):  # its pipeline has no replicas
            shape = runs[0], len(stages), len(taken)
            return {run: self.in_flight(*shape, own) for own, run in enumerate(runs)}
        passes = _own_passes(self, placement, stage)
        return {run: most_in_flight(x for x in passes if x.run == run) for run in runs}

    def action_lists(
        self,
        placement: Placement,
        recomputes: Sequence[bool],
        times: RunTimes = (),
        hurries: bool = False,
    ) -> list[Sequence[Action]]:
        """A whole step for every stage. `recomputes` says which stages recompute.

        Without each run's `times`, a schedule that adapts to them gives its fixed order. So it does
        in a pipeline of which only some stages have replicas. Unless it `hurries`, one with two
        runs in a stage makes several attempts, and keeps the fastest in the simulator.
        """
        is_by_run = bool(times) and not any(isinstance(x, StageTimes) for x in times)
        if hurries or not (is_by_run and self.adapted and placement.has_shared_stages):
            return self._attempt(placement, recomputes, times, 0)
        count = min(_MOST_PASSES // (len(placement.runs) * placement.micro_batches), _MOST_ATTEMPTS)
        tried = (self._attempt(placement, recomputes, times, x) for x in range(max(count, 1)))
        return min(tried, key=lambda lists: step_length(lists, times, self.streams)[0])

    def _attempt(
        self, placement: Placement, recomputes: Sequence[bool], times: RunTimes, attempt: int
    ) -> list[Sequence[Action]]:
        lists = list(_lists(self, placement, tuple(recomputes)))
        for pipeline in set(placement.pipelines) if times and self.adapted else ():
            if self.adapted and (own := _times_within(pipeline, placement, times)):
                orders = self.adapted(own, len(pipeline.micro_batches), attempt)
                for stage, order in zip(pipeline.stages, orders, strict=True):
                    lists[stage] = _whole_step(_placed(order, placement, stage), placement, stage)
        is_changed = times and self.adapted and placement.has_shared_stages
        return list(map(tuple, in_order_of_sending(lists))) if is_changed else lists


def _times_within(pipeline: Pipeline, placement: Placement, times: RunTimes) -> list[StageTimes]:
    """The times of a pipeline's runs, as if its stages were numbered from 0.

    There are none unless it has each run once, and with times of its own.
    """
    by_run: dict[int, StageTimes] = {}
    for stage in pipeline.stages:
        given, runs = times[stage], placement.runs_of(stage)
        own = {runs[0]: given} if isinstance(given, StageTimes) else given
        if len(own) < len(runs) or not by_run.keys().isdisjoint(runs):
            return []
        by_run |= own
    number = {stage: i for i, stage in enumerate(pipeline.stages)}

    def renumbered(routes: Mapping[int, Route]) -> dict[int, Route]:
        return {number[peer]: route for peer, route in routes.items() if peer in number}

    return [
        own._replace(
            activations_from=renumbered(own.activations_from),
            gradients_from=renumbered(own.gradients_from),
        )
        for _, own in sorted(by_run.items())
    ]


@lru_cache(maxsize=8192)
def _lead(schedule: Schedule, stage: int, stages: int, micro_batches: int, run: int) -> int:
    own = (x.kind for x in schedule.order(stage, stages, micro_batches) if x.run == run)
    return sum(1 for _ in takewhile(lambda kind: kind is Kind.FORWARD, own))


@lru_cache(maxsize=16)
def _lists(schedule: Schedule, placement: Placement, recomputes: tuple[bool, ...]) -> ActionLists:
    lists = [_stage_list(schedule, placement, i, again) for i, again in enumerate(recomputes)]
    return list(map(tuple, in_order_of_sending(lists))) if placement.has_shared_stages else lists


@lru_cache(maxsize=256)
def _stage_list(
    schedule: Schedule, placement: Placement, stage: int, recomputes: bool
) -> Sequence[Action]:
    passes = _own_passes(schedule, placement, stage)
    return _whole_step(_with_recomputation(passes) if recomputes else passes, placement, stage)


@lru_cache(maxsize=256)
def _own_passes(schedule: Schedule, placement: Placement, stage: int) -> Sequence[Action]:
    stages, taken = placement.pipelines[stage]
    firsts = [placement.runs_of(other)[0] for other in stages]
    position = firsts.index(placement.runs_of(stage)[0])
    return tuple(_placed(_listed(schedule, position, len(stages), len(taken)), placement, stage))


@lru_cache(maxsize=256)
def _listed(schedule: Schedule, stage: int, stages: int, micro_batches: int) -> Sequence[Action]:
    return tuple(schedule.order(stage, stages, micro_batches))


def _placed(order: Sequence[Action], placement: Placement, stage: int) -> Iterator[Action]:
    """The stage's own passes of its pipeline's order, with the step's numbers."""
    runs, numbers = placement.runs_of(stage), placement.pipelines[stage].micro_batches
    own = set(placement.micro_batches_of(stage))
    for index, x in enumerate(order):
        if numbers[x.micro_batch] in own:
            paired = x.paired and numbers[order[index + 1].micro_batch] in own
            yield Action(x.kind, numbers[x.micro_batch], paired, runs[x.run])


def _with_recomputation(order: Iterable[Action]) -> Iterator[Action]:
    """A recomputation needs no gradient, so it comes before the wait for one."""
    for action in order:
        if action.kind is Kind.BACKWARD:
            yield Action(Kind.RECOMPUTE, action.micro_batch, False, action.run)
        yield action


def _whole_step(passes: Iterable[Action], placement: Placement, stage: int) -> Sequence[Action]:
    return (*placement.with_transfers(passes), *placement.ending(stage))
