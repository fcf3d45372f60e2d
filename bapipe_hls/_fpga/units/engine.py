"""The engine as a whole: which unit runs a primitive, how long it takes, and the kernel's logic."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from bapipe_hls._fpga.encoding import NUMBERED, entry_count
from bapipe_hls._fpga.isa import Instruction, Track, Unit
from bapipe_hls._fpga.shape import CALL_CYCLES, Depths, EngineFeatures, EngineShape, depths_of
from bapipe_hls._fpga.units import array, grid, lookup, movers, parts, ports, vector
from bapipe_hls._fpga.units.parts import Cost, Count, total
from bapipe_hls._ir.primitive import Op, Primitive


def lower_primitive(primitive: Primitive, shape: EngineShape) -> Instruction:
    match primitive.op:
        case Op.PRODUCT:
            return array.lower_product(primitive, shape)
        case Op.QUANTISE:
            return array.lower_quantise(primitive, shape)
        case Op.LOOKUP:
            return lookup.lower_lookup(primitive, shape.lanes)
        case _:
            return vector.lower_vector(primitive, shape)


def instruction_cycles(instruction: Instruction, shape: EngineShape, depths: Depths) -> int:
    """To look up its form, to fetch it at one entry a cycle, and then to run it."""
    match instruction.unit:
        case Unit.VECTOR:
            running = vector.vector_cycles(instruction, depths)
        case Unit.ARRAY:
            running = array.array_cycles(instruction, shape, depths)
        case Unit.LOOKUP:
            running = lookup.lookup_cycles(instruction, depths)
    return 1 + entry_count(instruction) + depths.fetch_fields + CALL_CYCLES + running


def partial_rows(instruction: Instruction) -> int:
    """How many rows of partial results the instruction keeps."""
    match instruction.unit:
        case Unit.VECTOR:
            return vector.vector_partial_rows(instruction)
        case Unit.ARRAY:
            return array.array_partial_rows(instruction)
        case Unit.LOOKUP:
            return 0


class Logic(NamedTuple):
    dsp: int
    lut: int


@cache
def logic_of(shape: EngineShape, features: EngineFeatures) -> Logic:
    """The LUTs stand for the flip-flops too."""
    cost = total((1, cost) for cost in breakdown(shape, features).values())
    return Logic(cost.dsp, parts.charged_luts(cost))


def breakdown(shape: EngineShape, features: EngineFeatures) -> dict[str, Cost]:
    """A kernel's estimated logic, by what it is for."""
    return {
        "multipliers": total(grid.multiplier_logic(shape)),
        "array's feed": total(array.feed_logic(shape)),
        "vector unit": total(vector.arithmetic_logic(shape, features)),
        "memory ports": total(ports.port_logic(shape, features)),
        "control": total(_control_logic(shape, features)),
        "DRAM ports": total(movers.dram_port_logic(shape, features)),
    }


def _control_logic(shape: EngineShape, features: EngineFeatures) -> Iterator[Count]:
    yield 1, parts.SEQUENCER
    # The reader, the engine and the writer each move their addresses on from band to band.
    yield 3, parts.INTEGER_MULTIPLY
    yield sum(x.name not in ("repeats", "jump", "advance") for x, _ in NUMBERED), parts.FIELD
    # The loops' fields are as wide as the cursors read them, and the units have a copy.
    loop_fields = [bits for nest in features.widths for bits in nest.field_bits]
    yield len(loop_fields), parts.FIELD._replace(ff=0)
    yield 2 * sum(loop_fields) / 32, parts.REGISTER
    yield from [(len(Track), parts.ORIGIN), (1, parts.DISTANCE)]
    yield 2, parts.CHOICE  # where the next entry is: among the addresses, or in the form
    depths = depths_of(shape, features)
    yield from array.control_logic(shape, depths, features.widths)
    yield from vector.control_logic(shape, depths, features.widths)
    if Unit.LOOKUP in features.units:
        yield from lookup.lookup_logic(shape.lanes, features.widths)
