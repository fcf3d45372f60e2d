"""How the host relays messages between kernels: over a queue, or to another process."""

from collections.abc import Mapping
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

from bapipe_hls._schedules.actions import Action, Edge, transfer_edge
from bapipe_host.packing import Array
from bapipe_host.stage import LinkClosedError


class Link(Protocol):
    """One direction between two stages. It delivers in order, and a send never blocks."""

    def send(self, message: Array) -> None: ...

    def receive(self) -> Array: ...

    def flush(self) -> None:
        """Returns when all that was sent has left this process."""

    def close(self) -> None:
        """Called at the sending end. A `receive` that would wait then raises LinkClosedError."""


class QueueLink:
    """A link between two threads."""

    def __init__(self) -> None:
        self._messages: SimpleQueue[Array | None] = SimpleQueue()

    def send(self, message: Array) -> None:
        self._messages.put(message)

    def receive(self) -> Array:
        message = self._messages.get()
        if message is None:
            raise LinkClosedError
        return message

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._messages.put(None)


@dataclass(frozen=True)
class HostTransport:
    """One stage's `Transport`. An edge with no link is a stream between the kernels themselves."""

    stage: int
    links: Mapping[Edge, Link]

    def send(self, action: Action, message: Array) -> None:
        if link := self.links.get(transfer_edge(self.stage, action)):
            link.send(message)

    def receive(self, action: Action) -> Array | None:
        link = self.links.get(transfer_edge(self.stage, action))
        return link.receive() if link else None
