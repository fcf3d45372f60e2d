"""The work behind `bapipe train` and `bapipe demo`."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bapipe_hls._backends.emulator.compiler import find_compiler
from bapipe_hls._cli.plans import show_plan
from bapipe_hls._cli.progress import showing_progress
from bapipe_hls._cli.terminal import say, tell, working
from bapipe_hls._codegen.project import generate
from bapipe_hls._demo import digits
from bapipe_hls._errors import InputError
from bapipe_hls._executor.batch import Batch
from bapipe_hls._executor.peers import own_rank
from bapipe_hls._files import write_atomically
from bapipe_hls._frontend.model import load
from bapipe_hls._planner import planning
from bapipe_hls._planner.plan import Plan
from bapipe_hls._text import listed
from bapipe_hls._training import loop
from bapipe_hls._training.backends import backend_name
from bapipe_hls._training.checkpoint import Position
from bapipe_hls._training.keeping import Keeper, Saving
from bapipe_hls._training.outputs import check_outputs
from bapipe_hls._training.resuming import (
    check_agreement,
    epochs_for,
    own_checkpoint,
    resume_from,
    start_of,
)
from bapipe_hls._training.signals import StopRequest
from bapipe_hls._training.trainer import Trainer, graph_to_train

_TRACED_STEP = 3  # of a run, whose first steps also pay for warming up


@dataclass(frozen=True)
class Settings:
    lr: float
    epochs: int = 1
    steps: int | None = None
    weight_decay: float | None = None
    seed: int | None = None
    shuffle: bool | None = None
    backend: str | None = None
    reinit: bool = False
    bf16: bool = False
    build: Path | None = None
    timeout: float | None = None
    trace: Path | None = None
    saving: Saving | None = None
    resume: bool = False


def notify(text: str) -> None:
    """Once, however many processes the run has."""
    if own_rank().number == 0:
        tell(f"Notice: {text}")


def run_training(
    plan: Plan, settings: Settings, data: Batch, held_out: Batch | None, output: Path | None
) -> dict[str, Any]:
    """Returns what `--json` prints."""
    backend = backend_name(plan, settings.backend)
    if settings.build and backend not in ("xrt", "pynq"):
        notify(f"--build is for --backend xrt or pynq. This run is on {backend}, with no board.")
    folder, graph = settings.saving and settings.saving.folder, graph_to_train(plan)
    with ExitStack() as held:
        checkpoint = held.enter_context(own_checkpoint(folder, graph, settings.resume, notify))
        with working("Starting the stages"):
            trainer = held.enter_context(_trainer(plan, settings))
        if folder and checkpoint:
            resume_from(trainer, checkpoint, folder, notify)
        epochs = epochs_for(trainer, data, plan, settings.shuffle)
        start = start_of(epochs, checkpoint, notify)
        steps = settings.steps or trainer.steps + epochs.steps_until(settings.epochs, start)
        check_agreement(trainer, epochs, checkpoint, _shared(settings, steps, held_out, output))
        digest = epochs.digest if folder else None
        keeper = Keeper(trainer, output, settings.saving, digest, notify)
        try:
            result = _train(trainer, epochs.batches(start), steps, settings.trace, keeper)
            if held_out and not result["stopped_by"]:
                with working("Evaluating"):
                    result |= loop.score(trainer, held_out)
        except BaseException:
            keeper.say_where()
            raise
        if result["stopped_by"]:
            keeper.say_where()
    return result | {"backend": backend}


def _trainer(plan: Plan, settings: Settings) -> Trainer:
    return Trainer(
        plan,
        settings.backend,
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        seed=settings.seed,
        reinit=settings.reinit,
        bf16=settings.bf16,
        build=settings.build,
        timeout=settings.timeout,
        trace=settings.trace is not None,
    )


def _shared(
    settings: Settings, steps: int, held_out: Batch | None, output: Path | None
) -> tuple[object, ...]:
    """What the processes of a run must have alike, or they would train apart or out of step."""
    calls = settings.saving and settings.saving.every, not settings.trace, not output
    training = steps, settings.lr, settings.weight_decay, settings.reinit
    return *training, *calls, held_out and len(held_out)


def _train(
    trainer: Trainer,
    batches: Iterator[tuple[Batch, Position]],
    steps: int,
    trace: Path | None,
    keeper: Keeper,
) -> dict[str, Any]:
    traced, faults = min(steps, trainer.steps + _TRACED_STEP), []

    def on_step(progress: loop.Progress) -> None:
        if trace and progress.steps == traced:
            try:
                trainer.save_trace(trace)
            except InputError as error:  # the weights are worth more than their timeline
                faults.append(str(error))
                notify(f"{error} The run goes on.")
        show(progress)

    def last_act() -> None:
        keeper.write_copy()
        keeper.say_where()

    shown = showing_progress(steps, trainer._pipeline.writes_files)
    with StopRequest(last_act) as stop, keeper, shown as show:
        progress = loop.train(trainer, batches, steps, keeper, on_step, lambda: bool(stop.signal))
    # A process that was not signalled itself stops with the others.
    stopped_by = signal.Signals(stop.signal or signal.SIGTERM) if trainer.steps < steps else None
    result = progress._asdict() | {"stopped_by": stopped_by and stopped_by.name}
    return result | {"trace_error": faults[0]} if faults else result


def show_training(result: dict[str, Any], held_out: Batch | None) -> None:
    loss, rate = result["loss"], result["samples_per_second"]
    runner = "The emulation" if result["backend"] == "emu" else f"The {result['backend']} backend"
    say(
        f"Trained for {result['steps']:,} steps"
        + ("." if loss is None else f", to a loss of {loss:.4f}.")
        + ("" if rate is None else f" {runner} ran at {rate:,.0f} samples/s.")
    )
    if result["stopped_by"]:
        return
    if held_out:
        kind = "training" if result.get("eval_is_training_data") else "held-out"
        samples = f"{len(held_out):,} {kind} samples"
        arrays = f" ({listed(result['eval_arrays'])})" if "eval_arrays" in result else ""
        if result["accuracy"] is not None:
            say(f"Accuracy on {samples}: {result['accuracy']:.1%}{arrays}")
        else:
            say(f"Mean squared error on {samples}: {result['eval_loss']:.6g}{arrays}")


def run_demo(folder: Path) -> None:
    find_compiler()
    model_path, plan_path = folder / "digits-cnn.onnx", folder / "digits-plan.json"
    trained_path = folder / "digits-trained.onnx"
    check_outputs(trained_path, None, None, [model_path, plan_path])
    write_atomically(model_path, digits.untrained_cnn(seed=0).SerializeToString())
    with working("Planning and generating"):
        plan = planning.plan(load(model_path), "2xzcu104", batch=32, stages=2, optimizer="adam")
        plan.save(plan_path)
        project = generate(plan, folder / "hls")
    show_plan(plan)
    data, held_out = digits.digits()
    say(f"\nTraining on the generated C++, with {len(data):,} {digits.CREDIT}.")
    show_training(
        run_training(plan, Settings(2e-3, epochs=10), data, held_out, trained_path), held_out
    )
    say(f"\nThe HLS project is in {project.absolute()}")
    say(f"The plan and the trained model are in {folder.absolute()}")
