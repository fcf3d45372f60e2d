import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._frontend import saving as writing
from bapipe_hls._planner.plan import contents_of
from support import models
from support.graphs import small_mlp


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model = bp.load(small_mlp(folder / "mlp.onnx"))
    plan = bp.plan(model, "u50+kv260", batch=8, stages=2, freeze="b1", optimizer="adamw")
    plan.save(folder / "plans" / "plan.json")
    return plan, folder


@pytest.fixture
def saved(original, tmp_path):
    """The plan, and its file in a copy of its folder."""
    plan, folder = original
    return plan, shutil.copytree(folder, tmp_path / "copy") / "plans" / "plan.json"


def test_a_stored_plan_of_version_1_opens_whole(tmp_path):
    """The files in `version_1` stand for users' own, and must never be written again."""
    folder = shutil.copytree(Path(__file__).parents[1] / "version_1", tmp_path / "stored")
    bp.load_plan(folder / "plan.json").save(folder / "again.json")
    stored, again = (json.loads((folder / n).read_text()) for n in ("plan.json", "again.json"))
    assert again.items() >= (stored | {"version": 5}).items()


def test_a_plan_moves_with_its_model(saved, tmp_path_factory):
    plan, path = saved
    moved = shutil.move(path.parents[1], tmp_path_factory.mktemp("elsewhere") / "moved")
    again = bp.load_plan(moved / "plans" / "plan.json")
    assert contents_of(again).model.path == moved / "mlp.onnx"
    assert bp.simulate(again) == bp.simulate(plan)
    again.save(moved / "plans" / "again.json")
    assert (moved / "plans/again.json").read_bytes() == (moved / "plans/plan.json").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_opens(saved, encoding):
    plan, path = saved
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert bp.simulate(bp.load_plan(path)) == bp.simulate(plan)


def test_a_changed_model_is_refused(saved):
    small_mlp(saved[1].parents[1] / "mlp.onnx", hidden=6)
    with pytest.raises(bp.InputError, match="has changed"):
        bp.load_plan(saved[1])


@pytest.mark.parametrize(
    ("change", "stage_change", "cause"),
    [
        ({"version": 6}, {}, "format version 6"),
        ({}, {"function_lanes": 3}, "function lanes must divide"),
        ({"format": "other"}, {}, "not a plan"),
        ({"batch": "many"}, {}, "batch: "),
        ({"micro_batches": 3}, {}, "does not divide"),
        ({"schedul": 1}, {}, "Did you mean 'schedule'"),
        ({}, {"layers": ["fc2"]}, "each of the model's layers once"),
        ({}, {"board": 2}, "is not in 1xu50"),
        ({}, {"array_rows": 7}, "multiples of"),
        ({}, {"vector_lanes": 2**70}, "vector_lanes: Input should be less"),
        ({"lanes": None}, {}, "needs `lanes`"),
    ],
)
def test_edits_are_checked(saved, change, stage_change, cause):
    data = json.loads(saved[1].read_text()) | change
    data["stages"][0] |= stage_change
    saved[1].write_text(json.dumps(data))
    with pytest.raises(bp.InputError, match=cause):
        bp.load_plan(saved[1])


def test_two_stages_cannot_share_a_region(saved):
    data = json.loads(saved[1].read_text())
    data["stages"][0] |= {key: data["stages"][1][key] for key in ("board", "region")}
    saved[1].write_text(json.dumps(data))
    with pytest.raises(bp.InputError, match=r"Stage 1 .* is taken"):
        bp.load_plan(saved[1])


def test_a_plan_does_not_replace_its_model(original):
    plan, folder = original
    with pytest.raises(bp.InputError, match="also an input"):
        plan.save(folder / "mlp.onnx")


def test_warnings_reach_python_once_at_the_callers_line(tmp_path):
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    model = models.export(module, (8,), tmp_path / "m.onnx")
    with pytest.warns(bp.PlanWarning, match="only 2 sample") as planned:
        plan = bp.plan(model, "cpu", batch=32, micro_batches=16)
    plan.save(tmp_path / "plan.json")
    with pytest.warns(bp.PlanWarning) as loaded:
        bp.load_plan(tmp_path / "plan.json")
    for caught in (planned, loaded):
        assert [(str(x.message), x.filename) for x in caught] == [(*plan.warnings, __file__)]


def test_a_torch_model_too_large_for_one_file_is_saved_with_its_plan(tmp_path, monkeypatch):
    module = nn.Linear(64, 8)
    plan = bp.plan(bp.from_torch(module, torch.randn(2, 64)), "cpu", batch=4)
    monkeypatch.setattr(writing, "SINGLE_FILE_BYTES", 1000)
    plan.save(tmp_path / "plan.json")
    again = bp.load_plan(tmp_path / "plan.json")
    assert sorted(x.suffix for x in contents_of(again).model._files) == [".data", ".onnx"]
    assert contents_of(again).graph.values()["weight"].tolist() == module.weight.tolist()
