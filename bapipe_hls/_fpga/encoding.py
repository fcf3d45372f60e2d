"""An instruction as a list of entries, each of which sets one of the engine's registers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import product
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from bapipe_hls._fpga.isa import (
    ADDRESSES,
    LEVELS,
    OPERANDS,
    ArrayMode,
    Function,
    Instruction,
    Loop,
    Nest,
    Read,
    ReadBit,
    Round,
    Space,
    Track,
    Unit,
    bits_of,
    float_of,
)


class Entry(NamedTuple):
    """A row of the instruction table, which sets one register."""

    field: int
    value: int


ENTRY_WIDTHS = (8, 32)  # in bits


class _Field(NamedTuple):
    name: str
    sentence: str
    kind: Any = int  # the type of its value
    indices: Mapping[str, Sequence[int]] = {}  # an indexed field has a register for each of these


def _scalar_fields() -> Iterator[_Field]:
    for declared in fields(Instruction):
        if get_origin(declared.type) is Annotated:
            kind, sentence = get_args(declared.type)
            yield _Field(declared.name, sentence, (get_args(kind) or [kind])[0])


_TRACKS, _NESTS, _ROUNDS = tuple(Track), tuple(Nest), tuple(Round)
_BY_TRACK, _BY_LOOP = {"track": _TRACKS}, {"nest": _NESTS, "level": range(LEVELS)}
SCALARS = tuple(_scalar_fields())
INDEXED = (
    _Field("reads", "Vector: the ReadBits of an operand.", ReadBit, {"operand": OPERANDS}),
    _Field("immediate", "Vector: an operand's float32 bits.", float, {"operand": OPERANDS}),
    _Field("space", "The memory that an operand lies in.", Space, {"track": ADDRESSES}),
    _Field("origin", "Where a track starts.", int, _BY_TRACK),
    _Field("limit", "A track's last valid position.", int, _BY_TRACK),
    _Field("repeats", "A loop's trip count, less one. Level 0 is the innermost.", int, _BY_LOOP),
    _Field(
        "jump", "A loop's stride, less how far its inner loops went.", int, _BY_LOOP | _BY_TRACK
    ),
    # The engine adds this one to the origins as it fetches, so it has no register and comes last.
    _Field("advance", "What each turn adds to an origin.", int, {"round": _ROUNDS} | _BY_TRACK),
)
# A field's number in the table is its position in this list.
NUMBERED = [(x, index) for x in (*SCALARS, *INDEXED) for index in product(*x.indices.values())]
_NUMBERS: dict[tuple[str | int, ...], int] = {
    (x.name, *index): number for number, (x, index) in enumerate(NUMBERED)
}
LENGTH_FIELD = len(NUMBERED)  # of the entry that heads an instruction, and counts the rest

_scalar_values = attrgetter(*(x.name for x in SCALARS))
SCALAR_DEFAULTS = [Instruction.__dataclass_fields__[x.name].default for x in SCALARS]


def _settings(instruction: Instruction) -> Iterator[tuple[int, int]]:
    """The number and value of each field that the table has to list."""
    for number, value in enumerate(_scalar_values(instruction)):
        if value:  # a register that is not listed is zero
            yield number, value
    yield from _track_settings(instruction)
    yield from _loop_settings(instruction)


def _track_settings(instruction: Instruction) -> Iterator[tuple[int, int]]:
    for track, operand in zip(OPERANDS, instruction.operands, strict=False):
        if isinstance(operand, Read):
            when = ReadBit.EACH_POINT if operand.each_point else ReadBit.EACH_BLOCK
            yield _NUMBERS["reads", track], when | ReadBit.ONE_VALUE * operand.one_value
        elif operand:
            yield _NUMBERS["immediate", track], bits_of(operand)
    for track in _TRACKS:
        # An address is listed even if it is zero, so that cycles do not depend on addresses.
        if track in instruction.spaces:
            yield _NUMBERS["space", track], instruction.spaces[track]
        if (origin := instruction.origins.get(track, 0)) or track in instruction.spaces:
            yield _NUMBERS["origin", track], origin
        if limit := instruction.limits.get(track):
            yield _NUMBERS["limit", track], limit


def _loop_settings(instruction: Instruction) -> Iterator[tuple[int, int]]:
    for (round_, track), step in instruction.advances.items():
        yield _NUMBERS["advance", round_, track], step
    for nest, loops in enumerate(instruction.nests):
        gone = [0] * len(_TRACKS)
        for level, loop in enumerate(loops):
            yield _NUMBERS["repeats", nest, level], loop.trips - 1
            for axis, stride in enumerate(loop.strides):
                if stride != gone[axis]:
                    yield _NUMBERS["jump", nest, level, axis], stride - gone[axis]
                gone[axis] += stride * (loop.trips - 1)


def encode(instruction: Instruction) -> list[Entry]:
    """A linked instruction's entries: its length, and then its fields."""
    assert not instruction.buffers, "link the instruction first"
    entries = [Entry(number, int(value)) for number, value in _settings(instruction)]
    return [Entry(LENGTH_FIELD, len(entries)), *entries]


