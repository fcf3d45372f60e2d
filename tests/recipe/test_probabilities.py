"""Where the output is already probabilities, the loss is their negative log."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from support import models
from support.autograd import assert_match
from support.steps import RATE, trainer_on

CONFUSION = torch.tensor([[0.8, 0.1, 0.1, 0], [0.2, 0.7, 0.1, 0], [0, 0, 0.9, 0.1], [0, 0, 0, 1]])


def by_hand(z):
    powers = (z - z.max(1, keepdim=True).values).exp()
    return powers / powers.sum(1, keepdim=True)


def two_classes(z):
    p = z[:, :1].sigmoid()
    return torch.cat([1 - p, p], 1).clamp(1e-7, 1)


def mixture(z, other):
    gate = other[:, :2].softmax(1)
    return gate[:, :1] * z.softmax(1) + gate[:, 1:] * other.softmax(1)


PROBABILITIES = {
    "clipped": lambda z, _: z.softmax(1).clamp(1e-7, 1),
    "plus epsilon": lambda z, _: z.softmax(1) + 1e-9,
    "smoothed": lambda z, _: 0.9 * z.softmax(1) + 0.025,
    "averaged": lambda z, other: (z.softmax(1) + other.softmax(1)) / 2,
    "mixed by a gate": mixture,
    "exp of log": lambda z, _: z.log_softmax(1).exp(),
    "by hand": lambda z, _: by_hand(z),
    "some classes": lambda z, _: z.softmax(1)[:, :3],
    "two classes": lambda z, _: two_classes(z),
    "through a fixed matrix": lambda z, _: z.softmax(1) @ CONFUSION,
    "mean of places": lambda z, other: torch.stack([z, other], 1).softmax(2).mean(1),
    "zero for another class": lambda z, _: (z - torch.tensor([0, 0, 0, 200.0])).softmax(1) * 1,
}
SCORES = {
    "a gate on scores": lambda z, other: z.softmax(1) * other,
    "scaled up": lambda z, _: 10 * z.softmax(1),
    "logarithms": lambda z, _: (z.softmax(1) + 1e-9).log(),
    "sigmoids": lambda z, _: z[:, :2].sigmoid() * 1,
    "a temperature": lambda z, _: z / 3,
}


def check(tmp_path, name, backend):
    head = (PROBABILITIES | SCORES)[name]
    module = models.seeded(
        lambda: models.Function(lambda m, x: head(*m.fc(x).split(4, 1)), fc=nn.Linear(5, 8))
    )
    model = models.export(module, (5,), tmp_path / "m.onnx")
    x, y = torch.randn(7, 5), torch.tensor([0, 1, -100, 1, 0, 0, 1])  # short, and one is ignored
    outputs = module(x)
    if name in SCORES:
        loss = functional.cross_entropy(outputs, y)
    else:
        loss = -outputs[y >= 0, y[y >= 0]].log().mean()
    loss.backward()
    with trainer_on(backend, model, 8, 4, unfreeze=("fc.*",)) as trainer:
        assert trainer.step(x, y) == pytest.approx(loss.item(), rel=1e-5)
        state = trainer.state_dict()
    found = {n: (p - state[n]).detach().numpy() / RATE for n, p in module.named_parameters()}
    assert_match(found, {n: p.grad.numpy() for n, p in module.named_parameters()})


@pytest.mark.parametrize("name", [*PROBABILITIES, *SCORES])
def test_in_the_kernels_primitives(tmp_path, name):
    check(tmp_path, name, "reference")


@pytest.mark.parametrize("backend", ["emu", "torch"])
@pytest.mark.parametrize("name", ["clipped", "zero for another class"])
def test_on_each_backend(tmp_path, name, backend):
    check(tmp_path, name, backend)
