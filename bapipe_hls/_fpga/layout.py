"""A stage with an address for every buffer.

Its DRAM holds, in order: large parameters with their gradients and optimizer state, an arena of
activations, and an inbox for each micro-batch, which its receivers fill.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bapipe_hls._fpga.isa import Place, Space
from bapipe_hls._fpga.stage import StageCode
from bapipe_hls._ir.views import Buffer, Home


@dataclass(frozen=True, eq=False)
class Arena:
    """The activations in one memory: scratch space, which every routine reuses, and after it one
    stash for each micro-batch in flight."""

    scratch: Mapping[str, Mapping[Buffer, int]]  # by routine
    stash: Mapping[Buffer, int]  # from the start of a stash
    scratch_size: int
    stash_size: int
    in_flight: int
    size: int

    def stash_address(self, micro_batch: int) -> int:
        return self.scratch_size + micro_batch % self.in_flight * self.stash_size

    def address(self, routine: str, buffer: Buffer) -> int:
        """Within its stash, if it is in one."""
        return self.stash[buffer] if buffer in self.stash else self.scratch[routine][buffer]


class BandSlot(NamedTuple):
    """Where a band lies in the reader's or the writer's memory."""

    first_float: int
    is_bf16: bool


@dataclass(frozen=True, eq=False)
class ChipMap:
    """Where instructions find each buffer on chip. Addresses and sizes count values, except in the
    two band memories, where they count floats."""

    tensors: Arena
    state: Mapping[Buffer, int]
    weights: Mapping[Buffer, int]  # the packed copies that the array reads
    bands: Mapping[Buffer, BandSlot]
    sizes: Mapping[str, int]  # what each memory must hold

    def locate(self, routine: str, buffer: Buffer, packed: bool = False) -> tuple[Space, int]:
        """The buffer's memory and its address there. With `packed`, those of its packed copy."""
        if buffer in self.bands:
            start, is_bf16 = self.bands[buffer]
            return (Space.BF16_BAND, 2 * start) if is_bf16 else (Space.BAND, start)
        if buffer.home in (Home.ACTIVATION, Home.PASSING):
            space = Space.STASH if buffer in self.tensors.stash else Space.TENSORS
            return space, self.tensors.address(routine, buffer)
        return (
            (Space.WEIGHTS, self.weights[buffer]) if packed else (Space.STATE, self.state[buffer])
        )


@dataclass(frozen=True, eq=False)
class Layout(StageCode):
    """Addresses and sizes in DRAM count floats."""

    chip_map: ChipMap
    dram: Arena
    inbox: Mapping[Buffer, int]  # within a micro-batch's inbox
    inbox_starts: Mapping[str, int]  # of each routine's message there, and under "end" its size
    # A band with a window's padding reaches past its tensor, so DRAM has this room at both ends.
    margin: int
    bf16: frozenset[Buffer]  # the network's, and their stand-ins in messages

    @property
    def chip(self) -> Arena:
        return self.chip_map.tensors

    @property
    def dram_size(self) -> int:
        return self.inbox_address(self.network.micro_batches) + self.margin

    def dram_stash_address(self, micro_batch: int) -> int:
        return self._arena_start + self.dram.stash_address(micro_batch)

    def inbox_address(self, micro_batch: int) -> int:
        return self._arena_start + self.dram.size + micro_batch * self.inbox_starts["end"]

    @property
    def _arena_start(self) -> int:
        return self.margin + self.state.dram_size

    def locate_off_chip(self, routine: str, buffer: Buffer) -> tuple[Place, int]:
        """The place of a buffer off chip, and its address there."""
        if buffer in self.inbox:
            return Place.INBOX, self.inbox[buffer]
        if buffer.home is Home.MESSAGE:
            messages = self.messages[routine]
            message = messages.out if buffer in messages.out.offsets else messages.from_host
            return message.place, message.offsets[buffer]
        if buffer in self.state.in_dram:
            return Place.DRAM, self.margin + self.state.in_dram[buffer]
        if buffer in self.dram.stash:
            return Place.DRAM_STASH, self.dram.stash[buffer]
        return Place.DRAM, self._arena_start + self.dram.address(routine, buffer)

    def is_bf16(self, buffer: Buffer) -> bool:
        return buffer in self.bf16
