"""A stage on a real board, whichever library reaches it: its buffers, its queue and its time-outs.

While the kernel runs one action, the next one's message goes up and the last one's comes down. The
host starts each action itself, as XRT does not promise to run a compute unit's queue in order.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from bapipe_host.manifest import KernelAction, Receiver, StageManifest
from bapipe_host.packing import Array
from bapipe_host.stage import DeviceError, LinkClosedError, Times

# Waits are counted in slices, so a host that was suspended does not time out as it wakes.
SLICE_SECONDS = 0.05
# These actions move much of a stage's state, each in one direction. So they share one large buffer,
# and a small one for whatever goes the other way.
WHOLE_STATE = (
    *("load", "store", "load_gradients", "store_gradients"),
    *("load_shared", "store_shared", "update_groups"),
)
_AROUND_PASSES = ("clear", "report")  # A step's update comes after these, and can still be held.
SLOTS = 3  # pairs of buffers for other actions: one uploading, one in use and one downloading


def slices(seconds: float) -> range:
    return range(math.ceil(seconds / SLICE_SECONDS))


class Buffer(Protocol):
    """Memory that both the host and a kernel can reach."""

    def write(self, values: Array, start: int = 0) -> None:
        """Puts the values there, and copies only them to the device."""

    def read(self, values: Array) -> None:
        """Copies as many values from the device as fill `values`."""


class ComputeUnit(Protocol):
    """One instance of a kernel. Its arguments go by their names in the kernel's source."""

    def allocate(self, argument: str, values: int) -> Buffer:
        """Makes a buffer in the memory that this argument reaches."""

    def set(self, **arguments: Buffer | int) -> None:
        """Sets arguments, while the unit is idle. They hold until they are set again."""

    def start(self) -> None: ...

    def wait(self, seconds: float) -> bool:
        """Whether it has finished. That is said only once for each start."""


class Board(Protocol):
    """A board that has been programmed with a bitstream."""

    @property
    def remedy(self) -> str:
        """What to try after a kernel has stuck."""

    def unit(self, name: str) -> ComputeUnit: ...


class _Slot(NamedTuple):
    incoming: Buffer
    outgoing: Buffer


_Pool = SimpleQueue[_Slot | None]


def _turns_slot(action: KernelAction) -> bool:
    """Whether the large buffer takes its outgoing message."""
    return action.name in WHOLE_STATE and action.values_out > action.values_in


@dataclass
class _Call:
    action: int
    seed: int
    slot: _Slot
    offered: float
    uploaded: float
    started: float = 0.0


