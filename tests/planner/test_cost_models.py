"""The search's quick estimates, held to the exact figures of the plans that it builds."""

import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bapipe_hls._cluster.cluster_spec import parse_cluster
from bapipe_hls._planner.fpga_model.range_costs import RangeCosts
from bapipe_hls._planner.gpu_model.cost_model import GpuCostModel
from bapipe_hls._planner.gpu_model.profile import Node, Overheads, Profile, Seconds
from bapipe_hls._planner.plan import design_of
from bapipe_hls._planner.search.cuts import Configuration, least_step_seconds
from bapipe_hls._planner.search.partitioner import Partitioner
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._schedules.simulator import StageTimes, timeline
from support import models
from support.any_placement import placed_schedules
from support.designs import forced_plan


@pytest.fixture(scope="module")
def lenet(tmp_path_factory):
    return models.export(*models.lenet(), tmp_path_factory.mktemp("lenet") / "m.onnx")


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bfp16"},
        {"schedule": "zb-h1"},
        {"schedule": "gpipe", "optimizer": "adam"},
        {"precision": "bfp16", "cluster": "u250", "schedule": "1f1b-as"},
        {"precision": "bfp16", "band_values": 4096},
        {"band_values": 4096, "state_in_dram": True},
    ],
    ids=str,
)
def test_on_fpgas_the_estimates_stay_within_their_bounds(options, lenet):
    design = design_of(forced_plan(lenet, 16, 4, cuts=[3, 8], lanes=8, **options))
    costs = RangeCosts(design.network)
    for stage, program in zip(design.stages, design.programs, strict=True):
        where, passes = costs.where(stage.layers), program.layout.passes
        sizes = costs.needs((passes, ())).sizes
        for memory in ("weights", "state"):
            assert sizes[memory][where] <= program.sizes[memory]
        assert sizes["tensors"][where] <= 1.1 * program.sizes["tensors"] + 512
        streams = any(program.layout.streams)
        cycles = costs.time.cycles(
            costs.time.terms(stage.shape, program.paces.dram, streams, stage.recomputes), where
        )
        error = 0.25 if costs.features.uses_dram else 0.1
        assert 4 * cycles == pytest.approx(program.step_cycles(4), rel=error)


def test_on_chip_the_memory_estimate_misses_only_scratch_space(lenet):
    design = design_of(forced_plan(lenet, 16, 4, cuts=[3, 8], lanes=8, precision="bfp16"))
    costs = RangeCosts(design.network)
    for stage, program in zip(design.stages, design.programs, strict=True):
        where, layout = costs.where(stage.layers), program.layout
        sizes = costs.needs((layout.passes, ())).sizes
        assert sizes["weights"][where] == program.sizes["weights"]
        assert program.sizes["state"] - sizes["state"][where] <= 8 * 8
        assert (
            layout.passes.in_flight * layout.chip.slots("forward").size <= sizes["tensors"][where]
        )
        assert sizes["tensors"][where] <= program.sizes["tensors"]


def random_profile(seed):
    draw = random.Random(seed)
    nodes = (
        Node(
            str(i),
            (str(i - 1),) * (i > 0),
            {"v100": Seconds(*(draw.uniform(1, 4) for _ in range(4)))},
            *(draw.randint(1, 9) for _ in range(3)),
            scratch_bytes=draw.randint(0, 9),
            waiting_bytes=draw.randint(0, 9),
        )
        for i in range(6)
    )
    return Profile("random", 1, {}, tuple(nodes), overheads={"v100": Overheads(9, 1, 0.1)})


@pytest.mark.parametrize("schedule", ["1f1b-so", "zb-h1", "zb-auto", "gpipe"])
@pytest.mark.parametrize("seed", range(3))
def test_on_gpus_stage_times_are_exact_and_the_tables_are_bounds(seed, schedule):
    cluster = parse_cluster("3xv100")
    costs = GpuCostModel(random_profile(seed), Recipe(8, "fp32"))
    config = Configuration(
        Partitioner(costs, cluster, [[x] for x in cluster.workers], range(3)), schedule
    )
    for cuts in combinations(range(1, 6), 2):
        asked = list(zip(cluster.workers, config.demands, (0, *cuts), (*cuts, 6), strict=True))
        estimates = [costs.stage(worker, [demand], [ends]) for worker, demand, *ends in asked]
        plan = config.build([stage for stage, _ in estimates])
        leanest = config.build(
            [costs.leanest_stage(x, [demand], [ends]) for x, demand, *ends in asked]
        )
        for index, (worker, demand, first, end) in enumerate(asked):
            assert estimates[index][1] == plan.costs(index)
            assert costs.seconds(worker, demand)[first, end] <= plan.times[index].busy
            share = leanest.memory_bytes(index) / worker.device.memory.bytes
            assert costs.memory_share(worker, demand)[first, end] >= share


@given(placed_schedules(), st.data())
def test_no_simulated_step_beats_the_bound_that_prunes_the_search(placed, data):
    schedule, placement = placed
    again, stages = schedule.recomputes == "always", range(placement.stage_count)

    def drawn():
        f, b, w, update = data.draw(st.tuples(*[st.integers(0, 9)] * 4))
        return StageTimes(f, b, w * schedule.splits_backward, f * again, update=update)

    times = [{run: drawn() for run in placement.runs_of(stage)} for stage in stages]
    lists = schedule.action_lists(placement, [again] * len(times), times)
    step = max(event.end for event in timeline(lists, times, schedule.streams))
    assert least_step_seconds(placement, [list(x.values()) for x in times]) <= step
