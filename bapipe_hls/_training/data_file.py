"""Reads a data set from an `.npz` file."""

import io
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bapipe_hls._errors import InputError, about
from bapipe_hls._files import read_bytes
from bapipe_hls._graph.graph import Graph
from bapipe_hls._pipeline.batch import IGNORED_LABEL, Batch
from bapipe_hls._text import listed
from bapipe_hls._training.data import checked_batch
from bapipe_host.packing import Array

# Keras keeps both parts of a data set in one file, as x_train, y_train, x_test and y_test.
_TRAINING_ENDINGS = ("", "_train")
_HELD_OUT_ENDINGS = ("_test", "_val", "", "_train")
_ADVICE = "Save plain arrays with numpy.savez(path, x=..., y=...)."


def read_data(
    path: Path, graph: Graph, loss: str, notify: Callable[[str], None], held_out: bool = False
) -> Batch:
    if "y" in graph.inputs and len(graph.inputs) > 1:
        raise InputError(
            "The model has an input named 'y', which data files use for the targets. Rename it."
        )
    content = read_bytes(path, "data file", sys.maxsize)
    with about(path):
        if not zipfile.is_zipfile(io.BytesIO(content)):
            raise InputError(f"It is not an .npz file, or is cut short. {_ADVICE}")
        *arrays, targets = _read(
            content, graph, _HELD_OUT_ENDINGS if held_out else _TRAINING_ENDINGS
        )
        key = ["x"] if len(graph.inputs) == 1 else graph.inputs
        batch = checked_batch(graph, loss, dict(zip(key, arrays, strict=True)), targets)
        if loss != "mse" and (batch.targets == IGNORED_LABEL).all():
            raise InputError(f"Every label is {IGNORED_LABEL}, which is ignored.")
    for array, port in zip(arrays, graph.inputs.values(), strict=True):
        if array.dtype == np.uint8 and not port.whole and array.max() > 1 and not held_out:
            notify(
                f"Notice: the uint8 values of {path} are used as they are, from 0 to {array.max()}."
            )
    return batch


def _read(content: bytes, graph: Graph, endings: Sequence[str]) -> list[Array]:
    """An array for each input, and then the targets."""
    name = "It"
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = []
            for key in _keys(archive.files, graph, endings):
                name = f"The array {key!r}"
                arrays.append(np.asarray(archive[key]))
            return arrays
    except InputError:
        raise
    except Exception as error:  # NumPy lets through whatever its parser and the unzipping raise
        cause = "it holds pickled objects" if "allow_pickle" in str(error) else error
        raise InputError(f"{name} cannot be read: {cause}. {_ADVICE}") from None


def _keys(present: Sequence[str], graph: Graph, endings: Sequence[str]) -> list[str]:
    def find(*names: str) -> str | None:
        alike = (key for name in names for key in present if key.lower() == name.lower())
        return next((name for name in names if name in present), None) or next(alike, None)

    ending = next((ending for ending in endings if find(f"y{ending}")), "")
    inputs = [[name] for name in graph.inputs]
    if len(inputs) == 1:
        inputs = [["x"] if inputs[0][0].lower() == "y" else [*inputs[0], "x"]]
    keys = []
    for names in [*inputs, ["y"]]:
        key = find(*(name + ending for name in names))
        if key is None:
            raise InputError(
                f"The array {names[-1] + ending!r} is missing. Found: {listed(present)}."
            )
        keys.append(key)
    return keys
