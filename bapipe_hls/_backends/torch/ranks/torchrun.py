"""The ranks of a run under torchrun, each of which runs the user's program.

A task runs on a thread of its own. The program's thread watches the others' heartbeats meanwhile,
so it can still raise an error when the task waits for a rank that will never answer.
"""

import atexit
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import NoReturn

from torch import distributed
from torch._C._distributed_c10d import PrefixStore, Store  # as `distributed` has them, but typed
from torch.distributed.rendezvous import rendezvous

from bapipe_hls._backends.torch.ranks.context import (
    BEAT_SECONDS,
    RankContext,
    T,
    Task,
    patience_seconds,
    silence,
    silent_ranks,
)
from bapipe_hls._backends.torch.ranks.host_links import TorchrunPeers
from bapipe_hls._backends.torch.ranks.wire import decoded, encoded
from bapipe_hls._errors import InputError, RunError
from bapipe_hls._executor.peers import Rank, own_rank
from bapipe_hls._executor.task_thread import TaskThread

_JOIN_SECONDS = 600
_WAIT_SECONDS = 24 * 3600  # for a rank that is alive, and whose program is busy with something else
_INQUEST_SECONDS = 2  # after an error, to see whether a rank's death has caused it
_VERDICT = "verdict"


def _looks(missing: str) -> Iterator[None]:
    for _ in range(_JOIN_SECONDS * 50):
        yield
        time.sleep(0.02)
    raise RunError(f"{missing} did not join the run in {_JOIN_SECONDS} s. See what it printed.")


def _fresh_store(rank: Rank) -> Store:
    """Torchrun's store outlives a restart, and still has the addresses of the ranks that died. So
    rank 0 draws a new prefix, and gives it to each rank in answer to a token that is new too."""
    shared, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))
    store, token = PrefixStore("bapipe", shared), secrets.token_hex(8)
    if rank.number:
        store.set(f"hello {rank.number}", token)
        next(True for _ in _looks("Rank 0") if store.check([f"answer {token}"]))
        token = store.get(f"answer {token}").decode()
        store.set(f"{token} reached {rank.number}", "")
    for other in range(1, rank.total) if rank.number == 0 else ():
        for _ in _looks(f"Rank {other}"):
            if store.check([f"{token} reached {other}"]):
                break
            if store.check([f"hello {other}"]):
                store.set(f"answer {store.get(f'hello {other}').decode()}", token)
    return PrefixStore(token, store)


class TorchrunRanks:
    """A process needs only one."""

    def __init__(self) -> None:
        rank, self._patience = own_rank(), patience_seconds()
        self.total, self.writes_files, self._context = (
            rank.total,
            rank.number == 0,
            RankContext(rank),
        )
        try:
            store = _fresh_store(rank)
            if not distributed.is_initialized():
                distributed.init_process_group(
                    "gloo", store=store, rank=rank.number, world_size=rank.total
                )
                atexit.register(self._leave)
        except (distributed.DistError, ValueError) as error:
            raise RunError(f"Rank {rank.number} could not join the others: {error}") from None
        self._peers, self._lane = TorchrunPeers(_JOIN_SECONDS, _WAIT_SECONDS), TaskThread("rank")
        self._beats = [0] * rank.total
        self._failure = ""  # as this rank sees it
        self._verdict: Future[None] = Future()  # fails with the first failure that any rank saw
        self._leaving = threading.Event()
        own_connection = store.clone()  # type: ignore[attr-defined]
        self._beating = threading.Thread(target=self._beat, args=(own_connection,), daemon=True)
        self._beating.start()
        atexit.register(self._stop_beating)

    def _beat(self, store: Store) -> None:
        """Only this thread waits for the store. If that is lost, every rank seems silent."""
        keys = [f"beat {rank}" for rank in range(self.total)]
        with suppress(RuntimeError):
            for key in keys:
                store.add(key, 0)
            while not self._leaving.wait(BEAT_SECONDS):
                store.add(keys[self._context.rank.number], 1)
                self._beats = list(map(int, store.multi_get(keys)))
                if self._failure:
                    store.compare_set(_VERDICT, "", self._failure)
                if not self._verdict.done() and store.check([_VERDICT]):
                    self._verdict.set_exception(RunError(store.get(_VERDICT).decode()))

    def run(self, task_for: Callable[[int], Task[T]], names: Sequence[str], what: str) -> list[T]:
        if self._failure:
            raise RunError(self._failure)
        own = self._context.rank.number
        future = self._lane.submit(partial(self._together, task_for(own), what))
        silent = silent_ranks([future], self._heard, self._patience)
        if silent:
            self._fail(self._silence(silent, names, self._patience))
        if (error := future.exception()) and not isinstance(error, InputError):
            before = self._beats
            time.sleep(_INQUEST_SECONDS)
            silent = [rank for rank, beat in enumerate(self._beats) if beat <= before[rank] + 1]
            failed = f"The run failed in {names[own]}: {type(error).__name__}: {error}"
            self._fail(self._silence(silent, names, _INQUEST_SECONDS) if silent else failed)
        return future.result()

    def _heard(self) -> list[int]:
        if self._verdict.done():
            self._fail(str(self._verdict.exception()))
        return self._beats

    def _silence(self, silent: Sequence[int], names: Sequence[str], seconds: float) -> str:
        if self._context.rank.number in silent:
            return silence("torchrun's store on the first machine", seconds)
        return silence(" and ".join(names[rank] for rank in silent), seconds)

    def _fail(self, failure: str) -> NoReturn:
        """Every rank ends with the words of the first to fail."""
        self._failure = failure
        with suppress(TimeoutError):
            self._failure = str(self._verdict.exception(_INQUEST_SECONDS))
        self._context.abort()
        raise RunError(self._failure)

    def _together(self, task: Task[T], what: str) -> list[T]:
        said = [content.decode() for content in self._peers.exchange(what.encode())]
        if other := next((rank for rank, own in enumerate(said) if own != said[0]), None):
            raise InputError(
                f"Rank 0 wants to {said[0]}, but rank {other} to {said[other]}. Every rank must "
                "make the same calls, `save` among them, with the same plan and the same batches."
            )
        return list(map(decoded, self._peers.exchange(encoded(task(self._context)))))

    def close(self, freeing: Task[None] | None = None) -> None:
        """The next plan uses the same groups."""
        if freeing and not self._failure:
            wait([self._lane.submit(partial(freeing, self._context))], self._patience)

    def _stop_beating(self) -> None:
        """A thread that comes back from torch while Python shuts down aborts the process."""
        self._leaving.set()
        self._beating.join(_INQUEST_SECONDS)

    def _leave(self) -> None:
        if distributed.is_initialized() and not self._failure:
            distributed.destroy_process_group()
