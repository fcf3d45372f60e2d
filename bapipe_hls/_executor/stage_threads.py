"""Runs a task for every stage at once, on threads here and in the run's other processes."""

import io
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np

from bapipe_hls._errors import RunError
from bapipe_hls._executor.executor import Transport
from bapipe_hls._executor.links import HostTransport, Link, QueueLink
from bapipe_hls._executor.peers import Peers
from bapipe_hls._executor.task_thread import TaskThread
from bapipe_hls._schedules.actions import Edge
from bapipe_host.board import SLICE_SECONDS
from bapipe_host.manifest import Manifest, StageManifest
from bapipe_host.packing import Array
from bapipe_host.stage import Device, DeviceError, LinkClosedError, QueuedDevice, StageDriver

Task = Callable[[int, Transport[Array]], Array]  # given a stage, and its way to its peers
DeviceOrRank = Device | QueuedDevice | int  # a stage's device, or the rank that has it
_Futures = Mapping[int, Future[Any]]  # for each stage, the task that works on it
_ERROR = "error"  # among the stages' results, on their way between processes
_INTERRUPTED = (
    "An interruption has closed the links between the stages. Save a checkpoint, and load it in a "
    "new Trainer."
)


def stage_name(stage: StageManifest) -> str:
    """As errors name it, such as 'Stage 0 on u250 #0'."""
    return f"{stage.kernel.replace('_', ' ').capitalize()} on {stage.device} #{stage.board}"


class _Outcomes:
    """What has become of each stage's task. Any error abandons the others."""

    def __init__(self, abandon: Callable[[], None]) -> None:
        self._abandon = abandon
        self.results: dict[int, Array | None] = {}
        self.errors: dict[int, BaseException] = {}  # the first of each stage
        self.stuck: set[Future[Any]] = set()

    def record(self, stage: int, work: Callable[[], Array | None]) -> bool:
        """Returns whether the work succeeded."""
        try:
            self.results[stage] = work()
        except BaseException as error:
            self.fail(stage, error)
        return stage not in self.errors

    def fail(self, stage: int, error: BaseException) -> None:
        self.errors.setdefault(stage, error)
        self._abandon()


