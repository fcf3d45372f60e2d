"""Whole training runs on real images."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import bapipe_hls as bp
from bapipe_hls._demo.digits import INPUT, digits
from support import models
from support.designs import even_cuts, forced_plan

pytestmark = pytest.mark.usefixtures("as_users_compile")

BATCH, EPOCHS = 32, 8


def resized(batch, shape):
    images = torch.from_numpy(batch.inputs[INPUT])
    if len(shape) == 1:
        return images.flatten(1)[:, 7 : 7 + shape[0]], batch.targets
    images = functional.interpolate(images, shape[1:], mode="bilinear")
    return images.expand(-1, *shape), batch.targets


def accuracy(model, shape, precision):
    (x, y), (test_x, test_y) = (resized(part, shape) for part in digits())
    # The design is fixed, so that the two runs differ in nothing but the number format.
    plan = forced_plan(
        model, BATCH, BATCH // 2, even_cuts(model, 2), 8, precision=precision, optimizer="adam"
    )
    random = np.random.default_rng(0)
    order = np.concatenate([random.permutation(len(y)) for _ in range(EPOCHS)])
    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    with bp.Trainer(plan, lr=0) as trainer:
        for step, chosen in enumerate(batches):
            trainer.step(
                x[chosen], y[chosen], lr=5e-3 * math.cos(math.pi / 2 * step / len(batches))
            )
        return np.mean(trainer.predict(test_x).argmax(axis=1) == test_y)


# Any change of rounding sends a run down another path. For so narrow a ResNet that moves one run's
# accuracy by more than a point either way, so its figure is a mean over seeds.
@pytest.mark.parametrize(
    ("build", "seeds"),
    [
        (models.mlp, 1),
        pytest.param(models.lenet, 1, marks=pytest.mark.slow),
        pytest.param(models.vgg, 1, marks=pytest.mark.slow),
        pytest.param(models.resnet, 16, marks=pytest.mark.slow),
    ],
)
def test_bfp16_is_within_a_point_of_fp32(build, seeds, tmp_path):
    runs = []
    for seed in range(seeds):
        module, shape = models.seeded(build, seed)
        shape = (3, 24, 24) if build is models.resnet else shape
        model = models.export(module, shape, tmp_path / "m.onnx")
        runs.append([accuracy(model, shape, precision) for precision in ("fp32", "bfp16")])
    exact, bfp16 = np.mean(runs, axis=0)
    print(f"fp32 and bfp16, by seed: {np.round(runs, 3).tolist()}")
    assert exact > 0.9
    assert abs(bfp16 - exact) <= 0.01
