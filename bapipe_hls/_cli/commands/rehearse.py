"""`bapipe rehearse`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import bapipe_hls as bp
from bapipe_hls._cli.options import OUTPUT, PlanFile
from bapipe_hls._cli.terminal import say, working
from bapipe_hls._files import check_output

_REPLACED = "bitstreams/*", "xrt/lib/*", "emulated_board_*.py"


def rehearse(
    plan_file: PlanFile,
    output: Annotated[Path, typer.Option(*OUTPUT, help="The folder for --build.")],
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="For Zynq and Kria: a Python with pynq.")
    ] = None,
) -> None:
    """Make emulated boards, to try the xrt or pynq backend without hardware.

    Example: bapipe rehearse plan.json -o rehearsal
    """
    from bapipe_hls._backends.boards.rigs.rehearsal import REHEARSAL_PLAN, write_rehearsal
    from bapipe_hls._cli.plans import show_warnings

    own_plan = output / REHEARSAL_PLAN
    with working("Compiling"):
        plan = bp.load_plan(plan_file)
        others = (path for pattern in _REPLACED for path in output.glob(pattern) if path.is_file())
        for path in (own_plan, *others):
            check_output(path, plan_file, *plan._model._files)
        backend = write_rehearsal(plan, output, python)
    show_warnings(plan)
    driver = f"XILINX_XRT={shlex.quote(str(output.absolute() / 'xrt'))} " * (backend == "xrt")
    train = ["bapipe", "train", str(own_plan), "--backend", backend, "--build", str(output)]
    say(f"Train with:\n  {driver}{shlex.join(train)} --data FILE --lr X")
