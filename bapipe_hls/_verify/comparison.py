"""One seeded training step that any devices can run, and how its results are compared."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from bapipe_hls._checks import check_count
from bapipe_hls._codegen.golden import trial_for
from bapipe_hls._errors import InputError
from bapipe_hls._executor.backend import Tensors
from bapipe_hls._executor.batch import Batch
from bapipe_hls._executor.kernel_backend import KernelBackend
from bapipe_hls._planner.fpga_model.design import FpgaDesign
from bapipe_hls._recipe.losses import Loss
from bapipe_hls._recipe.settings import Settings
from bapipe_host.manifest import Manifest
from bapipe_host.packing import Array
from bapipe_host.stage import Device

# A tensor may be off by 1e-4 of its own norm plus 1e-6 of the norm of the whole set.
TOLERANCE = 1e-4
_SHARE_OF_WHOLE = 0.01


def errors(found: Tensors, expected: Tensors) -> dict[str, float]:
    """Each tensor's error, scaled so that TOLERANCE is the most that matches."""
    norms = {name: _norm(value) for name, value in expected.items()}
    floor = _SHARE_OF_WHOLE * math.hypot(*norms.values())
    result = {}
    for name, value in expected.items():
        with np.errstate(invalid="ignore"):
            difference, scale = _norm(found[name].astype(float) - value), norms[name] + floor
        if difference == 0:
            result[name] = 0.0
        else:
            result[name] = difference / scale if scale and math.isfinite(difference) else math.inf
    return result


def digest_of_bits(values: Array) -> bytes:
    """All NaNs are alike, since their sign and payload follow the order of the operands."""
    return hashlib.sha256(np.where(np.isnan(values), np.nan, values).tobytes()).digest()


def same_bits(found: Array, expected: Array) -> bool:
    return digest_of_bits(found) == digest_of_bits(expected)


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(float).ravel()))


SEED = 12544


class Outcome(NamedTuple):
    results: dict[str, Tensors]
    non_finite_stages: list[int]


class Exercise(NamedTuple):
    """A gradient, two updates and a prediction, from given weights and data."""

    manifest: Manifest
    values: Tensors
    batch: Batch
    loss: Loss

    def on(self, devices: Sequence[Device], lead: Outcome | None = None) -> Outcome:
        """Runs it. With `lead`, each of the three parts starts from that run's result.

        Otherwise Adam and the quantisers would magnify the rounding of the part before.
        """
        with closing(KernelBackend(self.manifest, devices, self.loss)) as pipeline:
            return self.through(pipeline, lead)

    def through(self, pipeline: KernelBackend, lead: Outcome | None = None) -> Outcome:
        """As `on`, with a backend that stays open."""
        pipeline.load(self.values)
        smoothed = Settings(label_smoothing=0.1 if self.loss.classes else 0.0)
        report = pipeline.accumulate(self.batch, SEED, smoothed)
        results: dict[str, Tensors] = {"gradient": pipeline.gradients()}
        pipeline.share_tied_gradients()
        if any(x.shared_offset >= 0 for stage in self.manifest.stages for x in stage.parameters):
            results["shared gradient"] = pipeline.gradients()
        given = lead.results if lead else results
        pipeline.set_gradients(given["gradient"])
        pipeline.update(0.01, 0.01, 1, Settings())
        pipeline.set_gradients(given["gradient"])
        pipeline.step_optimizer(0.01, 0.01, 2, _clipped_in_groups(given["gradient"]))
        results["updated value"] = pipeline.values()
        if lead:
            pipeline.load(given["updated value"])
        prediction = pipeline.predict(self.batch[: pipeline.samples].inputs)
        results["value"] = {"the loss": np.array([report.loss])}
        results["prediction"] = {"the output": prediction}
        return Outcome(results, report.non_finite_stages)


def _clipped_in_groups(gradients: Tensors) -> Settings:
    """Settings that take the kernels through the actions that a plain update leaves out."""
    norm, names = math.hypot(*map(_norm, gradients.values())), list(gradients)
    scales = tuple((name, 0.5) for name in names[::3])
    return Settings(clip_norm=norm / 2, no_decay=tuple(names[1::2]), lr_scale=scales)


def checked_micro_batches(design: FpgaDesign, given: int | None) -> int:
    count = design.micro_batches if given is None else given
    if check_count("The number of micro-batches", count) > design.micro_batches:
        raise InputError(f"The plan has only {design.micro_batches} micro-batches, not {count}.")
    return count


def seeded_exercises(
    design: FpgaDesign, manifest: Manifest, micro_batches: int, seeds: int = 1
) -> list[Exercise]:
    """One for each seed on which the model stays finite."""
    samples = micro_batches * design.network.samples
    trials = [trial_for(design, manifest, samples, SEED + i) for i in range(seeds)]
    if not any(trial.finite for trial in trials):
        raise InputError(
            "The model itself gives infinity or NaN on random data, even with its own weights, so "
            "there is nothing to compare with. Guard its logarithms, roots and divisions."
        )
    return [
        Exercise(manifest, x.values, x.batch, design.network.criterion) for x in trials if x.finite
    ]
