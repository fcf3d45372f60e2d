"""An Alveo card, through XRT."""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np

from bapipe_host.board import SLICE_SECONDS, Buffer
from bapipe_host.packing import Array
from bapipe_host.stage import DeviceError
from bapipe_host.xclbin import Xclbin
from bapipe_host.xrt_api import load_xrt

_TO_DEVICE, _FROM_DEVICE = 0, 1
_COMPLETED, _TIMED_OUT = 4, 8
_UNDER_WAY = (1, 2, 3, 7, _TIMED_OUT)  # new, queued, running and submitted; see XRT's `ert.h`
# A group id has its bank in these bits. From XRT 2.15, those above name the hardware context, and
# each kernel that is opened has its own.
_BANK_BITS = 0xFFFF
_NO_BANK = _BANK_BITS  # -1, for an argument that is linked to no memory
_POLL_SECONDS = 1e-4
_REBUILD = "Build it again with `bapipe build`."
_SHELL = (
    " After each cold boot, a U250 also needs its shell partition, from `xbmgmt program --shell`."
)


def reset_advice(address: str) -> str:
    return f"Reset card {address} with `xrt-smi reset` (`xbutil reset` in older XRT)"


def skip_destructors_at_exit() -> None:
    """Call this when a card must be left open. The process then ends with its usual status, after
    Python's own clean-up, but without running any library's static destructors.

    XRT's destructors close the kernels that are still open, through a table that they have already
    freed, which can crash. The kernel driver releases the card in any case.
    """
    libc = ctypes.CDLL(None)
    # Handlers run last to first, and each is passed the exit status.
    libc.on_exit(libc["_exit"], None)
    libc.on_exit(libc.fcloseall, None)


@cache
def force_programming() -> None:
    """For signed xclbins, whose UUID cannot change. From XRT 2.15, this setting programs a card a
    second time as its first kernel is opened. XRT reads it once, at the first xclbin."""
    if load_xrt().xrtIniStringSet(b"Runtime.force_program_xclbin", b"true"):
        raise DeviceError(
            "This process has loaded an xclbin already, so XRT can no longer be made to program a "
            "card afresh with a signed one. Run this plan in a new process."
        )


