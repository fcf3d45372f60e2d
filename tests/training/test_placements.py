"""Replicated stages, and stages with two runs of layers, train as one device would."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._planner.plan import design_of
from bapipe_hls._schedules.registry import SCHEDULES
from support.autograd import assert_match, pipeline_gradients, random_data
from support.designs import even_cuts, forced_plan, interpreted, sources_of
from support.placements import (
    BATCH,
    CLIP,
    PLACEMENTS,
    RATE,
    SAMPLES,
    SHAPE,
    assert_trained_like,
    assert_trains_like_torch,
    exported,
    plan_for,
    trained_in_torch,
)
from support.steps import reference_trainer


@pytest.fixture(scope="module")
def tangled():
    return exported()


@pytest.mark.parametrize("name", PLACEMENTS)
def test_whole_and_short_batches_match_torch_in_emulation(name, tangled):
    module, model = tangled
    with bp.Trainer(plan_for(model, name), "emu", lr=RATE, clip_norm=CLIP) as trainer:
        assert_trains_like_torch(trainer, module, (BATCH, 3 * SAMPLES - 1, SAMPLES, BATCH))


def random_plan(model, seed, **options):
    """Any schedule, cuts, replicas, memory tier and places on two cabled boards."""
    draw = random.Random(seed)
    schedule = draw.choice([*SCHEDULES, "interleaved", "zb-v", "zb-v"])
    depth, count = draw.randint(1, 3), draw.randint(3, 7)
    runs = depth * SCHEDULES[schedule].runs_in_a_stage
    replicas = [draw.randint(1, 8 // max(depth, 3) + (depth < 3)) for _ in range(depth)]
    if runs > depth or draw.random() < 0.3:
        replicas = [min(replicas)] * depth
    tier = draw.choice([{}, {"band_values": 512}, {"band_values": 256, "state_in_dram": True}])
    return forced_plan(
        model,
        count * SAMPLES,
        SAMPLES,
        sorted(draw.sample(range(1, even_cuts(model, 1000)[-1] + 1), runs - 1)),
        schedule=schedule,
        replicas=replicas,
        cluster="2xu250",
        link=draw.choice(["aurora", None]),
        places=draw.sample(range(8), sum(replicas)),
        **tier | options,
    )


@pytest.mark.parametrize("seed", range(24))
def test_any_placement_matches_torch(seed, tangled):
    module, model = tangled
    plan = random_plan(model, seed)
    with reference_trainer(plan, lr=RATE, clip_norm=CLIP) as trainer:
        assert_trains_like_torch(trainer, module, (plan.batch, plan.batch - SAMPLES - 1))


def test_dropout_masks_follow_the_micro_batch_wherever_it_runs():
    module, model = exported(dropout=0.4)
    x, y = random_data(module, SHAPE, BATCH)

    def gradients(plan, seed=3):
        with interpreted(plan) as pipeline:
            return pipeline_gradients(pipeline, plan, x, y, seed)[1]

    alone = forced_plan(model, BATCH, SAMPLES)
    expected = gradients(alone)
    for name in ("3+2", "zb-v"):
        assert_match(gradients(plan_for(model, name)), expected)
    with pytest.raises(AssertionError):
        assert_match(gradients(alone, seed=4), expected)


def test_a_run_resumes_in_every_other_placement(tangled, tmp_path):
    module, model = tangled
    x, y = random_data(module, SHAPE, BATCH)
    _, reference = trained_in_torch(module, x, y, [BATCH] * len(PLACEMENTS))
    for step, name in enumerate(PLACEMENTS, 1):
        with reference_trainer(plan_for(model, name), lr=RATE, clip_norm=CLIP) as trainer:
            if step > 1:
                trainer.load_checkpoint(tmp_path / str(step - 1))
            trainer.step(x, y)
            trainer.save_checkpoint(tmp_path / str(step))
            if step == len(PLACEMENTS):
                assert_trained_like(trainer, module, reference, x)


def manifest_for(plan):
    return manifest_of(design_of(plan), sources_of(plan))


@pytest.mark.parametrize(
    ("name", "senders"),
    [
        ("2x2", [[2], [3], [0], [1]]),
        ("2+1", [[], [], []]),
        ("1+2", [[], [], []]),
        ("zb-v", [[1], [0]]),
        ("interleaved", [[1], [0]]),
    ],
)
def test_only_stages_with_one_peer_have_stream_links(name, senders, tangled):
    stages = manifest_for(plan_for(tangled[1], name)).stages
    assert [[x.sender for x in stage.receivers] for stage in stages] == senders


def test_a_cable_carries_one_pair_of_links(tangled):
    options = {"cluster": "2xu250", "link": "aurora", "replicas": [2, 2], "places": [0, 2, 4, 6]}
    plan = forced_plan(tangled[1], BATCH, SAMPLES, even_cuts(tangled[1], 2), **options)
    assert [len(stage.receivers) for stage in manifest_for(plan).stages] == [1, 0, 1, 0]


def test_a_v_on_one_board_sends_the_host_nothing_between_its_runs(tangled):
    stages = manifest_for(plan_for(tangled[1], "zb-v")).stages
    passes = [x for stage in stages for x in stage.actions if x.name in ("forward", "backward")]
    assert {x.values_out for x in passes} == {0}
    assert {(x.name, x.run) for x in passes if x.values_in} == {("forward", 0), ("forward", 3)}


def test_a_clipped_step_moves_only_the_tied_gradient_and_only_from_its_holders():
    first, middle, last = nn.Linear(8, 8), nn.Linear(8, 200), nn.Linear(8, 8)
    last.weight = first.weight
    module = nn.Sequential(first, middle, nn.Linear(200, 8), last)
    model, (x, y) = bp.from_torch(module, torch.randn(2, 8)), random_data(module, (8,), 4)
    with reference_trainer(forced_plan(model, 4, 2, [1, 3]), lr=RATE, clip_norm=0.01) as trainer:
        drivers = trainer._run.backend._threads.drivers.values()
        for driver in drivers:
            driver.log.clear()
        trainer.step(x, y)
        calls = [{x.name: x for x in driver.log} for driver in drivers]
    assert ["store_shared" in own for own in calls] == [True, False, True]
    assert all(own["store_shared"].values_out == 64 for own in calls[::2])
    assert all("scale_gradients" in own for own in calls)
    assert max(max(x.values_in, x.values_out) for own in calls for x in own.values()) <= 64


def test_the_parts_of_a_split_layer_are_no_tie():
    model = bp.from_torch(nn.Sequential(nn.Linear(8, 12)), torch.randn(2, 8))
    (name,) = design_of(forced_plan(model, 2, 2)).layer_names
    plan = forced_plan(model, 2, 2, [1], splits={name: (4,)})
    assert not any(x.layout.state.shared for x in design_of(plan).programs)


def test_gradients_whose_squares_overflow_are_still_clipped(tangled):
    module, model = tangled
    with bp.Trainer(plan_for(model, "zb-v"), "emu", lr=1, clip_norm=1) as trainer:
        run, before = trainer._run, trainer.state_dict()
        trainer.gradients(*random_data(module, SHAPE, BATCH))
        run.backend.set_gradients({k: 0 * x + 1e25 for k, x in run.backend.gradients().items()})
        assert run.backend.step_optimizer(1, 0, 1, run.settings) == []
        after = trainer.state_dict()
    moves = [(after[name] - before[name]).ravel() for name, _ in module.named_parameters()]
    assert np.linalg.norm(np.concatenate(moves)) == pytest.approx(1, rel=1e-5)


def test_a_late_run_stores_its_shared_gradients_before_the_last_pass(tangled):
    module, model = tangled
    plan = forced_plan(model, BATCH, SAMPLES, even_cuts(model, 4), schedule="zb-v", replicas=[2, 2])
    with reference_trainer(plan, lr=RATE, clip_norm=CLIP) as trainer:
        assert_trains_like_torch(trainer, module, (BATCH, SAMPLES, BATCH))
        log = trainer._run.backend._threads.drivers[2].log
    calls = [
        (x.name, x.run) for x in sorted(log, key=log.get) if x.name in ("store_shared", "weights")
    ]
    assert calls[-3:] == [("store_shared", 2), ("weights", 1), ("store_shared", 1)]
