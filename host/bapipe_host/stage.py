"""Drives one stage's kernel, on whatever device runs it."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, cast, runtime_checkable

import numpy as np

from bapipe_host.manifest import KernelAction, Receiver, StageManifest
from bapipe_host.packing import Array, CopyMap, window


class LinkClosedError(Exception):
    """The stage at the other end has failed. Its error is the one to report."""


class DeviceError(Exception):
    """The message says what happened and what to try. Whoever catches it names the stage."""


class Times(NamedTuple):
    """When one call passed each point, by `time.perf_counter`."""

    offered: float
    uploaded: float
    started: float
    finished: float
    downloaded: float


class Device(Protocol):
    def call(self, action: int, seed: int, incoming: Array, outgoing: Array) -> None:
        """Runs one row of the kernel's action table, and fills `outgoing`."""


class StreamDevice(Protocol):
    """What a device has as well, if its stage has stream links."""

    def listen(self, receiver: Receiver, offset: int, values: int, messages: int) -> None:
        """Starts a receiver on that many messages of that length, and returns at once. The first
        goes to `offset` in the stage's DRAM, and each other one the receiver's pitch further."""

    def await_receiver(self, receiver: Receiver) -> None:
        """Returns when all of those messages have arrived."""

    def abandon(self) -> None:
        """Another stage has failed, so a call that waits for a link must end."""


@runtime_checkable
class QueuedDevice(Protocol):
    """A device that moves messages while it computes. One thread may submit as another collects."""

    def submit(self, action: int, seed: int, incoming: Array) -> None:
        """Queues a row of the action table. It waits only while the queue is full."""

    def collect(self, outgoing: Array) -> Times:
        """Waits for the oldest row in the queue, and fills `outgoing`."""

    def abandon(self) -> None:
        """The run has failed: ends every wait, now and later, with LinkClosedError."""


@runtime_checkable
class AheadDevice(Protocol):
    """A device that can take the sums of one run of layers while its other passes still run."""

    def send_ahead(self, start: int, values: Array) -> None:
        """Uploads part of this step's `load_shared` message, after that part's `store_shared`.
        It must have returned before any other action on the whole state is submitted."""


@runtime_checkable
class WatchedDevice(Protocol):
    """A device that calls a library with no time-out, so that another thread must time the call."""

    def stall(self) -> DeviceError | None:
        """Asked after each slice of a wait. Gives an error once such a call is overdue."""


class _Unqueued:
    """Gives a plain device the same two calls. All its work is in the second."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._calls: deque[tuple[int, int, Array]] = deque(maxlen=1)

    def submit(self, action: int, seed: int, incoming: Array) -> None:
        self._calls.append((action, seed, incoming))

    def collect(self, outgoing: Array) -> Times:
        start = time.perf_counter()
        self._device.call(*self._calls.pop(), outgoing)
        end = time.perf_counter()
        return Times(start, start, start, end, end)


class StageImages:
    """Where a stage's tensors lie in the messages that load and store its state."""

    def __init__(self, manifest: StageManifest) -> None:
        self.manifest = manifest
        self._values_in = {(x.name, x.run): x.values_in for x in manifest.actions}
        self.copies = [CopyMap(copy) for copy in manifest.parameters]
        self.trained = [mapped for mapped in self.copies if mapped.copy.role == "trained"]

    def blank_message(self, name: str, run: int = 0) -> Array:
        return np.zeros(self._values_in[name, run], np.float32)

    def moment(self, image: Array, number: int) -> Array:
        """The image from one of the optimizer's moments on.

        Trained values come first, then their gradients, and then each moment, all of one length.
        """
        return image[(2 + number) * self._values_in["load_gradients", 0] :]

    def rates(self, message: Array) -> Array:
        """Two rows of an `update_groups` message, laid out as the gradients are: each value's step
        size, and its decay."""
        return message[self._values_in["update", 0] :].reshape(2, -1)

    def image(self, values: Mapping[str, Array], moments: Sequence[Mapping[str, Array]]) -> Array:
        """The `load` message. It covers the whole state, as a kernel keeps what was left in it."""
        image = self.blank_message("load")
        for mapped in self.copies:
            mapped.put(image, values[mapped.copy.name])
        for constant in self.manifest.constants:
            window(image, constant.placement).flat[:] = constant.values
        for number, moment in enumerate(moments):
            for mapped in self.trained:
                mapped.put(self.moment(image, number), moment[mapped.copy.name])
        return image


class StageDriver:
    """Runs a stage's actions by name, and checks the length of their messages."""

    def __init__(self, manifest: StageManifest, device: Device | QueuedDevice) -> None:
        self.manifest = manifest
        self._device = device
        self._queue = device if isinstance(device, QueuedDevice) else _Unqueued(device)
        self.queues = self._queue is device
        self.send_ahead = device.send_ahead if isinstance(device, AheadDevice) else None
        self._rows = {(x.name, x.micro_batch, x.run): i for i, x in enumerate(manifest.actions)}
        self._submitted: deque[KernelAction] = deque()
        self.log: dict[KernelAction, Times] = {}  # the latest call of each row

    @property
    def links(self) -> StreamDevice:
        """The device of a stage that has receivers."""
        return cast(StreamDevice, self._device)

    def abandon(self) -> None:
        if self.queues or self.manifest.receivers:
            self.links.abandon()

    def stall(self) -> DeviceError | None:
        return self._device.stall() if isinstance(self._device, WatchedDevice) else None

    def submit(
        self,
        name: str,
        message: Array | None = None,
        micro_batch: int = 0,
        seed: int = 0,
        run: int = 0,
    ) -> None:
        row = self._rows[name, micro_batch, run]
        action = self.manifest.actions[row]
        incoming = np.zeros(0, np.float32) if message is None else message
        if incoming.shape != (action.values_in,) or incoming.dtype != np.float32:
            raise ValueError(
                f"{self.manifest.kernel} takes {action.values_in} float32 values for {name}, "
                f"not {incoming.size} of {incoming.dtype}"
            )
        self._queue.submit(row, seed, np.ascontiguousarray(incoming))
        self._submitted.append(action)

    def collect(self) -> Array:
        action = self._submitted.popleft()
        outgoing = np.empty(action.values_out, np.float32)
        self.log[action] = self._queue.collect(outgoing)
        return outgoing

    def run(self, name: str, message: Array | None = None) -> Array:
        self.submit(name, message)
        return self.collect()
