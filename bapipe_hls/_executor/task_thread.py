"""A thread that runs tasks in turn, and that can be left behind.

Python joins a ThreadPoolExecutor's threads as it exits, so one call into a driver that never
returned would keep the process from ending.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

_Result = TypeVar("_Result")
_Tasks = SimpleQueue[Callable[[], None] | None]


class TaskThread:
    def __init__(self, name: str) -> None:
        self._tasks: _Tasks = SimpleQueue()
        self._thread = threading.Thread(target=_serve, name=name, args=[self._tasks], daemon=True)
        self._thread.start()
        self._dismiss = weakref.finalize(self, self._tasks.put, None)
        self._dismiss.atexit = False  # its owner may still need it to clean up

    def submit(self, task: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._tasks.put(partial(_fulfil, future, task))
        return future

    def close(self) -> None:
        """Lets the thread end once its tasks are done."""
        self._dismiss()

    def ends(self, seconds: float | None) -> bool:
        """Closes the thread, and returns whether it has ended within that time."""
        self.close()
        self._thread.join(seconds)
        return not self._thread.is_alive()


def _serve(tasks: _Tasks) -> None:
    while task := tasks.get():
        task()
        del task  # or it would keep the worker's owner alive


def _fulfil(future: Future[_Result], task: Callable[[], _Result]) -> None:
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
