"""The on-chip memories: how each is banked, and the blocks that it takes.

The functions that count blocks also take arrays of sizes, so that the planner's search can judge
every range of layers at once.
"""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bapipe_hls._fpga.encoding import ENTRY_WIDTHS
from bapipe_hls._fpga.isa import ActionRow, BurstRow, FormRow, PhaseRow, Unit, rom_widths
from bapipe_hls._fpga.shape import EngineFeatures, EngineShape
from bapipe_hls._fpga.units import parts
from bapipe_hls._fpga.units.function_lanes import ROW_WIDTHS, curve_table
from bapipe_hls._fpga.units.parts import scaled_to
from bapipe_hls._resources import Resources

Counts = NDArray[np.int64]
MemoryKinds = Mapping[str, str]  # "bram" or "uram", for each memory

_BRAM18_SHAPES = ((16384, 1), (8192, 2), (4096, 4), (2048, 9), (1024, 18), (512, 36))
_URAM_DEPTH, _URAM_WIDTH = 4096, 72
_LONGEST_CHAIN = 4  # of URAMs: a longer one would be the critical path
MOST_PIECES, _FEW_PIECES = 16, 8
_LEAST_DEPTH = 16  # Vitis would make registers of less, and a dependence pragma cannot help those
_LUT_ROM_DEPTH = 64  # a table up to this long takes LUTs, and no block
_SERVICE_ACTIONS = 8  # the rows of the action table that are no pass, such as load and update
_FORM_WIDTHS = rom_widths(FormRow)
_PHASE_WIDTHS, _BURST_WIDTHS, _ACTION_WIDTHS = map(rom_widths, (PhaseRow, BurstRow, ActionRow))
BANDS = ("fetched", "spilled")
_Size = TypeVar("_Size", int, Counts)


class TableLengths(NamedTuple, Generic[_Size]):
    """The lengths of a kernel's tables."""

    entries: _Size  # of all instructions, before they are packed
    phases: _Size
    fetches: _Size
    spills: _Size
    passes: int  # rows of the action table that are passes over a micro-batch
    # Of a compiled stage: the rows of the packed table, of its forms and of its dictionary.
    packed: tuple[int, int, int] | None = None


class Geometry(NamedTuple):
    banks: int
    word_values: int
    word_bits: int
    copies: int = 1  # the halves of a ping-pong memory lie one after the other


