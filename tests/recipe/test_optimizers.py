"""Every optimizer against torch.optim. A new one needs only its entry in `IN_TORCH`.

Adam amplifies rounding, so the gradients are given, and not computed.
"""

from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch

import bapipe_hls as bp
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_hls._training.run import TrainingRun
from support.designs import forced_plan

IN_TORCH = {
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}

pytestmark = [
    pytest.mark.parametrize("weight_decay", [None, 0.1]),
    pytest.mark.parametrize("name", OPTIMIZERS),
]


def assert_updates_as_torch(name, weight_decay, start, update):
    """`update(gradients, lr, step)` returns the weights, and the list of moments, by name."""
    weights = {key: torch.tensor(value) for key, value in start.items()}
    options = {} if weight_decay is None else {"weight_decay": weight_decay}
    optimizer, random = IN_TORCH[name](weights.values(), **options), np.random.default_rng(0)
    for step in range(1, 11):
        lr = optimizer.param_groups[0]["lr"] = 0.1 / step
        for value in weights.values():
            scales = 10.0 ** random.integers(-9, 1, value.shape)
            value.grad = torch.tensor(random.normal(0, scales), dtype=torch.float32)
        gradients = {key: value.grad.numpy().copy() for key, value in weights.items()}
        found, moments = update(gradients, lr, step)
        optimizer.step()
    for key, value in weights.items():
        np.testing.assert_allclose(found[key], value, rtol=0, atol=1e-6)
        for moment, own in zip(OPTIMIZERS[name].moments, moments, strict=True):
            np.testing.assert_allclose(own[key], optimizer.state[value][moment], rtol=0, atol=1e-6)


def test_in_the_kernels(name, weight_decay, mlp_file):
    def update(gradients, lr, step):
        run.backend.set_gradients(gradients)
        run.backend.step_optimizer(lr, run.weight_decay, step)
        return run.state_dict(), run.backend.moments()

    plan = forced_plan(bp.load(mlp_file), 2, 2, optimizer=name)
    with TrainingRun(plan, lr=0.01, weight_decay=weight_decay) as run:
        run.start()
        assert_updates_as_torch(name, weight_decay, run.state_dict(), update)


def test_on_torch(name, weight_decay):
    optimizer, weight = OPTIMIZERS[name], torch.linspace(-1, 1, 30)
    function = getattr(import_module(f"torch.optim.{optimizer.torch_name}"), optimizer.torch_name)
    moments = [[torch.zeros_like(weight)] for _ in optimizer.moments]
    decay = optimizer.weight_decay if weight_decay is None else weight_decay

    def update(gradients, lr, step):
        gradient = torch.from_numpy(gradients["w"])
        optimizer.on_torch(function, [weight], [gradient], moments, lr, decay, step)
        return {"w": weight}, [{"w": moment} for (moment,) in moments]

    assert_updates_as_torch(name, weight_decay, {"w": weight.numpy()}, update)
