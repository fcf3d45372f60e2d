import copy

import pytest
import torch
from torch import nn

import bapipe_hls as bp
from support import models, sequences
from support.autograd import accumulate, assert_match, autograd, pipeline_gradients
from support.designs import even_cuts, forced_plan, interpreted
from support.graphs import run_onnxruntime


class Fragile(nn.Module):
    """It has each thing that a default export damages or loses."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(sequences.WORDS, 8, padding_idx=3)
        self.conv, self.norm = nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6)
        self.zeroed, self.fixed, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.first, self.second = nn.LayerNorm(8), nn.LayerNorm(8)
        self.head = nn.Linear(8, sequences.WORDS)
        self.head.weight = self.embedding.weight
        self.offsets = nn.Parameter(torch.randn(9, 8))
        self.register_buffer("kept", torch.randn(6, 8))
        self.register_buffer("passing", torch.randn(8), persistent=False)
        nn.init.zeros_(self.zeroed.bias)
        self.fixed.requires_grad_(False)

    def forward(self, words):
        x = self.embedding(words) + self.offsets[:6] + self.kept * self.passing
        x = self.first(self.zeroed(self.norm(self.conv(x)).tanh()))
        return self.head(self.second(self.fixed(x)))


def test_the_state_goes_back_into_the_module_as_torch_would_have_trained_it(tmp_path):
    module = models.seeded(Fragile).eval()
    before = copy.deepcopy(module.state_dict())
    model = bp.from_torch(module, sequences.sentences(1, 6))
    assert not any(part.training for part in module.modules())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

    forced_plan(model, 8, 4, even_cuts(model, 2)).save(tmp_path / "plan.json")
    plan = bp.load_plan(tmp_path / "plan.json")
    assert [x for x in plan.warnings if "only 4 sample" not in x] == []
    reference = copy.deepcopy(module).double().train()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.9)
    with bp.Trainer(plan, lr=0.05) as trainer:
        for step in range(3):
            x, y = sequences.recalling_task(8, seed=step)
            assert (x[0] == 3).any()
            optimizer.zero_grad()
            assert trainer.step(x, y) == pytest.approx(accumulate(reference, x, y, 4), rel=1e-5)
            optimizer.step()
        module.load_state_dict(trainer.state_dict())
        trainer.save(tmp_path / "trained.onnx")
    found, expected = module.state_dict(), reference.state_dict()
    assert_match(
        *({k: (v - before[k]).numpy() for k, v in state.items()} for state in (found, expected))
    )
    outputs = run_onnxruntime(tmp_path / "trained.onnx", x[0])
    assert_match({"y": outputs}, {"y": module(*x).detach().numpy()})


def test_dropout_is_kept_for_training_and_off_in_the_saved_file(tmp_path):
    module = models.seeded(lambda: nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.5))).eval()
    x, y = torch.randn(4, 6), torch.arange(4)
    with bp.Trainer(forced_plan(bp.from_torch(module, {"input": x}), 4, 2), lr=0) as trainer:
        assert trainer.step(x, y) != trainer.step(x, y)
        trainer.save(tmp_path / "m.onnx")
    assert_match({"y": run_onnxruntime(tmp_path / "m.onnx", x)}, {"y": module(x).detach().numpy()})


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("net.onnx", "takes a torch.nn.Module"),
        (nn.Linear(6, 2).double(), r"module.float\(\)"),
        (nn.Linear(5, 2), "Torch cannot export Linear"),
    ],
)
def test_bad_modules(module, cause):
    with pytest.raises(bp.InputError, match=cause):
        bp.from_torch(module, torch.randn(2, 6))


def fine_tuned(m, x):
    with torch.no_grad():
        x = m.backbone(x)
    gate, value = m.norm(m.fc(x).transpose(1, 2)).transpose(1, 2).chunk(2, -1)
    mixed = gate.detach().sigmoid() * value + gate * m.fc.bias[:4].detach()
    tokens = torch.cat([m.token.repeat(x.shape[0], 1, 1), mixed], 1)
    return m.lstm(m.attention(mixed, tokens, tokens)[0])[0]


def test_what_stops_a_gradient_or_holds_statistics_is_kept():
    def build():
        parts = {
            "backbone": nn.Linear(5, 6),
            "fc": nn.Linear(6, 8),
            "norm": nn.BatchNorm1d(8).eval(),
        }
        parts |= {
            "attention": nn.MultiheadAttention(4, 2, batch_first=True),
            "lstm": nn.LSTM(4, 3, batch_first=True),
        }
        return models.Function(fine_tuned, token=nn.Parameter(torch.randn(1, 1, 4)), **parts)

    module = models.seeded(build)
    x, y = torch.randn(6, 7, 5), torch.randint(3, (6, 7))
    plan = forced_plan(bp.from_torch(module, x[:2]), 6, 1)
    assert plan.warnings == ()
    with interpreted(plan) as pipeline:
        assert_match(pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 6)[1])
