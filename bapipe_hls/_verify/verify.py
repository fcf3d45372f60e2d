"""`bapipe verify`: runs a step of a design's kernels on seeded values, and checks it four ways.

The checked emulation's results must match the NumPy reference, its cycles must equal the model's,
the C++ must pass the checks of `static`, and the fast emulation must give the same bits.
"""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bapipe_hls._backends.emulator.compiler import build_all, is_long_to_check
from bapipe_hls._backends.emulator.devices import CheckedDevice, connected
from bapipe_hls._backends.emulator.fabric import StreamError
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._codegen.sources import KernelSources, kernel_sources
from bapipe_hls._errors import InputError
from bapipe_hls._executor.backend import Tensors
from bapipe_hls._executor.reference import Observations, reference_devices
from bapipe_hls._executor.task_thread import TaskThread
from bapipe_hls._fpga.kernel import Kernel
from bapipe_hls._fpga.stage import EACH_MICRO_BATCH, EACH_STEP
from bapipe_hls._planner.fpga_model.design import FpgaDesign
from bapipe_hls._verify.comparison import (
    TOLERANCE,
    Exercise,
    Outcome,
    checked_micro_batches,
    errors,
    seeded_exercises,
)
from bapipe_hls._verify.fast_build import digested, fast_build_faults
from bapipe_hls._verify.observer import observing
from bapipe_hls._verify.rules.checks import require_libclang
from bapipe_hls._verify.scheduling.clang import find_tools
from bapipe_hls._verify.static import NO_CLANG, Findings, ModelledLoop, check_sources
from bapipe_host.manifest import StageManifest

_LARGE_STATE = 1 << 29  # values in all stages, beyond which memory holds one run at a time
# Two float32 runs differ from float64 by errors of one size, but not by the same errors.
_ROUNDING_SPREAD = 4


@dataclass(frozen=True)
class StageCheck:
    predicted_cycles: int
    counted_cycles: int | None  # None if the kernel was not run
    estimated_dsp: int
    counted_dsp: int | None
    rule_violations: list[str]
    loops: list[ModelledLoop] | None
    instructions: int | None


@dataclass(frozen=True)
class Verification:
    ok: bool
    gradient_error: float | None
    micro_batches: int
    stages: list[StageCheck]
    faults: list[str]
    notes: list[str]


def verify_sources(design: FpgaDesign) -> Verification:
    """Only the checks that need no run, which take seconds a stage however large the model is."""
    require_libclang()
    if not find_tools():
        raise InputError(NO_CLANG)
    written = check_sources(design.kernels, kernel_sources(design))
    stages = [
        _stage_check(kernel, found, kernel.program.step_cycles(design.share_of(i)), None, [])
        for i, (kernel, found) in enumerate(zip(design.kernels, written, strict=True))
    ]
    return Verification(not any(x.rule_violations for x in stages), None, 0, stages, [], [])


def verify(
    design: FpgaDesign, micro_batches: int | None = None, kernels: Sequence[KernelSources] = ()
) -> Verification:
    """`kernels` default to the design's own. Tests pass others, with faults planted in them."""
    count = checked_micro_batches(design, micro_batches)
    require_libclang()
    kernels = kernels or kernel_sources(design)
    manifest = manifest_of(design, kernels)
    (exercise,) = seeded_exercises(design, manifest, count)
    # The checks take turns on one core, so a second thread waits for compilers and the fast build.
    with closing(TaskThread("verify")) as beside:
        compiling = beside.submit(partial(build_all, kernels, checked=True))
        written = check_sources(design.kernels, kernels)
        libraries = compiling.result()
        fast_libraries = cache(partial(build_all, kernels, checked=False))
        if is_long := any(map(is_long_to_check, kernels)):
            beside.submit(fast_libraries)
        stages, of_run, found, observations, seconds = _run(
            design, exercise, libraries, written, count
        )
        if found is None:
            return Verification(False, math.inf, count, stages, of_run, [])
        broken, digests = any(stage.rule_violations for stage in stages), digested(found)

        def check_fast_build() -> list[str]:
            return fast_build_faults(exercise, fast_libraries(), digests, seconds)

        is_large = sum(x.layout.state.size for x in design.programs) > _LARGE_STATE
        # After any other fault, the fast build's behaviour may be undefined.
        is_early = is_long and not (is_large or broken or of_run)
        early = beside.submit(check_fast_build) if is_early else None
        gradient_error, faults, notes = _compare(design, exercise, found, observations)
        faults += of_run
        del found, observations  # the fast build may need their memory
        fast_faults = early.result() if early else []
        if not faults and not broken:
            faults = fast_faults if early else check_fast_build()
    notes += [NO_CLANG] * (not find_tools())
    return Verification(not faults and not broken, gradient_error, count, stages, faults, notes)


