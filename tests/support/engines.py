"""Seeded engine shapes, each under a small model that reaches most of its units."""

import random

import torch
from torch import nn

from support import models
from support.designs import forced_plan


def _image_model(draw):
    width, hidden = draw.choice([5, 18, 35]), draw.choice([7, 40, 70])
    features = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(9 * width, hidden), nn.Tanh(), nn.Dropout(0.2)
    return nn.Sequential(*features, *head, nn.Linear(hidden, 5)), (3, 6, 6)


def _attention_model(draw):
    def body(m, words):
        x = m.norm(m.embedding(words))
        weights = (m.query(x) @ x.transpose(1, 2)).softmax(-1)
        return m.head(nn.functional.gelu(weights @ x).sigmoid())

    width = draw.choice([6, 20, 37])
    parts = {"norm": nn.LayerNorm(width), "query": nn.Linear(width, width)}
    module = models.Function(
        body, embedding=nn.Embedding(9, width), head=nn.Linear(width, 5), **parts
    )
    return module, (torch.randint(9, (2, 7)),)


def seeded_engine(seed, folder):
    """Any four seeds in a row have both models in both precisions."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    module, example = (_image_model, _attention_model)[(seed + 1) // 2 % 2](draw)
    lanes = (8, 8, 4, 16)[seed % 4]
    return forced_plan(
        models.export(module, example, folder / "model.onnx"),
        32,
        16,
        lanes=lanes,
        widths=[draw.randint(1, 2 if lanes == 16 else 4) for _ in range(3)],
        precision=("fp32", "bfp16")[seed % 2],
        optimizer=draw.choice(["sgd", "momentum", "adam", "adamw"]),
    )
