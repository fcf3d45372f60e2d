"""One process among the ranks of a run: its device, its process groups, and what it holds."""

import math
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import distributed

from bapipe_hls._errors import InputError
from bapipe_hls._executor.peers import Rank

T = TypeVar("T")


@dataclass
class RankContext:
    """It lasts as long as its process, and serves any number of plans in turn."""

    rank: Rank
    held: dict[int, Any] = field(default_factory=dict)  # from one task to the next
    _groups: dict[tuple[Hashable, tuple[int, ...], bool], distributed.ProcessGroup] = field(
        default_factory=dict
    )

    def gpus(self) -> tuple[int, int]:
        """How many this machine has, and how many ranks."""
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", self.rank.on_host + 1))
        return torch.cuda.device_count() if torch.cuda.is_available() else 0, ranks

    def device(self, on_gpu: bool) -> torch.device:
        if not on_gpu:
            return torch.device("cpu")
        torch.cuda.set_device(self.rank.on_host)
        torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32, as on the other backends
        # cuDNN wants an LSTM's weights in one block, and copies them into one for each call.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        return torch.device("cuda", self.rank.on_host)

    def group(self, name: Hashable, ranks: Sequence[int], nccl: bool) -> distributed.ProcessGroup:
        """Every rank must ask for every group, in the same order, whether it is in it or not."""
        if (key := (name, tuple(ranks), nccl)) not in self._groups:
            self._groups[key] = distributed.new_group(
                sorted(ranks), backend="nccl" if nccl else "gloo"
            )
        return self._groups[key]

    def abort(self) -> None:
        """Ends the NCCL kernels that wait for a rank that is gone, so that this one can exit."""
        for (_, ranks, nccl), group in list(self._groups.items()):
            if nccl and self.rank.number in ranks:
                group.abort()


Task = Callable[[RankContext], T]


class Ranks(Protocol):
    """The processes of a run, whoever started them."""

    @property
    def total(self) -> int: ...

    @property
    def writes_files(self) -> bool: ...

    def run(self, task_for: Callable[[int], Task[T]], names: Sequence[str], what: str) -> list[T]:
        """Each rank's result of its task. A rank that fails is called by its name in `names`.

        `what` describes the call. Ranks that each run the user's program must agree on it. A
        result may cross the network, so it is made only of what `wire.py` can carry.
        """

    def close(self, freeing: Task[None] | None = None) -> None:
        """Ranks that live on run `freeing` instead, each without waiting for the others."""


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
