"""Runs compiled kernels as devices, with the calls that `bapipe_host.stage.Device` describes."""

import _ctypes
import ctypes
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import TypeVar

import numpy as np

from bapipe_hls._backends.emulator.fabric import Fabric
from bapipe_hls._errors import RunError
from bapipe_host.manifest import Manifest, Receiver
from bapipe_host.packing import Array

_MOST_POISONED = 2**24  # values of DRAM that start as NaN; the rest take no memory until used


class EmulatedDevice:
    """One stage's kernel, with its DRAM and a thread for each of its receivers."""

    def __init__(
        self, manifest: Manifest, index: int, library: ctypes.CDLL, fabric: Fabric
    ) -> None:
        self._library, self._fabric, self._index = library, fabric, index
        self._stage = manifest.stages[index]
        self._dram = np.zeros(self._stage.dram_values + 1, np.float32)
        self._dram[:_MOST_POISONED] = np.nan  # so that reading what was never written shows
        self._receivers: dict[str, threading.Thread] = {}
        # In the order of the kernel's arguments: for the next stage and then for the previous one,
        # the link to it and the signal that a message from it has arrived.
        handles: list[int | None] = []
        for x in map(self._stage.receiver_from, ("next", "previous")):
            ends = (fabric.links[index, x.sender], fabric.signals[x.sender, index]) if x else ()
            handles += [stream.handle for stream in ends] or [None, None]
        self._streams = (ctypes.c_void_p * 4)(*handles)
        # For each pass and run that sends a message, its link and the message's length in beats.
        self._sends = {
            (x.action, x.run + (1 if x.action == "backward" else -1)): (
                fabric.links[index, other],
                x.values // self._stage.beat_values,
            )
            for other, stage in enumerate(manifest.stages)
            for receiver in stage.receivers
            if receiver.sender == index
            for x in receiver.inboxes
        }

    def call(self, action: int, seed: int, incoming: Array, outgoing: Array) -> None:
        fabric, kernel, row = self._fabric, self._stage.kernel, self._stage.actions[action]
        link, beats = self._sends.get((row.name, row.run), (None, 0))
        if link:
            link.promised += beats
        buffers = (x.ctypes.data for x in (incoming, outgoing, self._dram))
        fabric.started(kernel)
        try:
            closed = self._library.bapipe_run(*buffers, action, 1, seed, self._streams)
        finally:
            fabric.ended(kernel)
        if link and not closed and (closed := link.state.written != link.promised):
            fabric.close(f"{kernel} sent {link.reader} a message of the wrong length")
        if closed:
            fabric.raise_closed()

    def await_receiver(self, receiver: Receiver) -> None:
        self._receivers[receiver.name].join()
        if self._fabric.is_closed:
            self._fabric.raise_closed()

    def listen(self, receiver: Receiver, offset: int, values: int, messages: int) -> None:
        if earlier := self._receivers.get(receiver.name):
            earlier.join()
        fabric, ends, beat = self._fabric, (receiver.sender, self._index), self._stage.beat_values
        streams = fabric.links[ends].handle, fabric.signals[ends].handle
        beats = (x // beat for x in (offset, values, receiver.pitch))

        def run() -> None:
            self._library.bapipe_receive(*streams, self._dram.ctypes.data, *beats, messages)
            fabric.ended(receiver.name)

        fabric.started(receiver.name)
        self._receivers[receiver.name] = threading.Thread(target=run, daemon=True)
        self._receivers[receiver.name].start()

    def abandon(self) -> None:
        self._fabric.close()


class CheckedDevice(EmulatedDevice):
    """A checked build of a kernel, which counts cycles and records the rules that were broken.

    `on_retire` is called after each instruction, with its action and the next entry of the table.
    """

    def __init__(
        self, manifest: Manifest, index: int, library: ctypes.CDLL, fabric: Fabric
    ) -> None:
        super().__init__(manifest, index, library, fabric)
        self.counted: list[tuple[int, int]] = []  # each action that ran, and its cycles
        self.on_retire: Callable[[int, int], None] | None = None

    def call(self, action: int, seed: int, incoming: Array, outgoing: Array) -> None:
        observer = Observer(lambda entry: self.on_retire and self.on_retire(action, entry))
        self._library.bapipe_observe(observer)
        start = self._library.bapipe_cycle()
        super().call(action, seed, incoming, outgoing)
        self.counted.append((action, self._library.bapipe_cycle() - start))

    def take_violations(self) -> list[str]:
        text: bytes = self._library.bapipe_take_violations()
        return text.decode().splitlines()

    def peek(self, memory: str, first: int, count: int) -> Array | None:
        """Floats from a memory on chip, or None if they lie outside it."""
        values = np.empty(count, np.float32)
        found = self._library.bapipe_peek(memory.encode(), 4 * first, 4 * count, values.ctypes.data)
        return values if found else None


_Device = TypeVar("_Device", bound=EmulatedDevice)


def connected(kind: type[_Device], manifest: Manifest, paths: Sequence[Path]) -> list[_Device]:
    """A device for each stage's library, joined by their stream links."""
    libraries = list(map(load_library, paths))
    fabric = Fabric(manifest, libraries[0])
    return [kind(manifest, index, library, fabric) for index, library in enumerate(libraries)]


Observer = ctypes.CFUNCTYPE(None, c_int)
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "bapipe_run": (c_int, [*[c_void_p] * 3, *[c_int] * 3, c_void_p]),
    "bapipe_receive": (c_int, [*[c_void_p] * 3, *[c_int] * 4]),
    "bapipe_new_stream": (c_void_p, [c_int, c_int]),
    "bapipe_stream_state": (None, [c_void_p, c_void_p]),
    "bapipe_close_stream": (None, [c_void_p]),
    "bapipe_free_stream": (None, [c_void_p]),
    "bapipe_cycle": (c_int64, []),
    "bapipe_take_violations": (c_char_p, []),
    "bapipe_observe": (None, [Observer]),
    "bapipe_peek": (c_int, [c_char_p, c_size_t, c_size_t, c_void_p]),
}


def load_library(path: Path) -> ctypes.CDLL:
    """A kernel's memories are static variables, so each call loads a separate copy of the file."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        try:
            library = ctypes.CDLL(shutil.copy(path, folder))
        except OSError as error:
            raise RunError(
                f"Cannot load {path} ({error}). Set BAPIPE_CACHE to a folder that has room, on a "
                "file system that allows programs to run."
            ) from None
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    for name, (result, arguments) in _SIGNATURES.items():
        if function := getattr(library, name, None):
            function.restype, function.argtypes = result, arguments
    return library
