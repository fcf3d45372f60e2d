"""An attention keeps its scores by columns, and lays out its operands by heads as it makes them."""

import math
from itertools import chain

import pytest
import torch
from torch import nn
from torch.nn import functional

import bapipe_hls as bp
from bapipe_hls._ir.primitive import Op
from bapipe_hls._planner.plan import design_of
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.compiling import verify_like
from support.designs import checked, forced_plan, interpreted

BATCH, SAMPLES, HEADS, WIDTH, LANES = 4, 2, 4, 16, 4
QUERIES, KEYS = 22, 18  # neither fills its last word
SHAPE, SCORES = (QUERIES, WIDTH), HEADS * QUERIES * KEYS


def attend(m, x):
    """Each sample has a mask of its own, and each head a trained bias."""

    def by_head(y):
        return y.reshape(y.size(0), -1, HEADS, WIDTH // HEADS).transpose(1, 2)

    memory = x[:, :KEYS]
    query, key, value = by_head(m.query(x)), by_head(m.key(memory)), by_head(m.value(memory))
    mask = (x[:, :, :1] * memory[:, :, 1].unsqueeze(1) > 0.5).unsqueeze(1) * -30.0
    scores = query @ key.transpose(2, 3) * 0.25 + mask + m.bias
    return (m.drop(scores.softmax(-1)) @ value).transpose(1, 2).flatten(2)


def attention(path, dropout=0.0):
    def make():
        dense = {name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")}
        bias = nn.Parameter(torch.randn(HEADS, QUERIES, KEYS))
        return models.Function(attend, bias=bias, drop=nn.Dropout(dropout), **dense)

    module = models.seeded(make)
    return module, models.export(module, SHAPE, path / "m.onnx")


def plan_of(model, band_values, **options):
    return forced_plan(model, BATCH, SAMPLES, loss="mse", band_values=band_values, **options)


@pytest.mark.parametrize(
    ("band_values", "run"), [(None, interpreted), (512, interpreted), (2048, checked)]
)
def test_the_gradients_are_autograds(band_values, run, tmp_path):
    """On chip, in bands that are smaller than a head's scores, and in bands of heads."""
    module, model = attention(tmp_path)
    plan, (x, y) = plan_of(model, band_values), random_data(module, SHAPE, BATCH, "mse")
    verify_like(design_of(plan).programs[0])
    with run(plan) as pipeline:
        found = pipeline_gradients(pipeline, plan, x, y)[1]
    assert_match(found, autograd(module, x, y, SAMPLES, "mse")[1])


def test_the_scores_go_through_the_vector_unit_in_whole_words(tmp_path):
    plan = plan_of(attention(tmp_path, 0.3)[1], None, function_lanes=LANES)
    instructions = design_of(plan).programs[0].instructions
    large = {t: x for t, x in instructions.items() if math.prod(t.primitive.extents) >= SCORES}
    assert {Op.EXP, Op.DROPOUT} <= {task.primitive.op for task in large}
    assert not [t.primitive.note for t, x in large.items() if x.narrow and t.owner != "message"]


def test_a_copy_by_heads_scales_in_place_of_the_scores(tmp_path):
    model = attention(tmp_path)[1]
    for band_values, size in ((None, SCORES), (2048, KEYS * WIDTH)):
        network = design_of(plan_of(model, band_values)).network
        for layers in (network.training.layers, network.backward):
            (scaling,) = (p for p in chain(*layers) if p.operands[1:2] == (0.25,))
            assert math.prod(scaling.extents) == SAMPLES * size


def test_a_copy_by_heads_belongs_to_its_dense_layer_and_shares_its_phase(tmp_path):
    (program,) = design_of(plan_of(attention(tmp_path)[1], 2048)).programs
    copies = {
        task.owner.split("/")[1]: [x.owner for x in phase.tasks if x.primitive.op is Op.PRODUCT]
        for phase in program.layout.phases("forward")
        for task in phase.tasks
        if task.primitive.note == "by matrix"
    }
    assert copies.keys() == {"query", "key", "value"}
    assert all(f"/{name}/MatMul" in products for name, products in copies.items())


def test_torchs_own_attention_turns_its_mask_once_and_needs_no_guard_against_nan(tmp_path):
    """The first query of each sample sees no key."""

    def twice(m, x):
        seen = ((x[:, :, 1].unsqueeze(1) * x[:, :, :1] < 0.5) & m.later).unsqueeze(1)
        for dense in m.layers:
            y = dense(x).reshape(x.size(0), -1, HEADS, WIDTH // HEADS).transpose(1, 2)
            x = functional.scaled_dot_product_attention(y, y, y, seen).transpose(1, 2).flatten(2)
        return x

    module = models.seeded(
        lambda: models.Function(twice, layers=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "ab"))
    )
    module.register_buffer("later", torch.arange(QUERIES)[:, None] > 0)
    x, y = random_data(module, SHAPE, BATCH, "mse")
    plan = plan_of(bp.from_torch(module, x), 2048)
    network = design_of(plan).network
    assert [x.op_type for x in network.graph.layers].count("IsNaN") == 2
    primitives = list(chain(*network.training.layers))
    assert not [p for p in primitives if p.note == "isnan"]
    assert [p.extents[-2:] for p in primitives if p.note == "rearrange"].count((QUERIES,) * 2) == 1
    with interpreted(plan) as pipeline:
        found = pipeline_gradients(pipeline, plan, x, y)[1]
    assert_match(found, autograd(module, x, y, SAMPLES, "mse")[1])