class StageThreads:
    """The drivers of this process's stages, each with its thread.

    `relayed` lists the edges whose messages pass through the host. Every process must give the same
    list, since an edge's position in it is its tag.
    """

    def __init__(
        self,
        manifest: Manifest,
        devices: Sequence[DeviceOrRank],
        relayed: Sequence[Edge],
        peers: Peers | None,
    ) -> None:
        self._devices, self._relayed, self._peers = devices, relayed, peers
        self.drivers = {
            index: StageDriver(stage, device)
            for index, (stage, device) in enumerate(zip(manifest.stages, devices, strict=True))
            if not isinstance(device, int)
        }
        # One worker each, so that a kernel never runs two calls at once, even after an interrupt.
        self._workers = {i: TaskThread(f"stage_{i}") for i in self.drivers}
        # Only boards queue their calls, so only they have a feeder: see `Executor.run`.
        self.feeders = {
            i: TaskThread(f"stage_{i}_feeder")
            for i, driver in self.drivers.items()
            if driver.queues
        }
        # For each stage, a thread for each receiver that takes several kinds of message.
        self.listeners = {
            i: {x.name: TaskThread(x.name) for x in driver.manifest.receivers if x.kinds > 1}
            for i, driver in self.drivers.items()
        }
        self._uploaders = {
            i: TaskThread(f"stage_{i}_uploader")
            for i, driver in self.drivers.items()
            if driver.send_ahead and any(x.name == "load_shared" for x in driver.manifest.actions)
        }
        self._uploads: dict[int, deque[Future[None]]] = {i: deque() for i in self._uploaders}
        self._on_boards = bool(self.feeders)
        self._failure: str | None = None

    def close(self) -> None:
        """Waits for the threads to end, except those that are stuck in a call to a device."""
        listeners = ((i, x) for i, own in self.listeners.items() for x in own.values())
        helpers = (*self.feeders.items(), *self._uploaders.items(), *listeners)
        for index, worker in (*self._workers.items(), *helpers):
            while not worker.ends(SLICE_SECONDS) and not self.drivers[index].stall():
                pass

    def send_ahead(self, stage: int, start: int, values: Array, ready: Future[None]) -> None:
        """Uploads those sums once they are `ready`, if the stage is here and can take them."""
        if stage in self._uploaders and (send := self.drivers[stage].send_ahead):

            def upload() -> None:
                ready.result()
                send(start, values)

            self._uploads[stage].append(self._uploaders[stage].submit(upload))

    def finish_uploads(self, stage: int) -> None:
        """Call it within a task, so that an upload that sticks is noticed."""
        while uploads := self._uploads.get(stage):
            uploads.popleft().result()

    def _links(self) -> dict[Edge, Link]:
        """A new link for each relayed edge that has an end in this process."""
        links: dict[Edge, Link] = {}
        for tag, ends in enumerate(self._relayed):
            ranks = [x for x in (self._devices[end] for end in ends) if isinstance(x, int)]
            if not ranks:
                links[ends] = QueueLink()
            elif len(ranks) == 1 and self._peers:
                links[ends] = self._peers.link(ranks[0], tag)
        return links

    def run(self, task: Task) -> list[Array]:
        """Returns every stage's result. If one stage fails, the others stop waiting for it."""
        links = self._links()

        def launch(outcomes: _Outcomes) -> _Futures:
            return {
                i: x.submit(partial(outcomes.record, i, partial(task, i, HostTransport(i, links))))
                for i, x in self._workers.items()
            }

        sending = [link for (sender, _), link in links.items() if sender in self.drivers]
        return self._supervised(launch, sending)

    @property
    def has_peers(self) -> bool:
        return self._peers is not None

    def gathered(self, own: Sequence[Array]) -> list[Array]:
        """For each stage, what the process that has it gives in `own`."""
        return self.run(lambda stage, _: own[stage])

    def call_briefly(self, action: str, message: Callable[[int], Array | None]) -> list[Array]:
        """Runs an action with short messages in every stage. On boards, one thread starts all the
        calls and then collects them, which is quicker than waking a thread for each."""
        if not self._on_boards:
            return self.run(lambda i, _: self.drivers[i].run(action, message(i)))

        def start(index: int) -> None:
            self.drivers[index].submit(action, message(index))

        def call_all(outcomes: _Outcomes) -> None:
            for index in [i for i in self.drivers if outcomes.record(i, partial(start, i))]:
                outcomes.record(index, self.drivers[index].collect)

        def launch(outcomes: _Outcomes) -> _Futures:
            worker = self._workers[min(self._workers)]
            return dict.fromkeys(self.drivers, worker.submit(partial(call_all, outcomes)))

        return self._supervised(launch, [])

    def _supervised(
        self, launch: Callable[[_Outcomes], _Futures], sending: list[Link]
    ) -> list[Array]:
        if self._failure:
            raise RunError(f"The stages have stopped, so start again. {self._failure}")

        def abandon() -> None:
            if self._on_boards:  # they cannot resume from the middle of a step
                self._failure = "They were interrupted."
            for link in sending:
                link.close()
            for driver in self.drivers.values():
                driver.abandon()

        outcomes = _Outcomes(abandon)
        try:
            interrupt = self._wait(launch(outcomes), outcomes)
        except BaseException:
            abandon()  # after Ctrl-C, a stage may be waiting for one that was never started
            raise
        try:
            results = self._results(outcomes, sending)
        except RunError as error:
            self._failure = str(error) if self._on_boards else None
            raise
        if interrupt:
            raise interrupt
        return results

    def _wait(self, futures: _Futures, outcomes: _Outcomes) -> KeyboardInterrupt | None:
        """Boards still finish after one Ctrl-C, so that their weights can be saved. The
        interrupt is then returned, to be raised afterwards."""
        try:
            self._watch(futures, outcomes)
        except KeyboardInterrupt as interrupt:
            if not self._on_boards:
                raise
            self._watch(futures, outcomes)
            return interrupt
        return None

    def _watch(self, futures: _Futures, outcomes: _Outcomes) -> None:
        """Waits for the stages, and fails any that is stuck in a call to its device, since the
        thread that made the call cannot."""
        while wait(
            {x for x in futures.values() if x not in outcomes.stuck}, SLICE_SECONDS
        ).not_done:
            for index, driver in self.drivers.items():
                if stall := driver.stall():
                    outcomes.stuck.add(futures[index])
                    outcomes.fail(index, stall)

    def _results(self, outcomes: _Outcomes, sending: list[Link]) -> list[Array]:
        results, faults = {}, []
        for index, driver in self.drivers.items():
            error = outcomes.errors.get(index)
            if isinstance(error, DeviceError):
                faults.append(f"{stage_name(driver.manifest)}: {error}")
            elif error is not None and not isinstance(error, LinkClosedError):
                raise error
            elif error is None and (result := outcomes.results.get(index)) is not None:
                results[str(index)] = result
        if self._peers:
            results, faults = _gathered(self._peers, results, faults)
        if faults or len(results) < len(self._devices):
            raise RunError("\n".join(faults) or _INTERRUPTED)
        for link in sending:
            link.flush()
        return [results[str(index)] for index in range(len(self._devices))]


def _gathered(
    peers: Peers, results: dict[str, Array], faults: list[str]
) -> tuple[dict[str, Array], list[str]]:
    """The results and the faults of all processes."""
    own = io.BytesIO()
    arrays: dict[str, Any] = {**results, _ERROR: np.array(faults, str)}
    np.savez(own, **arrays)
    results, faults = {}, []
    for content in peers.exchange(own.getvalue()):
        results |= np.load(io.BytesIO(content))
        faults += results.pop(_ERROR).tolist()
    return results, faults
