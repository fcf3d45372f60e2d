"""Where a run starts: from the beginning, or from its checkpoint."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bapipe_hls._errors import InputError
from bapipe_hls._executor.batch import Batch
from bapipe_hls._executor.peers import own_rank
from bapipe_hls._files import explained
from bapipe_hls._graph.graph import Graph
from bapipe_hls._planner.plan import Plan
from bapipe_hls._training.checkpoint import Checkpoint, Position, checkpoint_file, read_checkpoint
from bapipe_hls._training.folder_lock import FolderLocks
from bapipe_hls._training.loop import Epochs
from bapipe_hls._training.trainer import Trainer

Notify = Callable[[str], None]


@contextmanager
def own_checkpoint(
    folder: Path | None, graph: Graph, resume: bool, notify: Notify
) -> Iterator[Checkpoint | None]:
    """Holds the folder for this run, and gives what it is to go on from."""
    locks = FolderLocks()
    try:
        if folder and own_rank().number == 0:
            with explained(f"keep a checkpoint in {folder}"):
                locks.take(folder)
        yield _found(folder, graph, resume, notify) if folder else None
    finally:
        locks.release()


def _found(folder: Path, graph: Graph, resume: bool, notify: Notify) -> Checkpoint | None:
    """Resuming with none starts afresh, so that one command line serves every restart."""
    if not checkpoint_file(folder).exists():
        if resume:
            notify(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
        return None
    if not resume:
        raise InputError(
            f"{folder} has a checkpoint already. Add --resume to go on from it, or give another "
            "folder."
        )
    return read_checkpoint(folder, graph)


def resume_from(trainer: Trainer, checkpoint: Checkpoint, folder: Path, notify: Notify) -> None:
    before = trainer._seed, trainer._weight_decay
    changes = trainer._restore(checkpoint, folder)
    after = {"--seed": trainer._seed, "--weight-decay": trainer._weight_decay}
    taken = [
        f"{x} {new}" for (x, new), old in zip(after.items(), before, strict=True) if new != old
    ]
    notify(
        f"resuming after step {trainer.steps:,}{', with its ' * any(taken)}{' and '.join(taken)}."
    )
    if checkpoint.origin is None:
        changes.append(
            "a checkpoint of version 1 does not hold its model, data or rates, so only its "
            "tensors' names and shapes were checked."
        )
    for change in changes:
        notify(change)


def epochs_for(trainer: Trainer, data: Batch, plan: Plan, shuffle: bool | None) -> Epochs:
    """Unless `shuffle` is given, a run goes on as it began."""
    if shuffle is None:
        shuffle = trainer._position.shuffle if trainer._position else True
    return Epochs(data, plan, trainer._seed, shuffle)


def start_of(epochs: Epochs, checkpoint: Checkpoint | None, notify: Notify) -> Position:
    """An epoch that has begun keeps its order, so that it still has each sample once."""
    if checkpoint is None or (saved := checkpoint.position) is None:
        return epochs.at(0)
    fresh = epochs.at(saved.epoch)
    if saved.samples != fresh.samples:
        notify(
            f"the data has changed since the checkpoint, from {saved.samples:,} samples to "
            f"{fresh.samples:,}, so epoch {saved.epoch + 1:,} starts from its beginning."
        )
        return fresh
    if checkpoint.data not in (None, epochs.digest):
        notify("the data has changed since the checkpoint, in its values or their order.")
    if saved.shuffle != fresh.shuffle or (saved.shuffle and saved.seed != fresh.seed):
        notify(
            f"the checkpoint has the order of --seed {saved.seed} and "
            f"{'--shuffle' if saved.shuffle else '--no-shuffle'}. This run takes its own when it "
            "starts a new epoch."
        )
    return saved if saved.sample else fresh


def check_agreement(
    trainer: Trainer, epochs: Epochs, checkpoint: Checkpoint | None, settings: object
) -> None:
    """Each host reads files of its own, and one that differed would spoil the run unseen."""
    if own_rank().total == 1:
        return
    summary = zlib.crc32(repr((epochs.at(0), checkpoint and checkpoint.digest, settings)).encode())
    tensors = (*epochs.data.inputs.values(), epochs.data.targets, *trainer._graph.values().values())
    for tensor in tensors:
        summary = zlib.crc32(np.ascontiguousarray(tensor).data, summary)
    anywhere = trainer._pipeline.in_any_process
    bits = [bool(summary >> place & 1) for place in range(32)]
    if any(anywhere(bit) & anywhere(not bit) for bit in bits):
        raise InputError(
            "The processes differ in their model, data, options or checkpoint. Give every host "
            "the same files and command. Only the first writes checkpoints, so put their folder "
            "on a shared disk, or copy it to the other hosts before resuming."
        )
