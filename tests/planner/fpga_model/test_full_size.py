"""ResNet-50 on four U250s."""

from dataclasses import replace

import pytest

import bapipe_hls as bp
import plan_resnet50
from bapipe_hls._planner.fpga_model.breakdown import dsp_shares
from bapipe_hls._planner.plan import design_of


def test_resnet50_keeps_its_modelled_rate_within_every_budget(tmp_path):
    plan = plan_resnet50.run(tmp_path / "plan.json")
    design, result = design_of(plan), bp.simulate(plan)
    assert result.samples_per_second >= 400
    assert design.network.trains_batchnorm
    assert design.samples >= 16
    assert design.fits
    paging = [(i, x) for i, x in enumerate(design.stages) if x.paged]
    for index, stage in {x.runs: (i, x) for i, x in paging}.values():  # no more weights would fit
        kernel = design.kernel_for(index, replace(stage, paged=stage.paged - 1))
        fuses_less = kernel.program.layout.band_limit < design.programs[index].layout.band_limit
        assert fuses_less or kernel.resources.excesses(stage.worker.budget)
    assert all(stage.clock_mhz <= 300 for stage in result.stages)

    shares = dsp_shares(design)
    assert min(shares.values()) > 0
    # 12.15e9 multiply-adds an image, on 80% of the DSPs that the shell leaves.
    assert result.samples_per_second / shares["useful"] == pytest.approx(840, rel=0.02)
