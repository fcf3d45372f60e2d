"""The engine's instruction set: its enums, fields and tables.

This file is the only definition. `encoding.py` turns instructions into entries, `isa_header.py`
writes both out as C++, and `disassembler.py` prints encoded instructions.

To add a field, add one annotated line to `Instruction`. The encoder, the decoder, the disassembler
and the header all follow. Then set the field in a unit's lowering, and read it in that unit's C++.
"""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Annotated, NamedTuple, Self, get_args

from bapipe_hls._ir.views import Buffer

LEVELS = 4  # loops in each nest
# The engine marks an address with these bits when it lies in a band, and when that band is bf16.
BAND_BIT, BF16_BIT = 1 << 30, 1 << 29


class Code(IntEnum):
    """An enum that C++ shares. A member is written as its sentence, and numbered from zero."""

    sentence: str

    def __new__(cls, sentence: str, number: int | None = None) -> Self:
        number = len(cls.__members__) if number is None else number
        member = int.__new__(cls, number)
        member._value_, member.sentence = number, sentence
        return member

    def __str__(self) -> str:
        return self.name.lower()


# ---- Enums


class Unit(Code):
    """The unit that runs an instruction."""

    VECTOR = "The float32 vector unit: maps, reductions and moves."
    ARRAY = "The MAC array: matrix products and convolutions."
    LOOKUP = "The lookup unit: embeddings and their gradients."


class Function(Code):
    """What the vector unit computes. From the division on, each exists once and is `narrow`."""

    MULTIPLY_ADD = "a * b + c"
    MAXIMUM = "max(a, b)"
    MINIMUM = "min(a, b)"
    IF_GREATER = "c if a > b, or else 0"
    IF_EQUAL = "c if a == b, or else 0"
    IF_BETWEEN = "c if a > b > 0, or else 0"
    DIVIDE = "a / b"
    LOG = "log(a)"
    SQRT = "sqrt(a)"
    TRUNCATE = "a, rounded toward zero"


class Unary(Code):
    """What the function lanes make of operand A, before it is multiplied."""

    IDENTITY = "a"
    EXP = "exp(a)"
    LOGISTIC = "1 / (1 + exp(-a))"
    TANH = "tanh(a)"
    ERF = "erf(a)"
    GELU = "The standard normal distribution function, which times a is GELU."
    GELU_SLOPE = "The derivative of GELU."
    RECIPROCAL = "1 / a"
    ROOT = "sqrt(a)"
    INVERSE_ROOT = "1 / sqrt(a)"
    DROPOUT = "a, or 0 if the point is dropped. Track A counts elements, and DEPTH samples."


class ArrayMode(Code):
    """How the array's operands lie in memory. A streams through the array, and B is held in it."""

    STRAIGHT = "A has its lanes along the sum, and B along the output."
    TRANSPOSE_B = "Both have their lanes along the sum, so B is loaded by columns."
    TRANSPOSE_A = "Neither has its lanes along the sum, so A goes through the transposer."
    PACK_WEIGHTS = "No product: B is quantised, and stored in the weight memory."


class Space(Code):
    """The on-chip memory that an operand lies in."""

    TENSORS = "Activations and their gradients, within one action."
    STASH = "The part of the tensor memory that belongs to the action's micro-batch."
    STATE = "Parameters in float32, their gradients, and the optimizer's state."
    WEIGHTS = "The array's packed copy of the weights."
    BAND = "Reads see what the reader has fetched, and writes are left for the writer to spill."
    BF16_BAND = "A band that holds bf16 values."


class Track(Code):
    """The counters that loops move: the operands' addresses, and positions that have a limit."""

    A = "The address of operand A."
    B = "The address of operand B."
    C = "The address of operand C. The array's is a bias, which needs only its origin."
    OUT = "The address of the output."
    LANE = "The position along the output's lanes."
    DEPTH = "The position along the lanes of the array's operand A, or a lookup table's rows."
    EDGE0 = "A position that is outside its limit in a window's padding."
    EDGE1 = "The same for the window's second axis."


OPERANDS = (Track.A, Track.B, Track.C)
ADDRESSES = (*OPERANDS, Track.OUT)


class Nest(Code):
    """An instruction's three nests of loops, outermost first."""

    OUTER = "Loops over independent blocks of results."
    SUMS = "Loops that are reduced into one block of results."
    ROWS = "Loops within a block."


class Round(Code):
    """The loops around a phase, which run outside its instructions."""

    SCAN_STEP = "The steps of a recurrent layer."
    OUTER_BAND = "The outer loop over bands."
    INNER_BAND = "The inner loop over bands."


class ReadBit(Code):
    """How the vector unit reads an operand. With none of these bits, it is an immediate."""

    EACH_POINT = "It is read at every point of the loops.", 1
    EACH_BLOCK = "It is read once for each block.", 2
    ONE_VALUE = "One value is read, and copied to every lane.", 4


