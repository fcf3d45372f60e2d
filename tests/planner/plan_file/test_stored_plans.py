"""A stored plan keeps the user's decisions when the importer or the costs have moved."""

import json
import shutil
from pathlib import Path

import pytest
from torch import nn

import bapipe_hls as bp
from bapipe_hls._cluster.catalogue import device_from
from bapipe_hls._fpga import kernel
from bapipe_hls._planner.fpga_model import engines
from bapipe_hls._planner.plan import contents_of, design_of
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import forced_plan, interpreted
from support.graphs import mlp_data, node, normal, write_graph


def edited(path, stage=None, **changes):
    """Opens a copy of the plan file, with those keys changed and `stage` in its first stage."""
    data = json.loads(path.read_text()) | changes
    data["stages"][0] |= stage or {}
    path.with_name("edited.json").write_text(json.dumps(data))
    return bp.load_plan(path.with_name("edited.json"))


def layers(plan):
    return [" ".join(stage.layers) for stage in bp.simulate(plan).stages]


def decisions(plan):
    return layers(plan), plan.schedule, plan.micro_batches, contents_of(plan).execution.recipe


@pytest.fixture
def released(tmp_path):
    """Version 0.1.0 wrote these plans. It folded the masks of the weights into constants."""
    return shutil.copytree(Path(__file__).parents[1] / "version_1", tmp_path / "stored")


FIRST, SECOND = "abs greater cast prune fc1 tanh fc2", "greater2 cast2 prune2 fc3"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("boards", [FIRST, SECOND]),
        ("dp", [f"{FIRST} {SECOND}"] * 2),
        ("many", ["abs greater cast prune", "fc1", "tanh", "fc2", "greater2 cast2 prune2", "fc3"]),
    ],
)
def test_a_new_layer_goes_to_the_stage_of_its_first_reader(name, expected, released):
    with pytest.warns(bp.PlanWarning) as caught:
        plan = bp.load_plan(released / f"masks.{name}.json")
    assert "does not name 'greater', 'cast'" in str(caught[0].message)
    assert layers(plan) == expected
    plan.save(released / "again.json")
    again = bp.load_plan(released / "again.json")
    assert bp.simulate(again) == bp.simulate(plan)
    assert again.warnings == contents_of(plan).graph.warnings


def test_such_a_plan_trains_as_a_new_one_does(released):
    old = edited(released / "masks.boards.json", precision="fp32")
    new = forced_plan(bp.load(released / "masks.onnx"), 8, 4)
    with interpreted(old) as first, interpreted(new) as second:
        found = pipeline_gradients(first, old, *mlp_data(8))[1]
        assert_match(found, pipeline_gradients(second, new, *mlp_data(8))[1])


def test_its_measured_profile_may_lack_the_new_layers(released):
    path = released / "masks.many.json"
    names = [name for stage in json.loads(path.read_text())["stages"] for name in stage["layers"]]
    times = {name: {"forward_seconds": 1, "backward_seconds": 2} for name in names}
    run = {"device": "cpu", "samples": 4, "layers": times}
    assert bp.simulate(edited(path, profile=[run])).stages[1].forward_seconds == pytest.approx(1)
    del times["tanh"]
    with pytest.raises(bp.InputError, match="lacks the layers 'tanh'"):
        edited(path, profile=[run])


def test_a_node_that_is_no_longer_a_layer_is_dropped(tmp_path):
    nodes = [
        node("Identity", ["w"], ["same"], "copy"),
        node("MatMul", ["x", "same"], ["y"], "product"),
    ]
    model = bp.load(write_graph(tmp_path / "m.onnx", nodes, ["n", 6], {"w": normal(6, 3)}))
    bp.plan(model, "cpu", batch=4).save(tmp_path / "plan.json")
    plan = edited(tmp_path / "plan.json", {"layers": ["copy", "product"]})
    assert layers(plan) == ["product"]
    assert plan.warnings == ("The plan names 'copy', which the model no longer needs as a layer.",)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("prune fc1 abs fc2", "leave out 'tanh'"),
        ("prune fc1 tahn abs fc2", "has no 'tahn'"),
        ("purne fc1 tanh abs fc2", "has no 'purne'"),
        ("prune fc1 tanh tanh abs fc2", "name one twice"),
        ("prune tanh fc1 abs fc2", "'tanh' comes before 'fc1'"),
    ],
)
def test_a_mistake_in_the_list_is_refused(names, cause, released):
    with pytest.raises(bp.InputError, match=cause):
        edited(released / "masks.boards.json", {"layers": names.split()})


