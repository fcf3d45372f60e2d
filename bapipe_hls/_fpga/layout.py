"""A stage's routines as phases, with an address for every buffer.

Its DRAM holds, in order: large parameters with their gradients and optimizer state, an arena of
activations, and an inbox for each micro-batch, which its receivers fill.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from bapipe_hls._fpga.network import Network, buffers_of
from bapipe_hls._fpga.passes.addresses import Arena
from bapipe_hls._fpga.passes.chunks import moved, run_of
from bapipe_hls._fpga.passes.messages import Mail, Streams, mail_of
from bapipe_hls._fpga.passes.routines import PASSES, Passes, Routine, stage_routines
from bapipe_hls._fpga.passes.staging import Piece, Stager
from bapipe_hls._fpga.tasks import Block, Phase, Task
from bapipe_hls._ir.views import Buffer, Home

_NO_STREAMS = Streams()


class Layout:
    def __init__(
        self,
        network: Network,
        layers: range,
        passes: Passes,
        streams: Streams = _NO_STREAMS,
        paged: int = 0,
    ) -> None:
        self.network, self.layers, self.passes, self.streams = network, layers, passes, streams
        self.routines, self.state = stage_routines(network, layers, passes)
        self._stager, self._flag = Stager(network, self.state, paged), Buffer(network.lanes)
        self.pager, tier = self._stager.pager, network.tier
        self.mail = {
            name: mail_of(name, routine, streams, tier, self._flag)
            for name, routine in self.routines.items()
        }
        self._used = {
            name: dict.fromkeys([*x.receives, *buffers_of(x.primitives), *x.sends])
            for name in PASSES
            if (x := self.routines.get(name))
        }
        stashed, kept = self._lasting()
        # With DRAM at hand, small activations wait there too, and the chip needs no stashes.
        small = (b for b in stashed if tier.band_values and not tier.holds(b))
        self._parked = {buffer: Buffer(buffer.size, Home.PARKED) for buffer in small}
        self.blocks = {name: self._blocks(name, x) for name, x in self.routines.items()}
        on_chip = [b for b in stashed if b not in self._parked]
        uses = {name: list(self._chip_uses(name)) for name in self.blocks}
        self.chip = Arena(uses, on_chip, kept, passes.in_flight, lambda buffer: buffer.size)
        uses = {name: list(self._dram_uses(name)) for name in self.blocks}
        self.dram = Arena(
            uses, [*stashed, *self._parked.values()], kept, passes.in_flight, tier.floats
        )

    def _lasting(self) -> tuple[list[Buffer], list[Buffer]]:
        """The activations to stash, and those that a recomputation leaves for later passes."""
        used = self._used
        counts = Counter(b for own in used.values() for b in own if b.home is Home.ACTIVATION)
        if "recompute" not in used:
            return [buffer for buffer, count in counts.items() if count > 1], []
        later = {b for name in PASSES[2:] for b in used.get(name, ())}
        stashed = [
            b for b in self.routines["forward"].receives if b in later or b in used["recompute"]
        ]
        return stashed, [
            b for b in used["recompute"] if b in counts and b in later and b not in stashed
        ]

    def _blocks(self, name: str, routine: Routine) -> list[Block]:
        stager, mail = self._stager, self.mail[name]
        position = PASSES.index(name) if name in PASSES else len(PASSES)
        later = {b for other in PASSES[position + 1 :] for b in self._used.get(other, ())}
        arriving = [
            (buffer, stand_in)
            for message in (mail.inbox, mail.from_host)
            for buffer, stand_in in message.stand_ins.items()
            if message is mail.from_host or not stager.is_far(buffer)
        ]
        pieces = stager.copies("message", "receive", arriving)
        if name in (*PASSES, "predict"):
            made = {*routine.receives, *(p.out.buffer for p in routine.primitives)}
            earlier = {b for other in PASSES[:position] for b in self._used.get(other, ())}
            parked = [x for x in self._parked.items() if x[0] in self._used.get(name, ())]
            pieces += stager.copies("stash", "take back", (x for x in parked if x[0] in earlier))
            pieces += stager.layers(routine.sections, {*later, *routine.sends})
            leaving = (x[::-1] for x in parked if x[0] in made and x[0] in later)
            pieces += stager.copies("stash", "park", leaving)
        else:
            pieces += self._service(routine)
        return stager.blocks(pieces, later, mail.out.stand_ins)

    def _service(self, routine: Routine) -> list[Piece]:
        pieces = [x for owner, part in routine.sections for x in self._stager.pools(owner, part)]
        pieces += self._stager.ready("weights", self.pager.refresh(routine.refreshes))
        if routine.clears_flag:
            first = pieces[0].groups[0]
            first[0] = replace(first[0], flag_use="kLowersFlag")
        if routine.sends_flag:
            read = moved("read", run_of(self._flag), 0.0)
            pieces.append(Piece([[Task("flag", read, flag_use="kReadsFlag")]]))
        return pieces

    def phases(self, routine: str | None = None) -> list[Phase]:
        names = [routine] if routine else self.blocks
        return [phase for name in names for block in self.blocks[name] for phase in block.phases]

    def _chip_uses(self, routine: str) -> Iterator[list[Buffer]]:
        """What a loop comes back to is in use for all of the loop."""

        def near(tasks: Sequence[Task], *homes: Home) -> list[Buffer]:
            return [b for b in buffers_of(task.primitive for task in tasks) if b.home in homes]

        for block in self.blocks[routine]:
            scanned = [task for phase in block.phases for task in phase.tasks if block.steps > 1]
            throughout = near(scanned, Home.ACTIVATION)
            for phase in block.phases:
                held = throughout + near(phase.tasks * (phase.counts != (1, 1)), Home.ACTIVATION)
                yield from (held + near([x], Home.ACTIVATION, Home.PASSING) for x in phase.tasks)

    def _dram_uses(self, routine: str) -> Iterator[list[Buffer]]:
        for block in self.blocks[routine]:
            for phases in [block.phases] if block.steps > 1 else ([x] for x in block.phases):
                buffers = (
                    x.band.buffer for phase in phases for x in (*phase.fetches, *phase.spills)
                )
                homes = (Home.ACTIVATION, Home.PARKED)
                yield [b for b in buffers if b.home in homes and b not in self._inbox]

    @cached_property
    def inbox_starts(self) -> Mapping[str, int]:
        """Of each routine's message within a micro-batch's inbox, and under "end" its size."""
        first = max(self.mail[name].inbox.size for name in ("forward", "predict"))
        end = first + self.mail["backward"].inbox.size
        return {"forward": 0, "predict": 0, "backward": first, "end": end}

    @cached_property
    def _inbox(self) -> Mapping[Buffer, int]:
        return {
            buffer: self.inbox_starts[name] + offset
            for name in ("forward", "predict", "backward")
            for buffer, offset in self.mail[name].inbox.offsets.items()
        }

    @cached_property
    def _margin(self) -> int:
        """A band with a window's padding reaches past its tensor, so DRAM has room at both ends."""
        fetched = (x.band for phase in self.phases() for x in phase.fetches)
        return max((x.size for x in fetched if x.buffer.home is Home.ACTIVATION), default=0)

    def dram_stash_address(self, micro_batch: int) -> int:
        return self._margin + self.state.dram_size + self.dram.stash_address(micro_batch)

    def inbox_address(self, micro_batch: int) -> int:
        start = self._margin + self.state.dram_size + self.dram.size
        return start + micro_batch * self.inbox_starts["end"]

    @property
    def dram_size(self) -> int:
        """In floats."""
        return self.inbox_address(self.network.micro_batches) + self._margin

    def locate_far(self, routine: str, buffer: Buffer) -> tuple[str, int]:
        """The engine's name for its place, and how many floats into that it lies."""
        mail: Mail = self.mail[routine]
        if buffer in self._inbox:
            return "kInbox", self._inbox[buffer]
        if buffer.home is Home.MESSAGE:
            message = mail.out if buffer in mail.out.offsets else mail.from_host
            return message.place, message.offsets[buffer]
        if buffer in self.state.in_dram:
            return "kDram", self._margin + self.state.in_dram[buffer]
        if buffer in self.dram.stash:
            return "kDramStash", self.dram.stash[buffer]
        return "kDram", self._margin + self.state.dram_size + self.dram.address(routine, buffer)

    def is_bf16(self, buffer: Buffer) -> bool:
        return buffer in self.network.tier.bf16 or buffer in self._bf16_stand_ins

    @cached_property
    def _bf16_stand_ins(self) -> set[Buffer]:
        return {
            b
            for mail in self.mail.values()
            for x in (mail.inbox, mail.out, mail.from_host)
            for b in x.bf16
        }
