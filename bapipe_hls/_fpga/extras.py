"""The parts of the engine that a stage builds only if its program needs them."""

from collections.abc import Iterable
from typing import NamedTuple

from bapipe_hls._fpga.instructions import Unit
from bapipe_hls._fpga.shape import SQUASHING_DEPTH, VECTOR_DEPTH
from bapipe_hls._ir.primitive import NARROW_OPS, Op, Primitive


class Extras(NamedTuple):
    narrow_ops: tuple[Op, ...] = ()
    units: tuple[Unit, ...] = ()
    uses_dram: bool = False  # for more than messages, so every unit reaches the bands

    @property
    def squashes(self) -> bool:
        return Op.LOGISTIC in self.narrow_ops or Op.TANH in self.narrow_ops

    @property
    def vector_depth(self) -> int:
        return SQUASHING_DEPTH if self.squashes else VECTOR_DEPTH


def extras_for(primitives: Iterable[Primitive], uses_dram: bool) -> Extras:
    ops = {primitive.op for primitive in primitives}
    units = (Unit.LOOKUP,) * (Op.LOOKUP in ops)
    return Extras(tuple(op for op in NARROW_OPS if op in ops), units, uses_dram)
