"""Follows one stage's action list. Every backend runs its steps through this.

The executor only routes messages: from a receive to the pass that takes it, and from a pass to the
send after it. The backend says how to run a pass and how to reach the peer that an action names.
"""

from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Generic, Protocol, TypeVar

from bapipe_hls._executor.task_thread import TaskThread
from bapipe_hls._schedules.actions import COMPUTE, PASS_OF, RECEIVES, SENDS, Action, Kind

Message = TypeVar("Message")
_CALLS = (*COMPUTE, Kind.STORE_SHARED)
Pending = Callable[[], Message]  # waits for a pass that has been started, and returns its result


class Transport(Protocol[Message]):
    """One stage's way to its peers."""

    def send(self, action: Action, message: Message) -> None:
        """Does not wait for the peer."""

    def receive(self, action: Action) -> Message | None:
        """Returns None if the message reaches the device without passing through the host."""


class Executor(Generic[Message]):
    """`start_pass` is given each pass, with the message that was received for it, if any.

    The all-reduce and the update are left to the backend, since the caller may discard the step.
    """

    def __init__(
        self,
        start_pass: Callable[[Action, Message | None], Pending[Message]],
        transport: Transport[Message],
    ) -> None:
        self._start_pass, self._transport = start_pass, transport
        # Both go by the kind of pass and its run of layers. A message may be received several
        # passes early, so those go by their micro-batches too.
        self._received: dict[tuple[Kind, int, int], Message | None] = {}
        self._results: dict[tuple[Kind, int], Message] = {}

    def execute(self, action: Action) -> None:
        self._finish(action, self._start(action))

    def run(self, actions: Sequence[Action], feeder: TaskThread | None = None) -> None:
        """With a `feeder`, that thread receives and starts passes ahead of this one, which finishes
        them and sends. So messages go to and from a device while it computes."""
        if feeder is None:
            for action in actions:
                self.execute(action)
            return
        started: SimpleQueue[Pending[Message] | None] = SimpleQueue()

        # A first pass that waits for no message need not wait for the feeder to wake either.
        opening = [action for action in actions[:1] if action.kind in COMPUTE]
        for action in opening:
            started.put(self._start(action))

        def start_all() -> None:
            try:
                for pending in filter(None, map(self._start, actions[len(opening) :])):
                    started.put(pending)
            finally:
                started.put(None)

        feeding = feeder.submit(start_all)
        for action in actions:
            pending = None
            if action.kind in _CALLS and not (pending := started.get()):
                break  # the feeder has failed
            self._finish(action, pending)
        feeding.result()

    def _start(self, action: Action) -> Pending[Message] | None:
        key = PASS_OF.get(action.kind, action.kind), action.run, action.micro_batch
        if action.kind in _CALLS:
            return self._start_pass(action, self._received.pop(key, None))
        if action.kind in RECEIVES:
            self._received[key] = self._transport.receive(action)
        return None

    def _finish(self, action: Action, pending: Pending[Message] | None) -> None:
        if pending:
            self._results[action.kind, action.run] = pending()
        elif action.kind in SENDS:
            self._transport.send(action, self._results.pop((PASS_OF[action.kind], action.run)))


def truncated(actions: Iterable[Action], micro_batches: int) -> list[Action]:
    """The actions for a short batch, which fills only that many of the step's micro-batches."""
    return [action for action in actions if action.micro_batch < micro_batches]
