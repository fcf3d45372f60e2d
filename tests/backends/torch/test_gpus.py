"""What needs a GPU, and is skipped without one. Each test also runs on the CPU, so that its own
code is known to work."""

from contextlib import contextmanager, nullcontext

import pytest
import torch

import bapipe_hls as bp
from bapipe_hls._backends.torch.passes import StageBatch
from bapipe_hls._backends.torch.profiling.profiler import measure
from bapipe_hls._backends.torch.ranks.context import RankContext
from bapipe_hls._backends.torch.spec import plan_spec
from bapipe_hls._backends.torch.worker import Worker
from bapipe_hls._executor.peers import Rank
from bapipe_hls._frontend.importer import import_graph
from bapipe_hls._planner.plan import contents_of
from bapipe_hls._recipe.losses.cross_entropy import CrossEntropy
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._training.data import checked_batch
from support.autograd import autograd
from support.designs import even_cuts
from support.rehearsals import spans
from support.torch_cases import BATCH, NAMES, SAMPLES, assert_matches, plans_for
from support.torch_plans import torch_plan

pytestmark = [pytest.mark.usefixtures("shared_ranks"), pytest.mark.xdist_group("torch ranks")]


def on_gpus(count, *values):
    """Any GPU's name will do in a plan."""
    lacking = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")
    return pytest.param("v100", *values, marks=lacking)


@pytest.mark.parametrize(
    ("device", "ranks", "name"),
    [("cpu", 2, "vgg"), *(on_gpus(n, n, name) for n in (1, 2, 4) for name in NAMES)],
)
def test_every_schedule_matches_autograd(device, ranks, name, exported):
    module, model, x, y = exported(name)
    expected = autograd(module, x, y, SAMPLES)
    for plan in plans_for(model, ranks, device=device):
        assert_matches(plan, x, y, expected)


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), on_gpus(1, 1), on_gpus(2, 2)])
def test_training_in_bf16_and_predicting(device, ranks, exported, tmp_path):
    _, model, x, y = exported("resnet")
    results = []
    for where, bf16 in (("cpu", False), (device, True)):
        cuts = even_cuts(model, ranks)
        plan = torch_plan(model, BATCH, SAMPLES, cuts, device=where, optimizer="adam")
        with bp.Trainer(plan, lr=1e-4, bf16=bf16, trace=True) as trainer:
            results.append(([trainer.step(x, y) for _ in range(3)], trainer.predict(x)))
            trainer.save_trace(tmp_path / "trace.json")
        assert all(
            end >= start for x in spans(tmp_path / "trace.json").values() for start, end in x
        )
    assert results[1][0] == pytest.approx(results[0][0], rel=0.03)
    assert results[1][1] == pytest.approx(results[0][1], abs=0.1)


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), on_gpus(1, 1), on_gpus(2, 2)])
def test_a_profile(device, ranks, exported):
    model = exported("resnet")[1]
    cluster = contents_of(
        torch_plan(model, 4, 4, even_cuts(model, ranks), device=device)
    ).execution.cluster
    graph, recipe = import_graph(model, {}), Recipe(8, "fp32")
    found = measure(graph, "0" * 64, recipe, cluster, (1, 2), seconds=0)
    small, large = (sum(x.kept_bytes for x in run.layers.values()) for run in found.runs)
    assert large == pytest.approx(2 * small, rel=0.05)
    assert len(found.links) == ranks - 1
    assert all(x.forward_seconds > 0 for run in found.runs for x in run.layers.values())


@contextmanager
def waits_are_errors():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("schedule", ["gpipe", "zb-h1"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", ["meta", on_gpus(1)])
def test_the_host_never_waits_inside_a_step(device, name, schedule, exported, monkeypatch):
    """Torch's meta device has no values, so reading one fails there, as does mixing devices."""
    _, model, x, y = exported(name)
    plan, on_gpu = torch_plan(model, BATCH, BATCH // 2, (), schedule), device != "meta"
    if not on_gpu:
        monkeypatch.setattr(RankContext, "device", lambda *_: torch.device("meta"))
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    spec = plan_spec(contents_of(plan).graph, contents_of(plan).execution, autocast=False)
    worker = Worker(RankContext(Rank()), spec, {}, [on_gpu], trace=on_gpu)
    worker.load(contents_of(plan).graph.values(), ())
    batch = checked_batch(contents_of(plan).graph, CrossEntropy(contents_of(plan).graph), x, y)
    halves = dict(enumerate([batch[: BATCH // 2], batch[BATCH // 2 :]]))
    inputs, targets = (
        {m: getattr(x, key) for m, x in halves.items()} for key in ("inputs", "targets")
    )
    own = StageBatch([BATCH // 2] * 2, BATCH // 2, inputs, targets, 1.0)
    with waits_are_errors() if on_gpu else nullcontext():
        results = worker.start_step(own)
        with pytest.raises(RuntimeError, match=r"synchroniz|meta"):
            results[0, 0].item()
    assert results.shape == (1, 3)
