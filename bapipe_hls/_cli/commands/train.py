"""`bapipe train`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

import bapipe_hls as bp
from bapipe_hls._cli.options import (
    OUTPUT,
    AsJson,
    PlanFile,
)
from bapipe_hls._cli.terminal import say_json, tell
from bapipe_hls._errors import InputError, RunError

_BACKENDS = "emu (the kernels, in software), xrt (Alveo), pynq (Zynq and Kria) or torch."
_CHECKPOINT_EVERY = 100


def train(
    plan_file: PlanFile,
    data: Annotated[Path, typer.Option(help="An .npz file with x (or each input by name) and y.")],
    lr: Annotated[float, typer.Option(help="The learning rate.")],
    output: Annotated[Path | None, typer.Option(*OUTPUT, help="The trained ONNX file.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Train for this many steps.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Or epochs; one by default.")] = None,
    shuffle: Annotated[
        bool | None, typer.Option(help="Shuffle the samples for each epoch, as is the default.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="For shuffling, dropout and --reinit; 0 by default.")
    ] = None,
    reinit: Annotated[bool, typer.Option("--reinit", help="Start from fresh weights.")] = False,
    eval_file: Annotated[Path | None, typer.Option("--eval", help="Held-out data.")] = None,
    data_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Train on x_NAME and y_NAME.")
    ] = None,
    eval_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Score x_NAME and y_NAME.")
    ] = None,
    weight_decay: Annotated[float | None, typer.Option(help="Default: torch's.")] = None,
    backend: Annotated[str | None, typer.Option(help=_BACKENDS)] = None,
    bf16: Annotated[bool, typer.Option("--bf16", help="With torch: use autocast.")] = False,
    build: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The built project, for xrt and pynq.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For any one wait. Default: from the plan."),
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep a checkpoint there.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, help=f"Steps between them; {_CHECKPOINT_EVERY} by default.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from it; --steps is the total.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option(help="Save one step's timeline, for Perfetto.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train the plan's model, and save it as ONNX.

    Example: bapipe train plan.json --data train.npz --lr 0.02 --epochs 2 -o trained.onnx
    """
    from bapipe_hls._cli.plans import show_warnings
    from bapipe_hls._cli.training import Settings, notify, run_training, show_training
    from bapipe_hls._executor.peers import own_rank
    from bapipe_hls._training.data_file import read_data
    from bapipe_hls._training.keeping import Saving
    from bapipe_hls._training.outputs import check_outputs, files_of_build
    from bapipe_hls._training.trainer import graph_to_train

    if steps and epochs:
        raise InputError("Give --steps or --epochs, not both.")
    if checkpoint is None and (resume or checkpoint_every):
        raise InputError("--resume and --checkpoint-every need --checkpoint DIR.")
    if eval_file is None and eval_split is not None:
        raise InputError("--eval-split needs --eval FILE.")
    loaded = bp.load_plan(plan_file)
    inputs = plan_file, *loaded._model._files, data, eval_file, *files_of_build(build)
    check_outputs(output, trace, checkpoint, inputs)
    speaks = own_rank().number == 0
    if speaks:
        show_warnings(loaded)
    graph, loss = graph_to_train(loaded), loaded._arrangement.recipe.loss
    samples = read_data(data, graph, loss, tell, split=data_split)
    held_out = read_data(eval_file, graph, loss, tell, True, eval_split) if eval_file else None
    if output is None and checkpoint is None:
        notify("without -o, the trained weights are not kept.")
    saving = Saving(checkpoint, checkpoint_every or _CHECKPOINT_EVERY) if checkpoint else None
    settings = Settings(
        lr,
        epochs or 1,
        steps,
        weight_decay,
        seed,
        shuffle,
        backend,
        reinit,
        bf16,
        build,
        timeout,
        trace,
        saving,
        resume,
    )
    result = run_training(loaded, settings, samples, held_out, output)
    if held_out and not result["stopped_by"]:
        is_seen = held_out.has_inputs_of(samples)
        result |= {"eval_arrays": list(held_out.arrays), "eval_is_training_data": is_seen}
        if is_seen:
            notify("--eval has the training data, so its score says nothing of new samples.")
    result["data_arrays"], trace_error = list(samples.arrays), result.pop("trace_error", None)
    if speaks and as_json:
        say_json(result)
    elif speaks:
        show_training(result, held_out)
    if name := result["stopped_by"]:
        notify(f"{name} stopped the run." + " To go on, add --resume." * bool(checkpoint))
        raise typer.Exit(128 + signal.Signals[name])
    if trace_error:
        raise RunError(f"{trace_error} The training itself is whole, and all else was written.")
