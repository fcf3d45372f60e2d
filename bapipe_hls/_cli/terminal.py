"""What reaches the terminal. Names from a model are shown as text, never as markup or controls."""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bapipe_hls._errors import RunError
from bapipe_hls._text import printable

_PIPED_WIDTH = 200


def open_closed_streams() -> None:
    """After `2>&-`, the next file to be opened would take that number, and get the messages."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := Path(os.devnull).open(mode))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)


def _write(stream: TextIO, text: str) -> None:
    """After a failure the stream leads nowhere, so that Python's last flush does not fail too."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise


def _output(text: str) -> None:
    """A reader that has left, as `head` does, is no reason to drop the work."""
    try:
        with suppress(BrokenPipeError):
            _write(sys.stdout, text)
    except OSError as error:
        raise RunError(f"Cannot write to standard output: {error.strerror}.") from None


def say(text: str) -> None:
    """Prints a line of the command's result, on standard output."""
    _output(printable(text) + "\n")


def tell(text: str) -> None:
    """Prints a notice, a warning or an error on standard error, where it cannot spoil `--json`."""
    with suppress(OSError):
        _write(sys.stderr, printable(text) + "\n")


def tell_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        tell(f"Warning: {warning}")


def say_json(content: object) -> None:
    _output(json.dumps(_finite(content), indent=2) + "\n")


def _finite(content: object) -> object:
    """Puts null in place of infinity and NaN, which JSON lacks."""
    if isinstance(content, dict):
        return {key: _finite(value) for key, value in content.items()}
    return None if isinstance(content, float) and not math.isfinite(content) else content


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell)).replace("\n", "\\n")) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    _output(captured.get())


@contextmanager
def working(what: str) -> Iterator[None]:
    """A spinner, on a terminal only."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status(what):
            yield
    else:
        yield
