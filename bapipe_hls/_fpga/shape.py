"""The dimensions of one stage's engine, and the pipeline depths that follow from them.

Depths are modelled, not measured: they add up operator latencies from Vitis reports for
UltraScale+ at 3.33 ns, and a few stages for addressing and multiplexers.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from bapipe_hls._fpga.isa import Function, Unit
from bapipe_hls._ir.number_format import NumberFormat
from bapipe_hls._ir.primitive import NARROW_OPS, Op, Primitive

# The latencies of operators, in cycles.
_ADD, _SLOWEST_ADD, _FABRIC_ADD = 7, 11, 5
_MULTIPLY, _INTEGER_MAC, _DIVIDE, _EXP = 4, 4, 30, 14
_ADDRESS, _READ, _WRITE = 4, 3, 2
_QUANTISE, _TO_FLOAT = 4, 5
_TRANSPOSE = 6  # two rotators and a memory

# A program leaves this many cycles between writing a partial sum and reading it again.
# It covers the slowest reported float adder, a memory's read and write, and their multiplexers.
REUSE_DISTANCE = 16
ADDER_KINDS = 2  # the most that `fabric_adders` can be

FETCH_DEPTH = 6
MOVER_DEPTH = 12  # with the sum that gives a burst its address
PHASE_DEPTH = 6
VECTOR_DEPTH = _ADDRESS + _READ + _DIVIDE + _ADD + _WRITE
SIGMOID_DEPTH = VECTOR_DEPTH + _ADD + _EXP + _ADD
LOOKUP_DEPTH = _ADDRESS + _READ + _ADD + _WRITE
DRAM_LATENCY = 64  # what Vitis assumes for an m_axi port in the kernel flow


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

    @property
    def vector_adders_in_fabric(self) -> bool:
        return self.fabric_adders > 0

    @property
    def array_adders_in_fabric(self) -> bool:
        return self.fabric_adders == ADDER_KINDS

    @property
    def array_depth(self) -> int:
        return self._array_depth(_FABRIC_ADD if self.array_adders_in_fabric else _ADD)

    @property
    def in_place_distance(self) -> int:
        """The reuse distance of a gradient that the array adds to, with the slowest adders.

        A gradient shares its read port with the weights, so it is read at the top of the pipeline
        and written at the bottom.
        """
        return self._array_depth(_SLOWEST_ADD)

    def _array_depth(self, add: int) -> int:
        if self.number_format.shares_exponents:
            trees = 2 * _levels(self.lanes)  # one finds the exponent, and one sums
            block = _QUANTISE + _INTEGER_MAC + trees + _TO_FLOAT
        else:
            block = _MULTIPLY + add * _levels(self.lanes)
        sums = add * (_levels(self.rows // self.lanes) + 1)
        return _ADDRESS + _READ + _TRANSPOSE + block + sums + _WRITE

    def banks(self, memory: str) -> int:
        """Enough for the widest unit that uses the memory, rounded up to a power of two."""
        widest = {
            "tensors": max(self.rows, self.columns, self.vector_lanes),
            "state": max(self.rows, self.columns, self.vector_lanes),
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

    narrow_ops: tuple[Op, ...] = ()
    units: tuple[Unit, ...] = ()
    uses_dram: bool = False  # for more than messages, so every unit reaches the bands

    @property
    def narrow_functions(self) -> list[Function]:
        return [Function[op.name] for op in self.narrow_ops]

    @property
    def has_sigmoid(self) -> bool:
        """Whether it has logistic or tanh, whose exp feeds the divider."""
        return Op.LOGISTIC in self.narrow_ops or Op.TANH in self.narrow_ops

    @property
    def vector_depth(self) -> int:
        return SIGMOID_DEPTH if self.has_sigmoid else VECTOR_DEPTH


def features_for(primitives: Iterable[Primitive], uses_dram: bool) -> EngineFeatures:
    ops = {primitive.op for primitive in primitives}
    units = (Unit.LOOKUP,) * (Op.LOOKUP in ops)
    return EngineFeatures(tuple(op for op in NARROW_OPS if op in ops), units, uses_dram)
