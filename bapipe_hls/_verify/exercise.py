"""What `verify` asks of each kind of device: one step, and then a prediction."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from bapipe_hls._executor.backend import Tensors
from bapipe_hls._executor.batch import Batch
from bapipe_hls._executor.pipeline import Pipeline
from bapipe_hls._ir.optimizers import step_scalars
from bapipe_host.manifest import Manifest
from bapipe_host.stage import Device

SEED = 12544


class Outcome(NamedTuple):
    results: dict[str, Tensors]
    non_finite_stages: list[int]


class Exercise(NamedTuple):
    manifest: Manifest
    values: Tensors
    batch: Batch

    def on(self, devices: Sequence[Device], lead: Outcome | None = None) -> Outcome:
        """Each part starts from the `lead`'s result of the part before, so that Adam and the
        quantiser do not magnify its rounding."""
        with closing(Pipeline(self.manifest, devices)) as pipeline:
            pipeline.load(self.values)
            report = pipeline.accumulate(self.batch, SEED)
            results: dict[str, Tensors] = {"gradient": pipeline.gradients()}
            given = lead.results if lead else results
            pipeline.set_gradients(given["gradient"])
            pipeline.update(step_scalars(self.manifest.optimizer, 0.01, 0.01, step=1))
            results["updated value"] = pipeline.values()
            if lead:
                pipeline.load(given["updated value"])
            prediction = pipeline.predict(self.batch[: pipeline.samples].inputs)
        results["value"] = {"the loss": np.array([report.loss])}
        results["prediction"] = {"the output": prediction}
        return Outcome(results, report.non_finite_stages)
