"""Parameters are told from constants and buffers, and export damage is mended or named."""

import math
import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._frontend.inspection import inspect
from bapipe_hls._frontend.saving import trained_proto, write_model
from support import models, sequences
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import forced_plan, interpreted
from support.graphs import ints, node, normal, run_onnxruntime, write_graph

DYNAMO, LEGACY = {"dynamo": True}, {"dynamo": False}
KEEP_ALL = "dynamo=True, optimize=False"


def inspected(model, freeze=(), unfreeze=()):
    return inspect(model, {}, freeze, unfreeze)


def exported(module, example, path, options):
    return models.export(module.eval(), example, path / "m.onnx", **options)


def test_deleted_biases_of_zeros_are_restored_trained_and_saved(tmp_path):
    module = models.seeded(
        lambda: nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 4))
    )
    nn.init.zeros_(module[0].bias), nn.init.zeros_(module[3].bias)
    model = exported(module, (2, 3), tmp_path, DYNAMO)
    assert not any("bias" in tensor.name for tensor in onnx.load(model.path).graph.initializer)
    plan, (x, y) = forced_plan(model, 4, 2), random_data(module, (2, 3), 4)
    assert plan.warnings == ()
    with interpreted(plan) as pipeline:
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 2)[1])

    module[3].bias.data = torch.from_numpy(normal(4))
    write_model(tmp_path / "new.onnx", trained_proto(model, {"3.bias": normal(4)}))
    assert_match({"y": run_onnxruntime(tmp_path / "new.onnx", x)}, {"y": module(x).detach()})
    assert inspected(bp.load(tmp_path / "new.onnx")).trained == inspected(model).trained


def test_a_parameter_that_the_file_lacks_is_named(tmp_path):
    module = models.Function(lambda m, x: x @ m.fc.weight, fc=nn.Linear(4, 4))
    (warning,) = inspected(exported(module, (4,), tmp_path, DYNAMO)).warnings
    assert "lacks the module's parameters 'fc.bias', so" in warning
    assert KEEP_ALL in warning


@pytest.mark.parametrize("options", [DYNAMO, LEGACY], ids=["dynamo", "legacy"])
def test_merged_norms_are_untied_and_saved_apart(options, tmp_path):
    def build():
        norms = [nn.BatchNorm1d(6), nn.LayerNorm(6), nn.BatchNorm1d(6), nn.LayerNorm(6)]
        layers = (x for norm in norms for x in (nn.Linear(6, 6), nn.Tanh(), norm))
        return nn.Sequential(*layers, nn.Tanh())

    module = models.seeded(build)
    model = exported(module, (6,), tmp_path, options)
    assert len(onnx.load(model.path).graph.initializer) == 10
    plan, (x, y) = forced_plan(model, 32, 16, cuts=[5]), random_data(module, (6,), 32)
    assert plan.warnings == ()
    with interpreted(plan) as pipeline:
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 16)[1])

    changed = {"2.weight": normal(6), "8.running_var": normal(6) ** 2, "11.bias": normal(6) / 2}
    module.load_state_dict({k: torch.from_numpy(v) for k, v in changed.items()}, strict=False)
    write_model(tmp_path / "new.onnx", trained_proto(model, changed))
    onnx.checker.check_model(tmp_path / "new.onnx")
    expected = module.eval()(x).detach().numpy()
    assert_match({"y": run_onnxruntime(tmp_path / "new.onnx", x)}, {"y": expected})


def test_cloned_encoder_layers_are_untied(tmp_path):
    module = models.seeded(sequences.Transformer)
    for parameter in module.encoder.layers[0].parameters():
        nn.init.normal_(parameter)
    module.encoder.layers[1].load_state_dict(module.encoder.layers[0].state_dict())
    result = inspected(
        models.export(module, (sequences.sentences(2, 6),), tmp_path / "m.onnx", **DYNAMO)
    )
    assert (result.tied, result.warnings) == ([], [])
    assert result.parameters == sum(parameter.numel() for parameter in module.parameters())


