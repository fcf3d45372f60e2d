"""Measures time and memory between marks, on a CPU or a GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from time import perf_counter

import torch
from torch.autograd import profiler

_MARK = "bapipe mark"


class Clock:
    """On a GPU, a mark is an event in the current stream, so the host does not wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._times: list[float] = []
        self._events: list[torch.Event] = []

    def mark(self) -> None:
        if self._on_gpu:
            self._events.append(torch.Event("cuda", enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(perf_counter())

    def seconds(self) -> list[float]:
        """The time of each mark, counted from the first."""
        if not self._events:
            return [now - self._times[0] for now in self._times]
        self._events[-1].synchronize()
        return [self._events[0].elapsed_time(event) / 1e3 for event in self._events]


def prepare_profiler() -> None:
    """Starts torch's profiler once. Call it from the main thread: the profiler complains if its
    first start is on another, as it would be under torchrun."""
    with MemoryTracker(torch.device("cpu")).tracking():
        pass


class MemoryTracker:
    """Tracks torch's own allocator. For each mark, `peaks` has the most bytes that were held
    since the mark before, beyond what was held at the start."""

    def __init__(self, device: torch.device) -> None:
        self.peaks: list[int] = []
        self._on_gpu, self._start = device.type == "cuda", 0

    def mark(self) -> None:
        if self._on_gpu:
            self.peaks.append(torch.cuda.max_memory_allocated() - self._start)
            torch.cuda.reset_peak_memory_stats()
        else:
            with profiler.record_function(_MARK):
                pass

    @contextmanager
    def tracking(self) -> Iterator[None]:
        if self._on_gpu:
            self._start = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            yield
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
        with profiler.profile(profile_memory=True) as recorded:
            yield
        events = sorted(recorded.kineto_results.events(), key=lambda event: event.start_ns())
        changes = (event.nbytes() * (event.name() == "[memory]") for event in events)
        peak = 0
        for event, held in zip(events, accumulate(changes), strict=True):
            peak = max(peak, held)
            if event.name() == _MARK:
                self.peaks.append(peak)
                peak = held
