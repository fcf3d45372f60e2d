"""Checks users' arrays against the model."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from bapipe_hls._errors import InputError
from bapipe_hls._executor.batch import Batch
from bapipe_hls._graph.graph import LARGEST_INTEGER, Graph, Port
from bapipe_hls._graph.weights import Floats
from bapipe_hls._recipe.arrays import as_array, checked_samples, first_true
from bapipe_hls._recipe.losses import Loss
from bapipe_hls._text import listed

_ABSENT = object()


def checked_inputs(graph: Graph, x: Any) -> dict[str, Floats]:
    """`x` is one array; or has one for each of the model's inputs, by name or in order."""
    given = _by_name(graph, x)
    inputs = {}
    for name, port in graph.inputs.items():
        key = "x" if len(graph.inputs) == 1 and name not in given else name
        if key not in given:
            raise InputError(
                f"The array {key!r} for the model's input {name!r} is missing. "
                f"Found: {listed(given)}."
            )
        inputs[name] = _input(key, given[key], port)
    if len({len(array) for array in inputs.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(array)}" for name, array in inputs.items())
        raise InputError(f"The inputs have different numbers of samples: {lengths}.")
    return inputs


def _by_name(graph: Graph, x: Any) -> Mapping[str, Any]:
    if named := _as_in_the_example(graph, x):
        return named
    if isinstance(x, Mapping):
        return x
    if isinstance(x, tuple | list) and len(x) == len(graph.inputs):
        # A list of one row is a batch, but a list of one whole array is not.
        if len(x) > 1 or np.ndim(x[0]) > len(next(iter(graph.inputs.values())).data_shape):
            return dict(zip(graph.inputs, x, strict=True))
    elif len(graph.inputs) > 1:
        raise InputError(
            f"The model has the inputs {listed(graph.inputs)}. Pass a dict of them, or a tuple."
        )
    return {"x": x}


def _as_in_the_example(graph: Graph, x: Any) -> dict[str, Any]:
    """Empty unless `x` is laid out as the model's arguments are, with those that it never reads."""
    named, changed, is_list = {}, [], isinstance(x, tuple | list)
    if is_list and len(x) != len({a.path[0] for a in graph.arguments}):
        return {}
    for path, name, fixed in graph.arguments:
        value = reduce(_part, path, x)
        if name and name in graph.inputs:
            rank = len(graph.inputs[name].data_shape)
            if value is _ABSENT or (is_list and np.ndim(value) <= rank):  # a row of a batch
                return {}
            named[name] = value
        elif fixed is not None and value is not _ABSENT and repr(value) != fixed:
            changed.append(f"{path[-1]!r} is {value!r}, but the model was exported for {fixed}")
    if changed:
        raise InputError(f"The argument {changed[0]}. Give that value, or export the model again.")
    return named


def _part(container: Any, step: int | str) -> Any:
    if isinstance(container, Mapping):
        return container.get(step, _ABSENT)
    if isinstance(container, tuple | list) and isinstance(step, int):
        return container[step] if step < len(container) else _ABSENT
    return getattr(container, str(step)) if step in getattr(container, "_fields", ()) else _ABSENT


def checked_batch(graph: Graph, loss: Loss, x: Any, y: Any) -> Batch:
    inputs = checked_inputs(graph, x)
    targets = loss.checked_targets(y)
    count = len(next(iter(inputs.values())))
    if len(targets) != count:
        raise InputError(f"There are {count} samples, but 'y' has {len(targets)}.")
    if count == 0:
        raise InputError("There are no samples.")
    return Batch(inputs, targets)


def _input(name: str, value: Any, port: Port) -> Floats:
    floats = checked_samples(name, value, port.data_shape)
    if port.whole:
        exact = as_array(name, value).reshape(floats.shape).astype(float)
        low, high = (0, port.limit - 1) if port.limit else (-LARGEST_INTEGER, LARGEST_INTEGER)
        if at := first_true((exact != np.floor(exact)) | (exact < low) | (exact > high)):
            raise InputError(
                f"{name!r} holds {exact[at]:.15g} in sample {at[0]}, but the model takes whole "
                f"numbers from {low:,} to {high:,} there."
            )
    return floats
