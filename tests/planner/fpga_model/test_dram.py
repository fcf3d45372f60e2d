"""No plan asks a board for more DRAM than the host can allocate there."""

import json
import math
import re

import pytest
from torch import nn

import bapipe_hls as bp
from bapipe_hls._backends.boards.rigs.rehearsal import write_rehearsal
from bapipe_hls._cluster.catalogue import device_from
from bapipe_hls._planner.fpga_model.ports import allocated_bytes, buffer_bytes
from bapipe_hls._planner.fpga_model.range_costs import RangeCosts
from bapipe_hls._planner.plan import contents_of, design_of
from support import models
from support.designs import forced_plan

# Whole layers and a small chip keep the searches short.
SMALL_CHIP = (
    "[regions]\nlut = [110_000, 110_000]\ndsp = [400, 400]\nbram36 = [200, 200]\nuram = [0, 0]"
)
OPTIONS = {"batch": 256, "micro_batches": 128, "precision": "fp32", "split_layers": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The most even cut carries 256 values a sample, and the last one 8."""
    module = nn.Sequential(nn.Linear(16, 256), nn.Linear(256, 8), nn.Linear(8, 4))
    return models.export(module, (16,), tmp_path_factory.mktemp("dram") / "m.onnx")


def board(folder, base, *tables):
    (folder / "mine.toml").write_text("\n".join([f'base = "{base}"', *tables]))
    return folder / "mine.toml"


def banks_of(size):
    return f"[memory]\nregion_bytes = [{size}, {size}]"


def allocated(plan):
    return list(map(allocated_bytes, design_of(plan).programs))


@pytest.fixture(scope="module")
def roomy(model, tmp_path_factory):
    return bp.plan(
        model, board(tmp_path_factory.mktemp("b"), "u50", SMALL_CHIP), stages=2, **OPTIONS
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cluster": "u250"},
        {"cluster": "u250", "band_values": 256, "schedule": "zb-h1"},
        {"band_values": 256, "state_in_dram": True, "recomputes": [0], "optimizer": "adam"},
    ],
)
def test_the_search_counts_most_of_a_layouts_dram_and_never_more(model, options):
    design = design_of(forced_plan(model, 16, 2, cuts=[1], **options))
    costs = RangeCosts(design.network)
    for program in design.programs:
        layout, where = program.layout, costs.where(program.layout.layers)
        largest, whole = costs.dram.sizes(layout.passes, layout.streams)[:, *where]
        assert 0.9 * allocated_bytes(program) < whole <= allocated_bytes(program)
        assert largest <= max(buffer_bytes(program))


def test_the_search_cuts_elsewhere_to_fit_a_bank(model, roomy, tmp_path):
    room = max(allocated(roomy)) - 4  # so near that only a layout shows it
    plan = bp.plan(model, board(tmp_path, "u50", SMALL_CHIP, banks_of(room)), stages=2, **OPTIONS)
    assert max(allocated(plan)) <= room
    assert plan.warnings == ()
    assert [design_of(plan).uses(i)[-1][1:3] for i in (0, 1)] == [
        (x, room) for x in allocated(plan)
    ]


def test_regions_that_share_a_bank_fit_it_together(model, roomy, tmp_path):
    room, names = max(allocated(roomy)), '[banks]\nnames = ["HBM[0:15]", "HBM[15]"]'
    cluster = board(tmp_path, "u50", SMALL_CHIP, banks_of(room), names)
    assert sum(allocated(bp.plan(model, cluster, stages=2, **OPTIONS))) <= room


@pytest.mark.parametrize(
    ("names", "sharers"),
    [
        (["DDR[0]", "DDR[1]", "ddr[0]", "HBM[0]"], {0, 2}),
        (["HBM[0:3]", "HBM[6:7]", "HBM[3:6]", "HBM[8]"], {0, 1, 2}),
        (["DDR[0]", "DDR[1]"], {0, 1, 2, 3}),
    ],
)
def test_which_regions_share_a_bank(names, sharers):
    mine = device_from({"base": "u250", "name": "mine", "banks": {"names": names}})
    assert mine.bank_sharers(0) == sharers


def test_no_buffer_is_larger_than_xrt_takes(model, roomy, monkeypatch, tmp_path):
    most = max(max(buffer_bytes(x)) for x in design_of(roomy).programs) - 4
    monkeypatch.setattr("bapipe_hls._planner.fpga_model.ports._MOST_XRT_BYTES", most)
    plan = bp.plan(model, board(tmp_path, "u50", SMALL_CHIP), stages=2, **OPTIONS)
    assert max(max(buffer_bytes(x)) for x in design_of(plan).programs) <= most


@pytest.mark.parametrize(
    ("base", "tables", "holder"),
    [
        ("u50", (SMALL_CHIP, banks_of(50_000)), "bank"),
        ("pynq-z2", ("[memory]\nbytes = 50_000",), "board"),
    ],
)
def test_what_no_cut_fits_into_dram_is_refused(base, tables, holder, model, tmp_path):
    with pytest.raises(bp.InputError, match=f"of DRAM where its {holder} has 50.00 kB: .* host's"):
        bp.plan(model, board(tmp_path, base, *tables), **OPTIONS)


def test_a_plan_that_fits_the_pool_is_preferred_to_a_faster_one(model, tmp_path):
    options = {"batch": 64, "precision": "fp32", "split_layers": False}
    fastest = bp.plan(model, "pynq-z2", **options)
    pool = max(allocated(fastest)) - 4
    cluster = board(tmp_path, "pynq-z2", f"[memory]\nregion_bytes = [{pool}]")
    plan = bp.plan(model, cluster, **options)
    assert max(allocated(plan)) <= pool
    assert plan.warnings == ()
    assert contents_of(plan).runners_up[0].name == "with cma=1M"
    assert contents_of(plan).runners_up[0].step_seconds == bp.simulate(fastest).step_seconds
    plan.save(tmp_path / "plan.json")
    assert design_of(bp.load_plan(tmp_path / "plan.json")).cluster.devices[0].memory.bytes == 2**29


def test_where_none_fits_the_pool_the_boot_setting_is_named(model, tmp_path):
    cluster = board(tmp_path, "pynq-z2", '[memory]\nregion_bytes = ["50 kB"]')
    with pytest.warns(bp.PlanWarning) as caught:
        plan = bp.plan(model, cluster, **OPTIONS)
    [size] = re.findall(r"cma=(\d+)M", str(caught[0].message))
    assert int(size) == math.ceil(max(allocated(plan)) / 2**20)
    assert (bp.generate(plan, tmp_path / "hw") / "manifest.json").is_file()


def test_a_stored_plan_that_overfills_a_bank_opens_but_is_kept_from_boards(roomy, tmp_path):
    roomy.save(tmp_path / "plan.json")
    stored = json.loads((tmp_path / "plan.json").read_text())
    stored["devices"][0]["memory"]["region_bytes"] = [50_000, 50_000]
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    with pytest.warns(bp.PlanWarning, match="cannot run on real boards"):
        plan = bp.load_plan(tmp_path / "plan.json")
    assert bp.simulate(plan) == bp.simulate(roomy)
    for use in (bp.generate, write_rehearsal, lambda x, y: bp.Trainer(x, "xrt", lr=1, build=y)):
        with pytest.raises(bp.InputError, match=r"stage 0 .* its bank has 50.00 kB. Plan again"):
            use(plan, tmp_path / "hw")
    assert not (tmp_path / "hw").exists()
