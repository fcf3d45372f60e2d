"""A transformer's functions and row reductions, on vector units of several shapes."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from bapipe_hls._backends.torch.layers.functions import dropout_mask
from bapipe_hls._ir.rules.noise import salt_of
from bapipe_hls._planner.plan import design_of
from bapipe_hls._verify.verify import verify
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import checked, forced_plan, interpreted

SHAPE = (9, 18)


def block(dropout=0.0):
    def body(m, x):
        x = m.norm(m.first(x))
        x = x + m.drop((x @ x.transpose(1, 2) / 4 + m.bias).softmax(-1)) @ x
        x = functional.gelu(m.second(x + m.drop(x.tanh())))
        return m.last(x.tanh() + x.sigmoid() + x.erf() + functional.relu6(8 * x))

    torch.manual_seed(0)
    first, second, last = nn.Linear(18, 18), nn.Linear(18, 21), nn.Linear(21, 3)
    parts = {"norm": nn.LayerNorm(18), "drop": nn.Dropout(dropout)}
    parts["bias"] = nn.Parameter(torch.randn(9))
    return models.Function(body, first=first, second=second, last=last, **parts)


def plan_of(module, folder, **options):
    model = models.export(module, SHAPE, folder / "model.onnx")
    return forced_plan(model, 4, 2, loss="mse", optimizer="adamw", **options)


def test_the_kernels_match_autograd(tmp_path):
    module = block()
    plan = plan_of(module, tmp_path, lanes=8, widths=(1, 1, 1), function_lanes=4, band_values=1024)
    x, y = random_data(module, SHAPE, 4, "mse")
    with checked(plan) as pipeline:
        _, gradients = pipeline_gradients(pipeline, plan, x, y)
    assert_match(gradients, autograd(module, x, y, 2, "mse")[1])


@pytest.mark.parametrize(
    ("words", "function_lanes", "folds"),
    [(2, 2, 1), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(1, 1, 2), (2, 8, 1)])],
)
def test_every_shape_gives_the_interpreters_bits(words, function_lanes, folds, tmp_path):
    module = block(0.25)
    shape = {"widths": (1, 1, words), "function_lanes": function_lanes, "folds": folds}
    plan, (x, y) = plan_of(module, tmp_path, **shape), random_data(module, SHAPE, 4, "mse")
    with checked(plan) as kernels, interpreted(plan, exact=False) as interpreter:
        found, expected = (pipeline_gradients(own, plan, x, y)[1] for own in (kernels, interpreter))
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value, name)
    result = verify(design_of(plan))
    assert result.ok, result


def test_dropouts_gradient_is_that_of_the_torch_backends_masks(tmp_path):
    """The backward pass draws each mask again, or after a softmax does without it."""
    module = block(0.25)
    plan, (x, y) = plan_of(module, tmp_path), random_data(module, SHAPE, 4, "mse")
    with interpreted(plan) as pipeline:
        _, found = pipeline_gradients(pipeline, plan, x, y, seed=5)
    layers = design_of(plan).network.graph.layers
    salts = [salt_of(layer) for layer in layers if layer.op_type == "Dropout"]
    calls = count()

    def dropped(_, inputs, __):
        micro_batch, use = divmod(next(calls), len(salts))
        (x,), mode = inputs, SimpleNamespace(seed=5, first_sample=2 * micro_batch)
        samples, elements = (torch.arange(n, dtype=torch.int32) for n in (2, x[0].numel()))
        kept = dropout_mask(mode, salts[use], 0.25, samples[:, None], elements)
        kept = kept.view(x.shape)  # the attention's is numbered down the columns
        return x * (kept if use else kept.mT) / 0.75

    module.drop.register_forward_hook(dropped)
    assert_match(found, autograd(module, x, y, 2, "mse")[1])


def test_a_scaling_and_a_dropout_take_in_an_addition_and_a_scaling_a_clip(tmp_path):
    layers = design_of(plan_of(block(0.25), tmp_path)).network.training.layers
    notes = {primitive.note for layer in layers for primitive in layer}
    assert notes >= {"div, and add", "drop, and add", "mul, and clip"}


def test_more_function_lanes_take_fewer_cycles(tmp_path):
    plans = (plan_of(block(0.25), tmp_path, lanes=8, function_lanes=n) for n in (1, 2, 4, 8))
    cycles = [design_of(plan).programs[0].step_cycles(2) for plan in plans]
    assert cycles == sorted(set(cycles), reverse=True)
