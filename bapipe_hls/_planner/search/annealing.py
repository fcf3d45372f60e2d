"""Proposes cuts for a V, by simulated annealing on a formula for its step.

The cuts that suit a V lie far apart: between them, every cut parts a residual block or leaves a
stage waiting. So moving a cut or two by a little does not lead from one to the next.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bapipe_hls._planner.partition import Cuts

_MOST_WALKS, _STEPS_FOR_A_CUT = 24, 400
_MOST_WORK = 1_000_000  # the steps of all walks, times the cuts that each must look at
_HOTTEST, _COLDEST = 0.02, 0.001  # shares of a step by which a move may lose, first and last
_FARTHEST = 8  # cut points, in one move
_LONGEST_RUN = 0.7  # of a step; a longer run holds the others up while the V fills and drains
_POWER = 24  # of the stages' times: a sum of those evens out more than the longest


class Outline(NamedTuple):
    """A V, as far as the formula knows it."""

    seconds: Sequence[Sequence[Sequence[float]]]  # of all passes, by run, first and end cut point
    micro_batches: int  # of one copy of the pipeline
    ahead: int  # forward passes that an early run can make before its stage's late run must start
    forward_share: float  # of those seconds

    def step_seconds(self, cuts: Sequence[int]) -> float:
        """A stage waits for its first input. It waits again if its early run has gone as far ahead
        as it can, and the first micro-batch has not come back."""
        runs = [own[a][b] for own, a, b in zip(self.seconds, cuts, cuts[1:], strict=False)]
        before, inside, total = 0.0, sum(runs), 0.0
        for early, late in zip(runs[: len(runs) // 2], reversed(runs), strict=False):
            inside -= early + late
            waits = self.forward_share * (before + max(inside - (self.ahead - 1) * early, 0))
            busy = max(early + late, early / _LONGEST_RUN, late / _LONGEST_RUN)
            total += (waits + self.micro_batches * busy) ** _POWER
            before += early
        return float(total ** (1 / _POWER))


def annealed(outline: Outline, start: Cuts) -> Iterator[Cuts]:
    """The best cuts of each of some seeded walks."""
    draw, steps = random.Random(0), _STEPS_FOR_A_CUT * (len(start) - 2)
    for _ in range(min(max(_MOST_WORK // (steps * len(start)), 1), _MOST_WALKS)):
        least, best = seconds, cuts = outline.step_seconds(start), start
        for step in range(steps):
            moved = list(cuts)
            for _ in range(draw.randint(1, 2)):
                moved[draw.randrange(1, len(cuts) - 1)] += draw.randint(-_FARTHEST, _FARTHEST)
            if moved != sorted(set(moved)):
                continue
            heat = _HOTTEST * (_COLDEST / _HOTTEST) ** (step / steps)
            if (found := outline.step_seconds(moved)) < seconds * (1 + heat * draw.expovariate(1)):
                seconds, cuts = found, tuple(moved)
                least, best = min((least, best), (seconds, cuts))
        if math.isfinite(least):
            yield best
