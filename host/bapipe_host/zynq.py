"""A Zynq or Kria board, through pynq, on the board itself."""

import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from bapipe_host.board import Buffer
from bapipe_host.packing import Array
from bapipe_host.stage import DeviceError

_CONTROL, _START, _DONE = 0, 1, 2  # a register of every HLS kernel, and two of its bits
_WORD_MASK = 0xFFFFFFFF
_POLL_SECONDS = 5e-5
_DIVISORS = range(1, 64)  # what each of a fabric clock's two dividers can be set to
# Rates this close are one rate, since pynq and Vivado round the reference clock differently.
CLOCK_SLACK = 1e-3


def built_clock_mhz(handoff: bytes, kernel: str) -> float:
    """The clock at which Vivado timed a kernel, from the hwh file."""
    try:
        path = f".//MODULE[@INSTANCE='{kernel}']/PORTS/PORT[@NAME='ap_clk']"
        (port,) = ElementTree.fromstring(handoff).iterfind(path)
        return int(port.attrib["CLKFREQUENCY"]) / 1e6
    except (ElementTree.ParseError, ValueError, KeyError):
        raise DeviceError(
            f"The hwh file does not give the clock of {kernel}. Build the bitstream again with "
            "`bapipe build`."
        ) from None


def _set_clock(clocks: Any, most_mhz: float) -> None:
    """Gives the fabric the fastest clock that is no faster than `most_mhz`.

    pynq's own choice may be faster, and the kernel would then compute wrongly with no sign of it.
    Version 3 copies Vivado's dividers, whatever PLL the board booted with, and 4 takes the nearest.
    """
    slowest = _DIVISORS[-1]
    clocks.set_pl_clk(0, slowest, slowest)
    least = clocks.fclk0_mhz * slowest**2 / (most_mhz * (1 + CLOCK_SLACK))
    _, second, first = min((a * b, b, a) for a in _DIVISORS for b in _DIVISORS if a * b >= least)
    clocks.set_pl_clk(0, first, second)


class Zynq:
    """Programs the fabric, which also resets it. The hwh file must lie beside the bitstream.

    `clock_mhz` is the rate that the fabric then runs at, which is never above `built_mhz`.
    """

    remedy = "Restart the board, and check that its build met timing."

    def __init__(self, bitstream: Path, built_mhz: float) -> None:
        try:
            import pynq
        except ImportError as error:
            raise DeviceError(
                f"Python on the board cannot import pynq ({error}). In the cluster file, give a "
                "`command` that starts the Python of pynq's own environment."
            ) from None
        try:
            self._overlay = pynq.Overlay(str(bitstream), download=False)
            _set_clock(pynq.Clocks, built_mhz)
            self._overlay.clock_dict = {}  # or the download would set the clock again
            self._overlay.download()
            self.clock_mhz = float(pynq.Clocks.fclk0_mhz)
        except Exception as error:  # pynq raises many kinds
            raise DeviceError(
                f"pynq could not load the bitstream ({type(error).__name__}: {error}). The "
                "board's `command` must run as root with XILINX_XRT set, and the bitstream must "
                "be for this board."
            ) from None
        self._allocate = pynq.allocate

    def unit(self, name: str) -> "_Block":
        if name not in self._overlay.ip_dict:
            raise DeviceError(
                f"The bitstream has no block {name}. Build it again with `bapipe build`."
            )
        registers = self._overlay.ip_dict[name]["registers"]
        offsets = {register: about["address_offset"] for register, about in registers.items()}
        return _Block(getattr(self._overlay, name), offsets, self._allocate)


class _Contiguous:
    """A buffer in contiguous memory. pynq syncs all of it, whatever part is asked for."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.address = int(array.device_address)

    def write(self, values: Array, start: int = 0) -> None:
        self._array[start : start + values.size] = values
        self._array.flush()

    def read(self, values: Array) -> None:
        self._array.invalidate()
        values[:] = self._array[: values.size]


class _Block:
    """A compute unit, driven through the registers of its block in the overlay."""

    def __init__(self, ip: Any, offsets: dict[str, int], allocate: Any) -> None:
        self._ip, self._offsets, self._allocate = ip, offsets, allocate

    def allocate(self, argument: str, values: int) -> _Contiguous:
        try:
            return _Contiguous(self._allocate((values,), "float32"))
        except (RuntimeError, MemoryError, OSError) as error:
            raise DeviceError(
                f"The board has no {4 * values:,} bytes of contiguous memory left for {argument} "
                f"({error}). Plan with smaller micro-batches, or boot with a larger `cma=`."
            ) from None

    def set(self, **arguments: Buffer | int) -> None:
        for argument, value in arguments.items():
            number = value.address if isinstance(value, _Contiguous) else value
            assert isinstance(number, int)
            # HLS gives a 64-bit address two registers.
            names = [argument] if argument in self._offsets else [f"{argument}_1", f"{argument}_2"]
            for position, name in enumerate(names):
                if name not in self._offsets:
                    raise DeviceError(
                        f"The hwh file lists no register for {argument}. Build the bitstream "
                        "again with `bapipe build`."
                    )
                self._ip.write(self._offsets[name], (number >> 32 * position) & _WORD_MASK)

    def start(self) -> None:
        self._ip.write(_CONTROL, _START)

    def wait(self, seconds: float) -> bool:
        deadline = time.perf_counter() + seconds
        while not self._ip.read(_CONTROL) & _DONE:  # reading clears that bit
            if time.perf_counter() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
