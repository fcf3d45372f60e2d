"""A device that interprets a stage's routines instead of running its kernel."""

import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from bapipe_hls._executor.links import QueueLink
from bapipe_hls._fpga.isa import Awaits, Place
from bapipe_hls._fpga.messages import Message
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.stage import EACH_MICRO_BATCH
from bapipe_hls._ir.interpreter import numbers
from bapipe_hls._ir.interpreter.interpreter import Interpreter
from bapipe_hls._ir.views import Buffer, Home
from bapipe_hls._schedules.actions import Edge
from bapipe_host.manifest import KernelAction, Manifest, Receiver
from bapipe_host.packing import Array

Observations = Mapping[int, Mapping[Buffer, Array]]  # the kernel's buffers, by micro-batch
# Which of a kernel's stream links each of these stands for.
_ARRIVES_FROM = {Awaits.ACTIVATIONS: "previous", Awaits.GRADIENTS: "next"}
_LEAVES_FOR = {Place.PREVIOUS_STAGE: "previous", Place.NEXT_STAGE: "next"}
_NOTHING = np.zeros(0, np.float32)
_MOST_STATE_IN_MEMORY = 1 << 28  # bytes, in one stage
# An action on a whole state needs several times its memory, so the stages take turns at those.
_WHOLE_STATE = threading.Lock()


def _blank_state(size: int, exact: bool) -> Array:
    """A large one is mapped from a file, so that the system can page it out."""
    zeros = np.zeros(size, float if exact else np.float32)
    if zeros.nbytes <= _MOST_STATE_IN_MEMORY:
        return zeros
    with tempfile.TemporaryFile() as file:
        zeros.tofile(file)  # a sparse file would meet a full disk with a crash
        return np.asarray(np.memmap(file, zeros.dtype))


class ReferenceDevice:
    """With `exact` it computes in float64, and otherwise it rounds as the kernel does.

    It knows none of the kernel's addresses, except the positions of tensors in messages.
    """

    def __init__(
        self,
        program: Program,
        manifest: Manifest,
        index: int,
        links: Mapping[Edge, QueueLink],
        exact: bool,
        observations: Observations,
    ) -> None:
        self._layout, self._stage = program.layout, manifest.stages[index]
        self._peers = {x.side: x.sender for x in self._stage.receivers}
        self._index, self._links, self._observations = index, links, observations
        self._rows = None if exact else program.shape.rows
        state = program.layout.state
        image = _blank_state(state.size, exact)
        self._state = {b: image[start : start + b.size] for b, start in state.offsets.items()}
        # The buffers of each run and micro-batch.
        self._in_flight: dict[tuple[int, int], dict[Buffer, Array]] = defaultdict(self._state.copy)
        self._inboxes: dict[int, Array] = {}  # messages that wait for their pass, by address
        self._addresses: dict[str, int] = {}  # for each side, where its next message goes
        self._tokens = Counter[str]()  # for each side, how many of its messages wait
        self.streamed_in = self.streamed_out = _NOTHING  # in the latest call
        self.buffers: Mapping[Buffer, Array] = {}  # as that call left them, if it `keeps` them
        self.keeps = False

    def listen(self, receiver: Receiver, offset: int, values: int, messages: int) -> None:
        """Unless the host waits for the receiver, each pass takes its message from the queue."""
        self._addresses[receiver.side] = offset

    def await_receiver(self, receiver: Receiver) -> None:
        self._receive(receiver.side, self._addresses[receiver.side])

    def _receive(self, side: str, address: int) -> None:
        self._keep(address, self._links[self._peers[side], self._index].receive())
        self._tokens[side] += 1

    def _keep(self, address: int, message: Array) -> None:
        if message.size:  # an empty one shares its address with the next
            self._inboxes[address] = message

    def abandon(self) -> None:
        for link in self._links.values():
            link.close()

    def call(self, action: int, seed: int, incoming: Array, outgoing: Array) -> None:
        row = self._stage.actions[action]
        with nullcontext() if row.name in (*EACH_MICRO_BATCH, "predict") else _WHOLE_STATE:
            self._run(row, seed, incoming, outgoing)

    def _run(self, row: KernelAction, seed: int, incoming: Array, outgoing: Array) -> None:
        layout = self._layout
        name, micro_batch = layout.routine_for(row.name, row.run), row.micro_batch
        messages, network = layout.messages[name], layout.network
        inbox = layout.inbox_address(row.position)
        interpreter = Interpreter(
            network.lanes,
            network.recipe.number_format,
            self._rows,
            self._in_flight[row.run, micro_batch],
            self._observations.get(micro_batch, {}),
            seed,
            micro_batch * network.samples,
            network.tier.bf16,
        )
        self.streamed_out = _NOTHING
        address = inbox + layout.inbox_starts.get(name, 0)
        if side := _ARRIVES_FROM.get(messages.awaits):
            if not self._tokens[side]:
                self._receive(side, address)
            self._tokens[side] -= 1
        arrived = self._inboxes.pop(address) if messages.inbox.size else _NOTHING
        self.streamed_in = arrived if side else _NOTHING
        self._unpack(messages.inbox, arrived, interpreter)
        self._unpack(messages.from_host, incoming, interpreter)
        interpreter.run(layout.routines[name].primitives, () if self.keeps else self._only_in(name))
        self.buffers = interpreter.memory if self.keeps else {}
        result = self._packed(messages.out, interpreter)
        if side := _LEAVES_FOR.get(messages.out.place):
            self.streamed_out = result
            self._links[self._index, self._peers[side]].send(result)
        elif taker := layout.taker_of(name):
            self._keep(inbox + layout.inbox_starts[taker], result)
        else:
            outgoing[:] = result
        last_pass = "weights" if layout.runs[0].passes.splits_backward else "backward"
        if row.name == last_pass or row.name not in EACH_MICRO_BATCH:
            del self._in_flight[row.run, micro_batch]

    def _only_in(self, name: str) -> set[Buffer]:
        """The activations that a routine does not send, and that no other uses."""
        routines, sent = self._layout.routines, self._layout.messages[name].out.stand_ins
        own = {x for x in routines[name].buffers if x.home is Home.ACTIVATION}
        others = (x.buffers for other, x in routines.items() if other != name)
        return own.difference(sent, self._state, *others)

    def _unpack(self, message: Message, floats: Array, interpreter: Interpreter) -> None:
        tier = self._layout.network.tier
        for buffer in message.stand_ins:
            own = floats[message.offsets[buffer] :][: tier.floats(buffer)]
            interpreter.buffer(buffer)[:] = numbers.unpack_bf16(own) if buffer in tier.bf16 else own

    def _packed(self, message: Message, interpreter: Interpreter) -> Array:
        bf16, parts = self._layout.network.tier.bf16, [_NOTHING]
        with np.errstate(over="ignore"):
            for buffer in message.stand_ins:
                values = interpreter.buffer(buffer).astype(np.float32)
                parts.append(numbers.pack_bf16(values) if buffer in bf16 else values)
        return np.concatenate(parts)


def reference_devices(
    programs: Sequence[Program],
    manifest: Manifest,
    exact: bool,
    observations: Observations | None = None,
) -> list[ReferenceDevice]:
    """A device for each stage. Queues stand in for the stream links between them."""
    stages = enumerate(manifest.stages)
    links = {(x.sender, index): QueueLink() for index, stage in stages for x in stage.receivers}
    return [
        ReferenceDevice(program, manifest, index, links, exact, observations or {})
        for index, program in enumerate(programs)
    ]