def entry_count(instruction: Instruction) -> int:
    """How many fields the table lists for it. Linking does not change that."""
    # Linking gives each buffer a space, and an origin if it has none yet.
    addresses = sum(1 if instruction.origins.get(track) else 2 for track in instruction.buffers)
    return len(list(_settings(instruction))) + addresses + (instruction.echo is not None)


def decode(table: Sequence[Entry]) -> list[Instruction]:
    """The instructions in a run of the table. This is the inverse of `encode`."""
    instructions, start = [], 0
    while start < len(table):
        head, length = table[start]
        if head != LENGTH_FIELD or not 0 <= length < len(table) - start:
            raise ValueError(f"No whole instruction starts at entry {start}.")
        instructions.append(_decode_fields(table[start + 1 : start + 1 + length]))
        start += 1 + length
    return instructions


def _decode_fields(entries: Iterable[Entry]) -> Instruction:
    scalars: dict[str, Any] = {}
    indexed: dict[str, dict[Any, Any]] = {x.name: {} for x in INDEXED}
    for number, value in entries:
        known, index = NUMBERED[number]
        if index:
            indexed[known.name][index if len(index) > 1 else index[0]] = value
        else:
            scalars[known.name] = known.kind(value)
    spaces = {track: list(Space)[number] for track, number in indexed["space"].items()}

    unit = scalars.setdefault("unit", Unit.VECTOR)
    if unit is Unit.VECTOR:
        scalars.setdefault("function", Function.MULTIPLY_ADD)
    elif unit is Unit.ARRAY:
        scalars.setdefault("array_mode", ArrayMode.STRAIGHT)

    def operand(track: Track) -> Read | float:
        if bits := indexed["reads"].get(track):
            from_band = spaces.get(track) in (Space.BAND, Space.BF16_BAND)
            return Read(bool(bits & ReadBit.EACH_POINT), bool(bits & ReadBit.ONE_VALUE), from_band)
        return float_of(indexed["immediate"].get(track, 0))

    def loops(nest: Nest) -> list[Loop]:
        found: list[Loop] = []
        for at, repeats in sorted(indexed["repeats"].items()):
            if at[0] is nest:
                gone = (sum(x.strides[track] * (x.trips - 1) for x in found) for track in Track)
                jumps = (indexed["jump"].get((*at, track), 0) for track in Track)
                found.append(Loop(repeats + 1, tuple(map(sum, zip(gone, jumps, strict=True)))))
        return found

    return Instruction(
        **scalars,
        operands=list(map(operand, OPERANDS)) if unit is Unit.VECTOR else (),
        spaces=spaces,
        origins=indexed["origin"],
        limits=indexed["limit"],
        outer=loops(Nest.OUTER),
        sums=loops(Nest.SUMS),
        rows=loops(Nest.ROWS),
        advances=indexed["advance"],
    )
