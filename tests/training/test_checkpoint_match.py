"""A checkpoint resumes on its own model in any form, and on no other."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._training.backends import BACKENDS
from support import models
from support.designs import forced_plan
from support.graphs import node, normal, write_graph


class Held:
    """A backend that only holds its tensors, so that no kernel is compiled."""

    writes_files, close = True, mock.Mock()

    def load(self, values, moments=()):
        self.values, self.moments = lambda: values, lambda: moments


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setitem(BACKENDS, "emu", lambda *_: Held())


def opened(model, reinit=False, **options):
    return bp.Trainer(forced_plan(model, 4, 2, optimizer="sgd", **options), lr=0.1, reinit=reinit)


def resume(first, second, folder, **options):
    with opened(first, reinit=True, freeze=options.get("freeze", ())) as trainer:
        trainer.save_checkpoint(folder)
        expected = trainer.state_dict()
    with opened(second, **options) as trainer:
        trainer.load_checkpoint(folder)
        torch.testing.assert_close(trainer.state_dict(), expected, rtol=0, atol=0)


def branches(path, act="Relu", alpha=0.1, turned=False, swapped=False, prefix="", **tensors):
    nodes = [
        node("MatMul", ["x", "a"], ["p"], f"{prefix}left"),
        node("MatMul", ["x", "b"], ["q"], f"{prefix}right"),
        node(act, ["p"], ["r"], f"{prefix}act"),
        node("LeakyRelu", ["q"], ["s"], f"{prefix}leaky", alpha=alpha),
        node("Sub", ["s", "r"] if swapped else ["r", "s"], ["t"], f"{prefix}join"),
        node("Mul", ["t", "scale"], ["u"], f"{prefix}scaled"),
        node("MatMul", ["u", "frozen"], ["y"], f"{prefix}head"),
    ]
    if turned:
        nodes[:4] = nodes[1], nodes[3], nodes[0], nodes[2]
    stored = {"a": normal(20, 20), "b": normal(20, 20) + 1, "frozen": normal(20, 20) + 2}
    stored |= {"scale": np.float32(0.5)} | tensors
    return bp.load(write_graph(path, nodes, [1, 20], {n: np.array(x) for n, x in stored.items()}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"act": "Tanh"}, r"differs from this one at 'act' \(Tanh\)"),
        ({"alpha": 0.2}, "at 'leaky'"),
        ({"swapped": True}, "at 'join'"),
        ({"scale": np.float32(0.25)}, "at 'scaled'"),
        ({"frozen": normal(20, 20)}, "its 'frozen', which is not trained, had other values"),
    ],
)
def test_another_model_with_the_same_names_is_refused(change, cause, tmp_path):
    first, second = branches(tmp_path / "1.onnx"), branches(tmp_path / "2.onnx", **change)
    with pytest.raises(bp.InputError, match=f"It is for another model.*{cause}"):
        resume(first, second, tmp_path, freeze=("frozen",))


def test_another_loss_is_refused(tmp_path):
    model = branches(tmp_path / "m.onnx")
    with pytest.raises(bp.InputError, match="Plan with --loss cross-entropy"):
        resume(model, model, tmp_path, loss="mse")


def test_order_names_splits_and_starting_values_do_not_count(tmp_path):
    second = branches(tmp_path / "2.onnx", turned=True, prefix="/", a=normal(20, 20) * 3)
    options = {"freeze": ("frozen",), "splits": {"/left": (8,)}, "precision": "bfp16"}
    resume(branches(tmp_path / "1.onnx"), second, tmp_path, **options)


class Mixed(nn.Module):
    """With what bakes the batch size into an export."""

    def __init__(self):
        super().__init__()
        self.token, self.conv = nn.Parameter(torch.randn(1, 1, 20)), nn.Conv1d(3, 3, 1, bias=False)
        self.norm, self.tied, self.head = nn.BatchNorm1d(3), nn.Linear(20, 20), nn.Linear(80, 3)

    def forward(self, x):
        x = self.norm(self.conv(x)) + torch.ones(len(x), 3, 20)
        x = self.tied(self.tied(torch.cat([self.token.expand(len(x), -1, -1), x], 1)).tanh())
        return self.head(x.transpose(1, 2).reshape(len(x), -1))


def test_a_module_resumes_from_an_export_at_another_batch_size(tmp_path):
    first, second = (bp.from_torch(Mixed(), torch.randn(size, 3, 20)) for size in (1, 5))
    resume(first, second, tmp_path)


def test_the_trained_file_is_the_same_model(tmp_path):
    options = {"dynamo": False, "do_constant_folding": False}
    model = models.export(Mixed().eval(), (3, 20), tmp_path / "m.onnx", **options)
    with opened(model, reinit=True) as trainer:
        trainer.save(tmp_path / "trained.onnx")
    resume(model, bp.load(tmp_path / "trained.onnx"), tmp_path)
    resume(bp.load(tmp_path / "trained.onnx"), model, tmp_path)
