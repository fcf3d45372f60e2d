"""Reads a data set from an `.npz` file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bapipe_hls._errors import InputError, about
from bapipe_hls._executor.batch import Batch
from bapipe_hls._graph.graph import Graph
from bapipe_hls._recipe.registry import LOSSES
from bapipe_hls._training.data import checked_batch
from bapipe_hls._training.npz import Npz, opened
from bapipe_hls._training.splits import chosen_keys


@dataclass(frozen=True)
class DataSet(Batch):
    arrays: tuple[str, ...]  # their names in the file: each input's, and then the targets'

    def has_inputs_of(self, other: Batch) -> bool:
        return all(np.array_equal(x, other.inputs[name]) for name, x in self.inputs.items())


def read_data(
    path: Path,
    graph: Graph,
    loss: str,
    notify: Callable[[str], None],
    held_out: bool = False,
    split: str | None = None,
) -> DataSet:
    if "y" in graph.inputs and len(graph.inputs) > 1:
        raise InputError(
            "The model has an input named 'y', which data files use for the targets. Rename it."
        )
    names = [[name] for name in graph.inputs]
    if len(names) == 1:
        names = [["x"] if names[0][0].lower() == "y" else [*names[0], "x"]]
    criterion = LOSSES[loss](graph)
    with opened(path) as file, about(path):
        try:
            archive = Npz(file)
            keys = chosen_keys(archive.keys, [*names, ["y"]], held_out, split)
            *arrays, targets = archive.arrays(keys)
            given = ["x"] if len(graph.inputs) == 1 else graph.inputs
            batch = checked_batch(graph, criterion, dict(zip(given, arrays, strict=True)), targets)
        except MemoryError:
            raise InputError(
                "Its arrays do not fit in memory as float32. Use fewer samples, or pass batches to "
                "Trainer.step in Python."
            ) from None
        criterion.check_data_set(batch.targets)
    for array, port in zip(arrays, graph.inputs.values(), strict=True):
        if array.dtype == np.uint8 and not port.whole and array.max() > 1 and not held_out:
            notify(
                f"Notice: the uint8 values of {path} are used as they are, from 0 to {array.max()}."
            )
    return DataSet(batch.inputs, batch.targets, tuple(keys))
