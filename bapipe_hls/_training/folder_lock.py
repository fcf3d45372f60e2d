"""Keeps a checkpoint folder to one run."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from bapipe_hls._errors import InputError

_MOST_HELD = 32  # a program may give each epoch's checkpoint a folder of its own


def lock_file(folder: Path) -> Path:
    return folder / ".lock"


class FolderLocks:
    """The kernel lets go of them when the process ends, however it does."""

    def __init__(self) -> None:
        self._held: dict[Path, _Lock] = {}

    def take(self, folder: Path) -> None:
        """Raises OSError if the folder cannot be written."""
        path = lock_file(folder.resolve())
        lock = self._held.pop(path, None)
        while lock is None or not lock.is_current():  # its last holder may have just removed it
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock = _Lock(path)
            except BlockingIOError:
                raise InputError(
                    f"Another run is keeping its checkpoint in {folder}. Wait for it to end (in "
                    "Python, close its Trainer), or give this run another folder."
                ) from None
        self._held[path] = lock
        if len(self._held) > _MOST_HELD:
            self._held.pop(next(iter(self._held))).release()

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()


class _Lock:
    """On a file, since NFS does not share the lock of a folder among machines."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("ab")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise
        except OSError:  # a file system that has no locks can still hold checkpoints
            pass

    def is_current(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except FileNotFoundError:
            return False

    def release(self) -> None:
        with self._file, suppress(OSError):
            if self.is_current():
                self._path.unlink()
