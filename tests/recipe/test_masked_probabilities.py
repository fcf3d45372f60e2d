"""Outputs whose classes sum to 1 only for a mask or a weight that lies between 0 and 1."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import bapipe_hls as bp
from support.steps import trainer_on


class Head(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.fc, self.share, self.body = nn.Linear(5, 8), nn.Parameter(torch.tensor([0.5])), body

    def forward(self, x, mask):
        return self.body(*self.fc(x).split(4, 1), mask, self.share)


def renormalised(p):
    return p / p.sum(1, keepdim=True)


PROBABILITIES = {
    "a masked softmax": lambda z, _, mask, share: renormalised(z.softmax(1) * mask),
    "masked powers": lambda z, _, mask, share: renormalised(z.exp() * mask),
    "masked by a comparison": lambda z, _, mask, share: renormalised(z.exp() * (mask == 1)),
    "filled with zeros": lambda z, _, mask, share: renormalised(z.exp().masked_fill(mask == 0, 0)),
    "sharpened by a root": lambda z, *_: renormalised(z.softmax(1).sqrt()),
    "through a leaky ReLU": lambda z, *_: functional.leaky_relu(z.softmax(1)),
    "a learned mixture": lambda z, y, _, share: share * z.softmax(1) + (1 - share) * y.softmax(1),
}
SCORES = {
    "a unit vector": lambda z, *_: functional.normalize(functional.softplus(z[:, :2])),
    "a learned scale": lambda z, _, mask, share: share * z.softmax(1),
}


@pytest.mark.parametrize("name", [*PROBABILITIES, *SCORES])
def test_the_loss_is_torchs(name):
    torch.manual_seed(0)
    module, mask = Head((PROBABILITIES | SCORES)[name]), torch.ones(8, 4)
    mask[::2, 3] = 0
    x, y = (torch.randn(8, 5), mask), torch.arange(8) % 2
    outputs = module(*x)
    loss = functional.nll_loss(outputs.log_softmax(1) if name in SCORES else outputs.log(), y)
    with trainer_on("reference", bp.from_torch(module, x), 8, 4) as trainer:
        assert trainer.step(x, y) == pytest.approx(loss.item(), rel=1e-5)
