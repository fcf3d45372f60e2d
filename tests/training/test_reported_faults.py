"""Kinds of model that other pipeline and HLS tools have got wrong, in checked kernels."""

import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._frontend.importer import import_graph
from support import models, sequences
from support.autograd import assert_match, autograd, pipeline_gradients
from support.designs import checked, forced_plan, interpreted
from support.graphs import node, normal, write_graph


def twice(m, words):
    return m.fc(m.fc(m.fc(m.embedding(words)).tanh()).tanh())


def several_outputs(m, words):
    left, right = m.embedding(words).split([5, 3], -1)
    every, (last, _) = m.lstm(left)
    return m.a(every) + m.b(last[0])[:, None] + m.c(right)


def long_skips(m, words):
    """The middle stage has no parameters; it relays the words, a skip, and a mask."""
    x, mask = m.embedding(words), (words > 4).float()[..., None]
    return m.fc(x.tanh().sigmoid().tanh() * mask + x + m.again(words))


def two_consumers(m, words):
    x = m.embedding(words)
    return torch.cat([m.largest(m.conv(x)), m.average(x)], 1)[:, 2:8]


MODELS = {
    twice: lambda: {"fc": nn.Linear(8, 8)},
    several_outputs: lambda: {
        "lstm": nn.LSTM(5, 6, batch_first=True),
        **{name: nn.Linear(size, 4) for name, size in zip("abc", (6, 6, 3), strict=True)},
    },
    long_skips: lambda: {"fc": nn.Linear(8, 4), "again": nn.Embedding(sequences.WORDS, 8)},
    two_consumers: lambda: {
        "conv": nn.Conv1d(6, 3, 3, padding=1),
        "largest": nn.MaxPool1d(2),
        "average": nn.AvgPool1d(2),
    },
}


@pytest.mark.parametrize("body", MODELS, ids=lambda body: body.__name__)
def test_every_cut_and_fewer_micro_batches_than_stages(body, tmp_path):
    torch.manual_seed(0)
    module = models.Function(body, embedding=nn.Embedding(sequences.WORDS, 8), **MODELS[body]())
    words = sequences.sentences(4, 6)
    model, labels = models.export(module, (words,), tmp_path / "m.onnx"), words.flip(0) % 4
    expected = autograd(module, words, labels, 2)[1]
    count = len(import_graph(model, {}).layers)
    trials = [(interpreted, [cut]) for cut in range(1, count)]
    for run, cuts in [*trials, (checked, [count // 3, 2 * count // 3])]:
        plan = forced_plan(model, 4, 2, cuts)
        with run(plan) as pipeline:
            assert_match(pipeline_gradients(pipeline, plan, words, labels)[1], expected)


def test_tensor_names_that_collide_as_identifiers(tmp_path):
    names = ["a.b", "a_b", "0", "int"]
    ends = ["x", *(f"{name}\n*/" for name in names[1:]), "y"]
    nodes = [node("MatMul", [ends[i], name], [ends[i + 1]], name) for i, name in enumerate(names)]
    tensors = {name: normal(4, 4) * (1 + i) for i, name in enumerate(names)}
    plan = forced_plan(bp.load(write_graph(tmp_path / "m.onnx", nodes, [1, 4], tensors)), 2, 1, [2])
    leaves = {
        name: torch.tensor(value).double().requires_grad_() for name, value in tensors.items()
    }
    x, y = torch.from_numpy(normal(2, 4)), torch.tensor([3, 0])
    nn.functional.cross_entropy(
        torch.linalg.multi_dot([x.double(), *leaves.values()]), y
    ).backward()
    with checked(plan) as pipeline:
        expected = {name: leaf.grad.numpy() for name, leaf in leaves.items()}
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], expected)