class BoardStage:
    """A `QueuedDevice` on a board. No action or copy may take longer than `seconds`.

    `check_cables` raises DeviceError if a cable of the board is down, or has lost or damaged data.
    """

    def __init__(
        self,
        manifest: StageManifest,
        board: Board,
        seconds: float,
        check_cables: Callable[[], None] = lambda: None,
    ) -> None:
        self._manifest, self._remedy, self._seconds = manifest, board.remedy, seconds
        self._check_cables = check_cables
        self._unit = board.unit(manifest.kernel)
        self._receivers = {x.name: board.unit(x.name) for x in manifest.receivers}
        self._listening: set[str] = set()
        dram = self._allocate("buf_spill", [manifest.dram_values])
        self._unit.set(buf_fetch=dram, buf_spill=dram, action_count=1)
        if manifest.fetch_ports > 1:
            self._unit.set(buf_twin=dram)
        for receiver in self._receivers.values():
            receiver.set(buf_spill=dram)
        lengths = {x.name in WHOLE_STATE: list[tuple[int, int]]() for x in manifest.actions}
        for x in manifest.actions:
            both = x.values_in, x.values_out
            lengths[x.name in WHOLE_STATE].append(both[::-1] if _turns_slot(x) else both)
        self._pools = {large: _Pool() for large in lengths}
        for large, own in lengths.items():
            for _ in range(1 if large else SLOTS):
                self._pools[large].put(slot := self._slot(own))
            if large:
                self._large = slot.incoming
        self._ahead: list[tuple[int, int]] = []  # where that has parts of a `load_shared` message
        self._calls: deque[_Call] = deque()  # the first is running
        self._lock = threading.Lock()
        self._abandoned = False
        self._copying: dict[str, Iterator[int]] = {}  # the slices left to a copy, by its direction

    def _allocate(self, argument: str, lengths: Sequence[int]) -> Buffer:
        return self._unit.allocate(argument, max(self._manifest.beat_values, *lengths))

    def _slot(self, lengths: Sequence[tuple[int, int]]) -> _Slot:
        incoming = self._allocate("buf_in", [values for values, _ in lengths])
        return _Slot(incoming, self._allocate("buf_out", [values for _, values in lengths]))

    def _pool_for(self, action: int) -> _Pool:
        return self._pools[self._manifest.actions[action].name in WHOLE_STATE]

    def _oriented(self, action: int, slot: _Slot) -> _Slot:
        """From the slot as its pool has it to the slot as that action uses it, or back."""
        return _Slot(*slot[::-1]) if _turns_slot(self._manifest.actions[action]) else slot

    def submit(self, action: int, seed: int, incoming: Array) -> None:
        slot = None if self._abandoned else self._pool_for(action).get()
        if slot is None:
            raise LinkClosedError
        slot, offered = self._oriented(action, slot), time.perf_counter()
        for start, end in self._still_to_send(self._manifest.actions[action]):
            self._copy("to", partial(slot.incoming.write, start=start), incoming[start:end])
        with self._lock:
            self._calls.append(_Call(action, seed, slot, offered, time.perf_counter()))
            if len(self._calls) == 1:
                self._start(self._calls[0])

    def send_ahead(self, start: int, values: Array) -> None:
        """As `AheadDevice` describes. A `store_shared` may be using the same buffer, but it is
        that of an earlier run of layers, and so it ends before this part starts."""
        if not self._abandoned:
            self._copy("ahead to", partial(self._large.write, start=start), values)
            self._ahead.append((start, start + values.size))

    def _still_to_send(self, action: KernelAction) -> list[tuple[int, int]]:
        """What was sent ahead lasts until a new step, or another use of the whole buffer."""
        sent = sorted(self._ahead) if action.name == "load_shared" else []
        if action.name in ("clear", *WHOLE_STATE) and action.name != "store_shared":
            self._ahead = []
        ends = [0, *chain(*sent), action.values_in]
        return list(zip(ends[::2], ends[1::2], strict=True))

    def _start(self, call: _Call) -> None:
        incoming, outgoing = call.slot
        self._unit.set(buf_in=incoming, buf_out=outgoing, first_action=call.action, seed=call.seed)
        call.started = time.perf_counter()
        self._unit.start()

    def collect(self, outgoing: Array) -> Times:
        call = self._calls[0]
        action = self._manifest.actions[call.action]
        self._wait(self._unit, f"{action.name!r} (action {call.action})")
        finished = time.perf_counter()
        if action.name in _AROUND_PASSES:
            self._check_cables()
        with self._lock:
            self._calls.popleft()
            if self._calls:
                self._start(self._calls[0])
        self._copy("from", call.slot.outgoing.read, outgoing)
        self._pool_for(call.action).put(self._oriented(call.action, call.slot))
        return Times(call.offered, call.uploaded, call.started, finished, time.perf_counter())

    def _copy(self, way: str, copy: Callable[[Array], None], values: Array) -> None:
        if not values.size:
            return
        self._copying[way] = iter(slices(self._seconds))
        try:
            copy(values)
        finally:
            del self._copying[way]
        if self._abandoned:  # the board may have been closed since
            raise LinkClosedError

    def stall(self) -> DeviceError | None:
        """Counts one slice off each copy that is under way, as `WatchedDevice` describes."""
        for way, left in list(self._copying.items()):
            if next(left, None) is None:
                return self._overdue(f"A message was not copied {way} the board")
        return None

    def _overdue(self, what: str, cause: str = "") -> DeviceError:
        return DeviceError(
            f"{what} within {self._seconds:.3g} s. {cause}{self._remedy} If it is only slow, as in "
            "emulation, give a longer --timeout."
        )

    def _wait(self, unit: ComputeUnit, what: str) -> None:
        for _ in slices(self._seconds):
            if self._abandoned:
                raise LinkClosedError
            if unit.wait(SLICE_SECONDS):
                return
        self._check_cables()
        senders = " or ".join(f"stage {receiver.sender}" for receiver in self._manifest.receivers)
        cause = f"It may be waiting on its stream link to {senders}. " if senders else ""
        raise self._overdue(f"The kernel did not finish {what}", cause)

    def listen(self, receiver: Receiver, offset: int, values: int, messages: int) -> None:
        self.await_receiver(receiver)  # the stage has taken all of its earlier messages
        unit, beat = self._receivers[receiver.name], self._manifest.beat_values
        first, pitch = offset // beat, receiver.pitch // beat
        unit.set(first=first, beats=values // beat, pitch=pitch, messages=messages)
        unit.start()
        self._listening.add(receiver.name)

    def await_receiver(self, receiver: Receiver) -> None:
        if receiver.name in self._listening:
            self._wait(self._receivers[receiver.name], f"receiving in {receiver.name}")
            self._listening.remove(receiver.name)

    def abandon(self) -> None:
        self._abandoned = True
        for pool in self._pools.values():
            pool.put(None)
