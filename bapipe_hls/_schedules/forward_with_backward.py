"""FBP-AS: a forward and a backward pass share the array, which spreads their traffic over both."""

from collections.abc import Iterator

from bapipe_hls._schedules.actions import Action, Kind
from bapipe_hls._schedules.schedule import Schedule


def _order(stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    lead = 2 * (stages - stage) - 1
    for step in range(micro_batches + lead):
        if step < micro_batches:
            yield Action(Kind.FORWARD, step, paired=step >= lead)
        if step >= lead:
            yield Action(Kind.BACKWARD, step - lead)


PARALLEL = Schedule(
    "fbp-as",
    _order,
    rank=4,
    recomputes="never",
    streams=True,
    holds=lambda stage, stages: 2 * (stages - stage),
)
