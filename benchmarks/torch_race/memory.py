"""The most that each stage allocates in a step, by torch's own allocator."""

from collections.abc import Callable
from contextlib import ExitStack

import bapipe_hls as bp
from bapipe_hls._backends.torch.backend import TorchBackend
from bapipe_hls._backends.torch.profiling.gauges import MemoryTracker
from bapipe_hls._backends.torch.worker import Worker

_following: list[tuple[MemoryTracker, ExitStack]] = []  # in each rank, between the two calls


def _start(worker: Worker) -> None:
    memory, stack = MemoryTracker(worker.device), ExitStack()
    stack.enter_context(memory.tracking())
    _following.append((memory, stack))


def _stop(_: Worker) -> int:
    memory, stack = _following.pop()
    with stack:
        memory.mark()
    return memory.peaks[0]


def peak_bytes(trainer: bp.Trainer, step: Callable[[], object]) -> list[int]:
    """Beyond the weights, gradients and optimizer state, which are there before the step."""
    backend = trainer._run.backend
    assert isinstance(backend, TorchBackend)
    backend.on_each(lambda _: _start, "follow the allocator")
    step()
    return backend.on_each(lambda _: _stop, "read the peak")
