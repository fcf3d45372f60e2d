"""Lays a step's events out as rows of blocks, whose edges and widths are percentages of it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bapipe_hls._schedules.actions import COMPUTE
from bapipe_hls._schedules.simulator import HOST, Event
from bapipe_hls._schedules.trace import row_name
from bapipe_hls._text import milliseconds

KINDS = {
    "forward": "forward pass",
    "recompute": "recomputation",
    "backward": "backward pass",
    "weights": "weights' gradients",
    "clear": "clearing gradients",
    "report": "reporting the loss",
    "update": "update",
    "input": "data from the host",
    "activation": "activation transfer",
    "gradient": "gradient transfer",
    "all_reduce": "all-reduce",
    "bubble": "bubble",
    "several": "micro-batches drawn as one",
}
_ZOOMS = (1, 4, 16, 64)
_MIN_PLOT_PIXELS, _DIGIT_PIXELS = 860, 7  # of the unzoomed plot, as the style sheet has it
_STAGE_PIXELS, _LINK_PIXELS, _GAP_PIXELS, _AXIS_PIXELS = 20, 5, 2, 22
_MAX_TICKS = 8
_DRAWN_AT_EACH_END = 64  # micro-batches. More would slow a browser, and show nothing new.
_MIN_BUBBLE = 1e-9  # of the step; a shorter gap is rounding


class Block(NamedTuple):
    kind: str
    left: float
    width: float
    tip: str
    micro_batch: int | None = None
    labelled_from: int | None = None  # the least zoom that has room for its number


class Row(NamedTuple):
    stage: int | None  # None for a link
    top: int
    height: int
    blocks: list[Block]


class Tick(NamedTuple):
    zoom: int
    left: float
    label: str


class Timeline(NamedTuple):
    seconds: float
    height: int
    rows: list[Row]
    ticks: list[Tick]
    zooms: Sequence[int]
    kinds: list[str]


def lay_out(events: Sequence[Event]) -> Timeline:
    seconds = max(event.end for event in events)
    last = max(event.micro_batch or 0 for event in events)
    middle = range(_DRAWN_AT_EACH_END, last + 1 - _DRAWN_AT_EACH_END)
    by_row: dict[tuple[int, int], list[Event]] = defaultdict(list)
    for event in events:
        by_row[event.stage, _row_order(event)].append(event)
    rows, top = [], _AXIS_PIXELS
    for (stage, place), own in sorted(by_row.items()):
        blocks = list(_blocks(own, seconds, middle, len(str(last))))
        height = _LINK_PIXELS if place else _STAGE_PIXELS
        rows.append(Row(None if place else stage, top, height, blocks))
        top += height + _GAP_PIXELS
    passes = [x for row in rows for x in row.blocks if x.kind in COMPUTE]
    needed = statistics.median_high([x.labelled_from or _ZOOMS[-1] for x in passes] or [1])
    zooms = [zoom for zoom in _ZOOMS if zoom <= 4 * needed]
    ticks = [tick for zoom in zooms for tick in _ticks(seconds, zoom)]
    drawn = {x.kind for row in rows for x in row.blocks}
    return Timeline(seconds, top, rows, ticks, zooms, [x for x in KINDS if x in drawn])


def _row_order(event: Event) -> int:
    """A stage's own row is 0. Links from earlier stages go above it, and from later ones below."""
    if event.sender is None:
        return 0
    if event.sender == HOST:
        return -1
    return 1 if event.sender >= event.stage else -2


def _blocks(events: Sequence[Event], seconds: float, middle: range, digits: int) -> Iterator[Block]:
    """One row's. The micro-batches in `middle` are drawn as one, and a label has `digits`."""

    def block(kind: str, what: str, start: float, end: float) -> Block:
        times = f"{milliseconds(end - start)}, from {milliseconds(start)}"
        tip = f"{what}\n{row_name(events[0])}\n{times}"
        return Block(kind, 100 * start / seconds, 100 * (end - start) / seconds, tip)

    merged = [x for x in events if x.micro_batch is not None and x.micro_batch in middle]
    first, last = min((x.start for x in merged), default=0), max((x.end for x in merged), default=0)
    if merged:
        numbers = [x.micro_batch or 0 for x in merged]
        yield block("several", f"micro-batches {min(numbers)} to {max(numbers)}", first, last)
    if events[0].sender is None:
        hidden = {x.end for x in merged}
        for start, end in _gaps(events, seconds):
            if start not in hidden or start >= last:
                yield block("bubble", "bubble: the stage waits", start, end)
    for event in events:
        name, number, start, end = event.name, event.micro_batch, event.start, event.end
        if number is None and end > start:
            yield block(name, KINDS[name], start, end)
        elif number is not None and number not in middle and end > start:
            own = block(name, f"{KINDS[name]}, micro-batch {number}", start, end)
            room = own.width / 100 * _MIN_PLOT_PIXELS / (_DIGIT_PIXELS * digits + 2)
            zoom = next((x for x in _ZOOMS if x * room >= 1 and name in COMPUTE), None)
            yield own._replace(micro_batch=number, labelled_from=zoom)


def _gaps(events: Sequence[Event], seconds: float) -> Iterator[tuple[float, float]]:
    free = 0.0
    for start, end in [*sorted((x.start, x.end) for x in events), (seconds, seconds)]:
        if start - free > _MIN_BUBBLE * seconds:
            yield free, start
        free = max(free, end)


def _ticks(seconds: float, zoom: int) -> Iterator[Tick]:
    least = seconds / (zoom * _MAX_TICKS)
    decade = 10 ** math.floor(math.log10(least))
    step = next(decade * x for x in (1, 2, 5, 10) if decade * x >= least)
    for count in range(math.ceil(seconds / step - 0.4)):  # The last label needs room.
        yield Tick(zoom, 100 * count * step / seconds, f"{1e3 * count * step:,g} ms")
