"""Walks one stage's action list."""

from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Protocol

from bapipe_hls._executor.task_thread import TaskThread
from bapipe_hls._schedules.actions import COMPUTE, PASS_OF, RECEIVES, SENDS, Action, Kind
from bapipe_host.packing import Array
from bapipe_host.stage import LinkClosedError


class Link(Protocol):
    def send(self, message: Array) -> None: ...

    def receive(self) -> Array: ...

    def flush(self) -> None:
        """Returns when all that was sent has left this process."""

    def close(self) -> None:
        """At the sending end: makes a `receive` that would wait raise LinkClosedError."""


Links = Mapping[tuple[int, int], Link]  # by (from, to)


class QueueLink:
    """One direction between two threads. A send never blocks."""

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


class Walk:
    """Runs a list up to its update, which is the caller's decision.

    `submit` gets each pass and the message that came for it; `collect` then gives its result. An
    edge that has no link is a stream between the kernels, which the host takes no part in.
    """

    def __init__(
        self,
        stage: int,
        links: Links,
        submit: Callable[[Kind, int, Array | None], None],
        collect: Callable[[], Array],
    ) -> None:
        self._stage, self._links, self._submit, self._collect = stage, links, submit, collect
        self._received: dict[Kind, Array] = {}
        self._results: dict[Kind, Array] = {}

    def _feed(self, action: Action) -> None:
        kind, micro_batch = action.kind, action.micro_batch
        if kind in COMPUTE:
            self._submit(kind, micro_batch, self._received.pop(kind, None))
        elif kind in RECEIVES and (link := self._link(RECEIVES[kind], 0)):
            self._received[PASS_OF[kind]] = link.receive()

    def _drain(self, kind: Kind) -> None:
        if kind in COMPUTE:
            self._results[kind] = self._collect()
        elif kind in SENDS and (link := self._link(0, SENDS[kind])):
            link.send(self._results.pop(PASS_OF[kind]))

    def _link(self, sender: int, receiver: int) -> Link | None:
        return self._links.get((self._stage + sender, self._stage + receiver))

    def run(self, actions: Sequence[Action], feeder: TaskThread | None) -> None:
        """A `feeder` runs ahead, so that messages reach the device while it computes."""
        if feeder is None:
            for action in actions:
                self._feed(action)
                self._drain(action.kind)
            return
        submitted: SimpleQueue[bool] = SimpleQueue()

        def feed_all() -> None:
            try:
                for action in actions:
                    self._feed(action)
                    if action.kind in COMPUTE:
                        submitted.put(True)
            finally:
                submitted.put(False)

        feeding = feeder.submit(feed_all)
        for action in actions:
            if action.kind in COMPUTE and not submitted.get():
                break
            self._drain(action.kind)
        feeding.result()
