"""Finds the cuts for one configuration: a cost model, some workers, a placement and a schedule.

Every time here is simulated or guessed from the cost model's quick estimates.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations, pairwise, product
from typing import NamedTuple

import numpy as np

from bapipe_hls._cluster.cluster import Worker
from bapipe_hls._fpga.messages import Streams
from bapipe_hls._planner.cost_model import MemoryDemand, Vector
from bapipe_hls._planner.execution import ExecutionPlan, Stage, StageCost, summed, with_routes
from bapipe_hls._planner.partition import Cuts
from bapipe_hls._planner.routes import stream_edges
from bapipe_hls._planner.search.annealing import Outline, annealed
from bapipe_hls._planner.search.partitioner import Effort, Pairing, Partitioner, Shares
from bapipe_hls._schedules.placement import Placement
from bapipe_hls._schedules.registry import DATA_PARALLEL, schedule_named
from bapipe_hls._schedules.simulator import StageTimes

_QUICKER_ALONE = 3  # how much quicker one pair of runs is to cost than a table of them
_MOST_TRIED = 600  # where there are no more ways to cut and to share than this, all are tried
# Multiples of the usual wait, each with a longest run.
_PAIRINGS = ((1, 0.7), (1, 0.8), (1, 0.55), (0.5, 0.62), (1.5, 0.65))
_WORTH_A_MOVE = 0.995  # of a step, where moving a cut means compiling two stages again

Costed = tuple[Stage, Sequence[StageCost]]


class Candidate(NamedTuple):
    """One way to cut a configuration."""

    seconds: float  # of a step
    cuts: Cuts
    stages: Sequence[Stage]
    run_times: Sequence[Mapping[int, StageTimes]]


class Configuration:
    """Everything but the cuts. `name` is the schedule, as `--schedule` would give it.

    Each of `rough_seconds`, `refined_seconds`, `first_candidate` and `polished` takes more work
    than the one before, and is nearer to the truth.
    """

    def __init__(self, partitioner: Partitioner, name: str) -> None:
        self.partitioner, self.name, self.schedule = partitioner, name, schedule_named(name)
        self.cost_model, self.workers = partitioner.cost_model, partitioner.workers
        self.groups, self.path = partitioner.groups, partitioner.path
        self.least_seconds = 0.0  # no step of it can be shorter
        self._micro_batches = self.cost_model.micro_batches
        self._tried: dict[tuple[Cuts, Shares | None], Candidate | None] = {}
        self._demands: dict[Shares, list[list[MemoryDemand]]] = {}
        self._first: list[Candidate | None] = []
        self._stages: dict[object, Costed | None] = {}

    @property
    def has_pairs(self) -> bool:
        """Whether each stage holds two runs."""
        return len(self.path) > len(self.groups)

    @property
    def is_large_v(self) -> bool:
        """Whether it is a V with a fitted order, of a model that is slow to build."""
        return self.has_pairs and bool(self.schedule.adapted) and self.cost_model.is_slow_to_build

    def demands_under(self, shares: Shares) -> list[list[MemoryDemand]]:
        """What each run of each stage asks of its worker's memory."""
        if shares not in self._demands:
            schedule, placement = self.schedule, self.partitioner.placement(shares)
            edges = stream_edges(self.partitioner.cluster, placement, self.workers)

            def streams(stage: int, run: int) -> Streams:
                sides = (placement.peers(stage, run, step) for step in (-1, 1))
                return Streams(*(any((x, stage) in edges for x in peers) for peers in sides))

            options = schedule.recomputes, schedule.splits_backward
            self._demands[shares] = [
                [
                    MemoryDemand(held, *options, streams(stage, run), sharers, share)
                    for run, held in schedule.slots(placement, stage).items()
                ]
                for stage, sharers in enumerate(self.partitioner.bank_sharers)
                for share in [len(placement.micro_batches_of(stage)) % self._micro_batches]
            ]
        return self._demands[shares]

    @cached_property
    def demands(self) -> list[MemoryDemand]:
        """For each run, the most that it asks of any of its replicas."""
        asked = self.demands_under(self.partitioner.usual_shares)
        numbers = self.partitioner.stage_numbers
        return [
            max(asked[stage][self.path[:run].count(group)] for stage in numbers[group])
            for run, group in enumerate(self.path)
        ]

    @cached_property
    def weakest(self) -> list[Worker]:
        """For each run, the smallest of its workers."""
        return [min(self.groups[group], key=lambda x: x.power) for group in self.path]

    def build(self, stages: Sequence[Stage]) -> ExecutionPlan:
        return self.cost_model.build(self.partitioner.cluster, self.schedule.name, stages)

    def forget(self) -> None:
        """Drops what was found with memory estimates that have since changed."""
        self._tried.clear()
        self._stages.clear()
        self._first.clear()
        self.partitioner.forget()

    def rough_seconds(self) -> float:
        """A guess at a step, if the model could be cut anywhere."""
        return self._guess(self.partitioner.ideal_seconds)

    def refined_seconds(self, effort: Effort) -> float | None:
        """A guess at a step, cut as if memory were endless; or None if it cannot fit."""
        if not self.cost_model.may_hold(self.weakest, self.demands):
            return None
        found = self.partitioner.balanced(None, effort)
        if found is None:
            return None
        self.least_seconds = self._micro_batches * found.largest
        passes, links = self.partitioner.seconds_at(found.cuts)
        links *= 2 * (not self.schedule.streams)  # there and back
        cycle = self._cycle_seconds(passes, links)
        if not self.has_pairs:
            return self._guess(max(found.largest, cycle)) + float(links.sum())
        ideal = self.partitioner.ideal_seconds
        if len({worker.kind for worker in self.workers}) == 1:
            self.least_seconds = max(self.least_seconds, self._micro_batches * ideal)
        busiest = max(ideal, found.largest) / 2 + found.largest
        return self._guess(max(busiest, cycle)) + float(links.sum())

    def _cycle_seconds(self, passes: Vector, links: Vector) -> float:
        """About the time between micro-batches, as far as the number in flight limits it.

        A micro-batch must go from one run to a later one and back, before the first may take on
        more than the difference of their leads.
        """
        if len(self.workers) > len(self.groups):
            return 0.0
        count, splits = len(self.groups), self.schedule.splits_backward
        leads = np.array(
            [
                self.schedule.lead(group, count, self._micro_batches, self.path[:run].count(group))
                for run, group in enumerate(self.path)
            ]
        )
        # Of three about equal passes, the weights' may be out of the way, or a fourth recomputes.
        passes *= 2 / 3 if splits else 4 / 3 if self.schedule.recomputes == "always" else 1
        reached = np.cumsum(passes + links)
        trips = reached[None, :] - (reached - passes)[:, None]
        return float(np.triu(trips / np.maximum(leads[:, None] - leads + 1, 1)).max())

    def _guess(self, bottleneck_seconds: float) -> float:
        """It only orders the configurations. Smaller passes shorten the bubble."""
        ideal, whole = self.partitioner.ideal_seconds, min(self.partitioner.whole_model_seconds)
        bubble = max(whole - ideal * max(map(len, self.groups)), 0.0) * (len(self.groups) > 1)
        bubble /= (3 if self.schedule.splits_backward else 1) * self.schedule.runs_in_a_stage
        return self._micro_batches * bottleneck_seconds + bubble

    def first_candidate(self, effort: Effort) -> Candidate | None:
        """The most even cuts that fit in memory, simulated."""
        if not self._first:
            self._first.append(self._most_even(effort))
        return self._first[0]

    def _most_even(self, effort: Effort) -> Candidate | None:
        partitioner = self.partitioner
        free = partitioner.balanced(None, effort)
        if free and len(self.workers) == len(self.path) and not self.has_pairs:
            found = self._stages_at(free.cuts, partitioner.usual_shares)
            if found and max(x[0].times.busy for _, x in found) <= free.largest * (1 + 1e-9):
                return self.candidate_at(free.cuts, effort)  # memory has cost it nothing
        if not (within := partitioner.balanced(self.demands, effort)):
            return None
        if not self.has_pairs:
            return self.candidate_at(within.cuts, effort)
        # Even runs keep the order flowing, and even stages are the best that it can do.
        even = self.candidate_at(within.cuts, effort)
        start = within.cuts if even else partitioner.packed(self.demands) or within.cuts
        paired = partitioner.paired(start, self.demands, Pairing(self._waiting), effort)
        tried = filter(None, (even, self.candidate_at(paired, effort)))
        return min(tried, key=lambda x: x.seconds, default=None) or self._any(effort)

    @property
    def _waiting(self) -> float:
        """For each micro-batch, about the share of the earlier layers' time that a stage waits."""
        return (1 / 3 if self.schedule.splits_backward else 1) / self._micro_batches

    def _any(self, effort: Effort) -> Candidate | None:
        """The first that fits, where there are few enough to try them all."""
        tried = (
            self.candidate_at(cuts, effort, shares=x) for cuts, x in self._every() or () if effort
        )
        return next(filter(None, tried), None)

    def _every(self) -> Iterator[tuple[Cuts, Shares | None]] | None:
        """All the ways to cut and to share, or None if there are too many to cut."""
        last, count = len(self.cost_model.cut_points) - 1, self._micro_batches
        ways = math.comb(last - 1, len(self.path) - 1)
        if ways > _MOST_TRIED:
            return None
        free = self.groups[:1] if self.partitioner.shares_alike else self.groups
        ways *= math.prod(math.comb(count - 1, len(group) - 1) for group in free)
        shares: Sequence[Shares | None] = [None]
        if ways <= _MOST_TRIED and len(self.workers) > len(self.groups):
            each = product(*(compositions(count, len(group)) for group in free))
            shares = [own * (len(self.groups) // len(free)) for own in each]
        inner = combinations(range(1, last), len(self.path) - 1)
        return product(((0, *cuts, last) for cuts in inner), shares)

    def polished(self, best: Candidate, to_beat: float, effort: Effort) -> Candidate:
        """Simulates other cuts, since the most even ones are not always the fastest.

        It tries them all where there are few. Otherwise it moves one cut at a time.
        """
        every, start = self._every(), None
        if not every and effort:
            best = (self._paired_again if self.has_pairs else self._staggered)(best, effort)
        while best is not start and effort:
            start = best
            for cuts, shares in every or product(_neighbours(start.cuts), [None]):
                limit = min(best.seconds, to_beat)
                found = self.candidate_at(cuts, effort, limit, shares) if effort else None
                if found and found.seconds < best.seconds:
                    best = found
            start = best if every else start
        return best

    def near(self, cuts: Cuts, effort: Effort) -> Candidate | None:
        """The fastest that has these cuts, or all but one of them; or else the nearest pairs."""
        best = self.candidate_at(cuts, effort)
        for moved in _neighbours(cuts):
            limit = best.seconds * _WORTH_A_MOVE if best else math.inf
            found = self.candidate_at(moved, effort, limit) if effort else None
            best = found if found and found.seconds < limit else best
        if best or not self.has_pairs:
            return best
        aim = Pairing(self._waiting)
        return self.candidate_at(self.partitioner.paired(cuts, self.demands, aim, effort), effort)

    def _paired_again(self, best: Candidate, effort: Effort) -> Candidate:
        """Only a simulation shows how uneven the runs had best be, and how late the stages."""
        for lateness, longest_run in _PAIRINGS:
            aim = Pairing(lateness * self._waiting, longest_run)
            cuts = self.partitioner.paired(best.cuts, self.demands, aim, Effort(0))
            if (found := self.candidate_at(cuts, effort)) and found.seconds < best.seconds:
                best = found
        return best

    def annealed(self, best: Candidate, effort: Effort) -> Candidate:
        """The fastest of that candidate, and of some whose cuts may be far from its own."""
        tables = map(self.cost_model.seconds, self.weakest, self.demands)
        times, count = summed(best.run_times), max(self.partitioner.usual_shares[0])
        share = sum(x.forward for x in times) / sum(x.busy for x in times)
        outline = Outline([x.tolist() for x in tables], count, self.demands[0].in_flight, share)
        tried = (self.candidate_at(cuts, effort) for cuts in annealed(outline, best.cuts))
        return min((best, *filter(None, tried)), key=lambda x: x.seconds)

    def _staggered(self, even: Candidate, effort: Effort) -> Candidate:
        """Tries less work in the later stages, which start later and mostly end sooner."""
        times = summed(even.run_times)
        forward, busy = sum(x.forward for x in times), sum(x.busy for x in times)
        waiting = forward / busy if self.schedule.splits_backward and busy else 1.0
        cuts = self.partitioner.staggered(self.demands, waiting / self._micro_batches)
        found = self.candidate_at(cuts, effort) if cuts else None
        return found if found and found.seconds < even.seconds else even

    def with_shares(self, stages: Sequence[Stage], shares: Shares) -> list[Stage]:
        """A stage that has no other replica gets no share, except under `dp`."""
        is_replica = self.name == DATA_PARALLEL
        flat = (x * (len(own) > 1 or is_replica) for own in shares for x in own)
        return [replace(stage, share=share) for stage, share in zip(stages, flat, strict=True)]

    def ends_at(self, cuts: Cuts) -> list[list[tuple[int, int]]]:
        """For each stage, the first and the end cut point of each of its runs."""
        by_group: list[list[tuple[int, int]]] = [[] for _ in self.groups]
        for group, ends in zip(self.path, pairwise(cuts), strict=True):
            by_group[group].append(ends)
        return [ends for ends, group in zip(by_group, self.groups, strict=True) for _ in group]

    def _stages_at(self, cuts: Cuts, shares: Shares) -> list[Costed] | None:
        found = []
        for index, (demands, ends) in enumerate(
            zip(self.demands_under(shares), self.ends_at(cuts), strict=True)
        ):
            if (key := (index, *demands, *ends)) not in self._stages:
                self._stages[key] = self.cost_model.stage(self.workers[index], demands, ends)
            if not (costed := self._stages[key]):
                return None
            found.append(costed)
        return found

    def _shared_out(self, cuts: Cuts) -> Shares:
        """The shares that suit the replicas' times at these cuts, if those fit in memory."""
        usual = self.partitioner.usual_shares
        is_mixed = any(x.kind != group[0].kind for group in self.groups for x in group)
        if not (is_mixed and (found := self._stages_at(cuts, usual))):
            return usual
        own = self.partitioner.shares_for([sum(x.times.busy for x in costs) for _, costs in found])
        return own if self._stages_at(cuts, own) else usual

    def candidate_at(
        self, cuts: Cuts, effort: Effort, to_beat: float = math.inf, shares: Shares | None = None
    ) -> Candidate | None:
        """None if the cuts do not fit, or if a bound shows that they cannot beat that time."""
        if (key := (cuts, shares)) in self._tried:
            return self._tried[key]
        known = len(self._stages)
        shares, cluster = shares or self._shared_out(cuts), self.partitioner.cluster
        found = self._stages_at(cuts, shares)
        pairs = (len(self._stages) - known) * self.has_pairs
        effort.left -= len(self.workers) + pairs * self.cost_model.pairing_effort / _QUICKER_ALONE
        if not found:
            return self._tried.setdefault(key, None)
        placement = self.partitioner.placement(shares)
        if least_step_seconds(placement, [[x.times for x in own] for _, own in found]) >= to_beat:
            return None
        stages = self.with_shares([stage for stage, _ in found], shares)
        costs = self.cost_model.with_sums(
            cluster, self.schedule, placement, stages, [own for _, own in found]
        )
        times = with_routes(cluster, placement, stages, costs)
        recomputes = [stage.recomputes for stage in stages]
        seconds, events = self.schedule.step(placement, recomputes, times, hurries=True)
        effort.left -= events / 2
        self._tried[key] = Candidate(seconds, cuts, stages, times)
        return self._tried[key]


def compositions(total: int, parts: int) -> list[tuple[int, ...]]:
    """Every way to write `total` as a sum of that many positive numbers, in order."""
    inner = combinations(range(1, total), parts - 1)
    return [tuple(b - a for a, b in pairwise((0, *ends, total))) for ends in inner]


def least_step_seconds(placement: Placement, times: Sequence[Sequence[StageTimes]]) -> float:
    """A lower bound on a simulated step, under any schedule. `times` has each stage's runs'.

    A stage starts only after a forward pass through the runs before it, and its last backward pass
    must still travel back through them.
    """
    before = after = least = 0.0
    for run, replicas in enumerate(placement.runs):
        quickest = []
        for stage, taken in replicas:
            own, position = times[stage], placement.runs_of(stage).index(run)
            quickest.append(own[position])
            if position == 0:
                passes = len(taken) * sum(x.forward + x.backward for x in own)
                busy = len(taken) * sum(x.busy for x in own)
                least = max(least, before + busy, before + passes + after)
        before += min(x.forward for x in quickest)
        after += min(x.backward for x in quickest)
    return max(least, before + after) + max(sum(x.update for x in own) for own in times)


def _neighbours(cuts: Cuts) -> Iterator[Cuts]:
    """The cuts with one of them moved by one or two cut points."""
    for index in range(1, len(cuts) - 1):
        for moved in (cuts[index] - 1, cuts[index] + 1, cuts[index] - 2, cuts[index] + 2):
            if cuts[index - 1] < moved < cuts[index + 1]:
                yield (*cuts[:index], moved, *cuts[index + 1 :])
