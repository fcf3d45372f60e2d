"""Reads arrays from an `.npz` file, once it is clear that they will fit in memory."""

import io
import math
import os
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bapipe_hls._errors import InputError
from bapipe_hls._files import explained, read_bytes
from bapipe_host.packing import Array

# Only a file that passes both is refused: masks and one-hot rows compress as well as a bomb does.
MAX_INFLATION, ANY_INFLATION_BYTES = 500, 2**29
_HEADER_BYTES = 2**16
_ADVICE = "Save plain arrays with numpy.savez(path, x=..., y=...)."


def opened(path: Path) -> BinaryIO:
    """A zip file is read from its end, so a pipe has to be held in memory."""
    with explained(f"read the data file {path}"):
        if path.is_file():
            return path.open("rb")
    return io.BytesIO(read_bytes(path, "data file", sys.maxsize))


class Npz:
    def __init__(self, file: BinaryIO) -> None:
        if not zipfile.is_zipfile(file):
            raise InputError(f"It is not an .npz file, or is cut short. {_ADVICE}")
        self._size = file.seek(0, os.SEEK_END)
        with _reading("It"):
            self._zip = zipfile.ZipFile(file)
        self._members = {x.filename.removesuffix(".npy"): x for x in self._zip.infolist()}
        self.keys = list(self._members)

    def arrays(self, keys: Sequence[str]) -> list[Array]:
        self._check_room(keys)
        return list(map(self._array, keys))

    def _array(self, key: str) -> Array:
        with _reading(f"The array {key!r}"), self._zip.open(self._members[key]) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def _check_room(self, keys: Sequence[str]) -> None:
        members, needed = [self._members[key] for key in keys], sum(map(self._bytes_needed, keys))
        packed = max(1, min(self._size, sum(member.compress_size for member in members)))
        inflation = sum(member.file_size for member in members) // packed
        if inflation > MAX_INFLATION and needed > ANY_INFLATION_BYTES:
            raise InputError(
                f"Its arrays inflate {inflation:,} times, and would take {needed:,} bytes. Past "
                f"{ANY_INFLATION_BYTES:,} bytes, the limit is {MAX_INFLATION} times. If the data "
                "is yours, save it with numpy.savez, which does not compress."
            )
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory:
            raise InputError(
                f"Its arrays would take {needed:,} bytes, and this machine has {memory:,}. Use "
                "fewer samples, or pass batches to Trainer.step in Python."
            )

    def _bytes_needed(self, key: str) -> int:
        """By its header, and at least as float32."""
        member = self._members[key]
        with _reading(f"The array {key!r}"):
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is not compressed as NumPy does it")  # these inflate unbounded
            with self._zip.open(member) as file:
                head = io.BytesIO(file.read(_HEADER_BYTES))
            if np.lib.format.read_magic(head) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(head)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(head)
            if dtype.hasobject:
                raise ValueError("it holds pickled objects")
            if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"it is too short for its shape, {list(shape)}")
        return math.prod(shape) * max(dtype.itemsize, 4)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # NumPy lets through whatever its parser and the unzipping raise
        raise InputError(f"{what} cannot be read: {error}. {_ADVICE}") from None
