"""A timeline as Chrome trace JSON, which Perfetto opens."""

import json
from collections.abc import Sequence

from bapipe_hls._schedules.simulator import HOST, Event

FORMAT_VERSION = 1


def chrome_trace(events: Sequence[Event], backend: str | None = None) -> str:
    """The trace of times that were measured on that backend, or without one were modelled."""
    rows = sorted({(event.stage, row_name(event)) for event in events})
    numbers = {name: number for number, (_, name) in enumerate(rows)}
    names = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": number, "args": {"name": name}}
        for name, number in numbers.items()
    ]
    spans = [
        {
            "ph": "X",
            "name": event.name + ("" if event.micro_batch is None else f" {event.micro_batch}"),
            "cat": event.name,
            "pid": 0,
            "tid": numbers[row_name(event)],
            "ts": event.start * 1e6,
            "dur": (event.end - event.start) * 1e6,
            "args": {
                "stage": event.stage,
                "sender": event.sender,
                "micro_batch": event.micro_batch,
            },
        }
        for event in events
    ]
    source = {"source": "measured", "backend": backend} if backend else {"source": "modelled"}
    about = {"format": "bapipe-trace", "version": FORMAT_VERSION, **source}
    return json.dumps({"traceEvents": [*names, *spans], "otherData": about})


def row_name(event: Event) -> str:
    """The label of the timeline's row in which the event is drawn."""
    if event.sender is None:
        return f"stage {event.stage}"
    if event.sender == event.stage:
        return f"all-reduce of stage {event.stage}"
    sender = "host" if event.sender == HOST else f"stage {event.sender}"
    return f"link from {sender} to stage {event.stage}"
