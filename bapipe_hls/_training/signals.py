"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to stop between two steps."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from types import FrameType
from typing import Self

_NOTICE = b"\nStopping after this step, to save. Send the signal again to stop at once.\n"
# A terminal and torchrun both pass one Ctrl-C on, and that must not count as two.
_ECHO_SECONDS = 1.0
_WARNINGS = signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU  # of batch systems, before they kill


class StopRequest:
    """Listens while it is entered. A second Ctrl-C or SIGTERM ends the process, as soon as
    `last_act` has been done."""

    def __init__(self, last_act: Callable[[], None]) -> None:
        self._last_act = last_act
        self.signal = 0
        self._first = 0.0

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        numbers += (x for x in _WARNINGS if signal.getsignal(x) == signal.SIG_DFL)
        self._terminals = list(filter(os.isatty, (1, 2)))
        self._before = {x: signal.signal(x, self._handle) for x in numbers if is_main}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGHUP:
            self._leave_terminal()
        if not self.signal:
            self.signal, self._first = number, time.monotonic()
            with suppress(OSError):  # not through sys.stderr, which may be in use
                os.write(2, _NOTICE)
        elif number != signal.SIGHUP and time.monotonic() > self._first + _ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            try:
                self._last_act()
            finally:
                signal.raise_signal(number)

    def _leave_terminal(self) -> None:
        """Printing to one that has closed would fail before the run has saved."""
        with Path(os.devnull).open("wb") as nowhere:
            for descriptor in filterfalse(os.isatty, self._terminals):
                os.dup2(nowhere.fileno(), descriptor)
