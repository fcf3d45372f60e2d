"""The best of each other kind of plan, and why it lost."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bapipe_hls._planner.execution import ExecutionPlan, bottleneck_of, placement_of, summed
from bapipe_hls._planner.routes import slowest
from bapipe_hls._planner.search.best_first import (
    FURTHER_RIVAL,
    RIVAL,
    Budget,
    fastest,
    most_promising,
)
from bapipe_hls._planner.search.cuts import Configuration
from bapipe_hls._planner.search.request import Request
from bapipe_hls._schedules.placement import Placement
from bapipe_hls._schedules.simulator import StageTimes
from bapipe_hls._text import milliseconds

ONE_STAGE, REPLICATED = "one stage", "replicated stages"

NEAR_TIE = 1.01  # on FPGAs, a step may be so many times as long if it has fewer micro-batches

_MOST_POLISHED = 512  # micro-batches


class RunnerUp(NamedTuple):
    name: str
    stages: int | None  # these three are None if none fits
    micro_batches: int | None
    step_seconds: float | None
    reason: str


class _Outline(NamedTuple):
    stages: int
    micro_batches: int
    step_seconds: float
    losses: dict[str, float]  # the parts of a step, by the sentence that would blame each
    is_estimate: bool = False


def _kind(schedule: str, stages: int, length: int, replicas_are_forced: bool) -> str:
    """`length` counts a stage and its replicas as one."""
    if 1 < length < stages and not replicas_are_forced:
        return REPLICATED
    return ONE_STAGE if stages == 1 else schedule


def runners_up(
    best: ExecutionPlan,
    whole: ExecutionPlan,
    configs: Sequence[Configuration],
    further: Sequence[Configuration],
    request: Request,
) -> list[RunnerUp]:
    """The best plan under each other schedule, from the fastest.

    `whole` is the best of `configs` and `further`, which keep to whole layers in the file's order.
    `best` is the same plan, or a rewrite that beat it. A kind from `further` is left out if a short
    search finds none.
    """
    kinds: dict[str, list[Configuration]] = {}
    forced = bool(request.replicas)
    for config in [*configs, *further]:
        kind = _kind(config.name, len(config.workers), len(config.groups), forced)
        kinds.setdefault(kind, []).append(config)
    own, results = _kind(whole.schedule_name, len(whole.stages), len(whole.groups), forced), []
    for name, group in kinds.items():
        is_simple = group[0] in configs
        found = (
            _outline(whole)
            if name == own
            else _best_of(group, RIVAL if is_simple else FURTHER_RIVAL)
        )
        if found is None:
            results += [RunnerUp(name, None, None, None, "it does not fit in memory")] * is_simple
        elif name != own or whole is not best:
            name += ", whole layers" * bool(best.splits and not whole.splits and name == own)
            results.append(RunnerUp(name, *found[:3], _reason(found, _outline(best))))
    return sorted(results, key=lambda x: (x.step_seconds is None, x.step_seconds))


def _outline(plan: ExecutionPlan) -> _Outline:
    return _outline_of(plan.placement, plan.run_times, plan.step_seconds)


def _best_of(configs: Sequence[Configuration], budget: Budget) -> _Outline | None:
    """Where plans are slow to build or to simulate, it takes the search's first candidate."""
    is_slow = configs[0].cost_model.is_slow_to_build
    if not is_slow and min(x.cost_model.micro_batches for x in configs) <= _MOST_POLISHED:
        return _outline(plan) if (plan := fastest(configs, budget)) else None
    if (found := most_promising(configs, budget)) is None:
        return None
    config, best = found
    placement = placement_of(best.stages, config.cost_model.micro_batches)
    return _outline_of(placement, best.run_times, best.seconds)._replace(is_estimate=is_slow)


def _outline_of(
    placement: Placement, run_times: Sequence[Mapping[int, StageTimes]], seconds: float
) -> _Outline:
    """Splits a step into what it is spent on."""
    times, total = summed(run_times), placement.micro_batches
    counts = [len(placement.micro_batches_of(index)) for index in range(len(times))]
    own, count = max(zip(times, counts, strict=True), key=lambda x: x[0].in_a_step(x[1]))
    busy = own.in_a_step(count)
    link = max(0.0, total * bottleneck_of(placement, run_times).seconds - busy)
    ways = (x.store_shared + slowest(x.download) + slowest(x.upload) for x in times)
    sums = (x.all_reduce - x.head_start + x.exchange + y for x, y in zip(times, ways, strict=True))
    summing = min(max(sums) + sum(x.adding for x in times), seconds - busy - link)
    losses = {
        "its busiest stage works for {}": busy - count * own.recompute,
        "its busiest stage recomputes for {}": count * own.recompute,
        "a link is its bottleneck, which costs {}": link,
        "its all-reduce costs {}": summing,
        "its busiest stage waits for {}": seconds - busy - link - summing,
    }
    return _Outline(len(times), total, seconds, losses)


def _reason(loser: _Outline, winner: _Outline) -> str:
    """Names the part of the step in which the loser falls furthest behind."""
    if loser.step_seconds < winner.step_seconds * (1 - 1e-6):
        has_more = loser.micro_batches > winner.micro_batches
        if has_more and NEAR_TIE * loser.step_seconds >= winner.step_seconds:
            return "it is hardly faster, and it has more micro-batches"
        if loser.is_estimate:
            return "this is an estimate, and the search built no such plan that fits and is faster"
        return "it is faster, but the search passed it over, so ask for it if the gain matters"
    if loser.step_seconds <= winner.step_seconds * (1 + 1e-6):
        return "it is no faster"
    theirs, ours = loser.losses, winner.losses
    cause = max(theirs, key=lambda name: theirs[name] - ours.get(name, 0.0))
    against = f", against {milliseconds(ours[cause])}" if ours.get(cause) else ""
    return cause.format(milliseconds(theirs[cause])) + against
