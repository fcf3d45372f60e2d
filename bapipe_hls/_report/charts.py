"""The report's bar charts. Widths are percentages of a chart's longest bar."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bapipe_hls._planner.execution import ExecutionPlan
from bapipe_hls._report.timeline import KINDS
from bapipe_hls._schedules.simulator import Event

_SLOWEST_LISTED = 10


class Piece(NamedTuple):
    """One part of a bar."""

    name: str
    seconds: float
    width: float


def _bars(parts: Sequence[Mapping[str, float]]) -> list[list[Piece]]:
    longest = max(sum(own.values()) for own in parts) or 1.0
    return [[Piece(name, x, 100 * x / longest) for name, x in own.items()] for own in parts]


def layers(execution: ExecutionPlan) -> list[list[Piece]]:
    """A bar for each stage, with a piece for each of its layers."""
    return _bars(list(map(execution.layer_seconds, range(len(execution.stages)))))


def slowest(by_stage: Sequence[Sequence[Piece]]) -> list[tuple[int, Piece]]:
    """The slowest layers, each with its stage. Only a layer's slowest replica counts."""
    found = sorted(
        ((stage, x) for stage, own in enumerate(by_stage) for x in own), key=lambda x: -x[1].seconds
    )
    names: dict[str, tuple[int, Piece]] = {}
    for stage, layer in found:
        names.setdefault(layer.name, (stage, layer))
    return list(names.values())[:_SLOWEST_LISTED]


def spending(events: Sequence[Event]) -> list[list[Piece]]:
    """A bar for each stage, which divides a step by kind of work. The last piece is the bubble."""
    step = max(x.end for x in events)
    totals = [Counter[str]() for _ in range(1 + max(x.stage for x in events))]
    for event in (x for x in events if x.sender is None):
        totals[event.stage].update({event.name: event.end - event.start})
    # An all-reduce counts only as far as no backward pass hides it.
    for summing in (x for x in events if x.sender == x.stage):
        passes = (x.end for x in events if x.stage == summing.stage and x.name == "backward")
        exposed = summing.end - max(summing.start, max(passes, default=0.0))
        totals[summing.stage].update({summing.name: max(exposed, 0.0)})
    parts = [{kind: float(own[kind]) for kind in KINDS if own[kind]} for own in totals]
    return _bars([own | {"bubble": max(step - sum(own.values()), 0.0)} for own in parts])
