"""The sums of replicas' gradients go to a board while its other passes still run."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import bapipe_hls as bp
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._executor.kernel_backend import KernelBackend
from bapipe_hls._executor.reference import reference_devices
from bapipe_hls._planner.plan import design_of
from bapipe_hls._training.data import checked_batch
from bapipe_host.board import BoardStage
from support.designs import forced_plan, interpreted, sources_of


class Memory:
    def __init__(self, values, written):
        self.values, self._written = np.full(values, np.nan, np.float32), written

    def write(self, values, start=0):
        self.values[start : start + values.size] = values
        self._written.append(values.size)

    def read(self, values):
        values[:] = self.values[: values.size]


class Unit:
    """A compute unit whose kernel is the reference. `written` has the length of each upload."""

    def __init__(self, device, stage):
        self._device, self._stage, self._given, self.written = device, stage, {}, []

    def allocate(self, _, values):
        return Memory(values, self.written)

    def set(self, **arguments):
        self._given |= arguments

    def start(self):
        given = SimpleNamespace(**self._given)
        row = self._stage.actions[given.first_action]
        messages = (
            given.buf_in.values[: row.values_in].copy(),
            given.buf_out.values[: row.values_out],
        )
        self._device.call(given.first_action, given.seed, *messages)

    def wait(self, _):
        return True


def replicated(tied=False, **options):
    """Two copies of two runs of layers, each with a BatchNorm. Unless they are tied, the runs
    share a stage."""
    layers = [x for _ in range(2) for x in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())]
    if tied:
        layers[3].weight = layers[0].weight
    model = bp.from_torch(nn.Sequential(*layers), torch.randn(4, 8))
    placed = {"replicas": [2, 2]} if tied else {"schedule": "zb-v", "replicas": [2]}
    return forced_plan(model, 16, 4, **{"cuts": [3], **placed, **options})


def on_boards(plan):
    design = design_of(plan)
    manifest = manifest_of(design, sources_of(plan))
    units = list(map(Unit, reference_devices(design.programs, manifest, True), manifest.stages))
    boards = (SimpleNamespace(remedy="", unit=lambda _, unit=x: unit) for x in units)
    devices = [BoardStage(stage, x, 10) for stage, x in zip(manifest.stages, boards, strict=True)]
    pipeline = KernelBackend(manifest, devices, design.network.criterion)
    pipeline.load(design.network.graph.values())
    return pipeline, units


def batch_of(plan, seed):
    draw, network = np.random.RandomState(seed), design_of(plan).network
    x, y = draw.randn(16, 8).astype(np.float32), draw.randint(8, size=16)
    return checked_batch(network.graph, network.criterion, x, y)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("between", [None, "gradients", "values", "a discarded step"])
def test_whatever_comes_before_the_update_the_weights_are_the_same(between, tied):
    plan, results = replicated(tied), []
    with closing(on_boards(plan)[0]) as boards, interpreted(plan) as plain:
        for pipeline in (boards, plain):
            for step in (1, 2):
                pipeline.accumulate(batch_of(plan, step), 0)
                if between == "a discarded step":
                    pipeline.accumulate(batch_of(plan, 9), 0)
                elif between:
                    getattr(pipeline, between)()
                pipeline.share_tied_gradients()
                assert not pipeline.step_optimizer(0.1, 0, step)
            results.append(pipeline.values())
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    "options", [{}, {"tied": True}, {"splits": {"node_linear": (4,)}, "cuts": [5]}], ids=str
)
def test_the_model_knows_what_is_left_to_send_after_the_step(options):
    """Only the statistics are, unless a weight is tied. A split layer's parts are no tie."""
    plan = replicated(**options)
    pipeline, (unit, *_) = on_boards(plan)
    with closing(pipeline):
        pipeline.accumulate(batch_of(plan, 0), 0)
        pipeline._threads.finish_uploads(0)
        unit.written.clear()
        pipeline.share_tied_gradients()
    (whole,) = (x.values_in for x in pipeline.manifest.stages[0].actions if x.name == "load_shared")
    assert sum(unit.written) == (whole if "tied" in options else 2 * 2 * 8)
    seconds = sum(hop.seconds for hop in design_of(plan).times[0].upload)
    assert seconds == pytest.approx(4 * (whole - sum(unit.written)) * (1 / 15.75e9 + 1 / 5e9))
