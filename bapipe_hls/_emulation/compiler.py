"""Builds a kernel's sources into a shared library, cached by digest."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bapipe_hls._errors import InputError, RunError
from bapipe_hls._project.sources import KernelSources, digest_of

# No fused multiply-add and no fast-math: every machine must round as the hardware's operators do.
_FLAGS = ("-std=c++14", "-ffp-contract=off", "-pthread", "-shared", "-fPIC", "-fvisibility=hidden")
_FAST_LEVELS = ("3", "2")
# A checked kernel runs each action about once. With -Og it compiles in half the time and runs at a
# quarter of the speed, which pays up to about this many cycles times the array's size.
_BRIEF_WORK = 10**9
# The first that is accepted. No flag here may tune the compiler's passes or its moves: with such
# flags and AVX-512, g++ 12 stores aligned vectors to stack slots that it has not aligned.
_TUNINGS = (("-march=native",), ())
_ADVICE = (
    "Emulation needs g++ or clang++: install one (on Debian or Ubuntu, `apt install g++`), "
    "or set CXX to its path."
)


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: bytes  # its predefined macros, which tell its version and this processor's features


def find_compiler() -> Compiler:
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        found = next(filter(None, map(shutil.which, ("g++", "clang++", "c++"))), None)
        if found is None:
            raise InputError(f"No C++ compiler was found. {_ADVICE}")
        return _probe((found,))
    try:
        return _probe((chosen,) if shutil.which(chosen) else tuple(shlex.split(chosen)))
    except ValueError as error:
        raise InputError(f"CXX names no usable compiler. {error}") from None


@cache
def _probe(command: tuple[str, ...]) -> Compiler:
    for tuning in _TUNINGS:
        try:
            macros = subprocess.run(
                [*command, *tuning, "-dM", "-E", "-x", "c++", "-"],
                input=b"#include <vector>\n",
                capture_output=True,
                check=True,
            ).stdout
        except (OSError, subprocess.CalledProcessError):
            continue
        if b"__cplusplus" in macros:
            return Compiler((*command, *tuning), b"".join(sorted(macros.splitlines())))
    raise InputError(f"{shlex.join(command)} does not run as a C++ compiler. {_ADVICE}")


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("BAPIPE_CACHE") or Path(base, "bapipe-hls")).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot keep compiled kernels in {folder}: {error.strerror}. "
            "Set BAPIPE_CACHE to a folder that you can write to."
        ) from None
    return folder


def build_all(kernels: Sequence[KernelSources], checked: bool) -> list[Path]:
    compiler, folder = find_compiler(), cache_folder()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda kernel: _build(kernel, checked, compiler, folder), kernels))


def _fast_flags() -> tuple[str, ...]:
    level = os.environ.get("BAPIPE_OPTIMIZE") or _FAST_LEVELS[0]
    if level not in _FAST_LEVELS:
        raise InputError(f"BAPIPE_OPTIMIZE must be {' or '.join(_FAST_LEVELS)}, not {level!r}.")
    return f"-O{level}", "-fno-trapping-math"


def _checked_flags(kernel: KernelSources) -> tuple[str, ...]:
    work = kernel.array_macs * sum(action.modelled_cycles for action in kernel.actions)
    return "-Og" if work < _BRIEF_WORK else "-O2", "-DBAPIPE_CHECKED"


def _build(kernel: KernelSources, checked: bool, compiler: Compiler, folder: Path) -> Path:
    command = [
        *compiler.command,
        *_FLAGS,
        *(_checked_flags(kernel) if checked else _fast_flags()),
        *(f'-DBAPIPE_RECEIVER_SOURCE="../{x}"' for x in [kernel.receiver_source] if x),
        f'-DBAPIPE_SOURCE="../{kernel.name}/{kernel.name}.cpp"',
        "emulation/library.cpp",
        *("-o", "kernel.so"),
    ]
    recipe = {"command": shlex.join(command).encode(), "compiler": compiler.identity}
    library = folder / f"{digest_of(kernel.files | recipe)}.so"
    if library.exists():
        return library
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, content in kernel.files.items():
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_bytes(content)
        result = subprocess.run(
            command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode:
            raise RunError(
                f"{kernel.name} did not compile with {shlex.join(command)}:\n{result.stderr[:4000]}"
            )
        Path(scratch, "kernel.so").replace(library)
    return library
