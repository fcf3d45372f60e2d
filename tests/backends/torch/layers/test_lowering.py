"""Each operator in torch, against ONNX's own cases, autograd, and the kernels' primitives."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import bapipe_hls as bp
from bapipe_hls._backends.torch.layers import functions, lowering, recurrent
from bapipe_hls._backends.torch.layers.context import Mode
from bapipe_hls._backends.torch.ranks import launch
from bapipe_hls._backends.torch.run_module import RunModule
from bapipe_hls._backends.torch.spec import plan_spec
from bapipe_hls._backends.torch.state import any_non_finite
from bapipe_hls._executor.batch import Batch
from bapipe_hls._ir.rules import elementwise
from bapipe_hls._planner.plan import contents_of
from fpga import test_attention as attention
from fpga.test_random_graphs import random_case
from frontend import test_conformance as conformance
from frontend import test_operators as operators
from support import models, sequences
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import checked, even_cuts, forced_plan, interpreted
from support.graphs import node, normal, run_onnxruntime, write_graph
from support.torch_plans import OwnRank, on_torch, torch_gradients, torch_plan

pytestmark = [pytest.mark.usefixtures("shared_ranks"), pytest.mark.xdist_group("torch ranks")]


@pytest.fixture
def no_lowerings(monkeypatch):
    """Every layer then runs as its primitives, as a new operator's would."""
    monkeypatch.setattr(launch, "LocalRanks", OwnRank)
    monkeypatch.setattr(functions, "FUNCTIONS", {})
    monkeypatch.setattr(lowering, "LOWERINGS", {})
    monkeypatch.setattr(recurrent, "recurrent_operands", lambda layer, _: layer.inputs)


def test_each_lowered_function_is_one_that_the_kernels_have():
    """A misspelt one would quietly run as primitives."""
    assert functions.FUNCTIONS.keys() <= elementwise.FORMULAS.keys()


@pytest.mark.slow
def test_onnx_conformance_cases(tmp_path):
    accepted, _ = conformance.sorted_cases(tmp_path)
    for group in (group for groups in conformance.groups(accepted) for group in groups):
        model, data = conformance.merged(group, tmp_path / "m.onnx")
        plan = forced_plan(model, 1, 1, even_cuts(model, 2), loss="mse", batchnorm="frozen")
        data = {name: data[name].astype(np.float32) for name in contents_of(plan).graph.inputs}
        with on_torch(plan) as backend, interpreted(plan) as reference:
            output = backend.infer(data).outputs.reshape(1, -1)
            batch = Batch(data, output + np.cos(np.arange(output.size), dtype=np.float32))
            for pipeline in (backend, reference):
                pipeline.accumulate(batch, 0)
            gradients = backend.gradients(), reference.gradients()
        conformance.assert_expected(group, output)
        # This case has a dividend of zero, where torch's slope is 1 and the kernels' is 0.
        assert_match(*({n: x[n] for n in x if "mod_float_edge" not in n} for x in gradients))


