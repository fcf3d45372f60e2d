"""Fits a stored plan's engines again, where today's costs say that they no longer fit.

The user's decisions stay: the workers, the cut, the schedule, the micro-batches and the recipe. The
rest was the planner's choice, and is chosen again, with the least change that works. First the
stages that do not fit get other engines, or recompute, or page more of their weights. If that is
not enough, all stages change together: to other bands, to more in DRAM, and last to narrower words.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from bapipe_hls._cluster.cluster import Cluster
from bapipe_hls._errors import InputError
from bapipe_hls._fpga.passes.tiles import BandError
from bapipe_hls._planner.cost_model import CostModel
from bapipe_hls._planner.execution import ExecutionPlan, Stage, groups_of
from bapipe_hls._planner.fpga_model.design import FpgaDesign, NetworkOptions
from bapipe_hls._planner.fpga_model.least_paging import with_least_paging
from bapipe_hls._planner.fpga_model.search_space import FpgaSearchSpace
from bapipe_hls._planner.gpu_model.cost_model import GpuSearchSpace
from bapipe_hls._planner.gpu_model.design import GpuDesign
from bapipe_hls._planner.search.cuts import Configuration
from bapipe_hls._planner.search.partitioner import Partitioner
from bapipe_hls._schedules.registry import schedule_named

_MOST_NAMED = 2  # stages in a message
_HOPELESS = 2  # times a worker's memory: the estimates never err by this much


@dataclass(frozen=True)
class StoredPlan:
    """A plan file's decisions, checked, with the layers in their stored order."""

    space: FpgaSearchSpace | GpuSearchSpace
    cluster: Cluster
    schedule_name: str
    samples: int  # in a micro-batch
    stages: tuple[Stage, ...]
    options: NetworkOptions | None  # for FPGAs


def fitted(stored: StoredPlan) -> tuple[ExecutionPlan, str | None]:
    """The plan as stored if it fits; or else one that was fitted again, and a notice of that.

    A plan that overfills only a real board's DRAM counts as fitting, since it runs in emulation.
    """
    try:
        given = _as_stored(stored)
        faults = [given.kernel_excesses(index) for index in range(len(stored.stages))]
    except BandError as error:
        cause, sound = str(error), {}
    else:
        if not any(faults):
            return given, None
        needs = [
            f"{given.describe_stage(index)} needs {' and '.join(own)}"
            for index, own in enumerate(faults)
            if own
        ]
        cause = f"Its {_first_few(needs)}."
        sound = {index: stage for index, stage in enumerate(stored.stages) if not faults[index]}
    for cost_model, options in _cost_models(stored):
        with suppress(BandError):
            if found := _fit(stored, cost_model, sound if options == stored.options else {}):
                return found, _notice(stored, found, cause)
    raise InputError(f"{cause} Nothing else fits with this cut and schedule. Plan again.")


def _as_stored(stored: StoredPlan) -> ExecutionPlan:
    space, schedule = stored.space, schedule_named(stored.schedule_name).name
    if isinstance(space, GpuSearchSpace):
        profile = space.profile_for(stored.samples)
        return GpuDesign(stored.cluster, schedule, stored.stages, profile, space.recipe)
    assert stored.options
    network = stored.options.compiled(space.graph, space.recipe, stored.samples)
    return FpgaDesign(stored.cluster, schedule, stored.stages, network)


def _cost_models(stored: StoredPlan) -> Iterator[tuple[CostModel, NetworkOptions | None]]:
    """In the order of trying. Their cut points are the stored cuts."""
    ends = sorted({0, *(run.stop for stage in stored.stages for run in stage.runs)})
    if isinstance(stored.space, GpuSearchSpace):
        yield stored.space.cost_model_at(stored.samples, ends), None
        return
    assert stored.options
    pages = any(stage.paged for stage in stored.stages)
    for cost_model in stored.space.cost_models_from(stored.options, pages, stored.samples, ends):
        yield cost_model, NetworkOptions.of(cost_model.network)


