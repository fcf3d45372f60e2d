"""The whole search: first between whole layers in the file's order, then across branches, and then
inside layers. What the file's order already does as well is left as it is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bapipe_hls._cluster.cluster import Site
from bapipe_hls._fpga.passes.bands import BandError
from bapipe_hls._planner.arrangement import Arrangement, Splits
from bapipe_hls._planner.design import Design
from bapipe_hls._planner.gpu.footprint import running
from bapipe_hls._planner.orders import best_order
from bapipe_hls._planner.partition import partition
from bapipe_hls._planner.pools import boot_setting, confined_to_pools, moved_to, pools_needed
from bapipe_hls._planner.request import Request
from bapipe_hls._planner.residence import settled
from bapipe_hls._planner.runners_up import RunnerUp, runners_up
from bapipe_hls._planner.search import fastest
from bapipe_hls._planner.setting import Setting
from bapipe_hls._planner.shapes import LANES
from bapipe_hls._planner.splitting import even_splits
from bapipe_hls._planner.workload import Subject, Vector, Workload, over_ranges
from bapipe_hls._schedules.registry import SCHEDULES

_WORTH_A_REWRITE = 0.995  # of the step time without it


class Exploration(NamedTuple):
    best: Arrangement | None
    runners_up: Sequence[RunnerUp]
    frugal: Workload | None  # what needed the least memory


def explore(subject: Subject, request: Request) -> Exploration:
    """A plan that fits the boards as they boot is preferred to one that needs a larger pool."""
    found = _explore_tiers(subject, request)
    if not (found.best and (needed := pools_needed(found.best))):
        return found
    within = _explore_tiers(subject, replace(request, cluster=confined_to_pools(request.cluster)))
    if not within.best:
        return found
    faster = RunnerUp(
        f"with {boot_setting(max(needed.values()))}",
        len(found.best.stages),
        found.best.micro_batches,
        found.best.step_seconds,
        "it needs a larger contiguous pool than its boards boot with",
    )
    return Exploration(moved_to(request.cluster, within.best), [faster, *within.runners_up], None)


def _explore_tiers(subject: Subject, request: Request) -> Exploration:
    frugal = None
    for tier in subject.tiers(request.spill_weights):
        found = _explore(tier, request)
        if found.best:
            return found._replace(best=settled(found.best))
        if found.frugal and _has_engines(found.frugal, request):
            frugal = found.frugal
    frugal = frugal or next(reversed(subject.workloads(request.sizes[-1:])), None)
    return Exploration(None, (), frugal)


def _has_engines(workload: Workload, request: Request) -> bool:
    return all(np.isfinite(workload.layer_seconds(x)).all() for x in request.cluster.sites)


def _explore(subject: Subject, request: Request) -> Exploration:
    needed = _without_clashes(subject, subject.needed_splits()) if request.split_layers else {}
    subject = subject.split(needed) if needed else subject
    workloads = subject.workloads(request.sizes)
    if not workloads:
        return Exploration(None, (), None)
    whole, settings, frugal = _whole(subject, request, workloads)
    if needed:
        if whole is None:
            return Exploration(None, (), frugal)
        return Exploration(whole, runners_up(whole, whole, settings), None)
    if whole:
        best = _rewritten(subject, request, whole)
        return Exploration(best, runners_up(best, whole, settings), None)
    splits = splits_for_memory(subject, request, workloads[-1])
    if not splits:
        return Exploration(None, (), frugal)
    parted = subject.split(splits)
    workloads = parted.workloads(request.sizes[-1:])
    if any(map(holds_weights, request.settings(workloads[-1:]))):
        found, settings, frugal = _whole(parted, request, parted.workloads(request.sizes))
        if found:
            return Exploration(
                _pruned(subject, request, found), runners_up(found, found, settings), None
            )
        return Exploration(None, (), frugal)
    return Exploration(None, (), workloads[-1] if workloads else frugal)


def _whole(
    subject: Subject, request: Request, workloads: Sequence[Workload]
) -> tuple[Arrangement | None, list[Setting], Workload]:
    settings, frugal = request.settings(workloads), workloads[-1]
    best = fastest(settings)
    if best is None and any(holds_weights(x) for x in settings if x.workload is frugal):
        for slower in subject.fallbacks(request.sizes):
            settings, frugal = request.settings(slower), slower[-1]
            if best := fastest(settings):
                break
    return best, settings, frugal


def holds_weights(setting: Setting) -> bool:
    sites = setting.sites[:1] if SCHEDULES[setting.schedule].replicates else setting.sites
    shares = (running(setting.workload.layer_shares(site)) for site in sites)
    found = partition(list(map(over_ranges, shares)))
    return found is not None and found[0] <= 1


def _longest_pipeline(request: Request) -> Sequence[Site]:
    return request.cluster.site_choices(1 if request.replicates else request.stage_counts[-1])[0]


def _rewritten(subject: Subject, request: Request, best: Arrangement) -> Arrangement:
    """For the stages that have won, and for as many as there can be."""
    workload, winner = subject.like(best), best
    if len(workload.places) <= len(subject.names):  # so deep that cuts are not scarce
        return best
    pipelines = [
        _longest_pipeline(request),
        [stage.site for stage in best.stages if not stage.share],
    ]
    for sites in {len(sites): sites for sites in pipelines if len(sites) > 1}.values():
        base, seconds = subject, [workload.layer_seconds(site) for site in sites]
        if order := best_order(subject.sources, seconds):
            base, seconds = subject.reordered(order), [own[order] for own in seconds]
            winner = _better(winner, _again(base, request, best, len(sites)))
        step = best.network.lanes if isinstance(best, Design) else 1
        if request.split_layers and (splits := _balancing_splits(base, seconds, step)):
            found = _again(base.split(splits), request, best, len(sites))
            if found and _better(winner, found) is found:
                winner = _better(winner, _pruned(base, request, found))
    return winner


def _balancing_splits(subject: Subject, costs: Sequence[Vector], step: int) -> Splits:
    starts = even_splits(costs, subject.channels, step)
    return _without_clashes(subject, {subject.names[i]: tuple(own) for i, own in starts.items()})


def _without_clashes(subject: Subject, splits: Splits) -> Splits:
    """A part's name must not be another layer's."""
    names = subject.names
    return {
        x: own for x, own in splits.items() if not any(name.startswith(f"{x}[") for name in names)
    }


def splits_for_memory(subject: Subject, request: Request, frugal: Workload) -> Splits:
    """Splits that spread the weights evenly."""
    if not request.split_layers or len(frugal.places) <= len(subject.names):
        return {}
    shares = [frugal.layer_shares(site) for site in _longest_pipeline(request)]
    return _balancing_splits(subject, shares, min(LANES))


def _again(
    subject: Subject, request: Request, like: Arrangement, stages: int
) -> Arrangement | None:
    with suppress(BandError):
        settings = request.settings([subject.like(like)], [stages])
        return fastest([x for x in settings if not SCHEDULES[x.schedule].replicates])
    return None


def _better(held: Arrangement, found: Arrangement | None) -> Arrangement:
    return found if found and found.step_seconds < _WORTH_A_REWRITE * held.step_seconds else held


def _pruned(base: Subject, request: Request, found: Arrangement) -> Arrangement:
    """Without the splits at which no stage starts."""
    firsts = [found.layer_names[stage.layers.start] for stage in found.stages]
    used = {
        name: tuple(
            start for start in starts if any(x.startswith(f"{name}[{start}:") for x in firsts)
        )
        for name, starts in found.splits.items()
    }
    if used == found.splits:
        return found
    again = _again(
        base.split({n: x for n, x in used.items() if x}), request, found, len(found.stages)
    )
    return again if again and again.step_seconds <= found.step_seconds / _WORTH_A_REWRITE else found
