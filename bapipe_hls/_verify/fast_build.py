"""Holds the fast build, which trains, to the checked one, bit for bit.

The two are the same source, so only a compiler's fault can part them. That may as well crash or
hang, so the fast build runs in a child process, which is this module as a program.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bapipe_hls._backends.emulator.devices import EmulatedDevice, connected
from bapipe_hls._errors import RunError
from bapipe_hls._text import ending, listed
from bapipe_hls._verify.comparison import Exercise, Outcome, digest_of_bits

_START_SECONDS = 120
_SLOWEST = 10  # times the checked build's run, which is much the slower of the two
_LAST_WORDS = 1000
_ADVICE = "; do not train with this compiler: set CXX to another, such as clang++ or g++"


class Digests(NamedTuple):
    """An `Outcome`, without the gigabytes of a large model's tensors."""

    results: dict[str, dict[str, bytes]]
    non_finite_stages: list[int]


def fast_build_faults(
    exercise: Exercise, libraries: Sequence[Path], checked: Digests, checked_seconds: float
) -> list[str]:
    seconds = _START_SECONDS + _SLOWEST * checked_seconds
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((exercise, libraries)),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return [f"the fast build had not finished after {seconds:.0f} s{_ADVICE}"]
    if child.returncode:
        said = child.stderr[-_LAST_WORDS:].decode(errors="replace").strip()
        advice = _ADVICE * (child.returncode != -signal.SIGKILL)
        return [f"the fast build {ending(child.returncode)}{said and f' ({said})'}{advice}"]
    fast = Digests(*pickle.loads(child.stdout))
    return [x + _ADVICE for x in _differences(fast, checked)]


def digested(outcome: Outcome) -> Digests:
    results = {
        kind: {name: digest_of_bits(x) for name, x in tensors.items()}
        for kind, tensors in outcome.results.items()
    }
    return Digests(results, outcome.non_finite_stages)


def _differences(fast: Digests, checked: Digests) -> list[str]:
    faults = [
        f"the fast build differs from the checked one in the {kind} of {listed(names)}"
        for kind, tensors in checked.results.items()
        if (names := [x for x in tensors if fast.results[kind][x] != tensors[x]])
    ]
    if fast.non_finite_stages != checked.non_finite_stages:
        faults.append("the fast build and the checked one disagree on infinity or NaN")
    return faults


def _main() -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a kernel prints must not spoil the answer
    exercise, libraries = pickle.load(sys.stdin.buffer)
    try:
        outcome = exercise.on(connected(EmulatedDevice, exercise.manifest, libraries))
    except RunError as error:
        sys.exit(str(error))
    with answer:
        pickle.dump(tuple(digested(outcome)), answer)


if __name__ == "__main__":
    _main()
