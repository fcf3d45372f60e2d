"""`bapipe report`."""

from pathlib import Path
from typing import Annotated

import typer

import bapipe_hls as bp
from bapipe_hls._cli.options import OUTPUT, PlanFile
from bapipe_hls._cli.terminal import say, working
from bapipe_hls._errors import RunError
from bapipe_hls._files import check_output, write_atomically


def report(
    plan_file: PlanFile,
    output: Annotated[Path, typer.Option(*OUTPUT, help="The HTML file.")],
    trace: Annotated[
        Path | None, typer.Option(help="Add the step that `train --trace` measured.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Add the cycles that the checked emulation counts.")
    ] = False,
) -> None:
    """Draw a plan's timeline, stages, resources and rivals on one HTML page.

    Example: bapipe report plan.json -o report.html
    """
    from bapipe_hls._cli.plans import show_warnings
    from bapipe_hls._report.measured import read_measured
    from bapipe_hls._report.page import report_page
    from bapipe_hls._verify import verify as verification

    with working("Drawing"):
        plan = bp.load_plan(plan_file)
        check_output(output, plan_file, trace, *plan._model._files)
        measured = read_measured(trace, plan._arrangement) if trace else None
        checks = verification.verify(plan._design, 1) if verify else None
        write_atomically(output, report_page(plan, measured, checks).encode())
    show_warnings(plan)
    say(f"The report is in {output}.")
    if checks and not checks.ok:
        raise RunError("Verification failed. The report lists the faults.")
