"""Counts on-chip memory in whole blocks.

The functions also take arrays of sizes, so that the search can judge every range of layers at once.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bapipe_hls._fpga.isa import ENTRY_WIDTHS, ActionRow, BurstRow, PhaseRow, rom_widths
from bapipe_hls._fpga.shape import EngineShape, Extras
from bapipe_hls._resources import Resources

Counts = NDArray[np.int64]
Placement = Mapping[str, str]  # each memory's kind: "bram" or "uram"

_BRAM18_SHAPES = ((16384, 1), (8192, 2), (4096, 4), (2048, 9), (1024, 18), (512, 36))
_URAM_DEPTH, _URAM_WIDTH = 4096, 72
_LEAST_DEPTH = 16  # Vitis would make registers of less, and a dependence pragma cannot help those
_LUT_ROM_DEPTH = 64
_SERVICE_ACTIONS = 8
_PHASE_WIDTHS, _BURST_WIDTHS, _ACTION_WIDTHS = map(rom_widths, (PhaseRow, BurstRow, ActionRow))
BANDS = ("fetched", "spilled")
_Size = TypeVar("_Size", int, Counts)


class Tables(NamedTuple, Generic[_Size]):
    """The lengths of a kernel's tables."""

    entries: _Size
    phases: _Size
    bursts: _Size  # of the reader's or the writer's, whichever is longer
    passes: int  # rows of the action table, but for its services


class Geometry(NamedTuple):
    banks: int
    word_values: int
    word_bits: int
    copies: int = 1  # the halves of a ping-pong memory lie one after the other


def geometry(shape: EngineShape, memory: str, extras: Extras) -> Geometry:
    """A band's values are counted in floats, and half a word of them is its word."""
    if memory in BANDS:
        banks = 2 * shape.banks("tensors") if extras.uses_dram else 2
        return Geometry(banks, shape.lanes // 2, 16 * shape.lanes, copies=2)
    return Geometry(shape.banks(memory), shape.lanes, shape.word_bits(memory))


class Blocks(NamedTuple):
    bram18: Counts
    uram: Counts


def capacity_bytes(blocks: Resources) -> int:
    return (blocks.bram18 * 18 * 1024 + blocks.uram * _URAM_DEPTH * _URAM_WIDTH) // 8


def _ceil_div(values: ArrayLike, divisor: int) -> Counts:
    return -(-np.asarray(values, np.int64) // divisor)


def _power_of_two(values: ArrayLike) -> Counts:
    exponents = np.ceil(np.log2(np.maximum(values, 1))).astype(np.int64)
    return np.where(np.asarray(values) > 0, 1 << exponents, 0)


def bram18_blocks(depth: ArrayLike, width: int) -> Counts:
    options = [_ceil_div(depth, rows) * _ceil_div(width, bits) for rows, bits in _BRAM18_SHAPES]
    return np.asarray(np.minimum.reduce(options))


def uram_blocks(depth: ArrayLike, width: int) -> Counts:
    return _ceil_div(depth, _URAM_DEPTH) * _ceil_div(width, _URAM_WIDTH)


def bank_depth(form: Geometry, values: ArrayLike, kind: str) -> Counts:
    """Block RAM gets a power of two, since Vitis rounds other depths up unpredictably."""
    words = _ceil_div(values, form.word_values * form.banks)
    words = np.where(words > 0, np.maximum(words, _LEAST_DEPTH), 0)
    step = _URAM_DEPTH // form.copies
    return _ceil_div(words, step) * step if kind == "uram" else _power_of_two(words)


def _rom_blocks(depth: ArrayLike, widths: tuple[int, ...]) -> Counts:
    deep = np.where(np.asarray(depth) > _LUT_ROM_DEPTH, _power_of_two(depth), 0)
    return np.asarray(sum(widths.count(x) * bram18_blocks(deep, x) for x in set(widths)))


def table_blocks(tables: Tables[_Size]) -> Counts:
    return np.asarray(
        _rom_blocks(tables.entries, ENTRY_WIDTHS)
        + _rom_blocks(tables.phases, _PHASE_WIDTHS)
        + _rom_blocks(tables.bursts, _BURST_WIDTHS) * 2
        + _rom_blocks(tables.passes + _SERVICE_ACTIONS, _ACTION_WIDTHS)
    )


def placements(
    shape: EngineShape, sizes: Mapping[str, ArrayLike], roms: Counts, extras: Extras
) -> Iterator[tuple[Placement, Blocks]]:
    """Every way to put the memories in BRAM or URAM, with the blocks that the kernel then takes."""
    port_buffers = 2 * bram18_blocks(512, 32 * shape.beat_lanes)
    costs = {}
    for memory, values in sizes.items():
        form = geometry(shape, memory, extras)
        # Partial results come back within the reuse distance, which leaves no time for URAM.
        bram_only = memory == "partials" or (memory in BANDS and not extras.uses_dram)
        costs[memory] = {
            kind: form.banks * count(form.copies * bank_depth(form, values, kind), form.word_bits)
            for kind, count in (("bram", bram18_blocks), ("uram", uram_blocks))[: 2 - bram_only]
        }
    for kinds in product(*costs.values()):
        placement = dict(zip(sizes, kinds, strict=True))
        totals = {"bram": roms + port_buffers, "uram": np.zeros((), np.int64)}
        for memory, kind in placement.items():
            totals[kind] = totals[kind] + costs[memory][kind]
        yield placement, Blocks(np.asarray(totals["bram"]), np.asarray(totals["uram"]))
