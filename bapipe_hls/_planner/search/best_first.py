"""Finds the fastest of many configurations, and looks closely only at those that could still win.

The configurations wait in one queue, in the order of their estimated step times. The one at its
head is taken a level further: from a rough guess, to a cut as if memory were endless, to a cut
within memory that is simulated, to a plan that is built and so has exact costs. Once a plan has
been built, the others go on only while there is effort left and no bound rules them out. On a small
problem there is always effort left, so the search is exact.
"""

import heapq
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from bapipe_hls._planner.execution import ExecutionPlan, summed
from bapipe_hls._planner.search.cuts import Candidate, Configuration
from bapipe_hls._planner.search.partitioner import Effort


class Budget(NamedTuple):
    """The effort that a search gets."""

    effort: float  # for any configuration that no bound rules out
    overdraft: float  # for those that look faster than its best plan
    insists: bool = True  # until it has a candidate, it goes on whatever that takes


THOROUGH, QUICK = Budget(30_000, 750_000), Budget(2_000, 50_000)
# To beat a plan that is at hand. On FPGAs each step of a search costs more, and none is exact.
FURTHER, FURTHER_ON_FPGAS = Budget(30_000, 60_000, False), Budget(1_000, 250_000, False)
RIVAL, FURTHER_RIVAL = Budget(2_000, 8_000), Budget(500, 4_000, False)  # for a runner-up
GLANCE = Budget(0, 8_000)  # to compare one form of a model with another
TIE = Budget(0, 8_000, False)  # for a plan that is about as fast as one at hand
_MOST_SLOW_BUILDS = 4  # in a search that does not insist
_POLISHING_ALONE = 100_000  # the effort for each of those
_WORTH_A_SECOND = 1.03  # how many times as fast a second slow build must look as the first has been
_MOST_MENDINGS, _MENDING = 2, 0.5  # for one candidate; and what each counts for as a build
_SLOWER = 1.03  # a stage that takes so many times its estimate was misjudged
_WORTH_MENDING = 1.025  # times the step that a plan promised before it turned out not to fit
_AFTER_ANNEALING = 0.93  # about the least share of its step that a V's first candidate may keep
_MOST_FINALISTS = 6  # more rarely change the answer, and each must be compiled


class _Level(IntEnum):
    """How far a configuration has got. Of two equally fast ones, the further goes first."""

    SIMULATED = 0
    UNANNEALED = 1  # it was simulated, but other cuts may be much faster
    DOUBTED = 2  # it was simulated, but must be cut again
    REFINED = 3
    ROUGH = 4


def fastest(
    configs: Sequence[Configuration], budget: Budget = THOROUGH, to_beat: float = math.inf
) -> ExecutionPlan | None:
    """The fastest plan that fits, or None if none does in less than `to_beat` seconds."""
    return _Search(configs, budget, to_beat).run()


def most_promising(
    configs: Sequence[Configuration], budget: Budget
) -> tuple[Configuration, Candidate] | None:
    """The fastest candidate by the estimates alone. It might not fit if it were built."""
    return _Search(configs, budget).first()


