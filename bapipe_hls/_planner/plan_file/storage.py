"""Writes a plan's decisions to a file, and checks them as it reads them back."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

from bapipe_hls._checks import check_choice
from bapipe_hls._cluster.board import Board, Device
from bapipe_hls._cluster.catalogue import device_from, known_devices
from bapipe_hls._cluster.cluster import Cluster
from bapipe_hls._cluster.cluster_spec import chain_of, checked_links, real_clock
from bapipe_hls._cluster.tables import checked
from bapipe_hls._errors import InputError, about
from bapipe_hls._files import read_versioned_json, write_atomically
from bapipe_hls._fpga.depths import clock_of
from bapipe_hls._fpga.network import widest_beat
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._frontend.model import Model, load
from bapipe_hls._frontend.saving import write_model
from bapipe_hls._graph.graph import Graph
from bapipe_hls._planner.execution import ExecutionPlan, Stage, placement_of
from bapipe_hls._planner.fpga_model.design import FpgaDesign, NetworkOptions
from bapipe_hls._planner.gpu_model.measured import Measurement, measured_sizes
from bapipe_hls._planner.inputs import check_schedule, graph_for, search_space
from bapipe_hls._planner.plan_file.layers import match_layers
from bapipe_hls._planner.plan_file.migration import migrated
from bapipe_hls._planner.plan_file.record import MOST_WORKERS, VERSION, PlanRecord, StageRecord
from bapipe_hls._planner.plan_file.refit import StoredPlan, fitted
from bapipe_hls._planner.routes import all_stream
from bapipe_hls._planner.search.runners_up import RunnerUp
from bapipe_hls._recipe.recipe import Recipe, check_passes, samples_per_micro_batch
from bapipe_hls._schedules.registry import DATA_PARALLEL, SCHEDULE_NAMES, SCHEDULES, schedule_named


class OpenedPlan(NamedTuple):
    model: Model
    graph: Graph | None  # None for a PipeDream profile
    execution: ExecutionPlan
    runners_up: Sequence[RunnerUp]
    runs: Sequence[Measurement]  # of a measured profile
    notices: Sequence[str]  # of what had to be changed to open it


def write_plan(
    path: Path,
    model: Model,
    plan: ExecutionPlan,
    runners_up: Sequence[RunnerUp],
    runs: Sequence[Measurement],
) -> None:
    model_path = model.path or path.with_name(f"{path.stem}-{model._digest[:12]}.onnx")
    # A side file's name is part of the model that names it, and so of that model's digest.
    digest = model._digest if model.path else write_model(model_path, model._proto)
    relative, cluster = os.path.relpath(model_path.resolve(), path.resolve().parent), plan.cluster
    kinds = dict.fromkeys(cluster.devices)
    fields = {
        "format": "bapipe-plan",
        "version": VERSION,
        "model": {"path": Path(relative).as_posix(), "sha256": digest},
        "cluster": str(cluster),
        "clock_mhz": {
            x.name: x.clock.mhz for x in kinds if isinstance(x, Board) and _is_built_in(x)
        },
        "devices": [x.model_dump() for x in kinds if not _is_built_in(x)],
        "links": cluster.links if any(cluster.links) else [],
        "addresses": cluster.addresses if any(cluster.addresses) else [],
        "commands": cluster.commands,
        "what_if_rate": cluster.what_if_rate,
        "micro_batches": plan.micro_batches,
        "schedule": plan.schedule_name,
        "splits": plan.splits,
        "stages": [_stage_record(stage, plan.layer_names) for stage in plan.stages],
        "runners_up": [runner_up._asdict() for runner_up in runners_up],
        "profile": runs,
    }
    if isinstance(plan, FpgaDesign):
        fields |= NetworkOptions.of(plan.network)._asdict()
    record = PlanRecord.model_validate(fields | vars(plan.recipe))
    if runners_up:
        record = record.model_copy(update={"runners_up_of": record.digest(plan.step_seconds)})
    write_atomically(
        path, (record.model_dump_json(indent=2, exclude_defaults=True) + "\n").encode()
    )


def _is_built_in(device: Device) -> bool:
    known = known_devices().get(device.name)
    if isinstance(known, Board) and isinstance(device, Board):
        known = known.running_at(device.clock.mhz)
    return device == known


def _stage_record(stage: Stage, names: Sequence[str]) -> StageRecord:
    engine, (layers, *later) = stage.engine, (names[x.start : x.stop] for x in stage.runs)
    return StageRecord(
        board=stage.worker.position,
        region=stage.worker.region,
        array_rows=engine.rows if engine else None,
        array_columns=engine.columns if engine else None,
        vector_lanes=engine.vector_lanes if engine else None,
        fabric_adders=engine.fabric_adders if engine else 0,
        vector_folds=engine.vector_folds if engine else 1,
        function_lanes=engine.function_lanes if engine else 1,
        paged=stage.paged,
        gradient_values=stage.gradient_values,
        recomputes=stage.recomputes,
        micro_batches=stage.share or None,
        layers=list(layers),
        later_layers=list(chain(*later)),
    )


def read_plan(path: Path) -> OpenedPlan:
    data = read_versioned_json(path, "plan", VERSION, oldest=1)
    with about(path):
        record = migrated(checked(PlanRecord, data))
        model = load(os.path.normpath(path.resolve().parent / record.model.path))
        if model._digest != record.model.sha256:
            raise InputError(
                f"The model {model.path} has changed since it was planned. Plan again."
            )
        check_choice("schedule", record.schedule, SCHEDULE_NAMES)
        recipe = Recipe(**{name: getattr(record, name) for name in Recipe.__dataclass_fields__})
        graph = graph_for(model, recipe)
        stored, notices = _decisions(record, model, graph, recipe)
        placement = placement_of(stored.stages, record.micro_batches)
        workers = [stage.worker for stage in stored.stages]
        check_schedule(record.schedule, model, all_stream(stored.cluster, placement, workers))
        execution, notice = fitted(stored)
    are_current = record.runners_up and not notice and _lost_to(record, execution)
    runners_up = [RunnerUp(**dict(x)) for x in record.runners_up if are_current]
    notices += filter(None, [notice])
    return OpenedPlan(model, graph, execution, runners_up, record.profile, notices)


def _lost_to(record: PlanRecord, execution: ExecutionPlan) -> bool:
    """Whether the runners-up lost to this very plan, by today's costs. If not, they would mislead.

    Files before version 3 do not say what they lost to, so theirs stay unless one is now faster.
    """
    if record.runners_up_of:
        return record.runners_up_of == record.digest(execution.step_seconds)
    fastest = min(x.step_seconds or math.inf for x in record.runners_up)
    return record.version < 3 and fastest >= execution.step_seconds * (1 - 1e-6)


def _cluster(record: PlanRecord) -> Cluster:
    cluster = chain_of(
        record.cluster, {x.name: x for x in map(device_from, record.devices)}, most=MOST_WORKERS
    )
    cluster = _with_clocks(cluster, record.clock_mhz)
    links = tuple(record.links) or cluster.links
    addresses = tuple(record.addresses) or cluster.addresses
    if not len(links) + 1 == len(addresses) == len(cluster.devices):
        raise InputError("It needs an address for each device, and a link between each two.")
    if len(record.commands) not in (0, len(addresses)):
        raise InputError("It needs a command for each device, or none.")
    cluster = replace(cluster, commands=tuple(record.commands))
    return replace(cluster, links=links, addresses=addresses, what_if_rate=record.what_if_rate)


def _with_clocks(cluster: Cluster, clocks_mhz: Mapping[str, float]) -> Cluster:
    """A board that is not named keeps its own clock."""
    boards = [x for x in cluster.devices if isinstance(x, Board)]
    rates = {x.name: x.clock.mhz for x in boards} | {
        x.name: real_clock(x, clocks_mhz[x.name]) for x in set(boards) if x.name in clocks_mhz
    }
    return cluster.running_at([rates[x.name] for x in boards]) if boards else cluster


def _decisions(
    record: PlanRecord, model: Model, graph: Graph | None, recipe: Recipe
) -> tuple[StoredPlan, list[str]]:
    """The checked decisions, and notices of the layers that have come or gone."""
    cluster = checked_links(_cluster(record))
    samples = samples_per_micro_batch(recipe.batch, record.micro_batches)
    groups = _checked_groups(record)
    path = schedule_named(record.schedule).path(len(groups))
    check_passes(len(path), record.micro_batches)
    firsts = [groups[group][0] for group in path]
    names = [x.later_layers if run >= len(groups) else x.layers for run, x in enumerate(firsts)]
    devices = [device.name for device in cluster.devices]
    if record.profile and samples not in measured_sizes(record.profile, devices):
        raise InputError(f"Its profile was not measured at {samples} samples on every device.")
    space = search_space(model, graph, recipe, cluster, record.profile, samples)
    layers = match_layers(names, record.splits, space, model, graph)
    if len(path) > len(groups) and not all(layers.runs):
        raise InputError("One of its runs has no layer that the model still needs. Plan again.")
    runs = [
        tuple(x for x, holder in zip(layers.runs, path, strict=True) if holder == position)
        for position, group in enumerate(groups)
        for _ in group
    ]
    stages = _stages(record, runs, cluster, recipe)
    notices = layers.notices + [
        f"Stage {index} of the plan has no layer left, so it was taken out."
        for index, stage in enumerate(stages)
        if not stage.runs[0]
    ]
    notices += [
        f"The plan gives a clock for {name!r}, which is no FPGA of {cluster}, so it is not used."
        for name in record.clock_mhz
        if not (cluster.has_fpgas and name in devices)
    ]
    stored = StoredPlan(
        space=space.split(layers.splits).reordered(layers.order),
        cluster=cluster,
        schedule_name=record.schedule,
        samples=samples,
        stages=tuple(stage for stage in stages if stage.runs[0]),
        options=NetworkOptions(
            record.lanes, record.band_values, record.state_in_dram, record.window_values
        )
        if record.lanes and cluster.has_fpgas
        else None,
    )
    return stored, notices


def _checked_groups(record: PlanRecord) -> list[list[StageRecord]]:
    """For each position in the pipeline, its replicas: neighbours that list the same layers."""
    schedule, name = schedule_named(record.schedule), record.schedule
    groups = [list(x) for _, x in groupby(record.stages, lambda x: (x.layers, x.later_layers))]
    if name == DATA_PARALLEL and len(groups) > 1:
        raise InputError("Under dp, each stage must list all the model's layers, in one order.")
    has_pairs = schedule.runs_in_a_stage > 1
    if any(bool(stage.later_layers) != has_pairs for stage in record.stages):
        raise InputError(
            f"Under {name}, {'every' if has_pairs else 'no'} stage has `later_layers`."
        )
    shares = [tuple(stage.micro_batches or 0 for stage in group) for group in groups]
    for own in shares:
        are_shared_out = all(own) and sum(own) == record.micro_batches
        if not are_shared_out if len(own) > 1 or name == DATA_PARALLEL else any(own):
            raise InputError(
                "Its stages must list each of the model's layers once, unless they are replicas. "
                "Replicas, and only they, must share out all micro-batches."
            )
    if has_pairs and len(set(shares)) > 1:
        raise InputError(f"Under {name}, the replicas of all stages must have the same shares.")
    return groups


def _stages(
    record: PlanRecord, runs: Sequence[tuple[range, ...]], cluster: Cluster, recipe: Recipe
) -> list[Stage]:
    free = {(worker.position, worker.region): worker for worker in cluster.workers}
    data_parallel = record.schedule == DATA_PARALLEL
    shares = [stage.micro_batches or 0 for stage in record.stages]
    recomputes = "never" if data_parallel else SCHEDULES[record.schedule].recomputes
    stages = []
    for index, (stage, layers, share) in enumerate(zip(record.stages, runs, shares, strict=True)):
        worker = free.pop((stage.board, stage.region), None)
        if worker is None:
            raise InputError(
                f"Stage {index} is on board {stage.board}, region {stage.region}, which is taken "
                f"or is not in {cluster}."
            )
        if recomputes == ("never" if stage.recomputes else "always"):
            raise InputError(f"Under {record.schedule}, a stage {recomputes} recomputes.")
        engine = _engine(record, index, worker.board, recipe) if cluster.has_fpgas else None
        stages.append(
            Stage(
                worker, layers, engine, stage.recomputes, share, stage.paged, stage.gradient_values
            )
        )
    return stages


def _engine(record: PlanRecord, index: int, board: Board, recipe: Recipe) -> EngineShape:
    stage, lanes = record.stages[index], record.lanes
    if lanes is None:
        raise InputError("A plan for FPGAs needs `lanes`. Plan again for this cluster.")
    widths = (stage.array_rows, stage.array_columns, stage.vector_lanes)
    if not all(width and width % lanes == 0 for width in widths):
        raise InputError(f"Stage {index}'s array and vector unit must be multiples of {lanes}.")
    rows, columns, vector = filter(None, widths)
    if stage.function_lanes > 1 and (vector % stage.function_lanes or stage.vector_folds > 1):
        raise InputError(
            f"Stage {index}'s function lanes must divide its vector unit, which may not be folded."
        )
    beat = board.beat_lanes(widest_beat(recipe, lanes, record.band_values))
    rest = stage.fabric_adders, stage.vector_folds, clock_of(board.part, board.clock.mhz)
    shape = EngineShape(
        recipe.number_format, lanes, rows, columns, vector, beat, *rest, stage.function_lanes
    )
    return replace(shape, dram_ports=board.fetch_ports(lanes, beat))
