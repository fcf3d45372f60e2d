"""Limits on what a file may ask for, checked before anything of that size is allocated."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bapipe_hls._errors import InputError
from bapipe_hls._graph.graph import LARGEST_INTEGER

MAX_FILE_BYTES = 2**31  # protobuf's own
MAX_NODES = 200_000
MAX_LAYERS = 2**15
MAX_RANK = 16
MAX_AXIS = LARGEST_INTEGER
MAX_VALUES = 2**30  # in one tensor
# What a file holds costs as much to write as to read. These bound what it only describes.
MAX_FILLED_VALUES = 2**28  # in all the tensors that repeat a value, as ConstantOfShape's do
MAX_COPIED_VALUES = 2**32  # in all the tensors that an exporter merged with another
MAX_FOLDED_BYTES = 2**30  # in all the constants that are computed on import
MAX_FOLDING_STEPS = 2**35
MAX_TAPS = 2**22  # in all the tables that say where Resize, Pad and Tile find their values


@contextmanager
def within_memory(what: object = "It") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(f"{what} takes more memory to read than this process may have.") from None


def excess(shape: Sequence[int], made: bool = False) -> str | None:
    """The limit that a tensor of that shape breaks, in words, or None. A tensor that is `made` on
    import has a lower limit than one that the file stores."""
    if len(shape) > MAX_RANK:
        return f"has {len(shape):,} axes, and the limit is {MAX_RANK}"
    if min(shape, default=0) < 0:
        return f"has the negative size {min(shape)}"
    if math.prod(shape) > (most := MAX_FILLED_VALUES if made else MAX_VALUES):
        return f"has {math.prod(shape):,} values, and the limit is {most:,}"
    if max(shape, default=0) > (MAX_AXIS if len(shape) > 1 else MAX_VALUES):
        return f"has an axis of {max(shape):,}, and the limit is {MAX_AXIS:,}"
    return None
