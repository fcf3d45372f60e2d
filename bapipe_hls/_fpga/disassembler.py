"""Prints the rows of an instruction table as text."""

from collections.abc import Iterable, Iterator, Sequence

from bapipe_hls._fpga.encoding import SCALAR_DEFAULTS, SCALARS, Entry, decode
from bapipe_hls._fpga.isa import (
    BF16_BIT,
    OPERANDS,
    Code,
    Instruction,
    Nest,
    Read,
    Round,
    Space,
    Track,
)


def disassemble(table: Sequence[Entry]) -> str:
    """A run of the table as text.

    An instruction's first line has its unit and its other plain fields. Then comes a line for each
    track in use, one for each loop from the outermost in, and one for each Round that moves it.
    """
    return "\n".join(line for instruction in decode(table) for line in _lines(instruction))


def _lines(instruction: Instruction) -> Iterator[str]:
    words = [
        str(value) if isinstance(value, Code) else x.name if value is True else f"{x.name}={value}"
        for x, default in zip(SCALARS, SCALAR_DEFAULTS, strict=True)
        if (value := getattr(instruction, x.name)) != default and x.name != "echo_offset"
    ]
    yield " ".join(words)
    for label, text in (*_track_lines(instruction), *_loop_lines(instruction)):
        yield f"  {label:<10} {text}".rstrip()


def _track_lines(instruction: Instruction) -> Iterator[tuple[str, str]]:
    operands = dict(zip(OPERANDS, instruction.operands, strict=False))
    for track in Track:
        origin, operand, parts = instruction.origins.get(track, 0), operands.get(track), []
        if track in instruction.spaces:
            parts.append(f"{instruction.spaces[track]}[{origin}]")
        elif origin or track in instruction.limits:
            parts.append(f"from {origin}")
        if track in instruction.limits:
            parts.append(f"valid up to {instruction.limits[track]}")
        if isinstance(operand, Read):
            what = "one value" if operand.one_value else "words"
            parts.append(f"{what} each {'point' if operand.each_point else 'block'}")
        elif operand:
            parts.append(f"= {operand:.9g}")
        if parts:
            yield str(track), ", ".join(parts)
    if instruction.echo_offset:
        marks = round(instruction.echo_offset / BF16_BIT) * BF16_BIT
        space = Space.BF16_BAND if marks & BF16_BIT else Space.BAND
        yield "echo", f"{space}[{instruction.origins[Track.OUT] + instruction.echo_offset - marks}]"


def _loop_lines(instruction: Instruction) -> Iterator[tuple[str, str]]:
    def moves(steps: Iterable[int]) -> str:
        return " ".join(f"{x}{step:+}" for x, step in zip(Track, steps, strict=True) if step)

    for round_ in Round:
        if moved := moves(instruction.advances.get((round_, track), 0) for track in Track):
            yield str(round_), moved
    for nest, loops in zip(Nest, instruction.nests, strict=True):
        for loop in reversed(loops):
            yield str(nest), f"x{loop.trips:<5} {moves(loop.strides)}"
