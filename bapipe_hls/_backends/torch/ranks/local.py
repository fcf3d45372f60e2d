"""Starts a run's ranks on this machine, and hands them their tasks.

They are a program of their own, so a script needs no `if __name__ == "__main__"`, and they have a
session of their own, so Ctrl-C reaches only the script.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from bapipe_hls._backends.torch.ranks.context import (
    T,
    Task,
    patience_seconds,
    silence,
    silent_ranks,
)
from bapipe_hls._errors import RunError
from bapipe_hls._executor.task_thread import TaskThread
from bapipe_hls._text import ending
from bapipe_host.packing import Array

_START_SECONDS = 300  # importing torch from a cold network drive can take minutes
_STOP_SECONDS = 10


def beats_in(folder: Path) -> Array:
    """A counter for each rank, in memory that all share."""
    return np.memmap(folder / "beats", np.uint64, "r+")


def statuses_in(folder: Path) -> Array:
    """For each rank: whether it has ended, and its status. They are set before its pipe closes."""
    return np.memmap(folder / "statuses", np.int64, "r+").reshape(-1, 2)


def _environment(total: int) -> dict[str, str]:
    threads = str(max(len(os.sched_getaffinity(0)) // total, 1))
    defaults = {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return defaults | dict(os.environ) | {"LOCAL_WORLD_SIZE": str(total), "PYTHONPATH": path}


def _stop(process: "subprocess.Popen[bytes]", folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a fork, such as a DataLoader's worker
        return
    with suppress(subprocess.TimeoutExpired):
        process.communicate(b".", _STOP_SECONDS)
    process.kill()  # the ranks end when they find it gone
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)


def _exchange(connection: Connection, task: Task[Any], name: str, end: Callable[[], str]) -> Any:
    try:
        connection.send(task)
        result, error = connection.recv()
    except (EOFError, OSError):
        raise ProcessLookupError(f"The process of {name} {end()}.") from None
    if error:
        raise RunError(f"The run failed in {name}: {error}")
    return result


class LocalRanks:
    writes_files = True

    def __init__(self, total: int) -> None:
        self.total, self._patience, self._started = total, patience_seconds(), False
        folder = Path(tempfile.mkdtemp(prefix="bapipe-ranks-"))
        (folder / "beats").write_bytes(bytes(8 * total))
        (folder / "statuses").write_bytes(bytes(16 * total))
        self._beats, self._statuses = beats_in(folder), statuses_in(folder)
        self._connections, theirs = zip(*(Pipe() for _ in range(total)), strict=True)
        descriptors = [connection.fileno() for connection in theirs]
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.fork_server",
                folder,
                *map(str, descriptors),
            ],
            stdin=subprocess.PIPE,
            stdout=2,  # what libraries print must not spoil --json
            env=_environment(total),
            pass_fds=descriptors,
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _stop, self._process, folder, os.getpid())
        self._lanes = [TaskThread(f"rank_{rank}") for rank in range(total)]
        self._failure = "The ranks have been closed."
        for connection in theirs:
            connection.close()

    def run(self, task_for: Callable[[int], Task[T]], names: Sequence[str], what: str) -> list[T]:
        if not self._stop.alive:
            raise RunError(self._failure)
        calls = [
            partial(_exchange, connection, task_for(rank), names[rank], partial(self._end, rank))
            for rank, connection in enumerate(self._connections)
        ]
        futures = [lane.submit(call) for lane, call in zip(self._lanes, calls, strict=True)]
        seconds = self._patience if self._started else max(self._patience, _START_SECONDS)
        if silent := silent_ranks(futures, self._beats.tolist, seconds):
            failure: str | None = silence(" and ".join(names[rank] for rank in silent), seconds)
        else:
            failure = _first_cause(futures)
        if failure:
            self._failure = failure
            self.close()
            raise RunError(failure)
        self._started = True
        return [future.result() for future in futures]

    def _end(self, rank: int) -> str:
        """A rank with no status of its own has gone with the process that forks the ranks."""
        has_ended, status = self._statuses[rank].tolist()
        with suppress(subprocess.TimeoutExpired):
            return ending(status if has_ended else self._process.wait(_STOP_SECONDS))
        return "cannot be reached"

    def close(self, freeing: Task[None] | None = None) -> None:
        self._stop()
        for lane in self._lanes:
            lane.close()


def _first_cause(futures: Sequence[Future[Any]]) -> str | None:
    """A rank's death makes its neighbours fail too, and they may be heard first."""
    errors = [future.exception() for future in wait(futures, timeout=1).done]
    deaths = [error for error in errors if isinstance(error, ProcessLookupError)]
    return next((str(error) for error in (*deaths, *errors) if error), None)
