"""Where each tensor lies in a stage's messages, which go by the host or by a stream link."""

from collections.abc import Sequence
from typing import NamedTuple

from bapipe_hls._fpga.passes.routines import Routine
from bapipe_hls._ir.tier import Tier
from bapipe_hls._ir.views import Buffer, Home


class Streams(NamedTuple):
    """Which of a stage's neighbours it reaches by a stream link."""

    before: bool = False
    after: bool = False


class Message:
    def __init__(self, place: str, buffers: Sequence[Buffer], tier: Tier) -> None:
        """`place` is the engine's name for it. Sizes and offsets count floats."""
        self.place, self.size = place, 0
        self.stand_ins = {buffer: Buffer(buffer.size, Home.MESSAGE) for buffer in buffers}
        self.offsets: dict[Buffer, int] = {}
        self.bf16 = {self.stand_ins[buffer] for buffer in buffers if buffer in tier.bf16}
        for buffer, stand_in in self.stand_ins.items():
            self.offsets[buffer] = self.offsets[stand_in] = self.size
            self.size += tier.floats(buffer)


class Mail(NamedTuple):
    """One routine's messages."""

    from_host: Message
    inbox: Message
    out: Message
    awaits: str  # the engine's name for its token

    @property
    def to_host(self) -> int:
        return self.out.size if self.out.place == "kHost" else 0


def mail_of(name: str, routine: Routine, streams: Streams, tier: Tier, flag: Buffer) -> Mail:
    """`flag` is the word that a routine which sends the flag ends with."""
    awaits, out = "kNothing", "kHost"
    if name in ("forward", "predict"):
        awaits = "kActivations" if streams.before else awaits
        out = "kNextStage" if streams.after else out
    elif name == "backward":
        awaits = "kGradients" if streams.after else awaits
        out = "kPreviousStage" if streams.before else out
    linked = routine.relayed * (awaits != "kNothing")
    return Mail(
        Message("kHost", routine.receives[linked:], tier),
        Message("kInbox", routine.receives[:linked], tier),
        Message(out, [*routine.sends, *[flag] * routine.sends_flag], tier),
        awaits,
    )