def test_a_merger_that_the_file_does_not_show_is_a_warning(tmp_path):
    nodes = [node("Gemm", ["x", "w", "b"], ["h"]), node("Gemm", ["h", "v", "b"], ["y"])]
    tensors = {"w": normal(6, 3), "v": normal(3, 3), "b": np.zeros(3, np.float32)}
    result = inspected(bp.load(write_graph(tmp_path / "m.onnx", nodes, [1, 6], tensors)))
    assert result.tied == ["b"]
    assert "Several layers use 'b'" in result.warnings[0]


def test_statistics_that_were_merged_with_parameters_are_untied(tmp_path):
    nodes = [node("BatchNormalization", ["x", "one", "zero", "zero", "one"], ["y"])]
    tensors = {"one": np.ones(6, np.float32), "zero": np.zeros(6, np.float32)}
    result = inspected(bp.load(write_graph(tmp_path / "m.onnx", nodes, [1, 6], tensors)))
    assert (result.trained, result.frozen) == (["one", "zero"], ["one_1", "zero_1"])


def tied_head():
    module = nn.Sequential(nn.Embedding(200, 32), nn.Tanh(), nn.Linear(32, 200, bias=False))
    module[2].weight = module[0].weight
    return module


@pytest.mark.parametrize("options", [DYNAMO, LEGACY])
def test_a_tie_that_became_a_transposed_copy_is_tied_again(options, tmp_path):
    module, x = models.seeded(tied_head), torch.randint(200, (4, 5))
    model = exported(module, (x,), tmp_path, options)
    name, copy = (tensor.name for tensor in onnx.load(model.path).graph.initializer)
    plan = forced_plan(model, 4, 2, cuts=[1])
    assert (inspected(model).tied, len(plan.warnings)) == ([name], options is LEGACY)
    with interpreted(plan) as pipeline:
        expected = autograd(module, x, x.flip(1), 2)[1]["0.weight"]
        assert_match(pipeline_gradients(pipeline, plan, x, x.flip(1))[1], {name: expected})
    saved = trained_proto(model, {name: normal(200, 32)}).graph.initializer
    found = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in saved}
    np.testing.assert_equal(found, {name: normal(200, 32), copy: normal(200, 32).T})


def test_a_tie_that_only_the_values_show_is_reported(tmp_path):
    model = exported(tied_head(), (torch.randint(200, (4, 5)),), tmp_path, LEGACY)
    (warning,) = inspected(model).warnings
    assert "is a copy of '0.weight'" in warning
    assert KEEP_ALL in warning


@pytest.mark.parametrize(
    ("options", "training"), [(DYNAMO, True), (DYNAMO, False), (LEGACY, False)]
)
def test_folded_batchnorm_is_a_warning(options, training, tmp_path):
    module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU()).train(training)
    (warning,) = inspected(
        models.export(module, (2, 3, 3), tmp_path / "m.onnx", **options)
    ).warnings
    assert "folded BatchNorm" in warning
    assert KEEP_ALL in warning


