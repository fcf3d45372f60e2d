"""Several layers in one phase: halos, shared fetches and bands that are overwritten in place."""

import pytest
from torch import nn

from bapipe_hls._planner.plan import design_of
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.compiling import verify_like
from support.designs import checked, forced_plan, interpreted, verify_by_running

SHAPE = (4, 12, 6)


def residual():
    def normed(inputs, outputs, size):
        conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs))

    def body(m, x):
        x = m.pool(m.stem(x).relu())
        y = m.widen(m.window(m.narrow(x).relu()).relu())
        return m.head((x + y).relu())

    return models.Function(
        body,
        stem=normed(4, 8, 1),
        pool=nn.MaxPool2d(3, 1, 1),
        narrow=normed(8, 4, 1),
        window=normed(4, 4, 3),
        widen=normed(4, 8, 1),
        head=nn.Conv2d(8, 2, 3, padding=1),
    )


def fused_plan(module, path, **options):
    model = models.export(module, SHAPE, path / "m.onnx")
    return forced_plan(model, 5, 5, loss="mse", state_in_dram=True, **options)


def phases_with(program, routine, *notes):
    return [
        phase
        for phase in program.layout.phases(routine)
        if all(any(note in task.primitive.note for task in phase.tasks) for note in notes)
    ]


def test_fused_phases_match_autograd(tmp_path):
    module = models.seeded(residual)
    plan, (x, y) = (
        fused_plan(module, tmp_path, band_values=800),
        random_data(module, SHAPE, 5, "mse"),
    )
    verify_like(program := design_of(plan).programs[0])
    assert any(burst.skip for phase in program.layout.phases("forward") for burst in phase.spills)
    with checked(plan) as pipeline:
        assert_match(
            pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 5, "mse")[1]
        )


def test_a_layer_makes_one_trip_to_dram_each_way_and_verifies_in_bfp16(tmp_path):
    design = design_of(
        fused_plan(
            models.seeded(residual), tmp_path, band_values=800, precision="bfp16", schedule="zb-h1"
        )
    )
    verify_like(program := design.programs[0])
    assert len(phases_with(program, "forward", "normalise", "convolution", "mean")) == 3
    both = "normalise: gradient", "convolution: input gradient", "convolution: weight gradient"
    assert len(phases_with(program, "backward", *both)) == 3
    assert phases_with(program, "backward", "copy a band", "find the winner")
    assert (result := verify_by_running(design)).ok, result


@pytest.mark.parametrize(("bound", "is_rounded"), [(6.0, True), (0.3, False)])
def test_a_clip_is_rounded_only_if_that_keeps_its_bound(bound, is_rounded, tmp_path):
    module = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Hardtanh(0, bound), nn.Conv2d(4, 4, 1))
    network = design_of(fused_plan(module, tmp_path, band_values=800, precision="bfp16")).network
    assert (network.training.layers[2][0].inputs[0].buffer in network.tier.bf16) == is_rounded


def halving():
    def normed(size, stride):
        return nn.Sequential(
            nn.Conv2d(4, 4, size, stride, size // 2, bias=False), nn.BatchNorm2d(4)
        )

    def body(m, x):
        x = m.stem(x).relu()
        return m.head((m.window(x) + m.skip(x)).relu())

    return models.Function(
        body, stem=normed(1, 1), window=normed(3, 2), skip=normed(1, 2), head=nn.Conv2d(4, 2, 1, 3)
    )


def test_a_strided_branch_keeps_its_gradient_small_and_matches_autograd(tmp_path):
    module = models.seeded(halving)
    plan = fused_plan(module, tmp_path, band_values=400)
    x, y = random_data(module, SHAPE, 5, "mse")
    verify_like(program := design_of(plan).programs[0])
    network = program.layout.network
    skip = next(i for i, layer in enumerate(network.graph.layers) if "skip" in layer.name)
    (stem,) = (x.buffer.size for x in network.training.layers[skip][0].inputs[:1])
    assert max(buffer.size for buffer in network.gradient_cuts[skip]) == stem // 4
    added = phases_with(program, "forward", "normalise", "add, and ReLU")[0]
    assert [task.primitive.note for task in added.tasks].count("normalise") == 2
    with checked(plan) as pipeline:
        found = pipeline_gradients(pipeline, plan, x, y)[1]
    assert_match(found, autograd(module, x, y, 5, "mse")[1])


def test_a_cut_before_a_batchnorm_adds_no_trip_to_dram(tmp_path):
    """Two stages fetch the same bands as one."""
    module, options = models.seeded(residual), {"band_values": 800, "cluster": "u250"}
    whole = design_of(fused_plan(module, tmp_path, **options))
    kinds = [layer.op_type for layer in whole.network.graph.layers]
    cut = kinds.index("BatchNormalization")
    plan = fused_plan(module, tmp_path, cuts=[cut], **options)

    def large_bursts(design, routine):
        phases = (x for program in design.programs for x in program.layout.phases(routine))
        return sum(x.counts != (1, 1) and len(x.fetches) for x in phases)

    for routine in ("forward", "backward"):
        assert large_bursts(design_of(plan), routine) == large_bursts(whole, routine)
    x, y = random_data(module, SHAPE, 5, "mse")
    with interpreted(plan) as pipeline:
        assert_match(
            pipeline_gradients(pipeline, plan, x, y)[1], autograd(module, x, y, 5, "mse")[1]
        )


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :, 2:10], lambda x: x.mean(3, keepdim=True).expand(-1, -1, -1, 6)],
    ids=["slice", "broadcast"],
)
def test_a_batchnorm_of_a_view_matches_autograd(view, tmp_path):
    module = models.seeded(
        lambda: models.Function(
            lambda m, x: m.norm(view(m.conv(x))),
            conv=nn.Conv2d(4, 8, 1, bias=False),
            norm=nn.BatchNorm2d(8),
        )
    )
    plan = fused_plan(module, tmp_path, band_values=400)
    x, y = random_data(module, SHAPE, 5, "mse")
    with interpreted(plan) as pipeline:
        found = pipeline_gradients(pipeline, plan, x, y)[1]
    assert_match(found, autograd(module, x, y, 5, "mse")[1])
