"""A task's result on its way between machines, in a form that cannot run code.

A message is a line of JSON, and then its arrays as .npy without objects. In the JSON every list
starts with the name of its kind.
"""

import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import read_array, write_array

from bapipe_hls._backends.torch.profiling.layer_meter import Figures, Reading
from bapipe_hls._backends.torch.runner import Outcome
from bapipe_hls._graph.weights import Part, Weight

_VERSION = 1
_RECORDS = (Figures, Outcome, Part, Reading, Weight)  # all the classes that a peer can name
_MAKERS: dict[str, Callable[[list[Any]], object]] = {
    "dict": dict,
    "list": list,
    "set": set,
    "tuple": tuple,
}
_CLASSES: dict[str, Callable[..., object]] = {kind.__name__: kind for kind in _RECORDS}


def encoded(value: object) -> bytes:
    arrays = io.BytesIO()

    def tree(x: Any) -> object:
        if x is None or isinstance(x, bool | int | float | str):
            return x
        if isinstance(x, np.generic):
            return tree(x.item())
        if isinstance(x, np.ndarray):
            write_array(arrays, x, allow_pickle=False)
            return ["array"]
        if type(x) in _RECORDS:
            items = [getattr(x, name) for name in x.__match_args__]
        elif type(x) in (dict, list, set, tuple):
            items = list(x.items() if isinstance(x, dict) else x)
        else:
            raise TypeError(f"{type(x).__name__} is not among the results that ranks exchange")
        return [type(x).__name__, *map(tree, items)]

    return json.dumps([_VERSION, tree(value)]).encode() + b"\n" + arrays.getbuffer()


def decoded(message: bytes) -> Any:
    stream = io.BytesIO(message)

    def value(x: Any) -> object:
        if not isinstance(x, list):
            return x
        kind, items = x[0], list(map(value, x[1:]))
        if kind == "array":
            return read_array(stream, allow_pickle=False)
        return _MAKERS[kind](items) if kind in _MAKERS else _CLASSES[kind](*items)

    try:
        version, tree = json.loads(stream.readline())
        if version != _VERSION:
            raise ValueError(version)
        return value(tree)
    except (LookupError, RecursionError, TypeError, ValueError):
        raise ValueError(
            "Another rank sent a result that cannot be read. Give every machine the same version "
            "of bapipe-hls."
        ) from None
