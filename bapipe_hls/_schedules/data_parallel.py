"""Data parallelism: each device runs whole micro-batches, and then all sum their gradients."""

from collections.abc import Iterator

from bapipe_hls._schedules.actions import Action
from bapipe_hls._schedules.one_f_one_b import alternate
from bapipe_hls._schedules.schedule import Schedule


def _order(_stage: int, _stages: int, micro_batches: int) -> Iterator[Action]:
    """For a replica's own micro-batches."""
    return alternate(1, micro_batches)


DATA_PARALLEL = Schedule(
    "dp", _order, rank=8, recomputes="never", replicates=True, holds=lambda *_: 1
)
