"""Builds the XRT test driver, against the XRT that Debian 12 packages."""

import shlex
import subprocess
from functools import partial
from pathlib import Path

from bapipe_hls._backends.boards.rig_interface import rig_file
from bapipe_hls._backends.emulator.cache import cached_library
from bapipe_hls._backends.emulator.compiler import find_compiler
from bapipe_hls._errors import InputError, RunError
from bapipe_hls._text import ending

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
    """Of the one version whose insides the driver knows."""
    version = _HEADERS / "version.h"
    return version.is_file() and b'version[] = "2.13.' in version.read_bytes()


def xrt_driver() -> bytes:
    if not has_xrt():
        raise InputError(_ADVICE)
    compiler, sources = find_compiler(), {name: rig_file(name) for name in _SOURCES}
    setting = {"compiler": compiler.identity, "xrt": (_HEADERS / "version.h").read_bytes()}
    return cached_library(sources, setting, partial(_build, compiler.command)).read_bytes()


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
