"""An xclbin that XRT reads as any other, with compiled kernels in place of a bitstream."""

import hashlib
import shlex
import struct
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from bapipe_hls._backends.boards.rigs.interface import (
    RECEIVER_ARGUMENTS,
    REHEARSAL,
    STAGE_ARGUMENTS,
    Argument,
    registers,
    rig_file,
)
from bapipe_hls._backends.emulator.compiler import cached_library, find_compiler
from bapipe_hls._cluster.board import LINK_WORD_BYTES
from bapipe_hls._codegen.build_file import receiver_kernel
from bapipe_hls._codegen.stamps import stamp_file, stamp_of
from bapipe_hls._errors import InputError, RunError
from bapipe_hls._text import ending
from bapipe_host.manifest import Manifest, StageManifest
from bapipe_host.xclbin import HEADER, MAGIC, SECTION, Section

# Three banks for each stage, so that a buffer in the wrong one shows.
_BANKS = {"buf_in": 0, "buf_out": 1, "buf_fetch": 2, "buf_spill": 2}
_BANK_KIB, _DDR4, _KERNEL = 16 * 2**20, 1, 1
_FIRST_UNIT, _UNIT_RANGE = 0x180_0000, 0x1_0000
_LINK_DEPTH, _TOKEN_BYTES = 16, 4
_NO_STREAM = "- 0 0"
_QUALIFIERS = {"int": "0", "void*": "1", "stream": "4"}  # XRT's numbers for kinds of argument


class _Unit(NamedTuple):
    """A compute unit: a stage's kernel or one of its receivers."""

    name: str
    kernel: str
    stage: StageManifest
    first_bank: int
    ports: list[Argument | str]  # in the order of the source; a stream has only its name
    streams: list[str]

    @property
    def arguments(self) -> list[Argument]:
        return [port for port in self.ports if isinstance(port, Argument)]

    def bank(self, argument: Argument) -> int:
        return self.first_bank + _BANKS[argument.name] if argument.is_pointer else -1


def _units(manifest: Manifest, stages: Sequence[StageManifest]) -> Iterator[_Unit]:
    def link(sender: int, receiver: int) -> str:
        return f"link_{sender}_{receiver} {LINK_WORD_BYTES} {_LINK_DEPTH}"

    def signal(sender: int, receiver: int) -> str:
        return f"signal_{sender}_{receiver} {_TOKEN_BYTES} {manifest.micro_batches}"

    for place, stage in enumerate(stages):
        own, senders = manifest.stages.index(stage), [x.sender for x in stage.receivers]
        ports: list[Argument | str] = [*registers(STAGE_ARGUMENTS)]
        streams = []
        for other, names in (
            (own + 1, ["to_next", "gradients_arrived"]),
            (own - 1, ["to_previous", "activations_arrived"]),
        ):
            streams += (
                [link(own, other), signal(other, own)] if other in senders else [_NO_STREAM] * 2
            )
            ports += names if other in senders else []
        yield _Unit(stage.kernel, stage.kernel, stage, 3 * place, ports, streams)
        for receiver in stage.receivers:
            ports = ["link", "arrived", *registers(RECEIVER_ARGUMENTS)]
            streams = [link(receiver.sender, own), signal(receiver.sender, own)]
            yield _Unit(
                receiver.name, receiver_kernel(stage.kernel), stage, 3 * place, ports, streams
            )


def _wiring(unit: _Unit) -> str:
    """The line that the driver's `rig::Unit` reads: names and sizes, and then the arguments, the
    streams and the actions, each list after its length."""
    stage = unit.stage
    lists = (
        [f"{x.name} {x.offset} {unit.bank(x)}" for x in unit.arguments],
        unit.streams,
        [
            f"{4 * x.values_in} {4 * x.values_out} {int(x.name in ('forward', 'backward'))}"
            for x in stage.actions
            if unit.name == stage.kernel
        ],
    )
    start = f"{unit.name} {stage.kernel} {4 * stage.dram_values} {4 * stage.beat_values}"
    return " ".join([start, *(f"{len(items)} {' '.join(items)}" for items in lists)]) + "\n"


def _describe_kernel(core: Element, unit: _Unit) -> Element:
    kernel = SubElement(core, "kernel", name=unit.kernel, hwControlProtocol="ap_ctrl_hs")
    for port, mode in (("GMEM", "master"), ("CONTROL", "slave")):
        SubElement(kernel, "port", name=port, mode=mode, range="0x1000", dataWidth="32")
    for number, x in enumerate(unit.ports):
        if isinstance(x, str):
            name, offset, size, kind = x, 0, 8, "stream"
        else:
            name, offset, size, kind = x.name, x.offset, x.size, "void*" if x.is_pointer else "int"
        SubElement(
            kernel,
            "arg",
            {"name": name, "id": str(number), "addressQualifier": _QUALIFIERS[kind], "type": kind},
            port="CONTROL" if kind == "int" else "GMEM",
            offset=hex(offset),
            size=hex(size),
            hostOffset="0x0",
            hostSize=hex(size),
        )
    return kernel


def _description(units: Sequence[_Unit]) -> bytes:
    """The XML that describes the kernels and their arguments to XRT."""
    project = Element("project", name="rehearsal")
    device = SubElement(SubElement(project, "platform"), "device", name="fpga0")
    core, kernels = SubElement(device, "core", name="OCL_REGION_0", target="bitstream"), {}
    for number, unit in enumerate(units):
        if unit.kernel not in kernels:
            kernels[unit.kernel] = _describe_kernel(core, unit)
        instance = SubElement(kernels[unit.kernel], "instance", name=unit.name)
        base = hex(_FIRST_UNIT + number * _UNIT_RANGE)
        SubElement(instance, "addrRemap", base=base, range=hex(_UNIT_RANGE), port="CONTROL")
    return bytes(tostring(project, "utf-8"))


