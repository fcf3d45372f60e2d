"""Plans of version 1, which release 0.1.0 wrote, and one of version 3."""

import json
import shutil
from pathlib import Path

import pytest

import bapipe_hls as bp
from bapipe_hls._cluster.catalogue import known_boards
from bapipe_hls._planner.plan import design_of


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released") / "stored"
    return shutil.copytree(Path(__file__).parents[1] / "version_1", folder)


@pytest.fixture(scope="module")
def boards(released):
    """Those named `from-` give only a base and a host link. `own-` ones give what they say."""
    return {x.name: x for x in design_of(bp.load_plan(released / "copies.json")).cluster.devices}


def test_a_plan_has_the_clock_that_its_boards_really_ran_at(released, boards):
    assert [x.clock_mhz for x in bp.simulate(bp.load_plan(released / "plan.json")).stages] == [
        187.5,
        187.5,
    ]
    assert [x.clock.mhz for x in boards.values()] == [300, 300, 187.5, 300, 200, 187.5]


@pytest.mark.parametrize("base", ["u50", "u250", "zcu104"])
def test_what_a_copy_inherited_is_corrected(base, boards):
    copy, known = boards[f"from-{base}"], known_boards()[base]
    assert (copy.part, copy.regions, copy.memory) == (known.part, known.regions, known.memory)
    assert copy.host_link.bytes_per_second == 1e9


def test_what_the_user_gave_stays(boards):
    regions = boards["own-regions"].regions
    assert (regions.lut[0], regions.uram) == (420_000, (300, 100, 300, 300))
    assert boards["own-pool"].memory.region_bytes == (2**27,)


def test_it_is_saved_as_todays_version_and_is_not_corrected_twice(released, boards):
    bp.load_plan(released / "copies.json").save(released / "again.json")
    data = json.loads((released / "again.json").read_text())
    assert (data["version"], data["clock_mhz"]) == (5, {"ultra96": 187.5})
    assert design_of(bp.load_plan(released / "again.json")).cluster.devices == (*boards.values(),)
    data["devices"] = json.loads((released / "copies.json").read_text())["devices"]
    (released / "again.json").write_text(json.dumps(data))
    cluster = design_of(bp.load_plan(released / "again.json")).cluster
    assert cluster.devices[1].regions.lut[0] == 420_000


def test_a_lean_plan_of_version_3_keeps_its_engine_and_is_no_slower():
    design = design_of(bp.load_plan(Path(__file__).parents[1] / "version_3" / "r8.json"))
    (stage,) = design.stages
    assert (stage.shape.rows, stage.shape.columns, stage.shape.function_lanes) == (4, 4, 1)
    assert (stage.paged, design.network.tier.window_values) == (8, 20480)
    assert design.recipe.batch / design.step_seconds >= 35.5  # its rate when it was written
