"""The dimensions of one stage's engine, and the pipeline depths that follow from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from bapipe_hls._fpga.depths import Clock, depth, distance
from bapipe_hls._fpga.isa import Function, Unit
from bapipe_hls._fpga.widths import FULL_WIDTHS, Widths
from bapipe_hls._ir.number_format import NumberFormat
from bapipe_hls._ir.primitive import NARROW_OPS, UNARY_OPS, Op, Primitive

ADDER_KINDS = 2  # the most that `fabric_adders` can be
_ALVEO = Clock("Virtex UltraScale+", 300)
_MOST_WORDS = 4  # of the array's rows, in the table of depths

# Outside the pipelines. Calling a function that is not inlined takes two cycles in Vitis's reports,
# and its registered copies one more. A phase's figure is an allowance.
CALL_CYCLES, PHASE_DEPTH = 3, 6
DRAM_LATENCY = 64  # what Vitis assumes for an m_axi port in the kernel flow
BURST_LATENCY = DRAM_LATENCY + 7  # and the states that it then gives a burst's request

# The vector unit is as deep as its slowest function. Each class has the functions of those before.
_DIVISION = (Op.DIVIDE, Op.SQRT, Op.TRUNCATE)
FUNCTION_CLASSES = {
    "plain": (),
    "division": _DIVISION,
    "curves": (*NARROW_OPS, *UNARY_OPS),
}


class Reuse(NamedTuple):
    """The cycles that a program leaves between two additions to one sum."""

    array: int
    # A gradient shares its read port with the weights, so it is read at the top of the array's
    # pipeline and written at the bottom.
    in_place: int
    vector: int


def _levels(count: int) -> int:
    """Of a binary tree with that many leaves."""
    return (count - 1).bit_length()


@dataclass(frozen=True)
class EngineShape:
    """What the planner chooses for a stage's engine. The C++ calls three of these L, P and Q."""

    number_format: NumberFormat
    lanes: int  # L: values in a memory word
    rows: int  # P: the products that the array sums in a cycle for each output
    columns: int  # Q: the outputs that it works on at once
    vector_lanes: int
    beat_lanes: int  # values that a DRAM port moves in a cycle
    # How many kinds of float adder take no DSP: the vector unit's, and then the array's too.
    fabric_adders: int = 0
    vector_folds: int = 1  # with 2, half of the lanes have arithmetic, which serves both halves
    clock: Clock = _ALVEO
    # One, or a larger divisor of `vector_lanes` if the unit is not folded. They are built only if
    # the stage uses a curve or dropout.
    function_lanes: int = 1

    @property
    def function_turns(self) -> int:
        """The cycles that they take over a point. A single one serves only narrow instructions."""
        return self.vector_lanes // self.function_lanes if self.function_lanes > 1 else 1

    dram_ports: int = 1  # that the board offers for a fetch

    @property
    def vector_adders_in_fabric(self) -> bool:
        return self.fabric_adders > 0

    @property
    def array_adders_in_fabric(self) -> bool:
        return self.fabric_adders == ADDER_KINDS

    @property
    def array_kind(self) -> tuple[str, ...]:
        """What the array's depth depends on, as the table of depths names it."""
        rows = min(self.rows, _MOST_WORDS * self.lanes)
        adders = "fabric" if self.array_adders_in_fabric else "dsp"
        return self.number_format.name, f"L={self.lanes}", f"P={rows}", adders

    def vector_kind(self, features: "EngineFeatures") -> tuple[str, ...]:
        name = next(x for x, ops in FUNCTION_CLASSES.items() if set(features.functions) <= set(ops))
        return name, "fabric" if self.vector_adders_in_fabric else "dsp"

    @cached_property
    def reuse(self) -> Reuse:
        adders = self.vector_kind(EngineFeatures())[-1]
        return Reuse(
            distance(self.clock, "array_cycles", "partials", *self.array_kind),
            distance(self.clock, "array_cycles", "state", *self.array_kind),
            distance(self.clock, "vector_cycles", "partials", adders),
        )

    def fetch_ports(self, features: "EngineFeatures") -> int:
        """A stage that fetches only messages makes do with one."""
        return self.dram_ports if features.uses_dram else 1

    def banks(self, memory: str) -> int:
        """Enough for the widest unit that uses the memory, rounded up to a power of two."""
        feed = 0 if self.number_format.shares_exponents else self.rows  # float weights are state
        widest = {
            "tensors": max(self.rows, self.columns, self.vector_lanes),
            "state": max(feed, self.columns, self.vector_lanes),
            "weights": max(self.rows, self.columns),
            "partials": max(self.columns, self.vector_lanes),
        }[memory]
        return 1 << _levels(widest // self.lanes)

    def word_bits(self, memory: str) -> int:
        if memory == "weights":  # the mantissas, and one more lane for their exponent
            return (self.lanes + 1) * self.number_format.bits
        return self.lanes * 32


class EngineFeatures(NamedTuple):
    """The optional parts of an engine, which are built only if the stage's program needs them."""

    functions: tuple[Op, ...] = ()  # the narrow ones, and those of the function lanes
    units: tuple[Unit, ...] = ()
    uses_dram: bool = False  # for more than messages, so every unit reaches the bands
    reduces_by_max: bool = False
    reduces_across: bool = False  # the lanes
    clips: bool = False
    chooses_rows: bool = False  # its movers read and write a table in DRAM by a row's number
    widths: Widths = FULL_WIDTHS

    @property
    def narrow_functions(self) -> list[Function]:
        return [Function[op.name] for op in self.functions if op in NARROW_OPS]

    @property
    def unary_ops(self) -> list[Op]:
        return [op for op in self.functions if op in UNARY_OPS]

    @property
    def has_dropout(self) -> bool:
        return Op.DROPOUT in self.functions


class Depths(NamedTuple):
    """Of each pipelined loop, by its label."""

    array_cycles: int
    vector_cycles: int
    lookup_cycles: int
    fetch_fields: int
    burst_rounds: int
    read_beats: int
    write_beats: int


@cache
def depths_of(shape: EngineShape, features: EngineFeatures) -> Depths:
    kinds = {"array_cycles": shape.array_kind, "vector_cycles": shape.vector_kind(features)}
    return Depths(*(depth(shape.clock, loop, *kinds.get(loop, ())) for loop in Depths._fields))


def features_for(primitives: Iterable[Primitive], uses_dram: bool) -> EngineFeatures:
    every = list(primitives)
    ops = {primitive.op for primitive in every}
    units = (Unit.LOOKUP,) * (Op.LOOKUP in ops)
    return EngineFeatures(
        tuple(op for op in (*NARROW_OPS, *UNARY_OPS) if op in ops),
        units,
        uses_dram,
        clips=Op.CLIP in ops,
        reduces_by_max=any(primitive.by_max for primitive in every),
        reduces_across=any(primitive.across is not None for primitive in every),
    )
