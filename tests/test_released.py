"""Every file that a release wrote opens."""

import inspect
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bapipe_hls as bp
from bapipe_hls._cluster.cluster_spec import parse_cluster
from bapipe_hls._report.measured import read_measured
from bapipe_hls._training.checkpoint import read_checkpoint
from bapipe_hls._training.data_file import read_data
from support.forks import finish, forked

RELEASE = Path(__file__).parents[2] / "shared" / "released" / "96d7340"
FILES = sorted(str(x.relative_to(RELEASE)) for x in RELEASE.rglob("*") if x.is_file())
pytestmark = pytest.mark.skipif(not FILES, reason="the released files are not beside this checkout")


def open_plan(path):
    stored, plan = json.loads(path.read_text()), bp.load_plan(path)
    assert (plan.batch, plan.micro_batches) == (stored["batch"], stored["micro_batches"])
    assert plan.schedule == stored["schedule"]
    assert [list(x.layers) for x in bp.simulate(plan).stages] == [
        x["layers"] for x in stored["stages"]
    ]


def open_profile(path):
    plan = bp.plan(
        bp.load(RELEASE / "model.onnx"), "2xcpu", batch=16, micro_batches=4, profile=path
    )
    assert "measured" in bp.simulate(plan).basis


def open_trace(path):
    assert read_measured(path, bp.load_plan(RELEASE / "fp32.plan.json")._arrangement)


def open_toml(path):
    entries = tomllib.loads(path.read_text()).get("devices", [path])
    assert len(parse_cluster(path).devices) == len(entries)


def open_data(path):
    graph = bp.load_plan(RELEASE / "fp32.plan.json")._graph
    assert np.array_equal(
        read_data(path, graph, "cross-entropy", print).targets, np.load(path)["y"]
    )


def open_model(path):
    assert bp.load(path)._source.nodes


def open_checkpoint(path):
    assert read_checkpoint(path.parent).position == (0, 48, 64, True, 3)


def open_surface(path):
    """The public names of Python."""
    for name, parameters in json.loads(path.read_text()).items():
        if " " not in name:
            owner, _, method = name.partition(".")
            found = getattr(getattr(bp, owner), method) if method else getattr(bp, owner)
            assert not parameters or set(parameters) <= set(inspect.signature(found).parameters)


OPENERS = {
    ".plan.json": open_plan,
    "profile.json": open_profile,
    "trace.json": open_trace,
    "surface.json": open_surface,
    ".toml": open_toml,
    ".npz": open_data,
    ".onnx": open_model,
    ".safetensors": open_checkpoint,
}


@pytest.mark.parametrize("name", FILES)
def test_it_opens(name):
    (opener,) = (opener for ending, opener in OPENERS.items() if name.endswith(ending))
    opener(RELEASE / name)


def test_its_checkpoint_resumes_to_the_weights_that_the_release_reached(tmp_path):
    (tmp_path / "saved").mkdir()
    shutil.copyfile(
        *(x / "checkpoint.safetensors" for x in (RELEASE / "checkpoint", tmp_path / "saved"))
    )
    command = f"train {RELEASE}/fp32.plan.json --data {RELEASE}/data.npz --lr 0.01 --steps 6"
    finish(forked(tmp_path, f"{command} --checkpoint saved --resume -o out.onnx"), tmp_path)
    found, expected = (
        {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
        for path in (tmp_path / "out.onnx", RELEASE / "step-6.onnx")
    )
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-6, err_msg=name)
