"""The ranks' measured spans as the simulator's events."""

from collections.abc import Sequence

from bapipe_hls._backends.torch.runner import Span
from bapipe_hls._schedules.actions import COMPUTE, RECEIVES, Kind
from bapipe_hls._schedules.simulator import Event

_SHOWN = (*COMPUTE, "clear", "report", "update")
_TRANSFERS = {
    Kind.RECEIVE_ACTIVATION: ("activation", Kind.SEND_ACTIVATION),
    Kind.RECEIVE_GRADIENT: ("gradient", Kind.SEND_GRADIENT),
}


def events_of(by_stage: Sequence[Sequence[Span]]) -> list[Event]:
    """Torch does not say when a message arrives, so a transfer lasts until its stage takes it."""
    starts = {(i, *span[:2]): span[2] for i, spans in enumerate(by_stage) for span in spans}
    events, taken = [], dict[tuple[int, str], float]()
    for stage, spans in enumerate(by_stage):
        for name, micro_batch, start, end in spans:
            if name in _SHOWN:
                events.append(Event(name, micro_batch, stage, None, start, end))
            elif name in RECEIVES:
                (content, send), sender = _TRANSFERS[Kind(name)], stage + RECEIVES[Kind(name)]
                sent = max(starts[sender, send, micro_batch], taken.get((stage, name), 0.0))
                events.append(Event(content, micro_batch, stage, sender, min(sent, end), end))
                taken[stage, name] = end
    return events
