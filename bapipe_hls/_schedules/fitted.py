"""Fits the order of a zero-bubble schedule to the times of its runs of layers.

This is list scheduling by the critical path. A free stage takes the most urgent pass whose input
has come, and for which it has room. A pass is as urgent as the longest chain of work that must wait
for it. In a straight pipeline, a weight gradient only fills a gap.

Small changes in the urgencies give orders that differ by a few percent. So each attempt after the
first adds seeded noise, and guesses how long the host's sums will wait for one another.
"""

import heapq
import random
from collections.abc import Callable, Sequence

from bapipe_hls._schedules.actions import Action, Kind
from bapipe_hls._schedules.simulator import Route, StageTimes

_KINDS = (Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHTS)
_F, _B, _W = range(3)
_USUAL_ADDING, _MOST_ADDING = 4, 12  # times a stage's own share of it
_NOISE = 1.5  # times a micro-batch's passes in one run

_Urgencies = list[list[list[float]]]


def _delay_of(route: Route) -> float:
    """How long after its pass a message arrives, if no other message is in its way."""
    return sum(hop.latency + hop.seconds * (not hop.streams) for hop in route)


class _Work:
    """The passes of a step. Tables go by the run, the kind of pass and the micro-batch."""

    def __init__(
        self, times: Sequence[StageTimes], count: int, path: Sequence[int], room: Sequence[int]
    ) -> None:
        self.count, self.path, self.room = count, path, room
        self.times = times
        self.seconds = [(x.forward, x.backward, x.weights) for x in times]
        # From the end of a pass until the next run has its result.
        onward = (x.activations_from.get(i, ()) for x, i in zip(times[1:], path, strict=False))
        back = (x.gradients_from.get(i, ()) for x, i in zip(times, path[1:], strict=False))
        self.delays = [*map(_delay_of, onward), 0.0], [0.0, *map(_delay_of, back)]

    def urgencies(self, adding: float) -> _Urgencies:
        """The next micro-batch waits for the same pass, and a forward pass also waits for the
        weight gradient that makes room for it. The sums of shared gradients wait for the last
        one, and take `adding` times as long as their own stage's."""
        found = [[[0.0] * (self.count + room + 1) for _ in _KINDS] for room in self.room]
        for own, x in zip(found, self.times, strict=True):
            own[_W][self.count] = (
                x.store_shared + _delay_of(x.download + x.upload) + adding * x.adding
            )
        runs = list(zip(found, self.seconds, self.room, *self.delays, strict=True))
        for m in reversed(range(self.count)):
            after = 0.0  # the urgency of the pass that takes this one's message
            for (forward, backward, weights), seconds, room, _, delay in runs:
                weights[m] = seconds[_W] + max(weights[m + 1], forward[m + room])
                after = backward[m] = seconds[_B] + max(backward[m + 1], weights[m], delay + after)
            for (forward, _, _), seconds, _, delay, _ in reversed(runs):
                after = forward[m] = seconds[_F] + max(forward[m + 1], delay + after)
        if len(set(self.path)) == len(self.path):
            for own in found:
                own[_W] = [0.0] * self.count
        return found

    def orders(self, attempt: int) -> list[list[Action]]:
        path, draw = self.path, random.Random(attempt)
        urgency = self.urgencies(draw.uniform(1, _MOST_ADDING) if attempt else _USUAL_ADDING)
        most = _NOISE * bool(attempt) * sum(map(sum, self.seconds)) / len(path)
        noise = [[most * draw.random() for _ in _KINDS] for _ in path]
        runs = [[run for run, at in enumerate(path) if at == i] for i in range(max(path) + 1)]
        orders, free = [list[Action]() for _ in runs], [0.0] * len(runs)
        done, ready = ([[0] * len(_KINDS) for _ in path] for _ in range(2))
        ready[0][_F] = self.count
        # When; whether a run's stage looks for work, or else a pass is ready; the run; the kind.
        events = [(0.0, True, 0, _F)]
        while events:
            now, looks, run, kind = heapq.heappop(events)
            ready[run][kind] += not looks
            if not looks or now < free[stage := path[run]]:
                continue
            possible = [
                (urgency[i][x][taken] + noise[i][x], i, x)
                for i in runs[stage]
                for x, taken in enumerate(done[i])
                if taken < ready[i][x] and (x != _F or taken - done[i][_W] < self.room[i])
            ]
            if not possible:
                continue
            _, run, kind = max(possible)
            orders[stage].append(Action(_KINDS[kind], done[run][kind], run=runs[stage].index(run)))
            done[run][kind] += 1
            end = free[stage] = now + self.seconds[run][kind]
            heapq.heappush(events, (end, True, run, kind))
            ready[run][_W] += kind == _B
            if (taker := run + (kind == _F) - (kind == _B)) == len(path):
                ready[run][_B] += 1
            elif taker not in (run, -1):
                arrival = end + self.delays[kind][run]
                heapq.heappush(events, (arrival, False, taker, kind))
                heapq.heappush(events, (arrival, True, taker, kind))
        return orders


def fitted_orders(
    path_of: Callable[[int], Sequence[int]],
    holds: Callable[[int, int, int], int],
    times: Sequence[StageTimes],
    micro_batches: int,
    attempt: int,
) -> list[list[Action]]:
    """Each stage's passes. `path_of` and `holds` are the schedule's, and `times` has each run's."""
    stages = len(times) // len(path_of(1))
    path = path_of(stages)
    room = [holds(stage, stages, run // stages) for run, stage in enumerate(path)]
    return _Work(times, micro_batches, path, room).orders(attempt)
