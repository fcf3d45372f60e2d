import copy
import json
import re
import sysconfig
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bapipe_hls as bp
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._executor.kernel_backend import restore_step
from bapipe_hls._planner.plan import design_of
from bapipe_host import xrt_api
from bapipe_host.manifest import ManifestError, TensorLayout, parse_manifest
from bapipe_host.packing import window
from bapipe_host.stage import DeviceError, StageDriver
from support.designs import forced_plan, sources_of


@pytest.fixture
def manifest(mlp_file):
    plan = forced_plan(bp.load(mlp_file), 4, 2, cuts=[1])
    return manifest_of(design_of(plan), sources_of(plan))


def test_a_manifest_comes_back_whole(manifest):
    assert parse_manifest(manifest.to_json()) == manifest


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"version": 7}, {"batch": "4"}, {"stages": [{}]}]
)
def test_other_manifests_are_refused(manifest, change):
    with pytest.raises(ManifestError, match="version 1"):
        parse_manifest(json.dumps(json.loads(manifest.to_json()) | change))


# What the last release to write version 3 wrote for these plans.
VERSION_3 = json.loads(Path(__file__).with_name("manifests_version_3.json").read_text())
PLACED = {
    "by the host": {"cuts": [1]},
    "streamed": {"cuts": [1], "cluster": "u250"},
    "dp": {"schedule": "dp", "shares": [1, 1]},
}


@pytest.mark.parametrize("name", PLACED)
def test_a_manifest_of_version_3_describes_the_same_step(name, mlp_file):
    plan = forced_plan(bp.load(mlp_file), 4, 2, **PLACED[name])
    old, new = (
        parse_manifest(json.dumps(VERSION_3[name])),
        manifest_of(design_of(plan), sources_of(plan)),
    )
    assert (old.ports, restore_step(old)) == (new.ports, restore_step(new))
    assert restore_step(new)[1] == list(map(list, design_of(plan).action_lists))
    for before, now in zip(old.stages, new.stages, strict=True):
        assert (before.runs, before.receivers) == (now.runs, now.receivers)
        assert {replace(x, modelled_cycles=0) for x in before.actions} < {
            replace(x, modelled_cycles=0) for x in now.actions
        }


def test_a_manifest_of_version_1_still_opens():
    old = copy.deepcopy(VERSION_3["by the host"]) | {"version": 1}
    del old["batchnorm"], old["ports"]["smoothing"]
    assert parse_manifest(json.dumps(old)) == parse_manifest(json.dumps(VERSION_3["by the host"]))


def test_a_manifest_of_version_5_still_opens(manifest):
    text = re.sub(r',\s*"turned": false', "", manifest.to_json())
    assert "turned" not in text
    assert parse_manifest(json.dumps(json.loads(text) | {"version": 5})) == manifest


def test_a_message_of_the_wrong_length_never_reaches_the_kernel(manifest):
    with pytest.raises(ValueError, match="stage_0 takes 16 float32 values for forward"):
        StageDriver(manifest.stages[0], device=None).run("forward", np.zeros(15, np.float32))


def test_a_distributions_xrt_is_used_only_if_it_looks_beside_itself(tmp_path, monkeypatch):
    """A recent one has its folder compiled in. An older one would look in lib, and abort."""
    own = f"lib/{sysconfig.get_config_var('MULTIARCH')}"
    (tmp_path / own).mkdir(parents=True)
    (tmp_path / own / "libxrt_core.so.2").touch()
    monkeypatch.setenv("XILINX_XRT", str(tmp_path))
    (library := tmp_path / own / "libxrt_coreutil.so.2").write_text(f"\0{own}\0")
    assert xrt_api._library() == str(library)
    library.write_text(f"\0$ORIGIN/../../{own}\0")
    with pytest.raises(DeviceError, match="XRT was not found"):
        xrt_api._library()


def test_a_placement_cannot_leave_its_message():
    assert window(np.arange(8), TensorLayout(1, [2, 2], [4, 1])).tolist() == [[1, 2], [5, 6]]
    with pytest.raises((TypeError, ValueError), match="buffer"):
        window(np.arange(8), TensorLayout(3, [2, 2], [4, 1]))
