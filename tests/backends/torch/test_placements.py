"""The backend follows any placement, also those that the planner does not yet choose."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import bapipe_hls as bp
from bapipe_hls._backends.torch import backend as torch_backend
from bapipe_hls._backends.torch.spec import plan_spec
from bapipe_hls._schedules.actions import Action, Kind
from bapipe_hls._schedules.placement import Placement, Replica
from bapipe_hls._schedules.validator import check_nccl_order, validate
from support.batchnorm import assert_steps, three_calls
from support.designs import even_cuts
from support.torch_plans import on_torch, torch_plan

pytestmark = [pytest.mark.usefixtures("shared_ranks"), pytest.mark.xdist_group("torch ranks")]

ALL, FIRST, REST = range(3), range(1), range(1, 3)
# For each run of layers, the micro-batches that each of its stages takes.
PLACEMENTS = {
    "V shape": [{0: ALL}, {1: ALL}, {1: ALL}, {0: ALL}],
    "interleaved": [{0: ALL}, {1: ALL}, {0: ALL}, {1: ALL}],
    "a replicated first stage": [{0: FIRST, 1: REST}, {2: ALL}],
    "a replicated last stage": [{0: ALL}, {1: FIRST, 2: REST}],
}


def one_at_a_time(placement, stage):
    """Each micro-batch goes through the whole model and back before the next one starts."""
    runs = range(len(placement.runs))
    trip = [(Kind.FORWARD, run) for run in runs] + [(Kind.BACKWARD, run) for run in runs[::-1]]
    passes = [
        Action(kind, m, run=run)
        for m in ALL
        for kind, run in trip
        if placement.stage_for(run, m) == stage
    ]
    return [*placement.with_transfers(passes), *placement.ending(stage)]


@pytest.fixture(params=PLACEMENTS)
def placed(request, monkeypatch):
    """Makes a plan of three micro-batches, whose own placement the backend then does not see."""
    runs = PLACEMENTS[request.param]
    placement = Placement(tuple(tuple(Replica(*x) for x in run.items()) for run in runs))
    lists = [one_at_a_time(placement, stage) for stage in range(placement.stage_count)]
    validate(lists, placement, [len(ALL)] * len(lists))
    check_nccl_order(lists)

    def plan(model, samples, cuts_by_count, **options):
        def spec_of(*arguments):
            spec = plan_spec(*arguments)
            ends = pairwise([0, *cuts_by_count(len(runs)), len(spec.net.layers)])
            layers = [range(*x) for x in ends]
            return replace(spec, runs=layers, placement=placement, actions=lists)

        monkeypatch.setattr(torch_backend, "plan_spec", spec_of)
        return torch_plan(model, 3 * samples, samples, even_cuts(model, len(lists)), **options)

    return plan


def test_gradients_and_the_statistics_of_a_shared_batchnorm(placed, tmp_path):
    """The cuts lie between the BatchNorm's calls."""
    module, shape, model = three_calls(tmp_path)
    plan = placed(model, 16, {2: [4], 4: [4, 5, 6]}.get)
    with on_torch(plan) as backend:
        assert_steps(backend, plan, module, shape, [[16, 16, 16], [16, 9], [11]])


def test_tied_weights_train_as_in_one_process(placed, exported):
    _, model, x, y = exported("transformer")
    x, y = tuple(words[:12] for words in x), y[:12]

    def trained(plan):
        with bp.Trainer(plan, lr=0.1) as trainer:
            losses = [trainer.step(x, y) for _ in range(3)]
            return losses, trainer.state_dict()

    expected_losses, expected = trained(torch_plan(model, 12, 4))
    losses, found = trained(placed(model, 4, lambda count: even_cuts(model, count)))
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 0, 1e-5, err_msg=name)