class _Search:
    def __init__(
        self, configs: Sequence[Configuration], budget: Budget, to_beat: float = math.inf
    ) -> None:
        self._configs, self._budget, self._given = configs, budget, to_beat
        self._effort, self._polishing = Effort(budget.effort), Effort(budget.effort)
        self._builds_left = math.inf if budget.insists else _MOST_SLOW_BUILDS
        self._queue = [(x.rough_seconds(), _Level.ROUGH, i) for i, x in enumerate(configs)]
        self._queue = [entry for entry in self._queue if math.isfinite(entry[0])]
        heapq.heapify(self._queue)
        self._candidates: dict[int, Candidate] = {}
        self._doubted: set[int] = set()
        self._finalists: list[ExecutionPlan] = []

    @property
    def _to_beat(self) -> float:
        return min((finalist.step_seconds for finalist in self._finalists), default=self._given)

    @property
    def _is_overdrawn(self) -> bool:
        may_stop = bool(self._candidates) or not self._budget.insists
        return self._effort.left < -self._budget.overdraft and may_stop

    def run(self) -> ExecutionPlan | None:
        while self._queue:
            seconds, level, index = heapq.heappop(self._queue)
            config, looks_faster = self._configs[index], seconds < self._to_beat
            if config.least_seconds >= self._to_beat:
                continue
            if level is _Level.SIMULATED and index in self._doubted:
                self._cut_again(index, seconds)
            elif level is _Level.SIMULATED:
                self._finish(index)
            elif self._effort or (
                looks_faster and (level <= _Level.DOUBTED or not self._is_overdrawn)
            ):
                self._refine(index, level)
        return min(self._finalists, key=lambda finalist: finalist.step_seconds, default=None)

    def first(self) -> tuple[Configuration, Candidate] | None:
        while self._queue:
            _, level, index = heapq.heappop(self._queue)
            if level is _Level.SIMULATED:
                return self._configs[index], self._candidates[index]
            if level is _Level.UNANNEALED or not self._is_overdrawn:
                self._refine(index, level)
        return None

    def _refine(self, index: int, level: _Level) -> None:
        config = self._configs[index]
        if level is _Level.ROUGH:
            if (seconds := config.refined_seconds(self._effort)) is not None:
                heapq.heappush(self._queue, (seconds, _Level.REFINED, index))
        elif candidate := config.first_candidate(self._effort):
            if config.is_large_v and level is not _Level.UNANNEALED:
                hope = _AFTER_ANNEALING * candidate.seconds
                heapq.heappush(self._queue, (hope, _Level.UNANNEALED, index))
                return
            if config.is_large_v:
                candidate = config.annealed(candidate, Effort(0))
            self._candidates[index] = candidate
            heapq.heappush(self._queue, (candidate.seconds, _Level.SIMULATED, index))

    def _finish(self, index: int) -> None:
        """Polishes a candidate and builds it. If it does not fit, it is cut again more warily."""
        config = self._configs[index]
        if config.cost_model.is_slow_to_build:
            is_close = _WORTH_A_SECOND * self._candidates[index].seconds > self._to_beat
            if self._builds_left <= 0 or len(self._finalists) + is_close > 1:
                self._queue.clear()  # the estimates put what has been built ahead of all the rest
                return
            self._polishing = Effort(_POLISHING_ALONE)
            self._builds_left -= 1
        candidate = config.polished(self._candidates[index], self._to_beat, self._polishing)
        too_many = len(self._finalists) >= _MOST_FINALISTS and not self._polishing
        if candidate.seconds >= self._to_beat * (1 - 1e-9) or too_many:
            return
        execution = self._built(config, candidate)
        if execution.fits:
            if execution.step_seconds < self._given * (1 - 1e-9):
                self._finalists.append(execution)
        else:
            config.cost_model.tighten(execution)
            self._doubt(config)
            self._cut_again(index, candidate.seconds)

    def _built(self, config: Configuration, candidate: Candidate) -> ExecutionPlan:
        """New cuts would have every stage compiled again. So where that is slow, a stage that does
        not fit, or that holds up the rest unexpectedly, is mended by the least change."""
        built = [config.build(candidate.stages)]
        limit, mended = _WORTH_MENDING * candidate.seconds, candidate
        while config.cost_model.is_slow_to_build and len(built) <= _MOST_MENDINGS:
            slow = _unexpectedly_slow(built[-1], mended)
            if built[-1].fits and not (slow and built[-1].step_seconds > limit):
                break
            config.cost_model.tighten(built[-1], slow)
            config.forget()
            self._doubt(config)
            found = config.near(mended.cuts, Effort(_POLISHING_ALONE))
            if not found or found.seconds > _WORTH_MENDING * limit:
                break
            built.append(config.build((mended := found).stages))
            self._builds_left -= _MENDING
        return min((x for x in built if x.fits), key=lambda x: x.step_seconds, default=built[-1])

    def _doubt(self, config: Configuration) -> None:
        """The candidates of its cost model were found with estimates that have since risen."""
        own = (i for i in self._candidates if self._configs[i].cost_model is config.cost_model)
        self._doubted.update(own)

    def _cut_again(self, index: int, seconds: float) -> None:
        """Memory estimates have risen since its candidate was found."""
        self._doubted.remove(index)
        del self._candidates[index]
        self._configs[index].forget()
        heapq.heappush(self._queue, (seconds, _Level.DOUBTED, index))


def _unexpectedly_slow(plan: ExecutionPlan, candidate: Candidate) -> list[int]:
    """The stages that are slower than their estimates, and than the slowest was thought to be."""
    shares = list(map(plan.share_of, range(len(plan.stages))))
    exact, estimated = (
        [x.busy * share for x, share in zip(times, shares, strict=True)]
        for times in (plan.times, summed(candidate.run_times))
    )
    return [
        index
        for index, seconds in enumerate(exact)
        if seconds > max(_SLOWER * estimated[index], *estimated)
    ]
