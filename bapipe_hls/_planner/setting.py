"""One choice of workload, sites and schedule, and the search for its cuts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, groupby, pairwise, starmap
from typing import NamedTuple

import numpy as np

from bapipe_hls._cluster.cluster import Cluster, Site
from bapipe_hls._fpga.passes.messages import Streams
from bapipe_hls._planner.arrangement import Stage, Work, placement_of, with_routes
from bapipe_hls._planner.gpu.footprint import running
from bapipe_hls._planner.partition import partition
from bapipe_hls._planner.routes import route, slowest
from bapipe_hls._planner.workload import Holding, Table, Workload
from bapipe_hls._schedules.registry import SCHEDULES
from bapipe_hls._schedules.simulator import StageTimes, timeline

Cuts = tuple[int, ...]  # places, from the first to the last
_MOST_TRIED = 600  # where there are no more ways to cut than this, all are tried
_CELLS_PER_PASS = 1000  # dynamic programming does about this many in the time of a simulated pass


@dataclass
class Effort:
    """Work is counted in simulated passes, not timed, so that a plan is the same everywhere."""

    left: float

    def __bool__(self) -> bool:
        return self.left > 0


class Candidate(NamedTuple):
    seconds: float  # of a step, simulated from the workload's estimates
    cuts: Cuts
    stages: Sequence[Stage]
    times: Sequence[StageTimes]


@dataclass(eq=False)
class Chain:
    """A workload on some sites, with what all schedules share."""

    workload: Workload
    cluster: Cluster
    sites: Sequence[Site]
    cut: dict[tuple[Holding | None, ...], tuple[float, Cuts] | None] = field(default_factory=dict)

    @cached_property
    def totals(self) -> list[float]:
        by_kind = {site.kind: site for site in self.sites}
        seconds = {kind: self.workload.layer_seconds(x).sum() for kind, x in by_kind.items()}
        return [max(float(seconds[site.kind]), 1e-30) for site in self.sites]

    @cached_property
    def streams(self) -> list[bool]:
        """For each site but the last, whether a stream link joins it to the next."""
        return list(starmap(self.cluster.streams, pairwise(self.sites)))

    @cached_property
    def bank_sharers(self) -> list[int]:
        boards = (list(own) for _, own in groupby(self.sites, key=lambda site: site.position))
        return [sum(map(site.shares_bank, own)) for own in boards for site in own]

    @property
    def ideal(self) -> float:
        """The time of a stage if the model could be cut anywhere, and links were free."""
        return 1 / rate if (rate := sum(1 / total for total in self.totals)) else math.inf

    def balanced(
        self, holdings: Sequence[Holding | None], effort: Effort
    ) -> tuple[float, Cuts] | None:
        """The cuts whose slowest stage or link is fastest, with that time."""
        if (key := tuple(holdings)) not in self.cut:
            effort.left -= len(self.sites) * len(self.workload.places) ** 2 / _CELLS_PER_PASS
            self.cut[key] = partition([self._table(i, x) for i, x in enumerate(holdings)])
        return self.cut[key]

    def staggered(self, holdings: Sequence[Holding], waiting: float) -> Cuts | None:
        """The same, if a stage also waits that share of the time of the layers before it."""
        seconds = self.workload.layer_seconds(max(self.sites, key=lambda site: site.power))
        lead = running(seconds)[:, None] * waiting
        found = partition([self._table(i, x) + lead for i, x in enumerate(holdings)])
        return found and found[1]

    def _table(self, index: int, holding: Holding | None) -> Table:
        seconds = self.workload.seconds(self.sites[index], holding)
        if index == 0:
            return seconds
        per_byte = slowest(route(self.cluster, self.sites[index - 1], self.sites[index], 1.0))
        crossing = np.maximum(self.workload.activation_bytes, self.workload.gradient_bytes)
        return np.maximum(seconds, (crossing * per_byte)[:, None])


class Setting:
    def __init__(self, chain: Chain, schedule: str) -> None:
        self.chain, self.schedule = chain, schedule
        self.workload, self.sites = chain.workload, chain.sites
        self._traits, self._count = SCHEDULES[schedule], chain.workload.micro_batches
        self._tried: dict[Cuts, Candidate | None] = {}
        self.bound = 0.0  # no step can be shorter

    @cached_property
    def holdings(self) -> list[Holding]:
        traits, stages = self._traits, len(self.sites)
        counts = (traits.in_flight(i, stages, self._count) for i in range(stages))
        links = (not traits.replicates and x for x in self.chain.streams)
        streams = starmap(Streams, pairwise([False, *links, False]))
        return [
            Holding(count, traits.recomputes, traits.splits_backward, ends, sharers)
            for count, ends, sharers in zip(counts, streams, self.chain.bank_sharers, strict=True)
        ]

    def _estimate(self, bottleneck: float) -> float:
        """A guess at a step, for the order in which settings are tried."""
        fill = 0.0 if self._traits.replicates else min(self.chain.totals) - self.chain.ideal
        return self._count * bottleneck + fill / (3 if self._traits.splits_backward else 1)

    def rough(self) -> float:
        return self._estimate(self.chain.ideal)

    def refined(self, effort: Effort) -> float | None:
        """As if memory were endless."""
        if not self.workload.may_hold(self.sites, self.holdings):
            return None
        if self._traits.replicates:
            return self.rough()
        found = self.chain.balanced([None] * len(self.sites), effort)
        if found is None:
            return None
        self.bound = self._count * found[0]
        return self._estimate(found[0])

    def forget(self) -> None:
        """After the workload's estimates have changed."""
        self._tried.clear()
        self.chain.cut = {key: found for key, found in self.chain.cut.items() if not any(key)}

    def first_candidate(self, effort: Effort) -> Candidate | None:
        if self._traits.replicates:
            return self._replicas(effort)
        free = self.chain.balanced([None] * len(self.sites), effort)
        found = self._staged(free[1]) if free else None
        if free and found and max(work.times.busy for _, work in found) <= free[0] * (1 + 1e-9):
            return self._simulated(free[1], effort)  # memory has cost it nothing
        held = self.chain.balanced(self.holdings, effort)
        return self._simulated(held[1], effort) if held else None

    def polished(self, best: Candidate, to_beat: float, effort: Effort) -> Candidate:
        """The most even cuts are not always the fastest, so others are simulated: all of them where
        there are few, or else one cut moved at a time."""
        last, inner = len(self.workload.places) - 1, len(self.sites) - 1
        if self._traits.replicates:
            return best
        tries_all, start = math.comb(last - 1, inner) <= _MOST_TRIED, None
        if not tries_all and effort:
            best = self._staggered(best, effort)
        while best is not start and effort:
            start = best
            every = ((0, *cuts, last) for cuts in combinations(range(1, last), inner))
            for cuts in every if tries_all else _neighbours(start.cuts):
                found = (
                    self._simulated(cuts, effort, min(best.seconds, to_beat)) if effort else None
                )
                if found and found.seconds < best.seconds:
                    best = found
            start = best if tries_all else start
        return best

    def _staggered(self, even: Candidate, effort: Effort) -> Candidate:
        """A later stage starts later, and ends sooner unless it has held work back."""
        forward, busy = sum(x.forward for x in even.times), sum(x.busy for x in even.times)
        waiting = forward / busy if self._traits.splits_backward and busy else 1.0
        cuts = self.chain.staggered(self.holdings, waiting / self._count)
        found = self._simulated(cuts, effort) if cuts else None
        return found if found and found.seconds < even.seconds else even

    def _staged(self, cuts: Cuts) -> list[tuple[Stage, Work]] | None:
        parts = zip(self.sites, self.holdings, pairwise(cuts), strict=True)
        found = [self.workload.stage(site, holding, *ends) for site, holding, ends in parts]
        return list(filter(None, found)) if all(found) else None

    def _simulated(self, cuts: Cuts, effort: Effort, to_beat: float = math.inf) -> Candidate | None:
        if cuts not in self._tried:
            effort.left -= len(self.sites)
            found = self._staged(cuts)
            if found and _least_step([work.times for _, work in found], self._count) >= to_beat:
                return None
            self._tried[cuts] = self._run(cuts, found, effort) if found else None
        return self._tried[cuts]

    def _run(self, cuts: Cuts, found: Sequence[tuple[Stage, Work]], effort: Effort) -> Candidate:
        stages = [stage for stage, _ in found]
        placement = placement_of(stages, self._count)
        times = with_routes(self.chain.cluster, placement, stages, [work for _, work in found])
        lists = self._traits.action_lists(placement, [x.recomputes for x in stages], times)
        events = timeline(lists, times, self._traits.streams)
        effort.left -= len(events) / 2
        return Candidate(max(event.end for event in events), cuts, stages, times)

    def _replicas(self, effort: Effort) -> Candidate | None:
        last = len(self.workload.places) - 1
        each = zip(self.sites, self.holdings, strict=True)
        found = list(filter(None, (self.workload.stage(*x, 0, last) for x in each)))
        if len(found) < len(self.sites):
            return None
        shares = deal([work.times.busy for _, work in found], self._count)
        stages = [replace(stage, share=n) for (stage, _), n in zip(found, shares, strict=True)]
        by_kind = {x.site.kind: (x.site, work) for x, work in found}
        works = {
            kind: self.workload.all_reduce(self.chain.cluster, stages, *own)
            for kind, own in by_kind.items()
        }
        return self._run((0, last), [(x, works[x.site.kind]) for x in stages], effort)


def deal(seconds: Sequence[float], micro_batches: int) -> list[int]:
    """Each replica gets one; each further one goes to the replica that would finish it first."""
    shares, each = np.ones(len(seconds), int), np.array(seconds)
    for _ in range(micro_batches - len(seconds)):
        shares[((shares + 1) * each).argmin()] += 1
    return list(map(int, shares))


def _least_step(times: Sequence[StageTimes], micro_batches: int) -> float:
    """A stage starts after a forward pass through those before it, and then does its own work."""
    before = after = least = 0.0
    for own in times:
        passes = micro_batches * (own.forward + own.backward)
        least = max(least, before + micro_batches * own.busy, before + passes + after)
        before, after = before + own.forward, after + own.backward
    return least + max(own.update for own in times)


def _neighbours(cuts: Cuts) -> Iterator[Cuts]:
    for index in range(1, len(cuts) - 1):
        for place in (cuts[index] - 1, cuts[index] + 1, cuts[index] - 2, cuts[index] + 2):
            if cuts[index - 1] < place < cuts[index + 1]:
                yield (*cuts[:index], place, *cuts[index + 1 :])