@pytest.mark.parametrize("name", operators.CASES)
def test_attributes_that_torch_never_exports(name, tmp_path, request):
    (nodes, tensors, opset), shape = operators.CASES[name], operators.SHAPE
    nodes, tensors = (
        [node("Add", ["bias", "x"], ["h"]), *nodes],
        {"bias": normal(*shape), **tensors},
    )
    path, x = (
        write_graph(tmp_path / "m.onnx", nodes, [1, *shape], tensors, opset),
        normal(4, *shape),
    )
    expected, plan = run_onnxruntime(path, x), forced_plan(bp.load(path), 4, 2, loss="mse")
    with interpreted(plan) as reference:
        gradients = pipeline_gradients(reference, plan, x, expected * 0)[1]

    def check():
        with on_torch(plan) as backend:
            assert_match({"y": backend.infer({"x": x}).outputs}, {"y": expected}, 1e-6)
            assert_match(torch_gradients(backend, plan, x, expected * 0)[1], gradients)

    check()
    request.getfixturevalue("no_lowerings")
    check()


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_at_random_cuts(seed, tmp_path):
    plan, module, x = random_case(seed, tmp_path)
    loss, outputs = contents_of(plan).execution.recipe.loss, module(*x).detach()
    y = torch.randn(outputs.shape) if loss == "mse" else torch.randint(5, outputs.shape[:-1])
    with on_torch(plan) as backend:
        value, gradients = torch_gradients(backend, plan, x, y)
        predicted = backend.infer(
            dict(zip(contents_of(plan).graph.inputs, map(np.asarray, x), strict=True))
        )
    expected_value, expected = autograd(module, x, y, len(y), loss)
    assert value == pytest.approx(expected_value, rel=1e-4)
    assert_match({"y": predicted.outputs}, {"y": outputs.numpy()})
    assert_match(gradients, expected)


@pytest.mark.parametrize("seed", [0, -(2**31), 2**31 - 1])
def test_dropout_masks_are_the_kernels(seed, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(6, 40), nn.Dropout(0.3), nn.Linear(40, 40), nn.Dropout(0.5), nn.Linear(40, 3)
    )
    model = models.export(module, (6,), tmp_path / "m.onnx")
    (x, y), kernels = random_data(module, (6,), 6), forced_plan(model, 6, 2)
    with interpreted(kernels) as reference:
        expected = pipeline_gradients(reference, kernels, x, y, seed)[1]
    for plan in (torch_plan(model, 6, 3, [2], "gpipe"), torch_plan(model, 6, 1, (), "dp", (4, 2))):
        with on_torch(plan) as backend:
            assert_match(torch_gradients(backend, plan, x, y, seed)[1], expected)


def test_so_are_those_of_an_attention_in_either_layout(tmp_path):
    """The kernels keep its scores by columns, unless a band is too small for a head's."""
    module, model = attention.attention(tmp_path, dropout=0.3)
    x, y = random_data(module, attention.SHAPE, attention.BATCH, "mse")
    in_torch = torch_plan(model, attention.BATCH, 1, loss="mse")
    with on_torch(in_torch) as backend:
        expected = torch_gradients(backend, in_torch, x, y, seed=7)[1]
    for band_values, run in ((512, interpreted), (2048, checked)):
        plan = attention.plan_of(model, band_values, function_lanes=2)
        with run(plan) as pipeline:
            assert_match(pipeline_gradients(pipeline, plan, x, y, seed=7)[1], expected)


def test_every_kind_of_primitive(request):
    """What the cases above leave out: statistics, masks, tables, and the remaining functions."""

    def body(m, words):
        x = m.drop(m.norm(m.embedding(words).transpose(1, 2)))
        x = nn.functional.gelu(x).clamp(-0.1, 0.9) + torch.fmod(x, 0.7) * x.flip(2).tanh()
        return m.head(x.amax(2))

    torch.manual_seed(0)
    parts = {"norm": nn.BatchNorm1d(5), "drop": nn.Dropout(0.3), "head": nn.Linear(5, 3)}
    module = models.Function(body, embedding=nn.Embedding(7, 5, padding_idx=2), **parts)
    words, y = torch.randint(7, (8, 6)), torch.randint(3, (8,))
    plan = forced_plan(bp.from_torch(module, words), 8, 4)
    request.getfixturevalue("no_lowerings")
    with on_torch(plan) as backend, interpreted(plan) as reference:
        loss, gradients = torch_gradients(backend, plan, words, y, seed=-5)
        expected_loss, expected = pipeline_gradients(reference, plan, words, y, seed=-5)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_match(gradients, expected)


