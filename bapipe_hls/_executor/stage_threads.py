"""Runs a task for every stage at once, on threads here and in the other processes of the run."""

import io
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np

from bapipe_hls._errors import RunError
from bapipe_hls._executor.executor import Link, Links, QueueLink
from bapipe_hls._executor.peers import Peers
from bapipe_hls._executor.task_thread import TaskThread
from bapipe_host.board import SLICE_SECONDS
from bapipe_host.manifest import Manifest, StageManifest
from bapipe_host.packing import Array
from bapipe_host.stage import Device, DeviceError, LinkClosedError, QueuedDevice, StageDriver

Task = Callable[[int, Links], Array]
Place = Device | QueuedDevice | int  # a stage's device, or the rank of the process that has it
_Futures = dict[int, Future[Array]]  # by stage
_ERROR = "error"
_INTERRUPTED = (
    "An interruption has closed the links between the stages. Save a checkpoint, and load it in a "
    "new Trainer."
)


def stage_name(stage: StageManifest) -> str:
    return f"{stage.kernel.replace('_', ' ').capitalize()} on {stage.device} #{stage.board}"


class StageThreads:
    def __init__(self, manifest: Manifest, places: Sequence[Place], peers: Peers | None) -> None:
        self._places, self._peers = places, peers
        self.drivers = {
            index: StageDriver(stage, place)
            for index, (stage, place) in enumerate(zip(manifest.stages, places, strict=True))
            if not isinstance(place, int)
        }
        streams = {(x.sender, i) for i, s in enumerate(manifest.stages) for x in s.receivers}
        edges = [(index, index + 1) for index in range(len(places) - 1)]
        self._edges = [x for edge in edges for x in (edge, edge[::-1]) if x not in streams]
        # One worker each, so that a kernel never runs two calls at once, even after an interrupt.
        self._workers = {i: TaskThread(f"stage_{i}") for i in self.drivers}
        self.feeders = {
            i: TaskThread(f"stage_{i}_feeder")
            for i, driver in self.drivers.items()
            if driver.queues
        }
        self._failure: str | None = None

    def close(self) -> None:
        for index, worker in (*self._workers.items(), *self.feeders.items()):
            while not worker.ends(SLICE_SECONDS) and not self.drivers[index].stall():
                pass

    def _links(self) -> Links:
        links: dict[tuple[int, int], Link] = {}
        for tag, ends in enumerate(self._edges):
            ranks = [x for x in (self._places[end] for end in ends) if isinstance(x, int)]
            if not ranks:
                links[ends] = QueueLink()
            elif len(ranks) == 1 and self._peers:
                links[ends] = self._peers.link(ranks[0], tag)
        return links

    def run(self, task: Task) -> list[Array]:
        """Every stage's result. If one fails, the others stop waiting for it."""
        if self._failure:
            raise RunError(f"The stages have stopped, so start again. {self._failure}")
        links = self._links()
        sending = [link for (sender, _), link in links.items() if sender in self.drivers]

        def abandon() -> None:
            if self.feeders:  # boards cannot be taken up again in the middle of a step
                self._failure = "They were interrupted."
            for link in sending:
                link.close()
            for driver in self.drivers.values():
                driver.abandon()

        def guarded(index: int) -> Array:
            try:
                return task(index, links)
            except BaseException:
                abandon()
                raise

        try:
            futures = {i: x.submit(partial(guarded, i)) for i, x in self._workers.items()}
            interrupt = self._wait(futures, abandon)
        except BaseException:
            abandon()  # after Ctrl-C, a stage may be waiting for one that was never started
            raise
        try:
            results = self._results(futures, sending)
        except RunError as error:
            self._failure = str(error) if self.feeders else None
            raise
        if interrupt:
            raise interrupt
        return results

    def _wait(self, futures: _Futures, abandon: Callable[[], None]) -> KeyboardInterrupt | None:
        """After one Ctrl-C boards still finish, so that their weights can be saved."""
        try:
            self._watch(futures, abandon)
        except KeyboardInterrupt as interrupt:
            if not self.feeders:
                raise
            self._watch(futures, abandon)
            return interrupt
        return None

    def _watch(self, futures: _Futures, abandon: Callable[[], None]) -> None:
        """A stage whose driver does not return cannot report that, so this does it instead."""
        while wait(futures.values(), SLICE_SECONDS).not_done:
            for index, driver in self.drivers.items():
                if stall := driver.stall():
                    futures[index] = Future()
                    futures[index].set_exception(stall)
                    abandon()

    def _results(self, futures: _Futures, sending: list[Link]) -> list[Array]:
        results, faults = {}, []
        for index, future in futures.items():
            try:
                results[str(index)] = future.result()
            except DeviceError as error:
                faults.append(f"{stage_name(self.drivers[index].manifest)}: {error}")
            except LinkClosedError:
                continue
        if self._peers:
            results, faults = _shared(self._peers, results, faults)
        if faults or len(results) < len(self._places):
            raise RunError("\n".join(faults) or _INTERRUPTED)
        for link in sending:
            link.flush()
        return [results[str(index)] for index in range(len(self._places))]


def _shared(
    peers: Peers, results: dict[str, Array], faults: list[str]
) -> tuple[dict[str, Array], list[str]]:
    own = io.BytesIO()
    arrays: dict[str, Any] = {**results, _ERROR: np.array(faults, str)}
    np.savez(own, **arrays)
    results, faults = {}, []
    for content in peers.exchange(own.getvalue()):
        results |= np.load(io.BytesIO(content))
        faults += results.pop(_ERROR).tolist()
    return results, faults
