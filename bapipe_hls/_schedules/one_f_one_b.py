"""The one-forward-one-backward schedules. They differ in their warm-up, and in their links."""

from collections.abc import Iterator

from bapipe_hls._schedules.actions import Action, Kind
from bapipe_hls._schedules.schedule import Schedule


def alternate(warm_up: int, micro_batches: int) -> Iterator[Action]:
    for micro_batch in range(min(warm_up, micro_batches)):
        yield Action(Kind.FORWARD, micro_batch)
    for micro_batch in range(micro_batches):
        yield Action(Kind.BACKWARD, micro_batch)
        if micro_batch + warm_up < micro_batches:
            yield Action(Kind.FORWARD, micro_batch + warm_up)


def _stages_left(stage: int, stages: int) -> int:
    return stages - stage


def _with_links(stage: int, stages: int) -> int:
    return 2 * (stages - stage) - 1


def without_overlap(stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    """The least memory. Stages wait for transfers, unless those are streamed."""
    return alternate(_stages_left(stage, stages), micro_batches)


def with_overlap(stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    """One more micro-batch in flight for each link, which hides its transfers."""
    return alternate(_with_links(stage, stages), micro_batches)


SYNCHRONOUS = Schedule("1f1b-sno", without_overlap, rank=1, holds=_stages_left)
OVERLAPPED = Schedule("1f1b-so", with_overlap, rank=2, holds=_with_links)
ASYNCHRONOUS = Schedule("1f1b-as", without_overlap, rank=3, streams=True, holds=_stages_left)
