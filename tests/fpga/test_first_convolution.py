"""A first convolution in DRAM, whose whole window the host lines up as a run of words."""

import numpy as np
import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._planner.fpga_model.breakdown import dsp_shares
from bapipe_hls._planner.plan import design_of
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import checked, forced_plan, interpreted, verify_by_running

IN_DRAM = {"lanes": 8, "band_values": 2048}


def stem(shape, first, frozen=False):
    def body(m, x):
        return m.head(m.first(x).tanh().mean((2, 3)))

    first.requires_grad_(not frozen)
    module = models.Function(body, first=first, head=nn.Linear(5, 3))
    return module, bp.from_torch(module, torch.randn(2, *shape))


def notes(plan, routine):
    phases = design_of(plan).programs[0].layout.phases(routine)
    return [[task.primitive.note for task in phase.tasks] for phase in phases]


def lines_up(plan):
    return bool(design_of(plan).network.training.lined_up)


@pytest.mark.parametrize("seed", range(16))
def test_any_window_matches_torch(seed):
    """Some strides leave the image's last columns unread. The last micro-batch is short."""
    draw = np.random.RandomState(seed)
    torch.manual_seed(seed)
    size, channels = int(draw.randint(2, 5)), int(draw.randint(1, 3))
    stride, padding = (tuple(draw.randint(*ends, 2).tolist()) for ends in ((1, 4), (0, size)))
    shape = (channels, *draw.randint(11, 17, 2).tolist())
    first = nn.Conv2d(channels, 5, size, stride, padding, (int(draw.randint(1, 3)), 1))
    module, model = stem(shape, first)
    plan = forced_plan(model, 4, 2, **IN_DRAM)
    assert lines_up(plan)
    x, y = random_data(module, shape, 3)
    with interpreted(plan) as pipeline:
        _, gradients = pipeline_gradients(pipeline, plan, x, y)
        prediction = pipeline.predict(
            {next(iter(pipeline.manifest.ports.training_inputs)): x.numpy()}
        )
    assert_match(gradients, autograd(module, x, y, 2)[1])
    assert_match({"y": prediction}, {"y": module(x).detach().numpy()})


def test_the_places_that_pad_its_filters_stay_zero():
    """Otherwise they would count in the gradient's norm, and in a block's exponent."""
    module, model = stem((3, 12, 12), nn.Conv2d(3, 5, 3, 2, 1))
    plan = forced_plan(model, 4, 2, optimizer="adam", **IN_DRAM)
    with checked(plan) as pipeline:
        _, gradients = pipeline_gradients(pipeline, plan, *random_data(module, (3, 12, 12), 4))
        (pool,) = pipeline._on_all("store_gradients")
    assert lines_up(plan)
    assert np.count_nonzero(pool) == sum(map(np.count_nonzero, gradients.values()))


@pytest.mark.parametrize(
    "options", [{"precision": "bfp8"}, {"precision": "bfp16", "recomputes": [0], "cuts": [2]}]
)
def test_its_phase_reads_the_message_and_keeps_each_band(options):
    _, model = stem((3, 32, 32), nn.Conv2d(3, 5, 5, 2, 2))
    plan = forced_plan(model, 4, 2, **IN_DRAM, **options)
    (own,) = (x for x in notes(plan, "forward") if any("convolution" in y for y in x))
    assert own[-1] == "receive"
    assert not any("receive" in x for x in notes(plan, "predict"))
    result = verify_by_running(design_of(plan))
    assert result.ok, result


def test_a_frozen_one_keeps_no_input():
    _, model = stem((3, 32, 32), nn.Conv2d(3, 5, 5, 2, 2), frozen=True)
    plan = forced_plan(model, 4, 2, **IN_DRAM)
    assert lines_up(plan)
    assert not any("receive" in x and len(set(x)) > 1 for x in notes(plan, "forward"))
    assert verify_by_running(design_of(plan)).ok


def test_an_array_two_words_high_takes_about_half_the_cycles():
    _, model = stem((1, 64, 64), nn.Conv2d(1, 5, 8, 2, 3))
    seconds = [
        next(
            iter(design_of(forced_plan(model, 4, 2, widths=x, **IN_DRAM)).layer_seconds(0).values())
        )
        for x in ((1, 1, 1), (2, 1, 1))
    ]
    assert seconds[1] < 0.65 * seconds[0]


def test_the_zeros_in_its_words_are_not_counted_as_useful():
    _, model = stem((1, 12, 12), nn.Conv2d(1, 5, 3))
    design = design_of(forced_plan(model, 4, 2, **IN_DRAM, precision="bfp16"))
    limit = design.step_seconds * sum(x.budget.dsp * x.hertz for x in design.cluster.workers)
    assert dsp_shares(design)["useful"] * limit == pytest.approx(4 * (2 * 100 * 9 * 5 + 3 * 5 * 3))


@pytest.mark.parametrize(
    "options", [{"band_values": 256}, {"state_in_dram": True, "paged": 9, "window_values": 256}]
)
def test_it_is_not_lined_up_where_that_would_need_tiles_or_parts(options):
    _, model = stem((3, 32, 32), nn.Conv2d(3, 5, 5, 2, 2))
    assert not lines_up(forced_plan(model, 4, 2, **IN_DRAM | options))


def test_a_window_that_is_dilated_across_the_image_is_not_lined_up():
    module, model = stem((2, 12, 12), nn.Conv2d(2, 5, 3, dilation=(1, 2)))
    plan, (x, y) = forced_plan(model, 4, 2, **IN_DRAM), random_data(module, (2, 12, 12), 4)
    assert not lines_up(plan)
    with interpreted(plan) as pipeline:
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 2)[1])
