"""Files as exporters write them: at any batch size, and with the parameters that were meant."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._frontend.saving import trained_proto, write_model
from bapipe_hls._planner.plan import contents_of
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import forced_plan, interpreted
from support.graphs import ints, node, normal, run_onnxruntime, write_graph

EXPORTERS = {
    "legacy, batch 1": {"batch": 1, "dynamo": False, "do_constant_folding": False},
    "legacy, open batch": {
        "dynamo": False,
        "do_constant_folding": False,
        "input_names": ["x"],
        "dynamic_axes": {"x": {0: "batch"}},
    },
    "legacy, opset 9": {"dynamo": False, "do_constant_folding": False, "opset_version": 9},
    "dynamo, batch 3": {"batch": 3, "dynamo": True, "optimize": False},
}


def small_network():
    def body(m, x):
        x = m.pool(m.block(m.conv(x).relu()))
        return m.fc(x.view(x.size(0), -1))

    parts = {"conv": nn.Conv2d(3, 4, 3), "block": models.Block(4, 4, 1), "fc": nn.Linear(4, 5)}
    return models.Function(body, pool=nn.AdaptiveAvgPool2d(1), **parts), (3, 7, 7)


def assert_trains_like(module, shape, model, **options):
    plan = forced_plan(model, 10, 5, **options)
    x, y = random_data(module, shape, 10)
    with interpreted(plan) as pipeline:
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 5)[1])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_every_parameter_trains_apart_at_another_batch_size(exporter, tmp_path):
    """Fresh BatchNorms hold equal tensors, which the legacy exporter merges."""
    module, shape = models.seeded(small_network)
    model = models.export(module.eval(), shape, tmp_path / "m.onnx", **EXPORTERS[exporter])
    assert_trains_like(module, shape, model)


def test_default_export_with_a_side_file(tmp_path):
    module, shape = models.seeded(models.lenet)
    assert_trains_like(
        module, shape, models.export(module.eval(), shape, tmp_path / "m.onnx", dynamo=True)
    )
    with pytest.raises(bp.InputError, match="also an input"):
        forced_plan(bp.load(tmp_path / "m.onnx"), 2, 2).save(tmp_path / "m.onnx.data")
    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(bp.InputError, match=r"side file 'm\.onnx\.data'"):
        bp.load(tmp_path / "m.onnx")


def test_dynamo_copies_stay_tied_and_only_its_parameters_train(tmp_path):
    def body(m, x):
        hidden = m.a(x + m.offset + torch.tensor([1.0, 2, 3, 4])).relu() + m.scalar.clone()
        return nn.functional.linear(hidden, m.a.weight.t().contiguous())

    scalar = nn.Parameter(torch.tensor(0.3))
    module = models.seeded(lambda: models.Function(body, a=nn.Linear(4, 5), scalar=scalar))
    module.register_buffer("offset", torch.randn(4))
    model = models.export(module.eval(), (4,), tmp_path / "m.onnx", **EXPORTERS["dynamo, batch 3"])
    assert_trains_like(module, (4,), model)


def test_untied_parameters_are_saved_apart(tmp_path):
    module, shape = models.seeded(small_network)
    model = models.export(module.eval(), shape, tmp_path / "m.onnx", **EXPORTERS["legacy, batch 1"])
    values = {n: v.numpy() for n, v in module.state_dict().items() if v.is_floating_point()}
    for value in values.values():
        value += np.random.default_rng(len(values)).random(value.shape) * torch.rand(1).item()
    write_model(tmp_path / "new.onnx", trained_proto(model, values))
    onnx.checker.check_model(tmp_path / "new.onnx")
    x = normal(3, *shape)
    expected = module.eval()(torch.from_numpy(x)).detach().numpy()
    assert_match({"y": run_onnxruntime(tmp_path / "new.onnx", x)}, {"y": expected})


def test_weights_in_nodes_are_trained_and_saved(tmp_path):
    nodes = [
        node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(normal(6, 3))),
        node("ConstantOfShape", ["three"], ["b"]),
        node("Gemm", ["x", "w", "b"], ["y"]),
    ]
    model = bp.load(write_graph(tmp_path / "m.onnx", nodes, [1, 6], {"three": ints(3)}))
    with interpreted(forced_plan(model, 2, 2)) as pipeline:
        assert pipeline.gradients().keys() == {"w", "b"}
    w, b, x = normal(6, 3) + 1, normal(3), normal(4, 6)
    write_model(tmp_path / "new.onnx", trained_proto(model, {"w": w, "b": b}))
    assert_match({"y": run_onnxruntime(tmp_path / "new.onnx", x)}, {"y": x @ w + b})


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_trailing_softmax_is_applied_once_and_kept_in_predictions(last, tmp_path):
    body = models.seeded(lambda: nn.Sequential(nn.Conv2d(2, 5, 3), nn.Identity(), nn.Flatten()))
    whole = nn.Sequential(body[0], last, body[2])
    model = models.export(whole, (2, 3, 3), tmp_path / "m.onnx")
    assert_trains_like(body, (2, 3, 3), model)
    x = normal(4, 2, 3, 3)
    with interpreted(forced_plan(model, 2, 2)) as pipeline:
        prediction = pipeline.predict(dict.fromkeys(pipeline.manifest.ports.prediction_inputs, x))
    assert_match({"y": prediction}, {"y": run_onnxruntime(model.path, x)})


def test_frozen_parameters_and_statistics(tmp_path):
    module, shape = models.seeded(small_network)
    for name, value in module.named_buffers():
        if "running" in name:
            value.uniform_(0.5, 1.5)
    model = models.export(module.eval(), shape, tmp_path / "m.onnx", **EXPORTERS["legacy, batch 1"])
    module.eval().conv.requires_grad_(False)
    assert_trains_like(module, shape, model, batchnorm="frozen", freeze=("conv.*",))


def test_a_sequence_first_model_takes_its_samples_from_the_second_axis(tmp_path):
    def body(m, x):
        return m.fc(m.lstm(x)[0][-1])

    module = models.seeded(lambda: models.Function(body, lstm=nn.LSTM(3, 5), fc=nn.Linear(5, 4)))
    model = models.export(module, (torch.randn(6, 2, 3),), tmp_path / "m.onnx")
    plan, x, y = forced_plan(model, 8, 4), torch.randn(8, 6, 3), torch.arange(8) % 4
    assert "not on the first axis" in plan.warnings[0]
    module.body = lambda m, x: body(m, x.transpose(0, 1))
    with interpreted(plan) as pipeline:
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 4)[1])


def test_a_squeeze_that_the_legacy_exporter_wraps_in_an_if(tmp_path):
    def body(m, x):
        return m.fc(m.conv(x).squeeze(-1))

    module = models.seeded(
        lambda: models.Function(body, conv=nn.Conv1d(2, 4, 3), fc=nn.Linear(4, 3))
    )
    options = EXPORTERS["legacy, open batch"] | {"dynamic_axes": {"x": {0: "n", 2: "length"}}}
    model = models.export(module, (2, 3), tmp_path / "m.onnx", **options)
    assert "If" in {node.op_type for node in onnx.load(model.path).graph.node}
    assert_trains_like(module, (2, 3), model, input_shapes={"x": (2, 3)})


@pytest.mark.parametrize(
    ("body", "shapes", "axes"),
    [
        (lambda m, a, b: m.lstm(b)[0][-1] + m.lstm(a)[0][-1], [(5, 2, 3), (4, 2, 3)], [1, 1]),
        (lambda m, x, h: m.lstm(x.transpose(0, 1), (h, h))[0][-1], [(2, 4, 3), (2, 2, 3)], [0, 1]),
    ],
)
def test_the_samples_of_several_inputs_are_found(body, shapes, axes, tmp_path):
    module = models.Function(body, lstm=nn.LSTM(3, 3, num_layers=2))
    model = models.export(module, tuple(map(torch.randn, shapes)), tmp_path / "m.onnx")
    assert [
        port.batch_axis for port in contents_of(forced_plan(model, 3, 3)).graph.inputs.values()
    ] == axes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("norm", ["BatchNormalization", "Normalization"])
def test_keras_batchnorm_is_known_to_have_lost_its_statistics(norm, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    layers = keras.layers
    net = keras.Sequential([keras.Input((6,)), layers.Dense(5), getattr(layers, norm)()])
    net(np.zeros((1, 6), np.float32))
    net.export(tmp_path / "keras.onnx", format="onnx")
    warnings = bp.plan(bp.load(tmp_path / "keras.onnx"), "cpu", batch=8).warnings
    assert any("Keras exports BatchNorm" in x for x in warnings) == (norm != "Normalization")