class FlagUse(Code):
    """What an instruction does with the stage's sticky flag for infinity and NaN."""

    RAISES_FLAG = "It raises the flag if it meets such a value."
    LOWERS_FLAG = "It lowers the flag."
    READS_FLAG = "The flag, as 0 or 1, takes the place of immediate A."
    LEAVES_FLAG = "It leaves the flag as it is."


class Place(Code):
    """Where a burst comes from, or goes to."""

    HOST = "The action's message from or to the host."
    DRAM = "The stage's own buffer in DRAM."
    DRAM_STASH = "The part of that buffer that belongs to the action's micro-batch."
    INBOX = "The part of that buffer where a receiver has put the micro-batch's message."
    NEXT_STAGE = "The stream link to the next stage."
    PREVIOUS_STAGE = "The stream link to the previous stage."
    TABLE_ROW = "DRAM, but its inner band's turn is the low 23 bits that ended the burst before."


class Awaits(Code):
    """The receiver whose token an action waits for before it starts."""

    NOTHING = "The action takes no message from a stream link."
    ACTIVATIONS = "The receiver of the previous stage's activations."
    GRADIENTS = "The receiver of the next stage's gradients."


# ---- Instructions


class Read(NamedTuple):
    """How the vector unit reads an operand from memory."""

    each_point: bool  # or else once for a whole block
    one_value: bool  # copied to every lane
    from_band: bool  # a band has a read port of its own


class Loop(NamedTuple):
    trips: int
    strides: tuple[int, ...]  # by track


Loops = Sequence[Loop]  # innermost first


def points(loops: Loops) -> int:
    return math.prod(loop.trips for loop in loops)


@dataclass(frozen=True, slots=True, kw_only=True)
class Instruction:
    """Three nests of loops, and what one unit does at each of their points.

    Every loop adds a stride to each track. Addresses count values, not words. The table lists only
    the fields that are not zero, and each entry takes a cycle to fetch.
    """

    # Each annotated field is one register of the engine. Its default must be zero or None.
    unit: Annotated[Unit, "The unit that runs the instruction."]
    function: Annotated[Function | None, "Vector: what it computes."] = None
    unary: Annotated[Unary, "Vector: what it applies to operand A first."] = Unary.IDENTITY
    twin: Annotated[bool, "Vector: operand B is what is read for operand A."] = False
    across: Annotated[bool, "Vector: it is narrow, but reduces whole words."] = False
    narrow: Annotated[bool, "Vector: it handles one value at a point, not whole words."] = False
    by_max: Annotated[bool, "Vector: it reduces by maximum, not by sum."] = False
    salt: Annotated[int, "Vector: makes each dropout layer draw a mask of its own."] = 0
    threshold: Annotated[int, "Vector: the least random number that dropout keeps."] = 0
    resumes: Annotated[int, "Vector: a bit for each Round over which the reduction goes on."] = 0
    rectifies: Annotated[bool, "Negative results become zero, as in a ReLU."] = False
    ceiling: Annotated[int, "Vector: no result exceeds the float32 with these bits, if any."] = 0
    array_mode: Annotated[ArrayMode | None, "Array: how its operands lie in memory."] = None
    tile_lines: Annotated[int, "Array: the rows or columns of B that fill a tile."] = 0
    group_rows: Annotated[int, "Array: the rows of A that meet a tile in one pass."] = 0
    pitch: Annotated[int, "Array and lookup: from one line of a tile or table to the next."] = 0
    padding_row_plus_one: Annotated[int, "Lookup: the row that gets no gradient, if any."] = 0
    in_place: Annotated[bool, "Results are added to what the output holds."] = False
    idle_cycles: Annotated[int, "The wait after each block, which keeps the reuse distance."] = 0
    stores_bf16: Annotated[bool, "Results are rounded to bf16."] = False
    echo_offset: Annotated[int, "Results also go to a band, this far from their address."] = 0
    flag_use: Annotated[FlagUse, "What it does with the flag."] = FlagUse.RAISES_FLAG

    # These fill the registers of `INDEXED`, below.
    operands: Sequence[Read | float] = ()  # the vector unit's A, B and C
    spaces: Mapping[Track, Space] = field(default_factory=dict)
    origins: Mapping[Track, int] = field(default_factory=dict)
    limits: Mapping[Track, int] = field(default_factory=dict)
    outer: Loops = ()
    sums: Loops = ()
    rows: Loops = ()
    advances: Mapping[tuple[int, Track], int] = field(default_factory=dict)  # by Round and track

    # Only the compiler sees the rest. `link` turns the buffers into spaces and addresses.
    buffers: Mapping[Track, Buffer] = field(default_factory=dict)
    packed: Track | None = None  # this operand is its buffer's packed copy
    echo: Buffer | None = None  # a band that gets the results too
    folds: int = 1  # the cycles that the vector unit's arithmetic takes at each point
    turns: int = 1  # and that its function lanes take
    pairings: int = 0  # the blocks that end a reduction across the lanes

    @property
    def nests(self) -> tuple[Loops, Loops, Loops]:
        """In the order of `Nest`."""
        return self.outer, self.sums, self.rows


