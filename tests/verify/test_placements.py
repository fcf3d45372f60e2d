"""`verify` checks replicated stages, and stages with two runs of layers, as it checks any other."""

import weakref

import numpy as np
import pytest

from bapipe_hls._executor import reference
from bapipe_hls._planner.plan import design_of
from bapipe_hls._verify import verify as verifying
from bapipe_hls._verify.verify import verify
from support.autograd import pipeline_gradients, random_data
from support.designs import checked, verify_by_running
from support.placements import BATCH, SHAPE, exported, plan_for

IN_DRAM = {"band_values": 256, "state_in_dram": True, "paged": 1, "precision": "bfp16"}


def test_a_v_with_everything_in_dram_verifies_and_takes_its_gradients_norm():
    module, model = exported()
    plan = plan_for(model, "zb-v", optimizer="adam", **IN_DRAM)
    result = verify_by_running(design_of(plan))
    assert result.ok, result
    assert all(x.counted_cycles == x.predicted_cycles for x in result.stages)
    assert any(x.layout.state.gradients.in_dram.size for x in design_of(plan).programs)
    with checked(plan) as pipeline:
        _, gradients = pipeline_gradients(pipeline, plan, *random_data(module, SHAPE, BATCH))
        pipeline.share_tied_gradients()
        norm = np.linalg.norm(np.concatenate([x.ravel() for x in gradients.values()]))
        assert pipeline._gradient_norm() == pytest.approx(norm, rel=1e-6)


def test_the_checked_devices_are_freed_before_the_reference_runs(monkeypatch):
    """That runs here with its state in files, as it does for a large plan."""
    memories, were_freed = [], []
    connected, compare = verifying.connected, verifying._compare

    def watched(*args):
        devices = connected(*args)
        memories.extend(weakref.ref(x._dram) for x in devices)
        return devices

    def comparing(*args):
        were_freed.extend(x() is None for x in memories)
        return compare(*args)

    monkeypatch.setattr(verifying, "connected", watched)
    monkeypatch.setattr(verifying, "_compare", comparing)
    monkeypatch.setattr(reference, "_MOST_STATE_IN_MEMORY", 0)
    plan = plan_for(exported()[1], "zb-v", optimizer="adam", **IN_DRAM)
    assert verify_by_running(design_of(plan)).ok
    assert set(were_freed) == {True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("2+1", IN_DRAM), ("2x2", {}), ("interleaved", {}), ("zb-v", {})]
)
def test_each_placement_passes_every_check(name, options):
    result = verify(design_of(plan_for(exported(dropout=0.2)[1], name, **options)))
    assert result.ok, result