class Buffers(nn.Module):
    """It has each kind of float tensor that must not learn."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.randn(8))
        self.register_buffer("positions", sequences.sinusoids(5, 8))
        self.register_buffer("table", torch.randn(5, 8))
        self.register_buffer("causal", torch.full((5, 5), -math.inf).triu(1))
        self.register_buffer("scale", torch.tensor(0.3))
        self.register_buffer("state", torch.zeros(1, 1, 8))
        self.fc, self.norm, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(5), nn.Dropout(0.25)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, x):
        x = self.norm(self.fc(x - self.centre).tanh() + self.positions) + self.table
        x = self.drop((x @ x.transpose(1, 2) * self.scale + self.causal).softmax(-1)) @ x
        state = self.state.expand(-1, x.shape[0], -1)
        return self.lstm(x, (state, state))[0]


@pytest.mark.parametrize("options", [{}, {"dynamo": True, "optimize": False}, DYNAMO])
def test_buffers_and_constants_are_frozen_with_a_reason(options, tmp_path):
    module = models.seeded(Buffers)
    result = inspected(models.export(module, (5, 8), tmp_path / "m.onnx", **options))
    assert result.parameters == sum(parameter.numel() for parameter in module.parameters())
    reasons = {
        tensor.name: tensor.reason for tensor in result.tensors if tensor.name in result.frozen
    }
    expected = {
        "centre": "applied straight to the input",
        "positions": "sines and cosines",
        "table": "a table",
        "causal": "a mask",
        "scale": "a single number",
        "state": "an LSTM's zero state",
    }
    if options:
        expected = dict.fromkeys(list(expected)[:-1], "marks it as a buffer")
    for name, reason in (expected | {"norm.running_var": "running statistics"}).items():
        assert reason in reasons[name], name
    doubts = [
        "Taken as frozen: 'centre', 'table', 'scale', 'state'" in text for text in result.warnings
    ]
    assert doubts == ([] if options else [True])


@pytest.mark.parametrize(
    "options",
    [
        DYNAMO | {"optimize": False},
        LEGACY | {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False},
    ],
    ids=["dynamo", "legacy"],
)
def test_a_batchnorm_that_alone_was_in_evaluation_mode_stays_so(options, tmp_path):
    module = models.seeded(
        lambda: nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Tanh(), nn.BatchNorm1d(4), nn.Tanh()
        )
    )
    model = models.export(module, (4,), tmp_path / "m.onnx", **options)
    module[1].eval()
    plan, (x, y) = forced_plan(model, 16, 16), random_data(module, (4,), 16)
    with interpreted(plan) as pipeline:
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 16)[1])


def test_a_log_std_is_no_statistic(tmp_path):
    module = models.Function(
        lambda m, x: m.fc(x) * m.log_std.exp() / m.data_std,
        fc=nn.Linear(4, 4),
        log_std=nn.Parameter(torch.randn(4)),
    )
    module.register_buffer("data_std", torch.rand(4) + 1)
    assert inspected(exported(module, (4,), tmp_path, {})).frozen == ["data_std"]


def test_options_overrule_the_guess(tmp_path):
    module = models.seeded(Buffers)
    module.drop.p = 0
    model = models.export(module, (5, 8), tmp_path / "m.onnx")
    options = {"freeze": ("lstm.bias_hh*", "fc.*"), "unfreeze": ("table", "scale")}
    for name in options["unfreeze"]:
        setattr(module, name, nn.Parameter(getattr(module, name)))
    for parameter in (module.lstm.bias_hh_l0, *module.fc.parameters()):
        parameter.requires_grad_(False)
    plan, (x, y) = (
        forced_plan(model, 6, 3, loss="mse", **options),
        random_data(module, (5, 8), 6, "mse"),
    )
    with interpreted(plan) as pipeline:
        assert_match(
            pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 3, "mse")[1]
        )


def test_a_weight_joined_from_trained_frozen_and_partly_used_tensors(tmp_path):
    def body(m, x):
        return x @ torch.cat([m.a[1:5], m.b.t()], 1)

    a, b = (nn.Parameter(torch.from_numpy(normal(*shape))) for shape in ((6, 3), (2, 4)))
    module = models.Function(body, a=a, b=b.requires_grad_(False))
    model = models.export(module, (4,), tmp_path / "m.onnx")
    x, y = random_data(module, (4,), 4)
    with bp.Trainer(forced_plan(model, 4, 2, freeze=("b",), optimizer="sgd"), lr=1) as trainer:
        trainer.step(x, y)
        state = trainer.state_dict()
    assert_match({"a": a.detach() - state["a"]}, autograd(module, x, y, 2)[1])
    assert state["b"].equal(b)


def test_the_labels_that_skl2onnx_adds_after_the_softmax_are_left_alone(tmp_path):
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        node("MatMul", ["x", "w"], ["scores"]),
        node("Softmax", ["scores"], ["p"]),
        node("ArgMax", ["p"], ["best"], axis=1),
        node("ArrayFeatureExtractor", ["classes", "best"], ["label"], **ml),
        node("Cast", ["label"], ["output_label"], to=onnx.TensorProto.INT64),
        node("ZipMap", ["p"], ["output_probability"], classlabels_int64s=[0, 1, 2], **ml),
    ]
    tensors, outputs = (
        {"w": normal(6, 3), "classes": ints(0, 1, 2)},
        ["output_label", "output_probability"],
    )
    model = bp.load(write_graph(tmp_path / "m.onnx", nodes, [None, 6], tensors, outputs=outputs))
    plan, x, y = forced_plan(model, 4, 2), normal(4, 6), ints(0, 2, 1, 1)
    assert plan.warnings == ()
    with interpreted(plan) as pipeline:
        expected = nn.functional.cross_entropy(torch.tensor(x @ tensors["w"]), torch.tensor(y))
        assert pipeline_gradients(pipeline, plan, x, y)[0] == pytest.approx(expected.item())
    assert trained_proto(model, {"w": normal(6, 3)}).graph.node == nodes


def test_further_outputs_and_a_last_sigmoid_are_warnings(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Sigmoid", ["h"], ["y"])]
    path = write_graph(tmp_path / "m.onnx", nodes, [1, 6], {"w": normal(6, 3)}, outputs="yh")
    first, second = forced_plan(bp.load(path), 2, 2).warnings
    assert "first output, 'y'" in first
    assert "through a Sigmoid" in second


def test_a_two_class_pipeline_from_scikit_learn_trains_on_its_log_loss(tmp_path):
    nodes = [
        node("Scaler", ["x"], ["s"], domain="ai.onnx.ml", offset=[1.0, 2, 3], scale=[2.0, 1, 0.5]),
        node("MatMul", ["s", "w"], ["z"]),
        node("Sigmoid", ["z"], ["p"]),
        node("Sub", ["unity", "p"], ["q"]),
        node("Concat", ["q", "p"], ["y"], axis=1),
    ]
    tensors = {"w": normal(3, 1), "unity": np.array(1, np.float32)}
    plan = forced_plan(bp.load(write_graph(tmp_path / "m.onnx", nodes, [None, 3], tensors)), 4, 2)
    x, y, w = (
        normal(4, 3),
        torch.tensor([0, 1, 1, 0]),
        torch.tensor(tensors["w"], requires_grad=True),
    )
    z = torch.tensor((x - [1, 2, 3]) * [2, 1, 0.5]).float() @ w
    expected = nn.functional.binary_cross_entropy_with_logits(z[:, 0], y.float())
    expected.backward()
    assert plan.warnings == ()
    with interpreted(plan) as pipeline:
        value, gradients = pipeline_gradients(pipeline, plan, x, y)
    assert value == pytest.approx(expected.item())
    assert_match(gradients, {"w": w.grad.numpy()})


def test_a_softmax_before_the_last_step_is_taken_is_applied_once(tmp_path):
    fc = models.seeded(lambda: nn.Linear(3, 4))
    module = models.Function(lambda m, x: m.fc(x).softmax(-1)[:, -1], fc=fc)
    plan = forced_plan(models.export(module, (5, 3), tmp_path / "m.onnx"), 2, 2)
    x, y = torch.randn(2, 5, 3), torch.tensor([3, 1])
    with interpreted(plan) as pipeline:
        value, _ = pipeline_gradients(pipeline, plan, x, y)
    assert value == pytest.approx(nn.functional.cross_entropy(fc(x)[:, -1], y).item())


def test_what_dynamo_computed_from_parameters_is_refused_unless_an_option_names_it(tmp_path):
    def body(m, x):
        x = x @ m.reused + m.reused[0]
        x = (x @ (m.pruned * m.mask)).tanh() @ (m.positive * (m.positive > 0))
        x = torch.where(m.gate > 0, x + m.gate, -x) * m.scale.exp()
        return m.normed(x + m.places(torch.arange(3)))

    shapes = {"reused": (4, 4), "pruned": (4, 4), "positive": (4, 4), "gate": (4,), "scale": ()}
    torch.manual_seed(0)
    module = models.Function(
        body,
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        places=nn.Embedding(5, 4),
        **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()},
    )
    module.register_buffer("mask", torch.ones(4, 4).tril())
    model = exported(module, (3, 4), tmp_path, DYNAMO)
    with pytest.raises(bp.InputError, match=KEEP_ALL) as caught:
        forced_plan(model, 2, 2)
    assert sorted(re.findall(r"from '(\w+)", str(caught.value))) == sorted([*shapes, "normed"])
    result = inspected(model, ("gate", "scale", "reused", "normed.par*"), ("p[ro]*",))
    assert (result.unsupported, result.parameters) == ([], 16 + 16 + 3 * 4 + 4)


def test_guesses_behind_other_nodes_are_warnings(tmp_path):
    module = models.Function(
        lambda m, x: x @ (m.fc.weight * m.mask) * m.scale.exp(), fc=nn.Linear(4, 4)
    )
    module.register_buffer("mask", torch.ones(4, 4).tril())
    module.scale = nn.Parameter(torch.tensor(0.3))
    (found,) = inspected(exported(module, (3, 4), tmp_path, {})).warnings
    assert "Taken as frozen: 'scale', 'mask'" in found


def test_names_and_damage_from_keras_and_paddle(tmp_path):
    names = ["query/add/ReadVariableOp:0", "block_0.w_0", "batch_normalization/batchnorm/mul:0"]
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Mul", ["a", names[0]], ["b"]),
        node("Mul", ["b", names[1]], ["c"]),
        node("Mul", ["c", names[2]], ["y"], "scale"),
    ]
    tensors = dict(
        zip(["w", *names], (normal(4, 4), normal(3, 4), normal(1), normal(4)), strict=True)
    )
    proto = onnx.load(write_graph(tmp_path / "m.onnx", nodes, [1, 3, 4], tensors))
    proto.producer_name = "tf2onnx"
    onnx.save(proto, tmp_path / "m.onnx")
    result = inspected(bp.load(tmp_path / "m.onnx"))
    assert result.trained == list(tensors)
    assert "folded BatchNorm into 'scale'" in result.warnings[0]
    assert "No layer has a bias" in result.warnings[1]


def test_keras_preprocessing_is_frozen_wherever_it_stands(tmp_path):
    """The names are those of tf2onnx, and the last two layers were renamed."""
    steps = {
        "net/dense/Cast/ReadVariableOp:0": "MatMul",
        "net/normalization_1/add:0": "Add",
        "net/normalization/mul/ReadVariableOp:0": "Mul",
        "ConstantFolding/net/whiten/truediv_recip:0": "Mul",
        "net/to_metres/Cast_1/x:0": "Add",
    }
    nodes = [
        node(op_type, ["xabcd"[i], name], ["abcdy"[i]])
        for i, (name, op_type) in enumerate(steps.items())
    ]
    tensors = {name: normal(4, 4) if "dense" in name else normal(4) for name in steps}
    proto = onnx.load(write_graph(tmp_path / "m.onnx", nodes, [1, 4], tensors))
    proto.producer_name = "tf2onnx"
    onnx.save(proto, tmp_path / "m.onnx")
    result = inspected(bp.load(tmp_path / "m.onnx"))
    assert result.trained == [name for name in steps if "ReadVariableOp" in name]
    assert result.warnings == []