# From a buffer, and whether its packed copy is meant, to its space and its address there.
Locate = Callable[[Buffer, bool], tuple[Space, int]]


def link(instruction: Instruction, locate: Locate) -> Instruction:
    """The instruction with addresses in place of its buffers, ready for `encode`."""
    spaces, origins, starts = {}, dict(instruction.origins), {}
    for track, buffer in instruction.buffers.items():
        spaces[track], starts[track] = locate(buffer, track is instruction.packed)
        origins[track] = starts[track] + origins.get(track, 0)
    echo_offset = 0
    if instruction.echo:
        space, start = locate(instruction.echo, False)
        echo_offset = BAND_BIT + BF16_BIT * (space is Space.BF16_BAND)
        echo_offset += start - starts[Track.OUT]
    return replace(
        instruction,
        spaces=spaces,
        origins=origins,
        echo_offset=echo_offset,
        buffers={},
        packed=None,
        echo=None,
    )


# ---- The tables above the instructions. A member's annotation has its sentence, and the width in
# bits that the resource estimate allows for its ROM.


class ActionRow(NamedTuple):
    """One thing that the host can ask of a stage, such as a micro-batch's forward pass."""

    first_phase: Annotated[int, "Its first row in the phase table.", 32]
    end_phase: Annotated[int, "The row after its last.", 32]
    beats_in: Annotated[int, "The length of its message from the host.", 32]
    beats_out: Annotated[int, "The length of its message to the host.", 32]
    awaits: Annotated[Awaits, "The receiver that it waits for.", 32]
    stash: Annotated[int, "The address of its micro-batch's stash on chip.", 32]
    dram_stash: Annotated[int, "The first beat of its micro-batch's stash in DRAM.", 32]
    inbox: Annotated[int, "The first beat of its micro-batch's inbox in DRAM.", 32]
    first_sample: Annotated[int, "Where its micro-batch starts within the batch.", 32]


class PhaseRow(NamedTuple):
    """A dataflow loop over bands, which are the parts of large tensors that fit on chip.

    For each band the reader fetches, the engine runs the phase's instructions and the writer
    spills, and the three work on successive bands at once. A phase ends before the next begins, so
    only a later phase may fetch what it has spilled.
    """

    first_entry: Annotated[int, "Its first entry in the instruction table.", 18]
    end_entry: Annotated[int, "The entry after its last.", 18]
    first_fetch: Annotated[int, "Its first burst in the reader's table.", 18]
    end_fetch: Annotated[int, "The burst after its last.", 18]
    first_spill: Annotated[int, "Its first burst in the writer's table.", 18]
    end_spill: Annotated[int, "The burst after its last.", 18]
    bands: Annotated[int, "How many bands it has in all.", 18]
    inner_bands: Annotated[int, "How many of them make one turn of the outer loop.", 18]
    scan_steps: Annotated[int, "In the last phase of a scan: how many steps the scan has.", 18]
    scan_phases: Annotated[int, "In the last phase of a scan: how many phases make a step.", 18]


class BurstRow(NamedTuple):
    """A run of beats that the reader or the writer moves for each band."""

    place: Annotated[Place, "Where it comes from, or goes to.", 3]
    first: Annotated[int, "Its first beat, counted from the start of its place.", 32]
    beats: Annotated[int, "Its length.", 18]
    word: Annotated[int, "Where it starts in the band memory.", 18]
    advance: Annotated[tuple[int, int, int], "What each turn of each Round adds to `first`.", 32]
    # Only the checked emulation reads the last two, so they take no ROM.
    low: Annotated[int, "The first beat of its tensor.", 0]
    high: Annotated[int, "The beat after its tensor. Padding reaches outside, to no effect.", 0]


class FormRow(NamedTuple):
    """The entries that some instructions share: all but their addresses."""

    first: Annotated[int, "Where those entries start in the instruction table.", 18]
    addresses: Annotated[int, "How many entries of its own each instruction has.", 8]
    length: Annotated[int, "How many it has in all.", 8]


Row = ActionRow | PhaseRow | BurstRow | FormRow


class _Member(NamedTuple):
    name: str
    sentence: str
    bits: int
    length: int  # of an array, or else 1


def row_members(row: type[Row]) -> Iterator[_Member]:
    for name, annotation in row.__annotations__.items():
        kind, sentence, bits = get_args(annotation)
        yield _Member(name, sentence, bits, len(get_args(kind)) or 1)


def rom_widths(row: type[Row]) -> tuple[int, ...]:
    """Vitis makes a ROM of each member of a table's struct. These are their widths in bits."""
    return tuple(x.bits for x in row_members(row) if x.bits for _ in range(x.length))


def bits_of(value: float) -> int:
    return int(struct.unpack("<i", struct.pack("<f", value))[0])


def float_of(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<i", bits))[0])
