"""The commands and their options. Each imports what it needs when it runs, to keep --help quick."""

import gc
import io
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import bapipe_hls as bp
from bapipe_hls._cli.commands.build import build
from bapipe_hls._cli.commands.plan import plan
from bapipe_hls._cli.commands.profile import profile
from bapipe_hls._cli.commands.rehearse import rehearse
from bapipe_hls._cli.commands.report import report
from bapipe_hls._cli.commands.train import train
from bapipe_hls._cli.options import (
    OUTPUT,
    AsJson,
    Freeze,
    InputShape,
    ModelFile,
    PlanFile,
    Unfreeze,
    named_shapes,
)
from bapipe_hls._cli.terminal import open_closed_streams, say, tell, working
from bapipe_hls._errors import BapipeError, InputError, PlanWarning
from bapipe_hls._files import check_output, write_atomically

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"bapipe-hls {bp.__version__}")
        raise typer.Exit


@app.callback()
def _bapipe(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Trains ONNX models on Vitis HLS kernels, in a pipeline across FPGAs.

    Start with: bapipe demo
    """


@app.command()
def demo(
    output: Annotated[Path, typer.Option(*OUTPUT, help="The folder for its files.")] = Path(
        "bapipe-demo"
    ),
) -> None:
    """Plan, generate, emulate and train a CNN on bundled digits.

    Example: bapipe demo -o bapipe-demo
    """
    from bapipe_hls._cli.training import run_demo

    run_demo(output)


@app.command()
def boards() -> None:
    """List the devices that a cluster can be made of.

    Example: bapipe boards
    """
    from bapipe_hls._cli.summaries import show_boards

    show_boards()


@app.command()
def inspect(
    model: ModelFile,
    freeze: Freeze = None,
    unfreeze: Unfreeze = None,
    input_shape: InputShape = None,
    as_json: AsJson = False,
) -> None:
    """Show what will be trained and why, any export damage, and unsupported nodes.

    Example: bapipe inspect net.onnx
    """
    from bapipe_hls._cli.inspection import show_inspection
    from bapipe_hls._frontend import inspection

    with working("Reading"):
        shapes = named_shapes(input_shape)
        result = inspection.inspect(bp.load(model), shapes, freeze or (), unfreeze or ())
    show_inspection(result, as_json)


app.command()(profile)
app.command()(plan)


@app.command()
def simulate(
    plan_file: PlanFile,
    trace: Annotated[Path | None, typer.Option(help="Save the timeline, for Perfetto.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time one step with the cycle-level model.

    Example: bapipe simulate plan.json --trace timeline.json
    """
    from bapipe_hls._cli.plans import show_plan
    from bapipe_hls._schedules.trace import chrome_trace

    with working("Simulating"):
        loaded = bp.load_plan(plan_file)
    if trace:
        check_output(trace, plan_file, *loaded._model._files)
        write_atomically(trace, chrome_trace(loaded._arrangement.events).encode())
    show_plan(loaded, as_json)


app.command()(report)


@app.command()
def generate(
    plan_file: PlanFile,
    output: Annotated[Path, typer.Option(*OUTPUT, help="The project's folder.")],
) -> None:
    """Write the HLS project, one kernel for each stage.

    Example: bapipe generate plan.json -o hw
    """
    from bapipe_hls._cli.plans import show_warnings

    with working("Generating"):
        bp.generate(loaded := bp.load_plan(plan_file), output)
    show_warnings(loaded)
    say(f"The HLS project is in {output}. Its README.md says how to test and synthesise it.")


app.command()(build)


@app.command()
def verify(
    plan_file: PlanFile,
    micro_batches: Annotated[int | None, typer.Option(help="Run only the first few.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the generated C++: gradients, cycles, DSPs, and the rules of synthesis.

    Example: bapipe verify plan.json --micro-batches 2
    """
    from bapipe_hls._cli.plans import show_warnings
    from bapipe_hls._cli.summaries import show_verification
    from bapipe_hls._verify import verify as verification

    with working("Compiling and running the checked kernels"):
        result = verification.verify((loaded := bp.load_plan(plan_file))._design, micro_batches)
    show_warnings(loaded)
    show_verification(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


app.command()(train)
app.command()(rehearse)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    tell(f"Warning: {message}")


def main() -> None:
    gc.set_threshold(50_000)  # planning makes millions of objects, and few cycles
    open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's names may not suit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PlanWarning)  # the commands show them with the plan
            warnings.showwarning = _show_warning
            app(prog_name="bapipe")
    except BapipeError as error:
        tell(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        tell(
            "Error: This machine ran out of memory. Use a smaller model, batch or data set, or "
            "raise the limit if `ulimit -v` or a batch system sets one."
        )
        sys.exit(1)