class _Run(NamedTuple):
    stages: list[StageCheck]
    faults: list[str]
    outcome: Outcome | None  # None if a stream link failed
    observations: Observations
    seconds: float


def _run(
    design: FpgaDesign,
    exercise: Exercise,
    libraries: Sequence[Path],
    written: Sequence[Findings],
    micro_batches: int,
) -> _Run:
    """Runs the checked build. Its devices are freed before the reference needs their memory."""
    manifest, start = exercise.manifest, time.monotonic()
    devices = connected(CheckedDevice, manifest, libraries)
    with observing(design, manifest, devices, micro_batches) as observations:
        try:
            found = exercise.on(devices)
        except StreamError as error:
            found, faults = None, [str(error)]
    if found:
        faults = [f"stage {index} met infinity or NaN" for index in found.non_finite_stages]
        faults += [x for own in map(_mistimed, devices, manifest.stages) for x in own]
    stages = list(map(_after_run, devices, manifest.stages, design.kernels, written))
    return _Run(stages, faults, found, observations, time.monotonic() - start)


def _compare(
    design: FpgaDesign, exercise: Exercise, found: Outcome, observations: Observations
) -> tuple[float, list[str], list[str]]:
    """Returns the largest error of a gradient, the faults and the notes."""

    def reference(exact: bool) -> dict[str, Tensors]:
        devices = reference_devices(design.programs, exercise.manifest, exact, observations)
        return exercise.on(devices, found).results

    expected = reference(exact=True)
    measured = {kind: errors(found.results[kind], expected[kind]) for kind in expected}
    over = [(k, name, e) for k in measured for name, e in measured[k].items() if e > TOLERANCE]
    faults, notes = [], []
    if over:  # the model may be ill-conditioned: see what float32 alone does to the reference
        rounded = reference(exact=False)
        rounding = {kind: errors(rounded[kind], expected[kind]) for kind in expected}
        for kind, name, error in over:
            if not error <= _ROUNDING_SPREAD * rounding[kind][name] < np.inf:
                faults.append(f"the {kind} of {name!r} is off by {error:.1e} of its norm")
        if not faults:
            notes.append(
                f"{len(over)} result(s) are off by more than {TOLERANCE:.0e}, and pass because the "
                "reference is as far off when it runs in float32. That happens where large terms "
                "cancel, as in a bias before BatchNorm or in BatchNorm over very few values."
            )
    return max(measured["gradient"].values()), faults, notes


def _after_run(
    device: CheckedDevice, stage: StageManifest, kernel: Kernel, written: Findings
) -> StageCheck:
    step = [(stage.actions[row], n) for row, n in device.counted]
    step = [
        (action, cycles) for action, cycles in step if action.name in EACH_STEP + EACH_MICRO_BATCH
    ]
    predicted = sum(action.modelled_cycles for action, _ in step)
    counted = sum(cycles for _, cycles in step)
    return _stage_check(kernel, written, predicted, counted, device.take_violations())


def _stage_check(
    kernel: Kernel, written: Findings, predicted: int, counted: int | None, broken: list[str]
) -> StageCheck:
    violations, dsps = written.violations + broken, (kernel.resources.dsp, written.dsp)
    return StageCheck(predicted, counted, *dsps, violations, written.loops, written.instructions)


def _mistimed(device: CheckedDevice, stage: StageManifest) -> list[str]:
    """Each kind of action, in a step or not, whose cycles the model has wrong."""
    runs = ((stage.actions[row], cycles) for row, cycles in device.counted)
    wrong = {
        action.name: f"{stage.kernel} took {cycles:,} cycles for {action.name}, and the model "
        f"says {action.modelled_cycles:,}"
        for action, cycles in runs
        if cycles != action.modelled_cycles
    }
    return list(wrong.values())
