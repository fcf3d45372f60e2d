"""Records the values on which a checked kernel bases its choices.

A value that differs in its last bit may fall on the other side of a ReLU or of a rounding step. The
reference is given these records, so that it makes the kernel's choice wherever the two are close.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from bapipe_hls._backends.emulator.devices import CheckedDevice
from bapipe_hls._executor.reference import Observations
from bapipe_hls._fpga.isa import Space
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.tasks import Band, Burst
from bapipe_hls._ir.interpreter.interpreter import COMPARISONS
from bapipe_hls._ir.interpreter.numbers import unpack_bf16
from bapipe_hls._ir.primitive import Access, Op
from bapipe_hls._ir.views import Buffer, Home
from bapipe_hls._planner.fpga_model.design import FpgaDesign
from bapipe_host.manifest import KernelAction, Manifest
from bapipe_host.packing import Array, bf16_bits


@contextmanager
def observing(
    design: FpgaDesign, manifest: Manifest, devices: Sequence[CheckedDevice], micro_batches: int
) -> Iterator[Observations]:
    """The records of that many micro-batches, which fill as the devices run."""
    wanted = deciding_buffers(design.network)
    records: list[dict[Buffer, Array]] = [{} for _ in range(micro_batches)]
    for device, program, stage in zip(devices, design.programs, manifest.stages, strict=True):
        device.on_retire = Observer(device, program, stage.actions, wanted, records)
    try:
        yield dict(enumerate(records))
    finally:
        for device in devices:
            device.on_retire = None  # or the two would keep each other's memory in use


def deciding_buffers(network: Network) -> frozenset[Buffer]:
    """The activations that are compared, quantised or rounded to bf16."""
    deciding = (
        {*COMPARISONS, Op.PRODUCT}
        if network.recipe.number_format.shares_exponents
        else set(COMPARISONS)
    )
    layers = (*network.training.layers, *network.backward, *network.prediction.layers)
    return network.tier.bf16 | {
        operand.buffer
        for layer in layers
        for primitive in layer
        if primitive.op in deciding
        for operand in primitive.operands[:2]
        if isinstance(operand, Access) and operand.buffer.home is Home.ACTIVATION
    }


class Observer:
    """Copies each wanted buffer to its micro-batch's record, band by band as it is written."""

    def __init__(
        self,
        device: CheckedDevice,
        program: Program,
        actions: Sequence[KernelAction],
        wanted: frozenset[Buffer],
        records: Sequence[dict[Buffer, Array]],
    ) -> None:
        self._device, self._program = device, program
        self._actions, self._records = actions, records
        self._watched = {
            program.entries[task].stop: (task, (block.steps, *phase.counts))
            for blocks in program.layout.blocks.values()
            for block in blocks
            for phase in block.phases
            for task in phase.tasks
            if (task.written.band if task.written else task.primitive.out).buffer in wanted
        }
        self._turns = Counter[int]()

    def __call__(self, action: int, entry: int) -> None:
        if entry not in self._watched:
            return
        (task, counts), row = self._watched[entry], self._actions[action]
        turn = np.unravel_index(self._turns[entry] % math.prod(counts), counts)
        self._turns[entry] += 1
        near, record = task.primitive.out.buffer, self._records[row.micro_batch]
        band, _, skip = task.written or Burst(Band(near, 0, near.size, (0, 0, 0)), near)
        if (values := self._peek(row, near)) is not None:
            if band.buffer in self._program.layout.network.tier.bf16:  # in half the memory
                values = bf16_bits(values)
            if band.buffer not in record:
                record[band.buffer] = np.zeros(band.buffer.size, values.dtype)
            start = band.start + np.dot(turn, band.advances)
            record[band.buffer][start:][: band.size] = values[skip:][: band.size]

    def _peek(self, row: KernelAction, near: Buffer) -> Array | None:
        chip = self._program.chip
        if near in chip.bands:
            first, is_bf16 = chip.bands[near]
            floats = self._device.peek("spilled", first, near.size >> is_bf16)
            return unpack_bf16(floats) if is_bf16 and floats is not None else floats
        routine = self._program.layout.routine_for(row.name, row.run)
        space, address = chip.locate(routine, near)
        stash = chip.tensors.slots(routine).address(row.position) * (space == Space.STASH)
        return self._device.peek("tensors", stash + address, near.size)