def _fit(stored: StoredPlan, costs: CostModel, kept: Mapping[int, Stage]) -> ExecutionPlan | None:
    """Gives each stage that is not `kept` the fastest engine that turns out to fit.

    Where the estimates narrowly find none, the leanest is built all the same, to be sure.
    """
    groups = groups_of(stored.stages)
    path = schedule_named(stored.schedule_name).path(len(groups))
    config = Configuration(Partitioner(costs, stored.cluster, groups, path), stored.schedule_name)
    counts = (stage.share or costs.micro_batches for stage in stored.stages)
    asked = config.demands_under(tuple(tuple(islice(counts, len(group))) for group in groups))
    while True:
        stages, estimated = list(stored.stages), []
        for index, (stage, demands) in enumerate(zip(stored.stages, asked, strict=True)):
            if index in kept:
                continue
            at, worker = costs.cut_points.index, stage.worker
            runs = [(at(run.start), at(run.stop)) for run in stage.runs]
            shares = (costs.memory_share(worker, x)[y] for x, y in zip(demands, runs, strict=True))
            if max(shares) > _HOPELESS:  # infinite if no engine fits
                return None
            if found := costs.stage(worker, demands, runs):
                estimated.append(index)
            chosen = found[0] if found else costs.leanest_stage(worker, demands, runs)
            stages[index] = replace(chosen, share=stage.share)
        built = config.build(stages)
        built = replace(built, stages=tuple(kept.get(i, x) for i, x in enumerate(built.stages)))
        unfit = [index for index in range(len(stages)) if built.kernel_excesses(index)]
        if not unfit:
            return with_least_paging(built, kept)
        if not set(unfit) <= set(estimated):
            return None
        costs.tighten(built)


def _notice(stored: StoredPlan, found: ExecutionPlan, cause: str) -> str:
    changes = [
        f"stage {index} {' and '.join(own)}"
        for index, pair in enumerate(zip(stored.stages, found.stages, strict=True))
        if (own := list(_stage_changes(*pair)))
    ]
    changes = [_first_few(changes)] if changes else []
    advice = "Planning again may find a faster plan."
    if isinstance(found, FpgaDesign) and stored.options:
        changes[:0] = _network_changes(stored.options, NetworkOptions.of(found.network))
        advice = f"Bitstreams of the stored engines must be built again. {advice}"
    return (
        f"The plan does not fit as it was stored. {cause} It was fitted again with the same cut, "
        f"schedule and micro-batches: {'; '.join(changes)}. {advice}"
    )


def _first_few(of_stages: Sequence[str]) -> str:
    more = len(of_stages) - _MOST_NAMED
    return "; ".join(of_stages[:_MOST_NAMED]) + f"; and likewise {more} more stage(s)" * (more > 0)


def _stage_changes(old: Stage, new: Stage) -> Iterator[str]:
    if new.engine and new.engine != old.engine:
        shape = new.engine
        yield f"has a {shape.rows}x{shape.columns} array with {shape.vector_lanes} vector lanes"
    if new.paged != old.paged:
        yield f"pages {new.paged} weight tensor(s) from DRAM"
    if new.gradient_values != old.gradient_values:
        yield "has another window for gradients"
    if new.recomputes != old.recomputes:
        yield "recomputes" if new.recomputes else "does not recompute"


def _network_changes(old: NetworkOptions, new: NetworkOptions) -> Sequence[str]:
    changes = {
        f"words have {new.lanes} values": new.lanes != old.lanes,
        f"large activations lie in DRAM, in bands of {new.band_values} values": (
            new.band_values != old.band_values
        ),
        "gradients and optimizer state lie in DRAM": new.state_in_dram != old.state_in_dram,
        "large weights are paged in other parts": new.window_values != old.window_values,
    }
    return [text for text, has_changed in changes.items() if has_changed]