def test_a_trailing_softmax_is_fused_and_a_frozen_part_of_a_weight_stays(tmp_path):
    nodes = [node("Concat", ["left", "right"], ["w"], axis=1), node("MatMul", ["x", "w"], ["z"])]
    tensors = {"left": normal(4, 2), "right": normal(4, 3)}
    path = write_graph(
        tmp_path / "m.onnx", [*nodes, node("Softmax", ["z"], ["y"])], [1, 4], tensors
    )
    plan = torch_plan(bp.load(path), 2, 1, [1], "zb-h1", freeze=("right",), optimizer="sgd")
    left, x = torch.tensor(tensors["left"], requires_grad=True), torch.from_numpy(normal(2, 4))
    y, right = torch.tensor([4, 0]), torch.tensor(tensors["right"])
    nn.functional.cross_entropy(x @ torch.cat([left, right], 1), y).backward()
    after = torch.cat([left - 0.5 * (left.grad + 0.1 * left), right], 1).detach()
    with bp.Trainer(plan, lr=0.5, weight_decay=0.1) as trainer:
        trainer.step(x, y)
        assert_match({"y": trainer.predict(x)}, {"y": (x @ after).softmax(1)}, 1e-6)


@pytest.mark.parametrize("name", ["lstm", "lstm with one output"], ids=["looped", "fused"])
def test_an_lstm_stays_in_float32_under_autocast(name, tmp_path):
    (nodes, tensors, _), shape = operators.CASES[name], operators.SHAPE
    nodes = [node("Identity", ["x"], ["h"]), *nodes]
    model = bp.load(write_graph(tmp_path / "m.onnx", nodes, [1, *shape], tensors))
    plan, outputs = torch_plan(model, 2, 2, loss="mse"), []
    for bf16 in (False, True):
        with on_torch(plan, bf16=bf16) as backend:
            outputs.append(backend.infer({"x": normal(2, *shape)}).outputs)
    np.testing.assert_array_equal(*outputs)


def test_both_backends_refuse_statistics_of_one_value(tmp_path):
    names = ["scale", "shift", "mean", "variance"]
    nodes = [node("BatchNormalization", ["x", *names], ["y"], "norm")]
    tensors = dict.fromkeys(names, np.ones(3, np.float32))
    model = bp.load(write_graph(tmp_path / "m.onnx", nodes, [1, 3], tensors))
    for start in (forced_plan, lambda *options: bp.Trainer(torch_plan(*options), lr=0.1).close()):
        start(model, 2, 2)
        with pytest.raises(bp.InputError, match="BatchNorm 'norm' would see one value a channel"):
            start(model, 2, 1)


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("build", "example", "fused", "unwanted"),
    [
        (lambda: models.resnet()[0], (3, 48, 48), {"convolution", "native_batch_norm"}, {"mul"}),
        (sequences.Gnmt, sequences.copying_task(2)[0], {"mkldnn_rnn_layer"}, {"sigmoid"}),
        (sequences.Transformer, sequences.recalling_task(2)[0], {"native_layer_norm"}, {"rsqrt"}),
    ],
)
def test_layers_become_torchs_fused_operators(build, example, fused, unwanted, tmp_path):
    plan = torch_plan(models.export(build(), example, tmp_path / "m.onnx"), 2, 2)
    spec = plan_spec(contents_of(plan).graph, contents_of(plan).execution, autocast=False)
    stage = RunModule(spec.net, spec.runs[0], torch.device("cpu"))
    inputs = {x.name: torch.ones(x.shape(2)) for x in stage.inputs}
    with Seen() as seen:
        stage(inputs, Mode(True, True, True))
    assert fused <= seen.names
    assert not unwanted & seen.names


@pytest.mark.parametrize("value", [3e38, float("inf"), -float("inf"), float("nan")])
def test_only_infinity_and_nan_count_as_such_though_a_sum_overflows(value):
    tensors = [torch.ones(3), torch.tensor([3e38, value])]
    assert any_non_finite(tensors, torch.device("cpu")) == (value != 3e38)
