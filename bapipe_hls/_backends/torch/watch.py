"""Notices a rank that has fallen silent, which torch would wait for until its long time-out."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

from bapipe_hls._errors import InputError

BEAT_SECONDS = 0.25
PATIENCE = "BAPIPE_RANK_SILENCE"
_LEAST_SECONDS, _USUAL_SECONDS = 2, 20


def patience_seconds() -> float:
    text = os.environ.get(PATIENCE) or str(_USUAL_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= _LEAST_SECONDS:
        raise InputError(f"{PATIENCE} must be {_LEAST_SECONDS} or more seconds, not {text!r}.")
    return seconds


def silence(who: str, seconds: float) -> str:
    return (
        f"Nothing has been heard from {who} for {seconds:g} s: its process has ended, is stopped "
        f"or cannot be reached. If its machine is only slow, set {PATIENCE} to more seconds."
    )


def silent_ranks(
    futures: Sequence[Future[Any]], beats: Callable[[], Sequence[object]], seconds: float
) -> list[int]:
    """Waits until all are done or one has failed; or else returns the ranks whose beats stopped.

    It counts its own looks and not the time, so a whole run can be suspended and then go on.
    """
    last, quiet = list(beats()), [0.0] * len(beats())
    while True:
        done, waiting = wait(futures, BEAT_SECONDS, FIRST_EXCEPTION)
        if not waiting or any(future.exception() for future in done):
            return []
        now = list(beats())
        quiet = [(q + BEAT_SECONDS) * (a == b) for q, a, b in zip(quiet, last, now, strict=True)]
        if max(quiet) >= seconds:
            return [rank for rank, own in enumerate(quiet) if own >= seconds / 2]
        last = now
