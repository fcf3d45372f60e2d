"""A module that is called twice has one set of tensors, however the exporter wrote it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._frontend.importer import import_graph
from bapipe_hls._frontend.saving import trained_proto, write_model
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import forced_plan, interpreted
from support.graphs import node, normal, run_onnxruntime, write_graph

DYNAMO, LEGACY = {"dynamo": True}, {"dynamo": False}


def readers(graph, role):
    return {n: len(p.users) for n, p in graph.parameters.items() if p.role.value == role}


def siamese(affine=True):
    def body(m, x):
        return m.other(m.tower(x) * m.tower(2 * x + 3) + m.tower(-x))

    tower = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.BatchNorm1d(6, affine=affine))
    return models.Function(body, tower=tower, other=nn.BatchNorm1d(6))


@pytest.mark.parametrize(
    ("options", "affine"),
    [(DYNAMO | {"optimize": False}, True), (DYNAMO, True), (DYNAMO, False), (LEGACY, True)],
    ids=["dynamo", "merged", "merged with constants", "legacy"],
)
def test_every_call_of_a_batchnorm_reads_its_stored_statistics(options, affine, tmp_path):
    module = models.seeded(lambda: siamese(affine))
    model = models.export(module, (5,), tmp_path / "m.onnx", batch=4, **options)
    graph = import_graph(model, {})
    calls = {name: 3 if "tower" in name else 1 for name in module.state_dict()}
    statistics = [name for name in calls if "running" in name]
    assert readers(graph, "statistic") == {name: calls[name] for name in statistics}
    assert readers(graph, "trained") == {name: calls[name] for name, _ in module.named_parameters()}
    assert graph.warnings == ()

    changed = {name: (torch.rand(6) + 0.5).numpy() for name in statistics}
    module.load_state_dict({k: torch.from_numpy(v) for k, v in changed.items()}, strict=False)
    write_model(tmp_path / "new.onnx", trained_proto(model, changed))
    x = torch.randn(4, 5)
    expected = module.eval()(x).detach().numpy()
    assert_match({"y": run_onnxruntime(tmp_path / "new.onnx", x)}, {"y": expected})


def test_statistics_that_come_from_an_earlier_call_are_the_stored_ones(tmp_path):
    nodes = [
        node("BatchNormalization", [*"xgbmv"], ["h", "m1", "v1"], training_mode=1),
        node("BatchNormalization", [*"hgb", "m1", "v1"], ["y", "m2", "v2"], training_mode=1),
    ]
    tensors = {name: normal(6) ** 2 for name in "gbmv"}
    graph = import_graph(bp.load(write_graph(tmp_path / "m.onnx", nodes, [2, 6], tensors)), {})
    assert readers(graph, "statistic") == {"m": 2, "v": 2}


@pytest.mark.parametrize("options", [DYNAMO, LEGACY], ids=["dynamo", "legacy"])
def test_a_weight_that_was_folded_for_each_call_trains_as_one(options, tmp_path):
    """`fc_1` is an equal module, under the name that the legacy exporter gives a second call."""

    def body(m, x):
        return m.fc_1(m.fc(m.twice(m.twice(x).tanh())).tanh())

    twice = models.seeded(lambda: nn.Linear(40, 40))
    fc = nn.Linear(40, 40)
    module = models.Function(body, twice=twice, fc=fc, fc_1=copy.deepcopy(fc))
    model = models.export(module.eval(), (3, 40), tmp_path / "m.onnx", **options)
    plan, (x, y) = forced_plan(model, 2, 2, loss="mse"), random_data(module, (3, 40), 2, "mse")
    with interpreted(plan) as pipeline:
        found = pipeline_gradients(pipeline, plan, x, y)[1]
    expected = autograd(module, x, y, 2, "mse")[1]
    # A folded weight has lost its name, and is transposed.
    assert_match(
        dict(enumerate(sorted(found.values(), key=np.linalg.norm))),
        dict(enumerate(sorted((x.T for x in expected.values()), key=np.linalg.norm))),
    )
