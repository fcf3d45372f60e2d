"""Convolutions against autograd, on each set of kernels that oneDNN has for this processor."""

import random

import pytest
import torch
from torch import nn

from bapipe_hls._backends.torch.ranks import launch
from support import models
from support.autograd import autograd, random_data
from support.torch_cases import BATCH, SAMPLES, assert_matches
from support.torch_plans import KeptRanks, torch_plan

pytestmark = pytest.mark.xdist_group("torch ranks")


@pytest.fixture(
    scope="module",
    params=["ALL", "AVX2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("AVX", "SSE41"))],
    autouse=True,
)
def capped_rank(request):
    """oneDNN reads its cap once, so each has a rank of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEDNN_MAX_CPU_ISA", request.param)
        patch.setenv("OMP_NUM_THREADS", "2")  # with one, torch does a 1x1 convolution itself
        ranks = [KeptRanks(1)]

        def living(total):
            if not ranks[-1].is_running:
                ranks.append(KeptRanks(total))
            return ranks[-1]

        patch.setattr(launch, "LocalRanks", living)
        yield
        ranks[-1].close()


def assert_trains_as_torch(layers, shape, folder, samples=4):
    """With oneDNN off here, so that the reference cannot meet its faults."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        body = nn.Sequential(*layers, nn.Tanh(), nn.Flatten())
        module = nn.Sequential(*body, nn.Linear(body(torch.zeros(1, *shape)).numel(), 3))
        model, (x, y) = (
            models.export(module, shape, folder / "m.onnx"),
            random_data(module, shape, 32),
        )
    assert_matches(torch_plan(model, 32, samples), x, y, autograd(module, x, y, samples))


@pytest.mark.parametrize(
    ("channels", "window", "places"),
    [
        (4, {"kernel_size": 1, "stride": 2}, (8, 8)),
        (4, {"kernel_size": 1, "stride": (1, 3), "padding": 1}, (8, 8)),
        (16, {"kernel_size": (3, 1), "stride": (1, 2), "padding": (6, 1)}, (5, 1)),
        (8, {"kernel_size": (2, 5), "stride": 2, "dilation": 2, "padding": (1, 7)}, (14, 1)),
    ],
    ids=["a narrow shortcut", "a padded one", "beside the image", "astride the image"],
)
def test_windows_that_onednn_fails_on(channels, window, places, tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, channels, 3, padding=1), nn.Tanh(), nn.Conv2d(channels, 8, **window)
    assert_trains_as_torch(layers, (3, *places), tmp_path)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(x, marks=pytest.mark.slow) for x in range(12, 150))]
)
def test_seeded_windows(seed, tmp_path):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kind, axes = draw.choice([(nn.Conv1d, 1), (nn.Conv2d, 2), (nn.Conv2d, 2), (nn.Conv2d, 2)])
    layers, channels = [], (colours := draw.choice([1, 3, 6]))
    for _ in range(3):
        groups = draw.choice([1, 1, channels, *(x for x in (2, 3) if channels % x == 0)])
        width = groups * draw.choice([1, 2] if groups > 3 else [1, 2, 4, 7, 8, 17])
        sizes, strides, dilations = (
            draw.choices(x, k=axes) for x in ([1, 1, 2, 3], [1, 2, 3], [1, 1, 4])
        )
        spans = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
        padding = [(span + 1) // 2 + draw.choice([0, 0, 1, 3]) for span in spans]
        layers += [kind(channels, width, sizes, strides, padding, dilations, groups), nn.Tanh()]
        channels = width
    shape = (colours, *draw.choices([3, 8, 13], k=axes))
    assert_trains_as_torch(layers, shape, tmp_path, draw.choice([2, 16]))


@pytest.mark.parametrize("name", ["vgg", "resnet"])
def test_whole_networks(name, exported):
    module, model, x, y = exported(name)
    assert_matches(torch_plan(model, BATCH, SAMPLES), x, y, autograd(module, x, y, SAMPLES))
