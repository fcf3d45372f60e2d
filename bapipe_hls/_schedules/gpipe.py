"""GPipe: every forward pass and then every backward pass, keeping only each stage's inputs."""

import math
from collections.abc import Iterator

from bapipe_hls._schedules.actions import Action
from bapipe_hls._schedules.one_f_one_b import alternate
from bapipe_hls._schedules.schedule import Schedule


def _order(_stage: int, _stages: int, micro_batches: int) -> Iterator[Action]:
    return alternate(micro_batches, micro_batches)


GPIPE = Schedule("gpipe", _order, rank=7, recomputes="always", holds=lambda *_: math.inf)
