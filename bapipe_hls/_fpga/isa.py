"""The engine's instructions, as `templates/engine/instruction.hpp` defines them."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import NamedTuple

from bapipe_hls._ir.views import Buffer

LEVELS = 4


class Unit(Enum):
    VECTOR = "kVector"
    ARRAY = "kArray"
    LOOKUP = "kLookup"


class Track(IntEnum):
    A = 0
    B = 1
    C = 2
    OUT = 3
    LANE = 4
    DEPTH = 5
    EDGE0 = 6
    EDGE1 = 7


_TRACK_NAMES = [f"k{track.name.capitalize()}" for track in Track]
_ROUND_NAMES = ("kScanStep", "kOuterBand", "kInnerBand")


class Read(NamedTuple):
    """How the vector unit reads an operand from memory."""

    each_point: bool  # or once for a whole block
    one_value: bool  # copied to every lane
    from_band: bool  # which has a port of its own


class Loop(NamedTuple):
    trips: int
    strides: tuple[int, ...]  # by track


Nest = Sequence[Loop]  # innermost first


def points(nest: Nest) -> int:
    return math.prod(loop.trips for loop in nest)


@dataclass(frozen=True, slots=True)
class Instruction:
    unit: Unit
    note: str
    buffers: Mapping[Track, Buffer] = field(default_factory=dict)
    packed: Track | None = None  # this operand is the buffer's bfp16 copy
    origins: Mapping[Track, int] = field(default_factory=dict)
    limits: Mapping[Track, int] = field(default_factory=dict)  # the last valid position
    outer: Nest = ()
    sums: Nest = ()
    rows: Nest = ()
    mode: str = ""
    operands: Sequence[Read | float] = ()
    narrow: bool = False
    folds: int = 1  # the cycles that the arithmetic of a point takes
    by_max: bool = False
    in_place: bool = False
    salt: int = 0
    fill: int = 0
    group: int = 0
    pitch: int = 0
    idle: int = 0
    skipped: int = 0
    resumes: int = 0  # a bit for each round
    rectifies: bool = False
    stores_bf16: bool = False
    flag_use: str = ""
    echo: Buffer | None = None
    advances: Mapping[tuple[int, Track], int] = field(default_factory=dict)  # by round and track


Locate = Callable[[Buffer, bool], tuple[str, int]]  # (buffer, packed) to its space and address


def entries(instruction: Instruction, locate: Locate) -> Iterator[tuple[str, int | str]]:
    """The instruction's rows in the table, as C++. Their number does not depend on addresses."""
    i = instruction
    settings: dict[str, int | str] = {
        "kUnit": i.unit.value,
        "kMode": i.mode,
        "kNarrow": int(i.narrow),
        "kByMax": int(i.by_max),
        "kInPlace": int(i.in_place),
        "kSalt": i.salt,
        "kFill": i.fill,
        "kGroup": i.group,
        "kPitch": i.pitch,
        "kIdle": i.idle,
        "kSkipped": i.skipped,
        "kResumes": i.resumes,
        "kRectifies": int(i.rectifies),
        "kShortens": int(i.stores_bf16),
        "kFlagUse": i.flag_use,
    }
    yield from ((name, value) for name, value in settings.items() if value)
    for name, operand in zip(_TRACK_NAMES, i.operands, strict=False):
        if isinstance(operand, Read):
            when = "kEachPoint" if operand.each_point else "kEachBlock"
            yield f"reads({name})", when + " | kOneValue" * operand.one_value
        elif operand:
            (bits,) = struct.unpack("<i", struct.pack("<f", operand))
            yield f"immediate({name})", f"{bits} /* {operand:.7g} */"
    for track, name in zip(Track, _TRACK_NAMES, strict=True):
        origin = i.origins.get(track, 0)
        if track in i.buffers:
            space, address = locate(i.buffers[track], track is i.packed)
            yield f"space({name})", space
            yield f"origin({name})", address + origin
        elif origin:
            yield f"origin({name})", origin
        if i.limits.get(track):
            yield f"limit({name})", i.limits[track]
    if i.echo:
        (space, there), (_, here) = locate(i.echo, False), locate(i.buffers[Track.OUT], False)
        yield "kEcho", f"int(kInBand{' | kHalved' * (space == 'kHalvedBand')}) + {there - here}"
    yield from _loop_entries(i)


def _loop_entries(i: Instruction) -> Iterator[tuple[str, int]]:
    for (round_, track), step in i.advances.items():
        yield f"advance({_ROUND_NAMES[round_]}, {_TRACK_NAMES[track]})", step
    for nest_name, nest in (("kOuter", i.outer), ("kSums", i.sums), ("kRows", i.rows)):
        for level, loop in enumerate(nest):
            yield f"repeats({nest_name}, {level})", loop.trips - 1
            for name, stride in zip(_TRACK_NAMES, loop.strides, strict=True):
                if stride:
                    yield f"stride({nest_name}, {level}, {name})", stride


def entry_count(instruction: Instruction) -> int:
    return sum(1 for _ in entries(instruction, lambda _buffer, _packed: ("", 0)))