WIDTH = 128


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The module, its plan for two boards, and the plan's file."""
    folder = tmp_path_factory.mktemp("stored")
    pairs = ((nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(8))
    module = nn.Sequential(*(layer for pair in pairs for layer in pair), nn.Linear(WIDTH, 4))
    model = models.export(module, (WIDTH,), folder / "m.onnx")
    options = {"stages": 2, "micro_batches": 2, "split_layers": False, "precision": "fp32"}
    plan = bp.plan(model, "2xzcu104", batch=8, optimizer="adam", **options)
    plan.save(folder / "plan.json")
    return module, plan, folder / "plan.json"


def on_smaller_boards(path, **regions):
    board = device_from({"base": "zcu104", "name": "zcu104", "regions": regions})
    return edited(path, devices=[board.model_dump(mode="json")])


def test_only_the_engine_that_does_not_fit_is_chosen_again(stored):
    _, plan, path = stored
    again = edited(path, {"array_rows": 512, "gradient_values": 10**9})
    (notice,) = again.warnings
    assert "has another window for gradients" in notice
    assert "stage 0 (" in notice
    assert "DSP where" in notice
    assert "It was fitted again" in notice
    assert "stage 1" not in notice
    assert design_of(again).fits
    assert design_of(again).stages[1] == design_of(plan).stages[1]
    assert decisions(again) == decisions(plan)
    assert bp.simulate(again).step_seconds <= 1.05 * bp.simulate(plan).step_seconds
    assert not contents_of(again).runners_up


@pytest.mark.parametrize("modules", [(kernel, engines), (kernel,)], ids=["known", "unforeseen"])
def test_it_opens_after_the_costs_have_moved(modules, stored, monkeypatch, tmp_path):
    """In the second case the search's estimates are wrong, and only compiling shows it."""
    _, plan, path = stored
    logic_of = kernel.logic_of

    def dearer(*arguments):
        cost = logic_of(*arguments)
        return cost._replace(dsp=3 * cost.dsp)

    for module in modules:
        monkeypatch.setattr(module, "logic_of", dearer)
    with pytest.warns(bp.PlanWarning, match="DSP where .* fitted again"):
        again = bp.load_plan(path)
    assert design_of(again).fits
    assert decisions(again) == decisions(plan)
    again.save(tmp_path / "again.json")
    settled = bp.load_plan(tmp_path / "again.json")
    assert (bp.simulate(settled), settled.warnings) == (bp.simulate(again), ())


@pytest.mark.parametrize(
    ("regions", "change"),
    [
        ({"bram36": [260], "uram": [0]}, "optimizer state lie in DRAM"),
        ({"bram36": [110], "uram": [0]}, "pages"),
        ({"lut": [70_000]}, "words have 4 values"),
    ],
)
def test_tiers_and_lanes_give_way_before_the_cut_does(regions, change, stored):
    module, plan, path = stored
    again = on_smaller_boards(path, **regions)
    assert change in again.warnings[0]
    assert design_of(again).fits
    assert decisions(again) == decisions(plan)
    x, y = random_data(module, (WIDTH,), 8)
    with interpreted(again) as pipeline:
        assert_match(pipeline_gradients(pipeline, again, x, y)[1], autograd(module, x, y, 4)[1])


def test_one_small_board_narrows_the_words_of_all(stored):
    _, plan, path = stored
    small = device_from({"base": "zcu104", "name": "small", "regions": {"lut": [70_000]}})
    again = edited(path, cluster="zcu104+small", devices=[small.model_dump(mode="json")])
    assert design_of(again).fits
    assert (design_of(again).network.lanes, decisions(again)) == (4, decisions(plan))


def test_it_is_refused_with_the_cause_if_nothing_fits(stored):
    with pytest.raises(bp.InputError, match=r"stage 0 .* BRAM18 where .* Nothing else fits"):
        on_smaller_boards(stored[2], bram36=[8], uram=[0])


def test_a_stage_on_a_gpu_recomputes_if_it_must(tmp_path):
    module = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(8)))
    model = models.export(module, (8,), tmp_path / "m.onnx")
    options = {"stages": 2, "micro_batches": 4, "schedule": "1f1b-so"}
    plan = bp.plan(model, "2xv100", batch=4096, **options)
    plan.save(tmp_path / "plan.json")

    def with_memory(share):
        size = int(share * bp.simulate(plan).stages[0].peak_memory_bytes)
        gpu = device_from({"base": "v100", "name": "v100", "memory": {"bytes": size}})
        return edited(tmp_path / "plan.json", devices=[gpu.model_dump(mode="json")])

    again = with_memory(0.9)
    assert [stage.recomputes for stage in bp.simulate(again).stages] == [True, False]
    assert decisions(again) == decisions(plan)
    with pytest.raises(bp.InputError, match="too much"):
        with_memory(0.1)
