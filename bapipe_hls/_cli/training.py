"""Shows a training run: its progress on standard error, and its result."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import rich.progress
from rich.console import Console

from bapipe_hls._cli.terminal import say, tell, working
from bapipe_hls._text import listed, rate
from bapipe_hls._training.fit import Callbacks, FitResult, Progress


class TerminalCallbacks(Callbacks):
    """A terminal gets a progress bar. A file or a pipe gets a line for each tenth of the steps."""

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None

    def on_notice(self, text: str) -> None:
        tell(f"Notice: {text}")

    def on_step(self, progress: Progress) -> None:
        steps, total = progress.steps, progress.total_steps
        text = f"loss {_loss(progress.loss)}, {rate(progress.samples_per_second)} samples/s"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=steps, description=text)
        elif steps * 10 // total > (steps - 1) * 10 // total:
            tell(f"step {steps}/{total}: {text}")

    def starting(self) -> AbstractContextManager[None]:
        return working("Starting the stages")

    @contextmanager
    def training(self, total_steps: int) -> Iterator[None]:
        console = Console(stderr=True)
        if not console.is_terminal:
            yield
            return
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            "{task.description}",
            rich.progress.TimeRemainingColumn(),
            console=console,
        )
        with self._bar:
            self._bar.add_task("", total=total_steps)
            yield

    def evaluating(self) -> AbstractContextManager[None]:
        return working("Evaluating")


def _loss(value: float) -> str:
    return f"{value:.4f}"


def show_result(result: FitResult) -> None:
    text = f"Trained for {result.steps:,} steps"
    text += "." if result.loss is None else f", to a loss of {_loss(result.loss)}."
    if result.samples_per_second is not None:
        runner = "emulation" if result.backend == "emu" else f"{result.backend} backend"
        text += f" The {runner} ran at {rate(result.samples_per_second)} samples/s."
    say(text)
    if evaluation := result.evaluation:
        kind = "training" if evaluation.is_training_data else "held-out"
        arrays = f" ({listed(evaluation.arrays)})" if evaluation.arrays else ""
        say(
            f"{evaluation.metric.title} on {evaluation.samples:,} {kind} samples: "
            f"{evaluation.value:{evaluation.metric.format}}{arrays}"
        )


def result_json(result: FitResult) -> dict[str, object]:
    content: dict[str, object] = {
        "steps": result.steps,
        "loss": result.loss,
        "samples_per_second": result.samples_per_second,
        "stopped_by": result.stopped_by and result.stopped_by.name,
        "backend": result.backend,
        "data_arrays": result.data_arrays,
    }
    if evaluation := result.evaluation:
        content |= {
            "accuracy": None,  # The key is always there, even if the loss has another metric.
            evaluation.metric.key: evaluation.value,
            "eval_arrays": evaluation.arrays,
            "eval_is_training_data": evaluation.is_training_data,
        }
    return content
