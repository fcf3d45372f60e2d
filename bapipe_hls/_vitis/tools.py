"""Finds AMD's tools, and runs a step with its output in a log."""

import os
import shutil
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from bapipe_hls._errors import InputError, RunError
from bapipe_hls._text import ending
from bapipe_hls._vitis.steps import Step

_QUOTED_LINES = 8
# What a later run must not mistake for its own.
_REPORTS = ("*_csynth.rpt", "*_csynth.xml", "*kernel_util_routed.rpt", "vivado.log")


def find_tool(name: str) -> str | None:
    # Vitis has an xclbinutil of its own, and Debian's does nothing.
    vpp = shutil.which("v++") if name == "xclbinutil" else None
    found = (vpp and shutil.which(name, path=Path(vpp).parent)) or shutil.which(name)
    return found and str(Path(found).absolute())


def check_tools(folder: Path, steps: Sequence[Step]) -> None:
    names = dict.fromkeys(step.command[0] for step in steps)
    if missing := [name for name in names if not find_tool(name)]:
        shown = ", ".join(missing).replace("vitis-run", "vitis-run (or vitis_hls)")
        platforms = {
            x.command[x.command.index("--platform") + 1] for x in steps if "v++" in x.command
        }
        raise InputError(
            f"Not on PATH: {shown}. Install AMD Vitis, 2022.2 or later, which includes Vivado, and "
            "source its settings64.sh."
            + f" Also install XRT and the development platform {', '.join(sorted(platforms))}."
            * bool(platforms)
            + f" These commands would run, from {folder}:\n"
            + "\n".join(f"  {step}" for step in steps)
        )


def run_step(folder: Path, step: Step, log: Path) -> None:
    """Fails unless the tool succeeds and makes its files afresh."""
    where, tool = folder / step.folder, step.command[0]
    products = [where / name for name in step.makes]
    try:
        reports = [x for name in _REPORTS if step.work for x in (where / step.work).rglob(name)]
        for stale in (*products, *reports):
            stale.unlink(missing_ok=True)
        for path in (log, *(x for x in products if x.suffix != ".rpt")):
            path.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            status = subprocess.run(
                [find_tool(tool) or tool, *step.command[1:]],
                cwd=where,
                env=os.environ | step.environment,
                stdin=subprocess.DEVNULL,  # or a script that fails would wait at Tcl's prompt
                stdout=output,
                stderr=subprocess.STDOUT,
                check=False,
            ).returncode
    except OSError as error:
        raise RunError(f"Cannot run {step}: {error}.") from None
    if status:
        raise failure(step, ending(status), log)
    if absent := [str(path) for path in products if not path.is_file()]:
        raise failure(step, f"did not make {', '.join(absent)}", log)


def lines_of(log: Path) -> Iterator[str]:
    with log.open(encoding="utf-8", errors="replace") as lines:
        yield from filter(None, map(str.strip, lines))


def failure(step: Step, what: str, log: Path) -> RunError:
    """Quotes the log's first errors, or else its end."""
    errors = [line for line in lines_of(log) if line.startswith("ERROR")][:_QUOTED_LINES]
    quoted = "".join(f"\n  {x}" for x in errors or deque(lines_of(log), _QUOTED_LINES))
    return RunError(f"{step.name}: {step.command[0]} {what}. Its log is {log}.{quoted}")
