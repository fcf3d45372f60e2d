"""Decides whether boards computed a step rightly, without seeing inside them.

A value within rounding of a tie may fall on either side of a ReLU, a max-pool or a quantiser, and
that moves a gradient by far more than the tolerance. In emulation an observer gives the kernel's
choices to the reference. A board has no observer, and it rounds its exp, its log and its subnormals
in its own way. So its results have three ways to pass, each tried only if those before it fail:

1. They match the reference.
2. They match the reference that makes the emulation's choices.
3. They are about as near as the reference is to itself, when it too rounds in another way.

The third is a matter of chance, so a small error is a fault only if it shows on each of several
seeds. A large one, and infinity or NaN on any seed, always is.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bapipe_hls._backends.emulator.compiler import build_all
from bapipe_hls._backends.emulator.devices import CheckedDevice, connected
from bapipe_hls._codegen.sources import kernel_sources
from bapipe_hls._executor.reference import Observations, reference_devices
from bapipe_hls._planner.fpga_model.design import FpgaDesign
from bapipe_hls._verify.comparison import SEED, TOLERANCE, Exercise, Outcome, errors
from bapipe_hls._verify.observer import observing

TRIALS = 3
_NUDGE = 2.0**-20  # of each trained value: eight times float32's precision
_MOST_BY_CHANCE = 0.1  # a flipped tie moves a gradient by about a hundredth
_SPREAD = 4  # Two ways of rounding are off by errors of one size, but not by the same errors.

_Errors = dict[tuple[str, str], float]  # by the kind of result and the tensor's name


class Verdict(NamedTuple):
    gradient_error: float
    faults: list[str]
    notes: list[str]


class _Comparison(NamedTuple):
    errors: _Errors
    unexplained: set[tuple[str, str]]


def judged(design: FpgaDesign, runs: Sequence[tuple[Exercise, Outcome]]) -> Verdict:
    """`runs` has what the boards gave for each seed. Later ones are read only if need be."""
    first = _compared(design, *runs[0])
    is_wrong = bool(first.unexplained) and (
        max(first.errors[key] for key in first.unexplained) > _MOST_BY_CHANCE
        or all(_compared(design, *run).unexplained for run in runs[1:])
    )
    faults = [
        f"the {kind} of {name!r} is off by {error:.1e} of its norm"
        for (kind, name), error in first.errors.items()
        if is_wrong and (kind, name) in first.unexplained
    ]
    flagged = {index for _, found in runs for index in found.non_finite_stages}
    faults += [f"stage {index} met infinity or NaN" for index in sorted(flagged)]
    later = (x for _, found in runs[1:] for own in found.results.values() for x in own.values())
    if not all(np.isfinite(values).all() for values in later):
        faults.append("a result is infinite or NaN on other data")
    notes = []
    if faults:
        notes.append(
            "If `bapipe verify` passes without --backend, the C++ is right, and the fault lies in "
            "the build or the board. `bapipe build --target cosim` tests the synthesised kernels."
        )
    elif over := sum(error > TOLERANCE for error in first.errors.values()):
        notes.append(
            f"{over} result(s) are off by more than {TOLERANCE:.0e}, and pass because "
            + (
                "they match on other data."
                if first.unexplained
                else "rounding alone moves the reference as far."
            )
            + " That happens where large terms cancel, or where a value lies at the tie of a ReLU, "
            "a max-pool or a quantiser."
        )
    gradient_error = max(error for (kind, _), error in first.errors.items() if kind == "gradient")
    return Verdict(gradient_error, faults, notes)


def _errors(found: Outcome, expected: Outcome) -> _Errors:
    return {
        (kind, name): error
        for kind, tensors in expected.results.items()
        for name, error in errors(found.results[kind], tensors).items()
    }


def _reference(
    design: FpgaDesign,
    exercise: Exercise,
    lead: Outcome,
    exact: bool,
    observations: Observations | None = None,
) -> Outcome:
    devices = reference_devices(design.programs, exercise.manifest, exact, observations)
    return exercise.on(devices, lead)


def _compared(design: FpgaDesign, exercise: Exercise, found: Outcome) -> _Comparison:
    expected = _reference(design, exercise, found, exact=True)
    plain = _errors(found, expected)
    if not TOLERANCE < max(plain.values()) < math.inf:
        return _Comparison(plain, {key for key, error in plain.items() if error == math.inf})
    choices = _emulations_choices(design, exercise, found)
    guided = _errors(found, _reference(design, exercise, found, True, choices))
    least = {key: min(error, guided[key]) for key, error in plain.items()}
    unexplained = {key for key, error in least.items() if error > TOLERANCE}
    for variant in _rounded_otherwise(exercise, found):
        if unexplained:
            spread = _errors(_reference(design, variant, found, exact=False), expected)
            unexplained -= {x for x in unexplained if plain[x] <= _SPREAD * spread[x] < math.inf}
    return _Comparison(least, unexplained)


def _emulations_choices(design: FpgaDesign, exercise: Exercise, lead: Outcome) -> Observations:
    manifest = exercise.manifest
    devices = connected(CheckedDevice, manifest, build_all(kernel_sources(design), checked=True))
    with observing(
        design, manifest, devices, len(exercise.batch) // design.samples
    ) as observations:
        exercise.on(devices, lead)
    return observations


def _rounded_otherwise(exercise: Exercise, found: Outcome) -> Iterator[Exercise]:
    """The exercise itself, and two with opposite nudges, of which one crosses any close tie."""
    yield exercise
    for size in (_NUDGE, -_NUDGE):
        random, values = np.random.RandomState(SEED), dict(exercise.values)
        for name in found.results["gradient"]:
            factors = 1 + size * random.uniform(-1, 1, values[name].shape)
            values[name] = (values[name] * factors).astype(np.float32)
        yield exercise._replace(values=values)
