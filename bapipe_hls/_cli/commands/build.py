"""`bapipe build`."""

from pathlib import Path
from typing import Annotated

import typer

from bapipe_hls._cli.options import AsJson
from bapipe_hls._cli.terminal import say, say_json, tell, working
from bapipe_hls._text import listed


def build(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="From `bapipe generate`.")],
    target: Annotated[str, typer.Option(help="csim, csynth, cosim, hw_emu or hw.")],
    board: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Build only this board, counted from 0.")
    ] = None,
    aurora: Annotated[
        Path | None, typer.Option(metavar="DIR", help="AuroraFlow, with its kernels built.")
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Link even if a loop missed its II.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the commands.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run AMD's tools on a project, and set their reports beside the estimates.

    Example: bapipe build hw --target csynth
    """
    from bapipe_hls._cli.builds import show_outcome
    from bapipe_hls._vitis import build as building
    from bapipe_hls._vitis.request import request_for

    request = request_for(folder, target.strip().lower(), board or (), aurora)
    if request.edited:
        tell(
            f"Warning: changed since they were generated: {listed(request.edited)}. Estimates and "
            "digests stay those of the generated sources."
        )
    if dry_run:
        commands = [str(step) for step in request.steps]
        if as_json:
            say_json({"target": request.target, "commands": commands})
        else:
            say("\n".join(commands))
        return
    with working("Building"):
        outcome = building.build(request, keep_going, tell)
    show_outcome(request.target, outcome, as_json)
    raise typer.Exit(1 if outcome.faults else 0)