def geometry(shape: EngineShape, memory: str, features: EngineFeatures) -> Geometry:
    """A band memory's words are half as wide as the others, since it may hold bf16 values."""
    if memory in BANDS:
        banks = 2 * shape.banks("tensors") if features.uses_dram else 2
        return Geometry(banks, shape.lanes // 2, 16 * shape.lanes, copies=2)
    return Geometry(shape.banks(memory), shape.lanes, shape.word_bits(memory))


def capacity_bytes(blocks: Resources) -> int:
    return (blocks.bram18 * 18 * 1024 + blocks.uram * _URAM_DEPTH * _URAM_WIDTH) // 8


def _ceil_div(values: ArrayLike, divisor: int) -> Counts:
    return -(-np.asarray(values, np.int64) // divisor)


def _power_of_two(values: ArrayLike) -> Counts:
    exponents = np.ceil(np.log2(np.maximum(values, 1))).astype(np.int64)
    return np.where(np.asarray(values) > 0, 1 << exponents, 0)


def bram18_blocks(depth: ArrayLike, width: ArrayLike) -> Counts:
    options = [_ceil_div(depth, rows) * _ceil_div(width, bits) for rows, bits in _BRAM18_SHAPES]
    return np.asarray(np.minimum.reduce(options))


def uram_blocks(depth: ArrayLike, width: int) -> Counts:
    return _ceil_div(depth, _URAM_DEPTH) * _ceil_div(width, _URAM_WIDTH)


def _equal_pieces(urams: int) -> tuple[int, int]:
    """The pieces that hold a bank that many URAMs deep, and the depth of each, with least waste.

    Past the most pieces, it is a depth that no chip has.
    """
    options = [(-(-urams // chain), chain) for chain in range(1, _LONGEST_CHAIN + 1)]
    most = max(_FEW_PIECES, options[-1][0])
    pieces, chain = min((x for x in options if x[0] <= most), key=lambda x: (x[0] * x[1], x[0]))
    return (max(pieces, 1), chain * (urams > 0)) if pieces <= MOST_PIECES else (1, 1 << 20)


_PIECES = np.array([_equal_pieces(n) for n in range(MOST_PIECES * _LONGEST_CHAIN + 2)]).T


def _luts_between(pieces: int) -> int:
    """For each byte that a loop reads. Each piece has a register, and so has a byte to write."""
    choice = scaled_to(parts.PIECES_BYTE, pieces, 1)
    return parts.charged_luts(parts.total([choice, (pieces / 4, parts.REGISTER)])) * (pieces > 1)


_PIECES_LUTS = np.array([_luts_between(n) for n in range(MOST_PIECES + 1)])


def bank_pieces(form: Geometry, values: ArrayLike, kind: str) -> tuple[Counts, Counts]:
    """How many pieces each bank is in, and their depth in words.

    Block RAM is one piece of a power of two, since Vitis rounds other depths up unpredictably.
    """
    words = _ceil_div(values, form.word_values * form.banks)
    words = np.where(words > 0, np.maximum(words, _LEAST_DEPTH), 0)
    if kind != "uram":
        return np.ones((), np.int64), _power_of_two(words)
    step = _URAM_DEPTH // form.copies
    pieces, chain = _PIECES.take(_ceil_div(words, step), axis=1, mode="clip")
    return pieces, chain * step


def _readers(memory: str, features: EngineFeatures) -> int:
    """How many loops read it. Each has its own multiplexers."""
    units = 2 + (Unit.LOOKUP in features.units)
    others = {"weights": 1, "fetched": units if features.uses_dram else 1, "spilled": 3}
    return others.get(memory, units)


def _rom_depth(rows: ArrayLike) -> Counts:
    return np.where(np.asarray(rows) > _LUT_ROM_DEPTH, _power_of_two(rows), 0)


def _rom_blocks(rows: ArrayLike, widths: tuple[int, ...]) -> Counts:
    deep = _rom_depth(rows)
    return np.asarray(sum(widths.count(x) * bram18_blocks(deep, x) for x in set(widths)))


def _likely_packing(entries: ArrayLike) -> tuple[Counts, Counts, Counts]:
    """For the search. Addresses are about a fifth of the entries, and the rest repeat ever more."""
    entries = np.maximum(entries, 0)
    root = np.sqrt(entries).astype(np.int64)
    return np.minimum(entries, entries // 5 + 40 * root), 2 * root, 8 * root


def table_blocks(tables: TableLengths[_Size]) -> Counts:
    """The table of instructions is as wide as the number of a form or of an entry."""
    rows, forms, distinct = tables.packed or _likely_packing(tables.entries)
    bits = np.log2(_power_of_two(np.maximum(np.maximum(forms, distinct), 2))).astype(np.int64)
    return np.asarray(
        bram18_blocks(_rom_depth(rows), bits)
        + _rom_blocks(forms, _FORM_WIDTHS)
        + _rom_blocks(distinct, ENTRY_WIDTHS)
        + _rom_blocks(tables.phases, _PHASE_WIDTHS)
        + _rom_blocks(tables.fetches, _BURST_WIDTHS)
        + _rom_blocks(tables.spills, _BURST_WIDTHS)
        + _rom_blocks(tables.passes + _SERVICE_ACTIONS, _ACTION_WIDTHS)
    )


def fixed_blocks(shape: EngineShape, features: EngineFeatures) -> int:
    """The BRAMs of the DRAM ports' buffers and of the curves' tables."""
    port_buffers = (1 + shape.fetch_ports(features)) * bram18_blocks(512, 32 * shape.beat_lanes)
    curves = shape.function_lanes * _rom_blocks(curve_table(features.functions).length, ROW_WIDTHS)
    return int(port_buffers + curves)


def memory_options(
    shape: EngineShape, memory: str, values: ArrayLike, features: EngineFeatures
) -> dict[str, Counts]:
    """For each kind of block that the memory may lie in, three figures: its BRAMs, its URAMs, and
    the LUTs of the multiplexers and registers between a bank's pieces."""
    form = geometry(shape, memory, features)

    def blocks(kind: str, count: Callable[[Counts, int], Counts]) -> tuple[Counts, Counts]:
        pieces, depth = bank_pieces(form, values, kind)
        return form.banks * pieces * count(form.copies * depth, form.word_bits), pieces

    bram, _ = blocks("bram", bram18_blocks)
    options = {"bram": np.array([bram, 0 * bram, 0 * bram])}
    # Partial results come back within the reuse distance, which leaves no time for URAM.
    if memory != "partials" and (memory not in BANDS or features.uses_dram):
        uram, pieces = blocks("uram", uram_blocks)
        read_bytes = form.banks * form.word_bits // 8 * _readers(memory, features)
        options["uram"] = np.array([0 * uram, uram, read_bytes * _PIECES_LUTS[pieces]])
    return options
