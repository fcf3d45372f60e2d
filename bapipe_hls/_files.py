"""Reading and writing users' files, with clear errors and nothing left half written."""

import io
import json
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bapipe_hls._errors import InputError, about

PathLike = str | os.PathLike[str]

TEXT_LIMIT = 2**27  # bytes of a plan, a profile or a trace
BINARY_LIMIT = 2**31  # of a bitstream
_STREAM_LIMIT = 2**30  # a pipe or a device has no size, so it must be held to be counted
_CHUNK = 2**20


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """Pathlib raises ValueError for a NUL in a name, and RuntimeError for a loop of links."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot {action}: {getattr(error, 'strerror', None) or error}.") from None


def read_bytes(path: Path, what: str, limit: int = BINARY_LIMIT) -> bytes:
    """A file of more than `limit` bytes is refused by its size, and a pipe once it passes it."""
    with _explained(f"read the {what} {path}"), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return _drained(file, min(limit, _STREAM_LIMIT))
        if status.st_size > limit:
            raise OSError(f"it has {status.st_size:,} bytes, and the limit is {limit:,}")
        return file.read()


def _drained(stream: io.BufferedReader, limit: int) -> bytes:
    with io.BytesIO() as held:
        try:
            while held.tell() <= limit:
                if not held.write(stream.read(_CHUNK)):
                    return held.getvalue()
            bound = f"the limit of {limit:,} bytes"
        except MemoryError:
            bound = "what memory holds"
    raise OSError(f"it is a pipe or a device that goes on past {bound}. Give a regular file")


def read_versioned_json(
    path: Path, what: str, version: int, within: str | None = None
) -> dict[str, Any]:
    """A file whose `format` is "bapipe-<what>", at its top or `within` that key."""
    content = read_bytes(path, what, TEXT_LIMIT)
    with about(path):
        try:
            data: dict[str, Any] = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"It is not a {what} ({error}).") from None
        head = data.get(within) if within and isinstance(data, dict) else data
        if not isinstance(head, dict) or head.get("format") != f"bapipe-{what}":
            raise InputError(f'It is not a {what}: it lacks "format": "bapipe-{what}".')
        if str(head.get("version")) != str(version):
            raise InputError(
                f"It has format version {head.get('version')!r}, and this bapipe-hls reads version "
                f"{version}. Upgrade bapipe-hls, or make the {what} again."
            )
        return data


def check_output(path: Path | None, *inputs: Path | None) -> None:
    """Fails now, rather than after the work whose result `path` is to hold."""
    if path is None:
        return
    with _explained(f"write {path}"):
        if path.resolve().is_dir():
            raise OSError("it is a folder. Give a file name")
        if path.exists() and any(x and x.exists() and path.samefile(x) for x in inputs):
            raise OSError("it is also an input. Give the output another name")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not _is_special(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise OSError(f"{folder} is not a folder that you can write to")


def write_atomically(path: Path, content: bytes) -> None:
    check_output(path)
    with _explained(f"write {path}"):
        if _is_special(path):
            path.write_bytes(content)
        else:
            _replace(path.resolve(), content)


def _is_special(path: Path) -> bool:
    """A pipe or a device is written to, never replaced."""
    return path.exists() and not path.is_file()


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
