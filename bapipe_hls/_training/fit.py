"""The training loop: epochs over a data set, with checkpoints, signals and a final evaluation.

`fit` is all that `bapipe train` does, apart from parsing options and drawing. It prints nothing
itself, and reports through `Callbacks`.
"""

import signal
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from bapipe_hls._errors import InputError
from bapipe_hls._executor.batch import Batch
from bapipe_hls._executor.peers import own_rank
from bapipe_hls._files import check_output, explained, is_special
from bapipe_hls._recipe.losses import Metric
from bapipe_hls._training.autosave import Autosaver, StopSignals
from bapipe_hls._training.checkpoint import Checkpoint, checkpoint_file, lock_file, read_checkpoint
from bapipe_hls._training.data import DataSet, Position, Sampler, checked_batch
from bapipe_hls._training.data_file import read_data
from bapipe_hls._training.run import TrainingRun

DataSource = Path | tuple[Any, Any]  # an .npz file, or x and y as `Trainer.step` takes them

_CHECKPOINT_EVERY = 100  # steps, as the help of `bapipe train` says
_TRACED_STEP = 3  # of a run, since its first steps also pay for warming up


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of `bapipe train` that the loop reads, under the same names."""

    epochs: int | None = None  # in all, counting those before a checkpoint; one by default
    steps: int | None = None  # in all, in place of `epochs`
    shuffle: bool | None = None  # by default as the checkpoint had it, or else True
    data_split: str | None = None
    eval: DataSource | None = None
    eval_split: str | None = None
    output: Path | None = None
    checkpoint: Path | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    trace: Path | None = None

    def __post_init__(self) -> None:
        if self.steps and self.epochs:
            raise InputError("Give --steps or --epochs, not both.")
        if self.checkpoint is None and (self.resume or self.checkpoint_every):
            raise InputError("--resume and --checkpoint-every need --checkpoint DIR.")
        if self.eval is None and self.eval_split is not None:
            raise InputError("--eval-split needs --eval FILE.")


@dataclass(frozen=True)
class Progress:
    steps: int  # so far, counting those before a checkpoint
    total_steps: int
    loss: float  # of the last step
    samples_per_second: float  # of this call's steps alone


@dataclass(frozen=True)
class Evaluation:
    metric: Metric
    value: float
    samples: int
    arrays: tuple[str, ...]  # their names in the data file
    is_training_data: bool


@dataclass(frozen=True)
class FitResult:
    backend: str
    steps: int
    loss: float | None  # of the last step, if there has been one
    samples_per_second: float | None  # of this call's steps alone, if it took any
    stopped_by: signal.Signals | None
    data_arrays: tuple[str, ...]
    evaluation: Evaluation | None  # None if a signal stopped the run, too
    trace_error: str | None  # why the timeline could not be written


class Callbacks:
    """What `fit` reports as it goes. Each does nothing, unless a subclass overrides it."""

    def on_notice(self, text: str) -> None:
        """A sentence for the user, which starts in lower case."""

    def on_step(self, progress: Progress) -> None:
        """Called after each step."""

    def starting(self) -> AbstractContextManager[None]:
        """Entered while the backend opens, which may mean compiling."""
        return nullcontext()

    def training(self, total_steps: int) -> AbstractContextManager[None]:
        """Entered while the steps are taken."""
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[None]:
        """Entered while the held-out data is scored."""
        return nullcontext()


def fit(
    run: TrainingRun, data: DataSource, options: FitOptions, callbacks: Callbacks | None = None
) -> FitResult:
    """Trains until the run has had `options.steps` or `options.epochs`, or a signal stops it.

    Whatever ends the run, its last sound weights are saved, and a notice says where. Under
    torchrun, every process makes the same call.
    """
    callbacks = callbacks or Callbacks()
    _check_outputs(run, data, options)
    samples = _data_set(run, data, options.data_split, callbacks)
    held_out = None
    if options.eval is not None:
        held_out = _data_set(run, options.eval, options.eval_split, callbacks, held_out=True)
    checkpoint = _claim_checkpoint_folder(run, options, callbacks)
    with callbacks.starting():
        run.start()
    if checkpoint and options.checkpoint:
        _resume(run, checkpoint, options.checkpoint, callbacks)

    shuffle = options.shuffle
    if shuffle is None:
        shuffle = run.position.shuffle if run.position else True
    sampler = Sampler(samples, run.plan.batch, run.seed, shuffle, run.needs_pairs)
    start = _start_position(run, sampler, callbacks)
    total_steps = options.steps or run.steps + sampler.steps_until(options.epochs or 1, start)
    _check_processes_agree(run, sampler, held_out, checkpoint, options, total_steps)
    run.data_digest = samples.digest if options.checkpoint else None

    every = options.checkpoint_every or _CHECKPOINT_EVERY
    saver = Autosaver(run, options.output, options.checkpoint, every, callbacks.on_notice)
    loop, evaluation = _Loop(run, saver, options.trace, callbacks), None
    try:
        stopped_by = loop.train(sampler.batches(start), total_steps)
        if held_out and not stopped_by:
            evaluation = _evaluate(run, held_out, samples, callbacks)
    except BaseException:
        saver.report_files()
        raise
    if stopped_by:
        saver.report_files()
    return FitResult(
        backend=run.backend_name,
        steps=run.steps,
        loss=run.counts.loss,
        samples_per_second=loop.samples_per_second,
        stopped_by=stopped_by,
        data_arrays=samples.arrays,
        evaluation=evaluation,
        trace_error=loop.trace_error,
    )


class _Loop:
    """Takes the steps."""

    def __init__(
        self, run: TrainingRun, saver: Autosaver, trace: Path | None, callbacks: Callbacks
    ) -> None:
        self._run, self._saver, self._trace, self._callbacks = run, saver, trace, callbacks
        self.samples_per_second: float | None = None
        self.trace_error: str | None = None

    def train(
        self, batches: Iterator[tuple[Batch, Position]], total_steps: int
    ) -> signal.Signals | None:
        """Returns the signal that stopped it early, if one did."""
        run, saver = self._run, self._saver
        traced_step = min(total_steps, run.steps + _TRACED_STEP)
        samples, seconds = 0, 0.0
        stop = StopSignals(saver.save_before_exit)
        with stop, saver, self._callbacks.training(total_steps):
            while run.steps < total_steps and not run.backend.in_any_process(bool(stop.signal)):
                batch, after = next(batches)
                start = time.perf_counter()
                loss = run.step(batch, after=after)
                taken = time.perf_counter() - start
                saver.record_step(taken)
                samples, seconds = samples + len(batch), seconds + taken
                self.samples_per_second = samples / seconds
                if run.steps == traced_step:  # A copy of the weights would show in the trace.
                    self._save_trace()
                self._callbacks.on_step(
                    Progress(run.steps, total_steps, loss, self.samples_per_second)
                )
                saver.save_if_due()
        # A process that had no signal itself stops with the others.
        return (stop.signal or signal.SIGTERM) if run.steps < total_steps else None

    def _save_trace(self) -> None:
        try:
            if self._trace:
                self._run.save_trace(self._trace)
        except InputError as error:  # The weights are worth more than their timeline.
            self.trace_error = str(error)
            self._callbacks.on_notice(f"{error} The run goes on.")


def _evaluate(
    run: TrainingRun, held_out: DataSet, training: DataSet, callbacks: Callbacks
) -> Evaluation:
    with callbacks.evaluating():
        value = run.loss.score(run.predict(held_out.inputs), held_out.targets)
    if is_training_data := held_out.has_inputs_of(training):
        callbacks.on_notice(
            "--eval has the training data, so its score says nothing of new samples."
        )
    return Evaluation(run.loss.metric, value, len(held_out), held_out.arrays, is_training_data)


def _data_set(
    run: TrainingRun,
    source: DataSource,
    split: str | None,
    callbacks: Callbacks,
    held_out: bool = False,
) -> DataSet:
    if isinstance(source, Path):
        return read_data(source, run.graph, run.loss, callbacks.on_notice, held_out, split)
    batch = checked_batch(run.graph, run.loss, *source)
    run.loss.check_data_set(batch.targets)
    return DataSet(batch.inputs, batch.targets)


def _check_outputs(run: TrainingRun, data: DataSource, options: FitOptions) -> None:
    """Refuses, before any work, a file that cannot be written or that has another use."""
    inputs = {*run.input_files, *(x for x in (data, options.eval) if isinstance(x, Path))}
    outputs = [("-o", options.output), ("--trace", options.trace)]
    if folder := options.checkpoint:
        outputs += [("--checkpoint", checkpoint_file(folder)), ("--checkpoint", lock_file(folder))]
        inputs.discard(checkpoint_file(folder.absolute()))  # A run replaces its own checkpoint.
    for option, path in outputs:
        check_output(path, *inputs, is_checkpoint=option == "--checkpoint")
    files = [(option, path.resolve()) for option, path in outputs if path and not is_special(path)]
    for (option, path), (other_option, other) in permutations(files, 2):
        if other.is_relative_to(path):
            raise InputError(f"{option} and {other_option} both need {path}. Give each its own.")


def _claim_checkpoint_folder(
    run: TrainingRun, options: FitOptions, callbacks: Callbacks
) -> Checkpoint | None:
    """Locks the folder for this run, and returns the checkpoint to go on from.

    Resuming without one starts afresh, so that one command line serves every restart.
    """
    if (folder := options.checkpoint) is None:
        return None
    if own_rank().number == 0:
        with explained(f"keep a checkpoint in {folder}"):
            run.locks.take(folder)
    if not checkpoint_file(folder).exists():
        if options.resume:
            callbacks.on_notice(
                f"{folder} has no checkpoint yet, so the run starts from the beginning."
            )
        return None
    if not options.resume:
        raise InputError(
            f"{folder} has a checkpoint already. Add --resume to go on from it, or give another "
            "folder."
        )
    return read_checkpoint(folder, run.graph)


def _resume(run: TrainingRun, checkpoint: Checkpoint, folder: Path, callbacks: Callbacks) -> None:
    before = {"--seed": run.seed, "--weight-decay": run.weight_decay}
    notices = run.restore(checkpoint, folder)
    after = {"--seed": run.seed, "--weight-decay": run.weight_decay}
    adopted = [f"{option} {value}" for option, value in after.items() if value != before[option]]
    with_settings = f", with its {' and '.join(adopted)}" if adopted else ""
    callbacks.on_notice(f"resuming after step {run.steps:,}{with_settings}.")
    if checkpoint.origin is None:
        notices.append(
            "a checkpoint of version 1 does not hold its model, data or rates, so only its "
            "tensors' names and shapes were checked."
        )
    for notice in notices:
        callbacks.on_notice(notice)


def _start_position(run: TrainingRun, sampler: Sampler, callbacks: Callbacks) -> Position:
    """An epoch that has begun keeps its order, so that it still has each sample once."""
    if (saved := run.position) is None:
        return sampler.start_of(0)
    fresh = sampler.start_of(saved.epoch)
    if saved.samples != fresh.samples:
        callbacks.on_notice(
            f"the data has changed since the checkpoint, from {saved.samples:,} samples to "
            f"{fresh.samples:,}, so epoch {saved.epoch + 1:,} starts from its beginning."
        )
        return fresh
    if run.data_digest is not None and run.data_digest != sampler.data.digest:
        callbacks.on_notice(
            "the data has changed since the checkpoint, in its values or their order."
        )
    if saved.shuffle != fresh.shuffle or (saved.shuffle and saved.seed != fresh.seed):
        callbacks.on_notice(
            f"the checkpoint has the order of --seed {saved.seed} and "
            f"{'--shuffle' if saved.shuffle else '--no-shuffle'}. This run takes its own when it "
            "starts a new epoch."
        )
    return saved if saved.sample else fresh


def _check_processes_agree(
    run: TrainingRun,
    sampler: Sampler,
    held_out: DataSet | None,
    checkpoint: Checkpoint | None,
    options: FitOptions,
    total_steps: int,
) -> None:
    """Each host reads files of its own, and one that differed would spoil the run unseen."""
    if own_rank().world_size == 1:
        return
    start = sampler.start_of(0), checkpoint and checkpoint.digest
    training = total_steps, run.lr, run.weight_decay, run.reinit
    # These decide which calls reach the backend, and the processes must make the same ones.
    calls = (
        options.checkpoint and (options.checkpoint_every or _CHECKPOINT_EVERY),
        options.trace is None,
        options.output is None,
        held_out and len(held_out),
    )
    checksum = zlib.crc32(repr((start, training, calls)).encode())
    data = sampler.data
    for tensor in (*data.inputs.values(), data.targets, *run.graph.values().values()):
        checksum = zlib.crc32(np.ascontiguousarray(tensor).data, checksum)
    # A backend can only tell whether a flag is set in any process, so the bits go one by one.
    anywhere = run.backend.in_any_process
    bits = [bool(checksum >> place & 1) for place in range(32)]
    if any(anywhere(bit) & anywhere(not bit) for bit in bits):
        raise InputError(
            "The processes differ in their model, data, options or checkpoint. Give every host "
            "the same files and command. Only the first writes checkpoints, so put their folder "
            "on a shared disk, or copy it to the other hosts before resuming."
        )