class Card:
    """`address` is the card's number in XRT's list, or its PCIe address."""

    def __init__(self, address: str, xclbin: Xclbin) -> None:
        self.xrt, self.address = load_xrt(), address
        self.remedy = f"{reset_advice(address)}, and check that its build met timing."
        self.handles = ExitStack()
        self.waiting = threading.Lock()
        self._calls: set[object] = set()
        self._units: list[_Unit] = []
        if address.isdecimal():
            self.device = self.xrt.xrtDeviceOpen(int(address))
        else:
            self.device = self.xrt.xrtDeviceOpenByBDF(address.encode())
        if not self.device:
            raise DeviceError(
                f"XRT finds no card {address}. `xrt-smi examine` (`xbutil examine` in older XRT) "
                "lists the cards; choose among them with `address` in the cluster file."
            )
        self.handles.callback(self.xrt.xrtDeviceClose, self.device)
        # The driver skips an xclbin whose UUID is on the card already. But a run that was killed
        # may have left words in its streams, and only programming the card empties those.
        self.xclbin = xclbin if xclbin.is_signed else xclbin.with_new_uuid()
        if self.xrt.xrtDeviceLoadXclbin(self.device, self.xclbin.content):
            self.close()
            raise DeviceError(
                f"Card {address} did not take {xclbin.path}, which is for the platform "
                f"{xclbin.platform}. Check with `xrt-smi examine` that the card has that platform, "
                "and that no other program is using it." + _SHELL * ("u250" in xclbin.platform)
            )

    def unit(self, name: str) -> "_Unit":
        self._units.append(_Unit(self, name))
        return self._units[-1]

    def failure(self, what: str) -> DeviceError:
        return DeviceError(f"XRT could not {what}. {self.remedy}")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Goes around calls that may never return, so that no other thread closes the card."""
        self._calls.add(call := object())
        try:
            yield
        finally:
            self._calls.remove(call)

    def close(self) -> None:
        """A kernel or a call that is still running keeps the buffers until the process ends."""
        if not self._calls and all(unit.settles() for unit in self._units):
            self.handles.close()
        else:
            skip_destructors_at_exit()


class _Buffer:
    def __init__(self, card: Card, group: int, values: int) -> None:
        self._card, self.bank = card, group & _BANK_BITS
        self.handle = ctypes.c_void_p(card.xrt.xrtBOAlloc(card.device, 4 * values, 0, group))
        if not self.handle:
            raise DeviceError(
                f"Card {card.address} has no room for {4 * values:,} more bytes in memory bank "
                f"{self.bank}. Plan with smaller micro-batches, or for more stages."
            )
        card.handles.callback(card.xrt.xrtBOFree, self.handle)
        if not (address := card.xrt.xrtBOMap(self.handle)):
            raise card.failure("map a buffer")
        self._host = np.ctypeslib.as_array((ctypes.c_float * values).from_address(address))

    def write(self, values: Array, start: int = 0) -> None:
        with self._card.in_use():
            self._host[start : start + values.size] = values
            if self._card.xrt.xrtBOSync(self.handle, _TO_DEVICE, values.nbytes, 4 * start):
                raise self._card.failure("copy a message to the card")

    def read(self, values: Array) -> None:
        with self._card.in_use():
            if self._card.xrt.xrtBOSync(self.handle, _FROM_DEVICE, values.nbytes, 0):
                raise self._card.failure("copy a message from the card")
            values[:] = self._host[: values.size]


class _Unit:
    def __init__(self, card: Card, name: str) -> None:
        self._card, self._xrt, self._name = card, card.xrt, name
        if name not in card.xclbin.units:
            raise DeviceError(f"{card.xclbin.path} has no compute unit {name}. {_REBUILD}")
        kernel, self._positions = card.xclbin.units[name]
        chosen = f"{kernel}:{{{name}}}".encode()
        self._kernel = self._xrt.xrtPLKernelOpenExclusive(card.device, card.xclbin.uuid, chosen)
        if not self._kernel:
            raise DeviceError(
                f"Card {card.address} would not open {name}. End any other program that is using "
                f"it. {card.remedy}"
            )
        card.handles.callback(self._xrt.xrtKernelClose, self._kernel)
        self._run = self._xrt.xrtRunOpen(self._kernel)
        if not self._run:
            raise card.failure(f"prepare a run of {name}")
        card.handles.callback(self._xrt.xrtRunClose, self._run)
        self._groups = {
            argument: self._xrt.xrtKernelArgGroupId(self._kernel, position)
            for argument, position in self._positions.items()
            if argument.startswith("buf_")
        }
        self._banks = {argument: group & _BANK_BITS for argument, group in self._groups.items()}
        self._running = False
        self._arguments: dict[str, Buffer | int] = {}  # as the run holds them

    def _position(self, argument: str) -> int:
        if argument not in self._positions or self._banks.get(argument) == _NO_BANK:
            raise DeviceError(
                f"{self._name} in {self._card.xclbin.path} has no usable argument {argument}. "
                + _REBUILD
            )
        return self._positions[argument]

    def allocate(self, argument: str, values: int) -> _Buffer:
        self._position(argument)
        return _Buffer(self._card, self._groups[argument], values)

    def set(self, **arguments: Buffer | int) -> None:
        for argument, value in arguments.items():
            if self._arguments.get(argument) == value:
                continue
            position = self._position(argument)
            if isinstance(value, _Buffer) and value.bank != self._banks[argument]:
                raise DeviceError(  # XRT would take it, and compute on a copy
                    f"In {self._card.xclbin.path}, {argument} of {self._name} is linked to another "
                    "memory bank than the stage's other ports. Give them one bank (the `sp` lines "
                    "of the linker's configuration), and build again."
                )
            given = value.handle if isinstance(value, _Buffer) else value
            if self._xrt.xrtRunSetArg(self._run, position, given):
                raise self._card.failure(f"set {argument} of {self._name}")
            self._arguments[argument] = value

    def start(self) -> None:
        if self._xrt.xrtRunStart(self._run):
            raise self._card.failure(f"start {self._name}")
        self._running = True

    def wait(self, seconds: float) -> bool:
        """In XRT, a thread that waits holds up all others that wait on the card. So they poll."""
        deadline = time.perf_counter() + seconds
        while (state := self._xrt.xrtRunState(self._run)) in _UNDER_WAY:
            if (left := deadline - time.perf_counter()) <= 0:
                return False
            if self._card.waiting.acquire(blocking=False):
                try:
                    state = self._xrt.xrtRunWaitFor(self._run, 1 + int(1e3 * left))
                finally:
                    self._card.waiting.release()
                if state not in _UNDER_WAY:
                    break
            else:
                time.sleep(_POLL_SECONDS)
        self._running = False
        if state != _COMPLETED:
            raise self._card.failure(f"run {self._name}, which ended in state {state}")
        return True

    def settles(self) -> bool:
        """Whether it is idle, or becomes so within half a second."""
        try:
            return not self._running or self.wait(10 * SLICE_SECONDS)
        except DeviceError:
            return True
