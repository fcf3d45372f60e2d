"""Torch's answer for a training step, and what it means to match it."""

import copy

import numpy as np
import torch
from torch.nn import functional

from bapipe_hls._planner.plan import design_of
from bapipe_hls._recipe.registry import LOSSES
from bapipe_hls._training.data import checked_batch


def _loss_sum(output, targets, loss):
    """Sequence models have their classes last."""
    if loss == "mse":
        return functional.mse_loss(output, targets.double(), reduction="sum")
    return functional.cross_entropy(output.flatten(0, -2), targets.flatten(), reduction="sum")


def random_data(module, shape, count, loss="cross-entropy", seed=0):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(count, *shape, generator=random)
    outputs = copy.deepcopy(module).eval()(x)
    if loss == "mse":
        return x, torch.randn(outputs.shape, generator=random)
    return x, torch.randint(outputs.shape[1], (count,), generator=random)


def accumulate(module, x, y, samples, loss="cross-entropy"):
    """Adds the whole batch's gradient to `module`, by micro-batches. Returns the mean loss."""
    inputs = [
        t.double() if t.is_floating_point() else t for t in (x if isinstance(x, tuple) else [x])
    ]
    total, count = 0.0, y.numel() if loss == "mse" else (y != -100).sum()
    for *xs, ys in zip(*(t.split(samples) for t in (*inputs, y)), strict=True):
        part = _loss_sum(module(*xs), ys, loss) / count
        part.backward()
        total += part.item()
    return total


def autograd(module, x, y, samples, loss="cross-entropy"):
    module = copy.deepcopy(module).double()
    value = accumulate(module, x, y, samples, loss)
    return value, {n: p.grad.numpy() for n, p in module.named_parameters() if p.grad is not None}


def pipeline_gradients(pipeline, plan, x, y, seed=0):
    network = design_of(plan).network
    loss = LOSSES[network.recipe.loss](network.graph)
    report = pipeline.accumulate(checked_batch(network.graph, loss, x, y), seed)
    assert not report.non_finite_stages
    return report.loss, pipeline.gradients()


def assert_match(found, expected, tolerance=1e-4):
    """Each tensor within `tolerance` of its norm, plus a hundredth of that of all of them."""
    assert found.keys() == expected.keys()
    whole = np.sqrt(sum(np.sum(np.square(np.asarray(value))) for value in expected.values()))
    assert whole > 0
    for name, value in expected.items():
        assert np.shape(found[name]) == np.shape(value), name
        error = np.linalg.norm(np.asarray(found[name], float) - np.asarray(value))
        assert error <= tolerance * (np.linalg.norm(value) + whole / 100), name
