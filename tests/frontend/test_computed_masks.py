"""Truth values and integers that come from trained weights follow them from step to step."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._frontend.importer import import_graph
from bapipe_hls._frontend.inspection import inspect
from bapipe_hls._planner.plan import contents_of
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import forced_plan, interpreted
from support.graphs import ints, node, normal, write_graph

EXPORTERS = {"legacy": {}, "dynamo": {"dynamo": True, "optimize": False}}


def masked(m, x):
    """`bar` is a parameter that is only compared, so it gets no gradient."""
    size = m.a.abs()
    x = (x @ (m.a * (size > m.bar)) + x @ (size * (m.a > 0).float())).tanh()
    x = (x @ torch.where(m.b > 0, m.b, 0.25 * m.b)).tanh() * (m.b[0] < 0.1)
    return x @ (m.c * (3 * m.c).long() + m.c / (m.c > 0).sum())


def with_weights(body, **shapes):
    torch.manual_seed(0)
    parts = {name: nn.Parameter(0.5 * torch.randn(shape)) for name, shape in shapes.items()}
    return models.Function(body, **parts)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_masks_follow_the_weights(exporter, tmp_path):
    module = with_weights(masked, a=(4, 5), b=(5, 6), c=(6, 3), bar=(5,))
    model = models.export(module, (4,), tmp_path / "m.onnx", **EXPORTERS[exporter])
    plan, (x, y) = forced_plan(model, 4, 2, cuts=[5]), random_data(module, (4,), 4)
    assert plan.warnings == ()
    moved = {name: normal(*getattr(module, name).shape) for name in "abc"}
    module.load_state_dict({k: torch.from_numpy(v) for k, v in moved.items()}, strict=False)
    with interpreted(plan) as pipeline:
        pipeline.load(contents_of(plan).graph.values() | moved)
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 2)[1])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_mask_from_a_frozen_tensor_costs_no_layer(exporter, tmp_path):
    module = with_weights(lambda m, x: x @ (m.a * (m.scores.abs() > 0.3)), a=(4, 5))
    module.register_buffer("scores", torch.randn(4, 5))
    graph = import_graph(
        models.export(module, (4,), tmp_path / "m.onnx", **EXPORTERS[exporter]), {}
    )
    assert [layer.op_type for layer in graph.layers] == ["Mul", "MatMul"]


COUNT = [
    node("Greater", ["w", "zero"], ["kept"]),
    node("Cast", ["kept"], ["ones"], to=onnx.TensorProto.INT64),
    node("ReduceMax", ["ones"], ["most"], keepdims=0),
    node("Reshape", ["most", "one"], ["n"]),
]
BRANCH = onnx.helper.make_graph(
    [node("Relu", ["h"], ["r"])], "branch", [], [onnx.helper.make_empty_tensor_value_info("r")]
)
STEADY = {
    "a size": [node("Slice", ["h", "n", "far", "one"], ["y"])],
    "a position": [node("Gather", ["h", "most"], ["y"], axis=1)],
    "a branch": [
        node("Greater", ["n", "one"], ["big"]),
        node("If", ["big"], ["y"], then_branch=BRANCH, else_branch=BRANCH),
    ],
    "a shape": [
        node("NonZero", ["kept"], ["places"]),
        node("Shape", ["places"], ["end"], start=1),
        node("Slice", ["h", "one", "end", "one"], ["y"]),
    ],
}


@pytest.mark.parametrize("name", STEADY)
def test_what_cannot_follow_the_weights_is_refused_unless_they_are_frozen(name, tmp_path):
    nodes = [node("Gemm", ["x", "w", "b"], ["h"]), *COUNT, *STEADY[name]]
    tensors = {"w": normal(6, 3), "b": normal(3), "zero": np.zeros((), np.float32)}
    tensors |= {"one": ints(1), "far": ints(9)}
    model = bp.load(write_graph(tmp_path / "m.onnx", nodes, [1, 6], tensors))
    with pytest.raises(bp.InputError, match=r"weights.* name them with --freeze"):
        import_graph(model, {})
    assert inspect(model, {}, ("w",), ()).trained == ["b"]


def test_running_statistics_are_not_folded_into_a_constant(tmp_path):
    module = models.Function(
        lambda m, x: m.fc(m.norm(x * m.norm.running_var.sqrt())),
        norm=nn.BatchNorm1d(4),
        fc=nn.Linear(4, 3),
    )
    model = models.export(module, (4,), tmp_path / "m.onnx", **EXPORTERS["dynamo"])
    with pytest.raises(bp.InputError, match=r"'norm\.running_var' holds running statistics"):
        import_graph(model, {})