def _table(count: str, row: str, rows: Sequence[tuple[object, ...]]) -> bytes:
    return struct.pack(count, len(rows)) + b"".join(struct.pack(row, *x) for x in rows)


def rehearsal_xclbin(
    manifest: Manifest, stages: Sequence[StageManifest], libraries: Mapping[str, bytes]
) -> bytes:
    units = list(_units(manifest, stages))
    banks = [
        (_DDR4, True, _BANK_KIB, (1 + bank) * 1024 * _BANK_KIB, f"bank{bank}".encode())
        for bank in range(3 * len(stages))
    ]
    blocks = [
        (_KERNEL, 0, _FIRST_UNIT + number * _UNIT_RANGE, f"{unit.kernel}:{unit.name}".encode())
        for number, unit in enumerate(units)
    ]
    connections = [
        (unit.ports.index(argument), number, unit.bank(argument))
        for number, unit in enumerate(units)
        for argument in unit.arguments
        if argument.is_pointer
    ]
    return _container(
        [
            (Section.BITSTREAM, "rehearsal", "".join(map(_wiring, units)).encode()),
            *((Section.BITSTREAM, x.kernel, libraries[x.kernel]) for x in stages),
            (Section.EMBEDDED_METADATA, "", _description(units)),
            (Section.MEM_TOPOLOGY, "", _table("<i4x", "<BB6xQQ16s", banks)),
            (Section.IP_LAYOUT, "", _table("<i4x", "<IIQ64s", blocks)),
            (Section.CONNECTIVITY, "", _table("<i", "<3i", connections)),
            (Section.USER_METADATA, "", stamp_file(stamp_of(stages))),
        ]
    )


def _container(sections: Sequence[tuple[Section, str, bytes]]) -> bytes:
    start, table, body = HEADER.size + len(sections) * SECTION.size, b"", b""
    for kind, name, content in sections:
        table += SECTION.pack(kind, name.encode(), start + len(body), len(content))
        body += content + bytes(-len(content) % 8)
    unsigned, version, uuid = b"\xff" * 288, bytes([0, 0, 2, 13]), hashlib.sha256(body).digest()
    fields = (start + len(body), b"", version, b"", b"", REHEARSAL, uuid[:16], b"", len(sections))
    return HEADER.pack(MAGIC, unsigned, 0, *fields) + table + body


_HEADERS = Path("/usr/include/xrt")
_SOURCES = ("xrt_driver.cpp", "xrt_fabric.hpp")
# XRT's side of a driver. It has no public header, so these come from its own emulation driver.
_BORROWED = ("device_swemu.cxx.o", "system_swemu.cxx.o", "device_pcie.cpp.o", "system_pcie.cpp.o")
_ADVICE = "A rehearsal for Alveo needs XRT 2.13: on Debian 12, `apt install libxrt-dev uuid-dev`."


def _run(folder: Path, *command: str) -> str:
    shown = f"`{shlex.join(command[:3])} ...`"
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except OSError as error:
        raise InputError(f"{_ADVICE} {shown} did not start: {error}") from None
    if result.returncode < 0:
        raise RunError(f"{shown} {ending(result.returncode)}.")
    if result.returncode:
        raise InputError(f"{_ADVICE} {shown} failed:\n{result.stderr[:2000]}")
    return result.stdout


def _symbols(folder: Path, option: str) -> set[str]:
    lines = _run(folder, "nm", option, "xrt_driver.o", *_BORROWED).splitlines()
    return {line.split()[-1] for line in lines if "xcl" in line}


def has_xrt() -> bool:
    """Whether XRT 2.13 is installed. The rig's driver depends on that version's internals."""
    version = _HEADERS / "version.h"
    return version.is_file() and b'version[] = "2.13.' in version.read_bytes()


def xrt_driver() -> bytes:
    """The rig's libxrt_core.so, compiled for this machine."""
    if not has_xrt():
        raise InputError(_ADVICE)
    compiler, sources = find_compiler(), {name: rig_file(name) for name in _SOURCES}
    recipe = {"compiler": compiler.identity, "xrt": (_HEADERS / "version.h").read_bytes()}
    return cached_library(sources, recipe, partial(_build, compiler.command)).read_bytes()


def _build(cxx: tuple[str, ...], folder: Path) -> Path:
    archive = _run(folder, *cxx, "-print-file-name=libxrt_swemu.a").strip()
    _run(folder, "ar", "x", archive, *_BORROWED)
    _run(folder, *cxx, "-std=c++17", "-O1", "-fPIC", f"-I{_HEADERS}", "-c", _SOURCES[0])
    stand_ins = [
        f"-Wl,--defsym,{name}={'rig_no' if 'CpuemShim' in name else 'rig_unsupported'}"
        for name in sorted(_symbols(folder, "-u") - _symbols(folder, "--defined-only"))
    ]
    libraries = ("-Wl,-Bsymbolic,-z,defs", "-lxrt_coreutil", "-luuid", "-ldl", "-pthread")
    objects = ("xrt_driver.o", *_BORROWED, *stand_ins)
    _run(folder, *cxx, "-shared", "-o", "driver.so", *objects, *libraries)
    return folder / "driver.so"
