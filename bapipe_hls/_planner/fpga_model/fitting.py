"""Which of a worker's shapes have room for a range of layers, by the search's estimates."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._fpga.shape import EngineFeatures, EngineShape
from bapipe_hls._fpga.units.cursors import PARTIAL_ROWS
from bapipe_hls._fpga.units.engine import logic_of
from bapipe_hls._fpga.units.memories import Counts, fixed_blocks, memory_options
from bapipe_hls._planner.cost_model import Ends, RangeTable
from bapipe_hls._planner.fpga_model.shapes import memory_form
from bapipe_hls._resources import Resources

_BLOCK_WORDS = 256  # no block holds fewer words of a memory
_STEPS = 32  # between one power of two and the next
_MOST_VALUES, _MOST_ROMS = 1 << 38, 4095  # far more than any chip has


class Needs(NamedTuple):
    """What some ranges of layers ask of a chip. The arrays broadcast."""

    sizes: Mapping[str, Counts]  # in values, of each memory but that of partial results
    roms: Counts  # the BRAMs of the instruction tables
    parts: Counts  # a set of `OptionalParts`, in bits


class OptionalParts:
    """The features that each range of layers adds to an engine.

    `by_layer` has those of the layers between each two cut points, and `whole` those of all.
    """

    def __init__(self, whole: EngineFeatures, by_layer: Iterable[EngineFeatures]) -> None:
        self.whole, self._parts = whole, list(_parts_of(whole))
        own = (set(_parts_of(features)) for features in by_layer)
        bits = [sum(1 << i for i, x in enumerate(self._parts) if x in parts) for parts in own]
        self._table = np.zeros((len(bits) + 1,) * 2, np.int64)
        for first in range(len(bits)):
            self._table[first, first + 1 :] = np.bitwise_or.accumulate(bits[first:])
        self.fewest = self.features(reduce(int.__and__, bits))

    def __getitem__(self, where: Ends) -> Counts:
        return np.asarray(self._table[where])

    def features(self, bits: int) -> EngineFeatures:
        absent = {part for i, part in enumerate(self._parts) if not bits >> i & 1}
        fields: dict[str, Any] = {}
        for name in {name for name, _ in absent}:
            value = getattr(self.whole, name)
            fields[name] = value is not True and tuple(x for x in value if (name, x) not in absent)
        return self.whole._replace(**fields)


def _parts_of(features: EngineFeatures) -> Iterator[tuple[str, object]]:
    """Its flags that are set, and the members of its lists."""
    for name, value in features._asdict().items():
        if value is True:
            yield name, value
        elif isinstance(value, tuple):
            yield from ((name, x) for x in value if isinstance(x, Enum))


@cache
def _rounded_sizes(lanes: int) -> Counts:
    """Rounding a size up to the next of these gives its memory no further block."""
    sizes, block = [0, 1], _BLOCK_WORDS * lanes
    while (last := sizes[-1]) < _MOST_VALUES:
        sizes.append(last + max(min(last, block), (1 << last.bit_length() - 1) // _STEPS))
    return np.array(sizes)


class Fitting:
    """Thousands of ranges have only a few different needs, so it judges each of those once."""

    def __init__(
        self, shapes: Sequence[EngineShape], room: Resources, parts: OptionalParts
    ) -> None:
        self._shapes, self._room, self._parts = shapes, room, parts
        self._sizes = _rounded_sizes(shapes[0].lanes)
        # Shapes of one form differ only in the BRAMs that they take whatever their memories hold.
        fixed = [fixed_blocks(x, parts.whole) for x in shapes]
        kinds = list(zip(map(memory_form, shapes), fixed, strict=True))
        examples = {form: i for i, (form, _) in enumerate(kinds)}
        columns = sorted(set(kinds))
        self._examples = [
            (shapes[i], np.array([[own] for x, own in columns if x == form]))
            for form, i in sorted(examples.items())
        ]
        self._forms = np.array(list(map(columns.index, kinds)))
        self._rows: dict[int, int] = {}  # for each need that has been judged, its row in these:
        self._luts = np.zeros((0, len(columns)), np.float32)  # infinite where blocks run out
        self._shares = np.zeros(0)
        self._spare: dict[int, list[int]] = {}
        self._options: dict[tuple[EngineShape, str], Counts] = {}

    def fits(self, needs: Needs) -> NDArray[np.bool_]:
        """With a last axis for the shapes."""
        rows = self._judged(needs)
        return np.asarray(self._luts[rows][..., self._forms] <= self.spare_luts(needs.parts))

    def share(self, needs: Needs) -> RangeTable:
        """The least share of BRAM or of URAM, whichever is scarcer, on the smallest engine."""
        rows = self._judged(needs)
        return np.asarray(self._shares[rows])

    def spare_luts(self, parts: Counts) -> NDArray[np.float32]:
        """What each shape leaves for its memories. It is negative if LUTs or DSPs are short."""
        kinds, which = np.unique(parts, return_inverse=True)
        spare = np.array(list(map(self._spare_with, kinds.tolist())), np.float32)
        return spare[which.reshape(np.shape(parts))]

    def _spare_with(self, parts: int) -> list[int]:
        if parts not in self._spare:
            features, room = self._parts.features(parts), self._room
            used = (logic_of(shape, features) for shape in self._shapes)
            self._spare[parts] = [room.lut - lut if dsp <= room.dsp else -1 for dsp, lut in used]
        return self._spare[parts]

    def _judged(self, needs: Needs) -> NDArray[np.intp]:
        """Each range's row in the tables of results."""
        steps = [np.searchsorted(self._sizes[:-1], x) for x in needs.sizes.values()]
        dimensions = (*[len(self._sizes)] * len(steps), _MOST_ROMS + 1)
        codes = np.ravel_multi_index((*steps, np.minimum(needs.roms, _MOST_ROMS)), dimensions)
        distinct, which = np.unique(codes, return_inverse=True)
        if new := [code for code in distinct.tolist() if code not in self._rows]:
            *own, roms = np.unravel_index(new, dimensions)
            self._judge(dict(zip(needs.sizes, own, strict=True)), roms)
            self._rows |= {code: row for row, code in enumerate(new, len(self._rows))}
        rows = np.array([self._rows[code] for code in distinct.tolist()])
        return rows[which.reshape(np.shape(codes))]

    def _blocks(self, shape: EngineShape, memory: str) -> Counts:
        """`memory_options` by the figure, the kind of block and the rounded size."""
        if (shape, memory) not in self._options:
            partials = [PARTIAL_ROWS * shape.banks("partials") * shape.lanes]
            sizes = partials if memory == "partials" else self._sizes
            options = memory_options(shape, memory, sizes, self._parts.whole)
            self._options[shape, memory] = np.stack(list(options.values()), axis=1)
        return self._options[shape, memory]

    def _judge(self, steps: Mapping[str, NDArray[np.intp]], roms: Counts) -> None:
        room, luts, shares = self._room, list[RangeTable](), list[RangeTable]()
        for shape, fixed in self._examples:
            blocks = self._blocks(shape, "partials")  # its second axis takes every way in turn
            for memory, step in steps.items():
                both = blocks[:, :, None] + self._blocks(shape, memory)[:, None, :, step]
                blocks = both.reshape(3, -1, len(roms))
            bram = blocks[0] + roms + fixed[..., None]
            share = np.maximum(bram / room.bram18, blocks[1] / max(room.uram, 1e-9))
            luts += list(np.where(share <= 1, blocks[2], np.inf).min(axis=1))
            shares += list(share.min(axis=1))
        self._luts = np.concatenate([self._luts, np.transpose(luts)], dtype=np.float32)
        self._shares = np.concatenate([self._shares, shares[self._forms[0]]])
