"""Training data: checks users' arrays against the model, and deals a data set into batches."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from bapipe_hls._errors import InputError
from bapipe_hls._executor.batch import Batch
from bapipe_hls._graph.graph import LARGEST_INTEGER, Graph, Port
from bapipe_hls._graph.weights import Floats
from bapipe_hls._ir.views import ceil_div
from bapipe_hls._recipe.arrays import as_array, checked_samples, first_true
from bapipe_hls._recipe.losses import Loss
from bapipe_hls._text import listed

_ABSENT = object()


@dataclass(frozen=True)
class DataSet(Batch):
    """All the samples to train on, or to score."""

    arrays: tuple[str, ...] = ()  # their names in the file: each input's, and then the targets'

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in (*self.inputs.values(), self.targets):
            digest.update(np.ascontiguousarray(array, "<f4").data)
        return digest.hexdigest()

    def has_inputs_of(self, other: Batch) -> bool:
        return all(np.array_equal(x, other.inputs[name]) for name, x in self.inputs.items())


class Position(NamedTuple):
    """Where the next batch starts, counting from 0, and what decides that epoch's order."""

    epoch: int
    sample: int
    samples: int  # in the data set
    shuffle: bool
    seed: int


@dataclass(frozen=True)
class Sampler:
    """Deals a data set into batches, epoch after epoch, from any position."""

    data: DataSet
    batch_size: int
    seed: int
    shuffle: bool
    needs_pairs: bool = False  # no batch may have only one sample

    def start_of(self, epoch: int) -> Position:
        return Position(epoch, 0, len(self.data), self.shuffle, self.seed)

    def steps_until(self, epoch: int, start: Position) -> int:
        """How many batches lie between `start` and the beginning of that epoch."""
        if start.epoch >= epoch:
            return 0
        rest_of_first = ceil_div(len(self.data) - start.sample, self.batch_size)
        return rest_of_first + (epoch - start.epoch - 1) * ceil_div(len(self.data), self.batch_size)

    def batches(self, start: Position) -> Iterator[tuple[Batch, Position]]:
        """Yields each with the position after it, without end. The first epoch has the order that
        `start` gives, and later ones have this sampler's."""
        count, at = len(self.data), start
        while True:
            epoch, random = at.epoch, np.random.default_rng([at.seed, at.epoch])
            order = random.permutation(count) if at.shuffle else np.arange(count)
            while at.epoch == epoch:
                span = self._span(at.sample)
                is_last = span.stop == count
                at = self.start_of(epoch + 1) if is_last else at._replace(sample=span.stop)
                yield self.data[order[span]], at

    def _span(self, first: int) -> slice:
        """The batch that starts at that sample. Where pairs are needed, a lone last sample takes
        one from the batch before; or shares one with it, if that batch has none to spare."""
        rest, size = len(self.data) - first, self.batch_size
        if self.needs_pairs and rest == size + 1 and size > 2:
            return slice(first, first + size - 1)
        if self.needs_pairs and rest == 1 and first > 0:
            return slice(first - 1, first + 1)
        return slice(first, first + min(size, rest))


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
        inputs[name] = _checked_input(key, given[key], port)
    if len({len(array) for array in inputs.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(array)}" for name, array in inputs.items())
        raise InputError(f"The inputs have different numbers of samples: {lengths}.")
    return inputs


def _by_name(graph: Graph, x: Any) -> Mapping[str, Any]:
    if named := _as_exported(graph, x):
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


def _as_exported(graph: Graph, x: Any) -> dict[str, Any]:
    """The inputs by name, if `x` is laid out as the model's arguments were at its export, even
    with some that the model never reads. Otherwise the result is empty."""
    named, changed, is_list = {}, [], isinstance(x, tuple | list)
    if is_list and len(x) != len({a.path[0] for a in graph.arguments}):
        return {}
    for path, name, fixed in graph.arguments:
        value = reduce(_part, path, x)
        if name and name in graph.inputs:
            rank = len(graph.inputs[name].data_shape)
            if value is _ABSENT or (is_list and np.ndim(value) <= rank):  # It is a row of a batch.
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


def _checked_input(name: str, value: Any, port: Port) -> Floats:
    floats = checked_samples(name, value, port.data_shape)
    if port.is_integer:
        exact = as_array(name, value).reshape(floats.shape).astype(float)
        low, high = (0, port.limit - 1) if port.limit else (-LARGEST_INTEGER, LARGEST_INTEGER)
        if at := first_true((exact != np.floor(exact)) | (exact < low) | (exact > high)):
            raise InputError(
                f"{name!r} holds {exact[at]:.15g} in sample {at[0]}, but the model takes whole "
                f"numbers from {low:,} to {high:,} there."
            )
    return floats
