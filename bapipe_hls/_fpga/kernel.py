"""A stage's program placed on a chip: where its memories go, and what it takes of the budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.units.engine import logic_of
from bapipe_hls._fpga.units.memories import (
    BANDS,
    MemoryKinds,
    bank_pieces,
    fixed_blocks,
    geometry,
    memory_options,
    table_blocks,
)
from bapipe_hls._resources import Resources


class Memory(NamedTuple):
    name: str
    kind: str  # "bram" or "uram"
    pieces: int  # in each bank
    depth: int  # of a piece
    banks: int
    used_bytes: int

    @property
    def is_band(self) -> bool:
        return self.name in BANDS

    @property
    def latency(self) -> int:
        """Of a read. Block RAM gets its output register, and URAM one more for its chain."""
        return 3 if self.kind == "uram" else 2


@dataclass(frozen=True, eq=False)
class Kernel:
    program: Program
    memory_kinds: MemoryKinds
    resources: Resources
    beside: Resources  # the part of them that its region's links take

    @property
    def memories(self) -> list[Memory]:
        memories = []
        for name, values in self.program.sizes.items():
            form = geometry(self.program.shape, name, self.program.features)
            kind = self.memory_kinds[name]
            used = form.copies * values // form.word_values * form.word_bits // 8
            pieces, depth = map(int, bank_pieces(form, values, kind))
            memories.append(Memory(name, kind, pieces, depth, form.banks, used))
        return memories


def place(
    program: Program, budget: Resources, beside: Resources, sizes: Mapping[str, int] | None = None
) -> Kernel:
    """Puts each memory in BRAM or URAM so as to strain the budget least. It may still not fit.

    With `sizes`, the resources are what they would be if the memories had to hold that much.
    """
    dsp, lut = logic_of(program.shape, program.features)
    shape, features = program.shape, program.features
    fixed = int(table_blocks(program.tables)) + fixed_blocks(shape, features) + beside.bram18
    options = {
        x: memory_options(shape, x, n, features) for x, n in (sizes or program.sizes).items()
    }
    kernels = []
    for choice in product(*options.values()):
        kinds = dict(zip(options, choice, strict=True))
        bram, uram, luts = np.sum([options[x][kind] for x, kind in kinds.items()], 0).tolist()
        used = Resources(dsp + beside.dsp, lut + beside.lut + luts, fixed + bram, uram)
        kernels.append(Kernel(program, kinds, used, beside))
    return min(kernels, key=lambda k: sorted(k.resources.shares(budget).values(), reverse=True))
