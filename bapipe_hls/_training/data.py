"""Checks users' arrays against the model."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from bapipe_hls._errors import InputError
from bapipe_hls._executor.batch import IGNORED_LABEL, Batch
from bapipe_hls._graph.graph import LARGEST_INTEGER, Graph, Port
from bapipe_hls._graph.scores import scores_of
from bapipe_hls._graph.weights import Floats, Shape
from bapipe_hls._text import listed
from bapipe_host.packing import Array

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


def checked_batch(graph: Graph, loss: str, x: Any, y: Any) -> Batch:
    inputs = checked_inputs(graph, x)
    targets = _samples("y", y, graph.output.data_shape) if loss == "mse" else _labels(y, graph)
    count = len(next(iter(inputs.values())))
    if len(targets) != count:
        raise InputError(f"There are {count} samples, but 'y' has {len(targets)}.")
    if count == 0:
        raise InputError("There are no samples.")
    return Batch(inputs, targets)


def _numbers(name: str, value: Any) -> Array:
    if hasattr(value, "detach"):  # a torch tensor; NumPy has no bfloat16
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name!r} is not an array: {error}") from None
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(f"{name!r} must be an array of numbers with one row for each sample.")
    return array


def _long(shape: Shape) -> list[int]:
    """Axes of size 1, such as a grey image's channel, can be added or dropped without doubt."""
    return [size for size in shape if size != 1]


def _samples(name: str, value: Any, shape: Shape) -> Floats:
    array = _numbers(name, value)
    if (found := _long(array.shape[1:])) != _long(shape):
        reordered = sorted(found) == sorted(_long(shape))
        raise InputError(
            f"{name!r} has shape {list(array.shape)}, but must have one row for each sample, "
            f"of shape {list(shape)}."
            + " Its axes are in another order, as channels last and first are: transpose it."
            * reordered
        )
    with np.errstate(over="ignore"):
        floats = array.astype(np.float32, copy=False).reshape(len(array), *shape)
    if (sample := _first(~np.isfinite(floats))) is not None:
        raise InputError(f"{name!r} holds NaN or infinity, first in sample {sample[0]}.")
    return floats


def _first(wrong: Array) -> tuple[np.intp, ...] | None:
    return np.unravel_index(wrong.argmax(), wrong.shape) if wrong.any() else None


def _input(name: str, value: Any, port: Port) -> Floats:
    floats = _samples(name, value, port.data_shape)
    if port.whole:
        exact = _numbers(name, value).reshape(floats.shape).astype(float)
        low, high = (0, port.limit - 1) if port.limit else (-LARGEST_INTEGER, LARGEST_INTEGER)
        if at := _first((exact != np.floor(exact)) | (exact < low) | (exact > high)):
            raise InputError(
                f"{name!r} holds {exact[at]:.15g} in sample {at[0]}, but the model takes whole "
                f"numbers from {low:,} to {high:,} there."
            )
    return floats


def _labels(value: Any, graph: Graph) -> Floats:
    array, (_, classes, shape, _) = _numbers("y", value), scores_of(graph)
    if _long(array.shape[1:]) != _long(shape):
        one_hot = _long(array.shape[1:]) == _long(graph.output.shape)
        raise InputError(
            f"'y' has shape {list(array.shape)}, but cross-entropy over {classes} classes takes "
            f"class numbers of shape {['samples', *_long(shape)]}."
            + " Use argmax on one-hot labels, or plan with --loss mse."
            * one_hot
        )
    labels = _samples("y", array, shape)
    wrong = (labels != np.floor(labels)) | (labels < 0) | (labels >= classes)
    if at := _first(wrong & (labels != IGNORED_LABEL)):
        raise InputError(
            f"Sample {at[0]} has the label {array.reshape(labels.shape)[at]}, but the model's "
            f"{classes} classes are numbered 0 to {classes - 1}. Only {IGNORED_LABEL} is ignored."
        )
    return labels
