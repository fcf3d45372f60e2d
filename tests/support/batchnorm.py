"""Models with BatchNorm, and a whole step of them against torch."""

import copy

import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

import bapipe_hls as bp
from bapipe_hls._planner.plan import contents_of
from bapipe_hls._recipe.losses.cross_entropy import CrossEntropy
from bapipe_hls._training.data import checked_batch
from support import models
from support.autograd import assert_match, random_data
from support.graphs import node, write_graph

MOMENTA = (0.5, 0.875, 0.75)


def images():
    layers = [models.conv_norm(2, 5, 3, 1), nn.Tanh(), models.conv_norm(5, 4, 3, 2), nn.Tanh()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3)), (2, 8, 8)


def features(dropout=0.0, depth=2):
    layers = [nn.Linear(6, 7, bias=False)]
    for _ in range(depth):
        layers += [nn.Dropout(dropout)] * (dropout > 0)
        layers += [nn.BatchNorm1d(7, momentum=0.3), nn.Linear(7, 7, bias=False)]
    return nn.Sequential(*layers), (6,)


def exported(build, folder):
    """The module, its input's shape, and its model."""
    module, shape = models.seeded(build)
    model = models.export(module, shape, folder / "model.onnx")
    stored = {x.name: numpy_helper.to_array(x) for x in model._proto.graph.initializer}
    for name, statistic in statistics_of(module).items():  # tracing has moved the file's
        statistic[:] = stored[name]
    return module, shape, model


def three_calls(folder):
    """One BatchNorm on three branches, with a momentum for each call. Layers 0 to 2 are products,
    and 3 to 5 the calls."""

    def forward(m, x):
        norm, total = m.norm, 0
        for product, momentum in zip((m.a, m.b, m.c), MOMENTA, strict=True):
            norm.momentum = 1 - momentum
            total = total + norm(product(x))
        return total

    torch.manual_seed(0)
    products = {name: nn.Linear(6, 5, bias=False) for name in "abc"}
    module = models.Function(forward, norm=nn.BatchNorm1d(5), **products)
    module.norm.running_mean.normal_()
    tensors = {name: x.numpy() for name, x in module.state_dict().items() if x.ndim}
    shared = [name for name in tensors if name.startswith("norm")]
    nodes = [node("Gemm", ["x", f"{name}.weight"], [name], transB=1) for name in products]
    for name, momentum in zip(products, MOMENTA, strict=True):
        nodes.append(node("BatchNormalization", [name, *shared], [f"n{name}"], momentum=momentum))
    nodes += [node("Add", ["na", "nb"], ["sum"]), node("Add", ["sum", "nc"], ["y"])]
    return module, (6,), bp.load(write_graph(folder / "calls.onnx", nodes, ["batch", 6], tensors))


def statistics_of(module):
    return {name: x.numpy() for name, x in module.named_buffers() if "running" in name}


def assert_steps(backend, plan, module, shape, steps, tolerance=1e-4):
    """Each of `steps` has its micro-batches' sizes. The weights stay, and the statistics move."""
    module = copy.deepcopy(module).double()
    for seed, sizes in enumerate(steps):
        x, y = random_data(copy.deepcopy(module).float(), shape, sum(sizes), seed=seed)
        x[0] += 2  # padding repeats a first sample, so this one would show
        module.zero_grad()
        parts = zip(x.double().split(sizes), y.split(sizes), strict=True)
        loss = sum(functional.cross_entropy(module(a), b, reduction="sum") for a, b in parts)
        (loss / len(y)).backward()

        report = backend.accumulate(
            checked_batch(contents_of(plan).graph, CrossEntropy(contents_of(plan).graph), x, y),
            seed,
        )
        assert report == (pytest.approx(loss.item() / len(y), rel=tolerance), [])
        gradients = {name: weight.grad.numpy() for name, weight in module.named_parameters()}
        assert_match(backend.gradients(), gradients, tolerance)
        backend.share_tied_gradients()
        assert backend.step_optimizer(0.0, 0.0, seed + 1) == []
        expected, found = statistics_of(module), backend.values()
        assert_match({name: found[name] for name in expected}, expected, tolerance / 10)

    outputs, faults = backend.infer(
        checked_batch(contents_of(plan).graph, CrossEntropy(contents_of(plan).graph), x, y).inputs
    )
    assert faults == []
    assert_match({"y": outputs}, {"y": module.eval()(x.double()).detach().numpy()}, tolerance)
