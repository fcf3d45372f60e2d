"""What a stage gets of its board's memory and links."""

from types import SimpleNamespace

import pytest
from torch import nn

from bapipe_hls._cluster.cluster_spec import parse_cluster
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._codegen.wiring import wire
from bapipe_hls._fpga.units.movers import FULL_PACE, RELAY
from bapipe_hls._planner.fpga_model.ports import (
    allocated_bytes,
    beside_the_kernel,
    dram_pace,
    largest_buffer_bytes,
    link_pace,
)
from bapipe_hls._planner.plan import design_of
from bapipe_host.board import BoardStage
from support import models
from support.designs import forced_plan, sources_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    module = nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 4))
    return models.export(module, (64,), tmp_path_factory.mktemp("ports") / "m.onnx")


@pytest.mark.parametrize(("name", "channels"), [("u250", 4), ("vcu118", 2), ("vcu129", 1)])
def test_a_boards_regions_together_get_no_more_than_its_channels_give(name, channels):
    workers = parse_cluster(name).workers
    rate = sum(64 * worker.hertz * FULL_PACE / dram_pace(worker, 16) for worker in workers)
    assert rate == pytest.approx(0.9 * channels * 19.2e9, rel=0.01)


def test_a_bank_that_is_named_twice_is_shared(tmp_path):
    names = '["DDR[0]", "DDR[0]", "DDR[2]", "DDR[2]"]'
    (tmp_path / "two.toml").write_text(f'base = "u250"\n[banks]\nnames = {names}')
    assert parse_cluster(tmp_path / "two.toml").devices[0].region_bytes_per_second == 19.25e9 / 2


def test_a_stream_waits_for_a_receiver_with_a_slower_clock(tmp_path):
    (tmp_path / "slow.toml").write_text('base = "u250"\n[clock]\nmhz = 100')
    cluster = parse_cluster(f"u250+{tmp_path}/slow.toml", "aurora")
    fast, slow = cluster.workers[3:5]
    assert link_pace(cluster, fast, slow, 16) == 3 * FULL_PACE
    assert link_pace(cluster, slow, fast, 16) == FULL_PACE


def test_the_largest_buffer_of_a_card_is_below_4_gib_in_whole_pages():
    pages = -(-largest_buffer_bytes(parse_cluster("u250").workers[0], 16) // 4096)
    assert pages == 2**20 - 1


def test_a_region_can_allocate_only_from_its_own_bank():
    def gibibytes(*spec):
        return [x.board.allocatable_bytes(x.region) / 2**30 for x in parse_cluster(*spec).workers]

    assert gibibytes("u200+u280+u50+kv260") == [16, 16, 16, 8, 16, 16, 4, 4, 1000 / 1024]
    assert gibibytes("u200+kv260", None, "3 GiB") == [1, 1, 1, 3]


@pytest.mark.parametrize("options", [{}, {"cluster": "u250", "band_values": 256}])
def test_the_planner_counts_what_the_host_allocates(model, options):
    plan = forced_plan(model, 8, 2, cuts=[2], **options)
    manifest, floats = manifest_of(design_of(plan), sources_of(plan)), []
    unit = SimpleNamespace(allocate=lambda _, count: floats.append(count), set=lambda **_: None)
    for stage, program in zip(manifest.stages, design_of(plan).programs, strict=True):
        floats.clear()
        BoardStage(stage, SimpleNamespace(remedy="", unit=lambda _: unit), 1)
        assert allocated_bytes(program) == 4 * sum(floats)


def test_a_stage_that_outgrows_its_contiguous_pool_is_named(model, tmp_path):
    (tmp_path / "tight.toml").write_text('base = "zcu104"\n[memory]\nregion_bytes = ["100 kB"]')
    assert forced_plan(model, 8, 2, cuts=[2], cluster="2xzcu104").warnings == ()
    (warning,) = forced_plan(model, 8, 2, cuts=[2], cluster=f"2x{tmp_path}/tight.toml").warnings
    assert "stage 0" in warning
    assert "where 100.00 kB can be allocated. Boot it with at least cma=1M" in warning


@pytest.mark.parametrize("places", [(), (2, 3, 4, 6, 7, 5)], ids=["in order", "SLR1 last"])
def test_a_region_pays_for_the_relays_that_are_linked_into_it(places, tmp_path):
    module = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
    model = models.export(module, (4,), tmp_path / "m.onnx")
    options = {"cluster": "2xu250", "link": "aurora", "schedule": "1f1b-as", "loss": "mse"}
    plan = forced_plan(model, 6, 1, range(1, 6), places=places, **options)
    design = design_of(plan)
    workers = [stage.worker for stage in design.stages]
    wirings = wire(manifest_of(design, sources_of(plan)), [x.board for x in workers])
    relays = [(x.index, y.region) for x in wirings for y in x.units if y.kernel == "link_relay"]
    assert len(set(relays)) > 1
    for worker, kernel in zip(workers, design.kernels, strict=True):
        others = beside_the_kernel(worker, True, design.receivers_at(worker))
        linked = relays.count((worker.position, worker.region))
        assert kernel.beside.lut - others.lut == linked * RELAY.lut
