"""Chooses the weights and data that kernels are tested on."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from bapipe_hls._codegen.samples import random_batch, random_values
from bapipe_hls._executor.batch import Batch
from bapipe_hls._executor.pipeline import Pipeline
from bapipe_hls._executor.reference import reference_devices
from bapipe_hls._graph import operations as ops
from bapipe_hls._graph.weights import Floats
from bapipe_hls._planner.design import Design
from bapipe_host.manifest import Manifest

# These are undefined or overflow for some values.
_PARTIAL = (
    "Div",
    "ExactDiv",
    "Exp",
    "Log",
    "Modulo",
    "Pow",
    "Reciprocal",
    "Remainder",
    "Sqrt",
    "WholeDiv",
)
_LARGEST = 1e30


class Trial(NamedTuple):
    values: dict[str, Floats]
    batch: Batch
    finite: bool = True


def trial_for(design: Design, manifest: Manifest, count: int, seed: int) -> Trial:
    """Random ones. If those leave a function's domain: positive data, then the file's weights."""
    graph, loss = design.network.graph, design.network.recipe.loss
    first = Trial(random_values(graph, seed), random_batch(graph, loss, count, seed))
    operations = (layer.operation for layer in graph.layers)
    if not any(isinstance(x, ops.Map) and x.function in _PARTIAL for x in operations):
        return first
    positive = random_batch(graph, loss, count, seed, positive=True)
    options = (first, Trial(first.values, positive), Trial(graph.values(), positive))
    usable = (trial for trial in options if _stays_finite(design, manifest, trial, seed))
    return next(usable, first._replace(finite=False))


def _stays_finite(design: Design, manifest: Manifest, trial: Trial, seed: int) -> bool:
    devices = reference_devices(design.programs, manifest, exact=True)
    with closing(Pipeline(manifest, devices)) as pipeline:
        pipeline.load(trial.values)
        results = [
            np.array(pipeline.accumulate(trial.batch, seed).loss),
            *pipeline.gradients().values(),
        ]
    return all((np.abs(result) < _LARGEST).all() for result in results)
