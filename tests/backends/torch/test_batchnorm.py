"""BatchNorm over short batches and with several calls, on Gloo ranks."""

from functools import partial

import pytest
from torch import nn

from bapipe_hls._backends.torch.ranks import launch
from support import models
from support.autograd import assert_match, pipeline_gradients, random_data
from support.batchnorm import assert_steps, exported, features, three_calls
from support.designs import forced_plan, interpreted
from support.torch_plans import OwnRank, on_torch, torch_gradients, torch_plan

pytestmark = [pytest.mark.usefixtures("shared_ranks"), pytest.mark.xdist_group("torch ranks")]

PLACINGS = [
    {"cuts": [2], "schedule": "gpipe"},
    {"cuts": [2], "schedule": "zb-h1"},
    {"schedule": "dp", "shares": (1, 2)},
]


@pytest.mark.parametrize("placing", PLACINGS)
def test_a_short_batch_trains_as_in_torch(placing, tmp_path):
    module, shape, model = exported(features, tmp_path)
    plan = torch_plan(model, 48, 16, **placing)
    with on_torch(plan) as backend:
        assert_steps(backend, plan, module, shape, [[16, 9], [15, 2], [16, 15, 2], [11]])


@pytest.mark.parametrize("count", [17, 25])
def test_a_short_batch_has_the_kernels_dropout_masks(count, tmp_path):
    module, shape, model = exported(partial(features, dropout=0.25, depth=1), tmp_path)
    x, y = random_data(module, shape, count)
    plan, on_kernels = torch_plan(model, 32, 16, [2]), forced_plan(model, 32, 16, [2])
    with on_torch(plan) as backend, interpreted(on_kernels) as pipeline:
        expected = pipeline_gradients(pipeline, on_kernels, x, y, seed=3)[1]
        assert_match(torch_gradients(backend, plan, x, y, seed=3)[1], expected)


@pytest.mark.parametrize(
    "placing",
    [
        {"cuts": [1]},
        {"cuts": [4, 5], "schedule": "zb-h1"},
        {"cuts": [1, 4], "schedule": "gpipe", "order": [2, 5, 1, 4, 0, 3, 6, 7]},
        {"schedule": "dp", "shares": (1, 2)},
    ],
    ids=["one stage", "a stage for each call", "another order", "replicas"],
)
def test_several_calls_update_the_statistics_in_the_files_order(placing, tmp_path):
    module, shape, model = three_calls(tmp_path)
    plan = torch_plan(model, 48, 16, **placing)
    with on_torch(plan) as backend:
        assert_steps(backend, plan, module, shape, [[16, 16, 16], [16, 9], [11]])


def one_image():
    return nn.Sequential(models.conv_norm(2, 3, 3, 1), nn.Flatten(), nn.Linear(60, 3)), (2, 4, 5)


def one_column():
    def forward(m, x):
        images = m.first(x).tanh().unsqueeze(3).transpose(1, 2)
        return m.last(m.norm(images.contiguous()).flatten(1))  # or autograd is wrong too

    parts = {"first": nn.Linear(4, 3), "norm": nn.BatchNorm2d(3), "last": nn.Linear(27, 3)}
    return models.Function(forward, **parts), (9, 4)


@pytest.mark.parametrize("batchnorm", ["train", "frozen"])
@pytest.mark.parametrize("build", [one_image, one_column])
def test_channels_last_with_an_axis_of_one(build, batchnorm, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "LocalRanks", OwnRank)
    module, shape, model = exported(build, tmp_path)
    plan = torch_plan(model, 6, 3, batchnorm=batchnorm)
    with on_torch(plan) as backend:
        sizes = [[3, 1]] if build is one_image else [[3, 3]]
        assert_steps(backend, plan, module.train(batchnorm == "train"), shape, sizes)
