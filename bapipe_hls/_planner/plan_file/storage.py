"""Writes a plan's decisions to a file, and checks them as it reads them back."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from bapipe_hls._checks import check_choice
from bapipe_hls._cluster.board import Board
from bapipe_hls._cluster.catalogue import device_from, known_devices
from bapipe_hls._cluster.cluster import Cluster
from bapipe_hls._cluster.cluster_spec import chain_of, checked_links
from bapipe_hls._cluster.tables import checked
from bapipe_hls._errors import InputError, about
from bapipe_hls._files import read_versioned_json, write_atomically
from bapipe_hls._fpga.compile import compile_network
from bapipe_hls._fpga.network import widest_beat
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._frontend.model import Model, load
from bapipe_hls._frontend.saving import write_model
from bapipe_hls._graph.graph import Graph
from bapipe_hls._planner.arrangement import Arrangement, Stage
from bapipe_hls._planner.design import Design
from bapipe_hls._planner.fpga_model.cost_model import FpgaSearchSpace
from bapipe_hls._planner.gpu.measured import Run, measured_sizes
from bapipe_hls._planner.plan_file.record import MOST_WORKERS, VERSION, PlanRecord, StageRecord
from bapipe_hls._planner.profiled import GpuSearchSpace, ProfiledDesign
from bapipe_hls._planner.runners_up import RunnerUp
from bapipe_hls._planner.subjects import check_schedule, graph_for, search_space
from bapipe_hls._recipe.recipe import Recipe, check_passes, samples_per_micro_batch
from bapipe_hls._schedules.registry import SCHEDULES

Contents = tuple[Model, Graph | None, Arrangement, Sequence[RunnerUp], Sequence[Run]]


def write_plan(
    path: Path, model: Model, plan: Arrangement, runners_up: Sequence[RunnerUp], runs: Sequence[Run]
) -> None:
    model_path = model.path or path.with_name(f"{path.stem}-{model._digest[:12]}.onnx")
    # A side file's name is part of the model that names it, and so of that model's digest.
    digest = model._digest if model.path else write_model(model_path, model._proto)
    relative, cluster = os.path.relpath(model_path.resolve(), path.resolve().parent), plan.cluster
    fields = {
        "format": "bapipe-plan",
        "version": VERSION,
        "model": {"path": Path(relative).as_posix(), "sha256": digest},
        "cluster": str(cluster),
        "devices": [
            x.model_dump()
            for x in dict.fromkeys(cluster.devices)
            if x != known_devices().get(x.name)
        ],
        "links": cluster.links if any(cluster.links) else [],
        "addresses": cluster.addresses if any(cluster.addresses) else [],
        "commands": cluster.commands,
        "what_if_rate": cluster.what_if_rate,
        "micro_batches": plan.micro_batches,
        "schedule": plan.schedule,
        "splits": plan.splits,
        "stages": [_stage_record(stage, plan.names_of(stage)) for stage in plan.stages],
        "runners_up": [runner_up._asdict() for runner_up in runners_up],
        "profile": runs,
    }
    if isinstance(plan, Design):
        tier = plan.network.tier
        fields |= {
            "lanes": plan.network.lanes,
            "band_values": tier.band_values,
            "state_in_dram": tier.holds_state,
        }
    record = PlanRecord.model_validate(fields | vars(plan.recipe))
    write_atomically(
        path, (record.model_dump_json(indent=2, exclude_defaults=True) + "\n").encode()
    )


def _stage_record(stage: Stage, layers: list[str]) -> StageRecord:
    engine = stage.engine
    return StageRecord(
        board=stage.worker.position,
        region=stage.worker.region,
        array_rows=engine.rows if engine else None,
        array_columns=engine.columns if engine else None,
        vector_lanes=engine.vector_lanes if engine else None,
        fabric_adders=engine.fabric_adders if engine else 0,
        vector_folds=engine.vector_folds if engine else 1,
        paged=stage.paged,
        recomputes=stage.recomputes,
        micro_batches=stage.share or None,
        layers=layers,
    )


def read_plan(path: Path) -> Contents:
    data = read_versioned_json(path, "plan", VERSION)
    with about(path):
        record = checked(PlanRecord, data)
        model = load(os.path.normpath(path.resolve().parent / record.model.path))
        if model._digest != record.model.sha256:
            raise InputError(
                f"The model {model.path} has changed since it was planned. Plan again."
            )
        check_choice("schedule", record.schedule, SCHEDULES)
        recipe = Recipe(**{name: getattr(record, name) for name in Recipe.__dataclass_fields__})
        graph = graph_for(model, recipe)
        plan = _arrangement(record, model, graph, recipe)
        workers = [stage.worker for stage in plan.stages]
        check_schedule(
            record.schedule, model, plan.cluster.has_fpgas and plan.cluster.all_stream(workers)
        )
        for index in range(len(plan.stages)):
            if excesses := plan.kernel_excesses(index):
                raise InputError(
                    f"Its {plan.describe_stage(index)} needs {' and '.join(excesses)}."
                )
    return model, graph, plan, [RunnerUp(**dict(x)) for x in record.runners_up], record.profile


def _cluster(record: PlanRecord) -> Cluster:
    cluster = chain_of(
        record.cluster, {x.name: x for x in map(device_from, record.devices)}, most=MOST_WORKERS
    )
    links = tuple(record.links) or cluster.links
    addresses = tuple(record.addresses) or cluster.addresses
    if not len(links) + 1 == len(addresses) == len(cluster.devices):
        raise InputError("It needs an address for each device, and a link between each two.")
    if len(record.commands) not in (0, len(addresses)):
        raise InputError("It needs a command for each device, or none.")
    cluster = replace(cluster, commands=tuple(record.commands))
    return replace(cluster, links=links, addresses=addresses, what_if_rate=record.what_if_rate)


def _arrangement(
    record: PlanRecord, model: Model, graph: Graph | None, recipe: Recipe
) -> Arrangement:
    cluster = checked_links(_cluster(record))
    samples = samples_per_micro_batch(recipe.batch, record.micro_batches)
    if record.schedule != "dp":
        check_passes(len(record.stages), record.micro_batches)
    if record.profile and samples not in measured_sizes(
        record.profile, [x.name for x in cluster.devices]
    ):
        raise InputError(f"Its profile was not measured at {samples} samples on every device.")
    space = _rewritten(search_space(model, graph, recipe, cluster, record.profile, samples), record)
    stages = _stages(record, cluster, recipe)
    if isinstance(space, GpuSearchSpace):
        return ProfiledDesign(cluster, record.schedule, stages, space.profile_for(samples), recipe)
    assert record.lanes
    network = compile_network(
        space.graph, recipe, samples, record.lanes, record.band_values, record.state_in_dram
    )
    return Design(cluster, record.schedule, stages, network)


def _rewritten(
    space: FpgaSearchSpace | GpuSearchSpace, record: PlanRecord
) -> FpgaSearchSpace | GpuSearchSpace:
    channels = dict(zip(space.names, space.channels, strict=True))
    for name, starts in record.splits.items():
        if not starts or any(a >= b for a, b in pairwise([*starts, channels.get(name, 0)])):
            raise InputError(f"It cannot split {name!r} at the channels {list(starts)}.")
    space = space.split(record.splits)
    lists = [stage.layers for stage in record.stages]
    replicates = record.schedule == "dp"
    names = lists[0] if replicates else [name for own in lists for name in own]
    numbers, sources = {name: i for i, name in enumerate(space.names)}, space.sources
    order = [numbers.get(name, -1) for name in names]
    places = {layer: place for place, layer in enumerate(order)}
    if (
        sorted(order) != list(range(len(sources)))
        or any(places[source] > places[layer] for layer in order for source in sources[layer])
        or (replicates and any(own != names for own in lists))
    ):
        raise InputError("Its stages must list each of the model's layers once, in order.")
    return space.reordered(order)


def _stages(record: PlanRecord, cluster: Cluster, recipe: Recipe) -> tuple[Stage, ...]:
    free = {(worker.position, worker.region): worker for worker in cluster.workers}
    schedule, stages, first = SCHEDULES[record.schedule], [], 0
    shares = [stage.micro_batches or 0 for stage in record.stages]
    are_dealt = all(shares) and sum(shares) == record.micro_batches
    if not are_dealt if schedule.replicates else any(shares):
        raise InputError("Under dp, and only then, its stages must share out all micro-batches.")
    for index, (stage, share) in enumerate(zip(record.stages, shares, strict=True)):
        worker = free.pop((stage.board, stage.region), None)
        if worker is None:
            raise InputError(
                f"Stage {index} is on board {stage.board}, region {stage.region}, which is taken "
                f"or is not in {cluster}."
            )
        if schedule.recomputes == ("never" if stage.recomputes else "always"):
            raise InputError(f"Under {schedule.name}, a stage {schedule.recomputes} recomputes.")
        engine = _engine(record, index, worker.board, recipe) if cluster.has_fpgas else None
        layers = range(first, first + len(stage.layers))
        stages.append(Stage(worker, layers, engine, stage.recomputes, share, stage.paged))
        first += 0 if share else len(layers)
    return tuple(stages)


def _engine(record: PlanRecord, index: int, board: Board, recipe: Recipe) -> EngineShape:
    stage, lanes = record.stages[index], record.lanes
    if lanes is None:
        raise InputError("A plan for FPGAs needs `lanes`. Plan again for this cluster.")
    widths = (stage.array_rows, stage.array_columns, stage.vector_lanes)
    if not all(width and width % lanes == 0 for width in widths):
        raise InputError(f"Stage {index}'s array and vector unit must be multiples of {lanes}.")
    rows, columns, vector = filter(None, widths)
    beat = board.beat_lanes(widest_beat(recipe, lanes, record.band_values))
    economies = stage.fabric_adders, stage.vector_folds
    return EngineShape(recipe.number_format, lanes, rows, columns, vector, beat, *economies)
