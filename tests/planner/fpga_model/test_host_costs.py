"""What the host adds to a design's times, worked out by hand from the U250's file."""

import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._planner.plan import design_of
from support.designs import forced_plan

LAUNCH, HOST_RATE, PCIE_RATE, HERTZ = 60e-6, 5e9, 15.75e9, 300e6
WEIGHT_BYTES = 4 * 64 * 64


@pytest.fixture(scope="module")
def tied():
    first, middle, last = (nn.Linear(64, 64, bias=False) for _ in range(3))
    last.weight = first.weight
    return bp.from_torch(nn.Sequential(first, middle, last), torch.randn(2, 64))


def in_the_kernel(design, *routines):
    """In the slowest kernel that has each routine."""
    return sum(max(x.cycles.get(name, 0) for x in design.programs) for name in routines) / HERTZ


def test_every_call_is_launched(tied):
    design = design_of(forced_plan(tied, 4, 2, schedule="zb-h1"))
    for name in ("forward", "backward", "weights", "clear", "report", "update"):
        assert getattr(design.times[0], name) == pytest.approx(LAUNCH + in_the_kernel(design, name))
    assert design.times[0].recompute == 0


def test_a_pass_with_nothing_to_do_is_launched_too():
    model = bp.from_torch(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4))
    design = design_of(forced_plan(model, 4, 2, [1], schedule="zb-v"))
    assert design.run_times[0][1].weights == LAUNCH


@pytest.mark.parametrize(("cluster", "on_one_link"), [(None, 1), ("u250", 2)])
def test_a_tie_costs_its_own_bytes_on_the_links_that_it_crosses(cluster, on_one_link, tied):
    """Its two holders lie on boards of their own, or in two regions of one."""
    design = design_of(forced_plan(tied, 4, 2, [1, 2], cluster=cluster))
    on_the_link = WEIGHT_BYTES * (1 / PCIE_RATE + 1 / HOST_RATE)
    back = LAUNCH + on_one_link * on_the_link + in_the_kernel(design, "load_shared")
    assert [x.exchange for x in design.times] == pytest.approx([back, 0, back])
    first = design.times[0]
    assert first.store_shared == pytest.approx(
        LAUNCH + design.programs[0].cycles["store_shared"] / HERTZ
    )
    assert [x.seconds for x in first.download] == pytest.approx([on_the_link])
    assert first.adding == pytest.approx(WEIGHT_BYTES / HOST_RATE)
    exchange, update = ([x for x in design.events if x.name == y] for y in ("exchange", "update"))
    assert {x.start for x in update} == {exchange[-1].end}


def test_data_parallelism_calls_its_exchange_an_all_reduce(tied):
    design = design_of(forced_plan(tied, 4, 2, schedule="dp", shares=[1, 1]))
    assert [(x.all_reduce > LAUNCH, x.exchange) for x in design.times] == [(True, 0)] * 2
