"""Keeps a run's weights: at its end, and whatever cuts it short."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bapipe_hls._errors import BapipeError, RunError
from bapipe_hls._executor.peers import own_rank
from bapipe_hls._files import is_special
from bapipe_hls._training.checkpoint import Checkpoint, CheckpointWriteError, write_checkpoint
from bapipe_hls._training.trainer import DiscardedStepError, Trainer

# Copies of the weights may take this long, and then this share of the time that the steps take.
_FREE_SECONDS, _SHARE = 0.5, 0.02


class Saving(NamedTuple):
    folder: Path
    every: int  # steps


class Keeper:
    """A failure may take the stages' weights with it, so it holds a recent copy on the host.

    It writes them as its `with` block is left.
    `data` is the digest of the training data. The caller holds the lock of the checkpoint's folder.
    """

    def __init__(
        self,
        trainer: Trainer,
        output: Path | None,
        saving: Saving | None,
        data: str | None,
        notify: Callable[[str], None],
    ) -> None:
        self._trainer, self._output, self._saving, self._data = trainer, output, saving, data
        self._notify, self._writes = notify, trainer._pipeline.writes_files
        self._first = self._finished = self._checkpointed = self._due = trainer.steps
        self._copy: Checkpoint | None = None
        self._copying_seconds = self._step_seconds = 0.0
        self._kept: tuple[int, Path | None] | None = None  # a step, and the file with its weights

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self._rescue(error)
            return
        try:
            self._finish()
        except BaseException as failure:
            self._rescue(failure)
            raise

    def count(self, seconds: float) -> None:
        """A step that has ended well."""
        self._finished, self._step_seconds = self._trainer.steps, self._step_seconds + seconds

    def keep_up(self) -> None:
        if self._saving and self._finished % self._saving.every == 0:
            self._write_checkpoint(self._current())
        elif self._finished >= self._due and (self._output or self._saving):
            self._current()
            self._due = self._finished + self._affordable_interval()

    def _current(self) -> Checkpoint:
        if self._copy is None or self._copy.counts.steps != self._finished:
            start = time.perf_counter()
            self._copy = replace(self._trainer._state(whole=bool(self._saving)), data=self._data)
            self._copying_seconds += time.perf_counter() - start
        return self._copy

    def _affordable_interval(self) -> int:
        """Every process takes part in a copy, so they must agree on the next one's step."""
        steps, each = 1, self._step_seconds / (self._finished - self._first)
        debt = self._copying_seconds - _FREE_SECONDS - _SHARE * self._step_seconds
        while self._trainer._pipeline.in_any_process(debt > _SHARE * steps * each):
            steps *= 2
        return steps

    def _write_checkpoint(self, state: Checkpoint) -> None:
        if self._saving and self._writes and state.counts.steps > self._checkpointed:
            write_checkpoint(self._saving.folder, state)
            self._checkpointed = state.counts.steps

    def _finish(self) -> None:
        """Weights that no step has touched never replace an earlier output."""
        if not self._finished or not (self._output or self._saving):
            return
        self._write_checkpoint(state := self._current())
        if self._output and self._writes:
            try:
                self._trainer._write_model(self._output, state)
            except BapipeError as error:
                raise RunError(str(error)) from None
            self._kept = self._finished, self._output

    def _rescue(self, error: BaseException) -> None:
        """The stages are asked only if no update was cut short, and every process will ask."""
        together = own_rank().total == 1 or isinstance(error, DiscardedStepError)
        wanted = self._output or self._saving
        if wanted and together and self._trainer.steps == self._finished > 0:
            with suppress(Exception):  # they may be gone, and `error` is the one to report
                self._current()
        self.write_copy(with_checkpoint=not isinstance(error, CheckpointWriteError))

    def write_copy(self, with_checkpoint: bool = True) -> None:
        """Needs nothing of the stages."""
        state = self._copy
        if state is None or not self._writes or self._kept:
            return
        if with_checkpoint:
            with suppress(CheckpointWriteError, MemoryError):
                self._write_checkpoint(state)
        if self._output or (self._saving and self._checkpointed < state.counts.steps):
            self._kept = state.counts.steps, self._write_anywhere(state)

    def say_where(self) -> None:
        if self._saving and self._checkpointed:
            self._notify(
                f"{self._saving.folder} has the checkpoint of step {self._checkpointed:,}."
            )
        if self._kept:
            steps, place = self._kept
            where = f"are in {place}" if place else "could not be written anywhere"
            self._notify(f"the weights after step {steps:,} {where}.")
        elif self._output and not self._finished:
            self._notify(f"no step was finished, so {self._output} was not written.")

    def _write_anywhere(self, state: Checkpoint) -> Path | None:
        with suppress(OSError):  # there may be no temporary folder either
            for place in self._places(state.counts.steps):
                with suppress(BapipeError, MemoryError):
                    self._trainer._write_model(place, state, like=self._output)
                    return place
        return None

    def _places(self, steps: int) -> Iterator[Path]:
        """An earlier output may be better than what a failed run has, so it is never replaced."""
        output = self._output or Path("trained.onnx")
        folders = [Path()]
        with suppress(OSError):
            if self._output and not output.exists():
                yield output
            if self._output and not is_special(output):
                folders.insert(0, output.parent)
        name = f"{output.stem[:48]}.step-{steps}"
        for folder in folders:
            endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            paths = (folder / f"{name}{ending}.onnx" for ending in endings)
            with suppress(OSError):
                yield next(path for path in paths if not path.exists() and not path.is_symlink())
        yield Path(tempfile.mkdtemp(prefix="bapipe-")) / f"{name}.onnx"
