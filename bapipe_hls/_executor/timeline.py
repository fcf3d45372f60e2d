"""The calls of a step as they were measured, in the simulator's terms."""

from collections.abc import Iterator, Sequence

import numpy as np

from bapipe_hls._fpga.passes.routines import PASSES
from bapipe_hls._schedules.simulator import HOST, Event
from bapipe_host.manifest import Manifest
from bapipe_host.packing import Array
from bapipe_host.stage import StageDriver, Times

_MESSAGES = {"forward": ("activation", 1), "backward": ("gradient", -1)}  # and their direction


def logged_times(driver: StageDriver, start: float) -> Array:
    """For each row of the action table, its Times from `start`; NaN if it has not run since."""
    never = Times(*[np.nan] * len(Times._fields))
    times: Array = np.array([driver.log.get(action, never) for action in driver.manifest.actions])
    times -= start
    times[times[:, -1] < 0] = np.nan
    return times


def measured_events(manifest: Manifest, logs: Sequence[Array], replicated: bool) -> list[Event]:
    events = []
    for index, (stage, log) in enumerate(zip(manifest.stages, logs, strict=True)):
        others = () if replicated else range(len(manifest.stages))
        relayed = set(others) - {receiver.sender for receiver in stage.receivers}
        for action, row in zip(stage.actions, log.tolist(), strict=True):
            times = Times(*row)
            if np.isnan(times.started) or action.name == "predict":
                continue
            micro_batch = action.micro_batch if action.name in PASSES else None
            events.append(Event(action.name, micro_batch, index, None, *times[2:4]))
            if action.name in _MESSAGES and times.offered < times.started:  # a board
                events += _transfers(events[-1], times, relayed, action.values_in > 0)
    return events


def _transfers(call: Event, times: Times, relayed: set[int], takes: bool) -> Iterator[Event]:
    """A message through the host is two hops: down from one board, and up to the next."""
    name, direction = _MESSAGES[call.name]
    sender, receiver = call.stage - direction, call.stage + direction
    if takes:
        name_in, source = (name, sender) if sender in relayed else ("input", HOST)
        yield Event(name_in, call.micro_batch, call.stage, source, times.offered, times.uploaded)
    if receiver in relayed:
        yield Event(name, call.micro_batch, receiver, call.stage, times.finished, times.downloaded)
