"""The host's arithmetic on tied and replicated parameters.

After its last pass, each run of layers that holds any sends their gradients and pending statistics
in a `store_shared` message. While other runs still compute, the host adds its replicas' messages
and uploads the sums. Before the update, each stage loads those and the merged statistics.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from bapipe_hls._executor.backend import Piece, Tensors, overlaid, summed
from bapipe_hls._executor.task_thread import TaskThread
from bapipe_host.packing import Array, CopyMap
from bapipe_host.stage import StageImages


def sum_of_squares(arrays: Iterable[Array]) -> float:
    return sum(float(np.einsum("i,i", x, x, dtype=float)) for x in map(np.ravel, arrays))


def _add(messages: Sequence[Array], total: Array) -> None:
    """The kernels notice infinity and NaN, so this need not."""
    with np.errstate(all="ignore"):
        np.add(messages[0], messages[1] if messages[1:] else 0, out=total)
        for message in messages[2:]:
            total += message


class _Replicas(NamedTuple):
    """Stages whose `load_shared` messages have one layout, and the copies that lie in those."""

    stages: list[int]
    parts: dict[int, slice]  # by run: where its `store_shared` message belongs
    trained: list[CopyMap]
    running: list[CopyMap]


def _replicas_like(images: StageImages) -> _Replicas:
    parts, start = {}, 0
    for row in (x for x in images.manifest.actions if x.name == "store_shared"):
        parts[row.run] = slice(start, start := start + row.values_out)
    moved = [x.at(x.copy.shared_offset) for x in images.copies if x.copy.shared_offset >= 0]
    trained = [x for x in moved if x.copy.role == "trained"]
    return _Replicas([], parts, trained, [x for x in moved if x not in trained])


def _tied_among(copies: Iterable[CopyMap]) -> set[str]:
    """The parameters of which two copies hold the same value. A split layer's parts do not."""
    origins = defaultdict[str, list[Array]](list)
    for mapped in copies:
        origins[mapped.copy.name].append(mapped.origins)
    several = ((name, own) for name, own in origins.items() if len(own) > 1)
    return {name for name, own in several if np.bincount(np.concatenate(own)).max(initial=0) > 1}


class Exchange:
    """`send_ahead` takes a stage, a place in its reply, the values there and the task that sums
    them."""

    def __init__(
        self,
        images: Sequence[StageImages],
        send_ahead: Callable[[int, int, Array, Future[None]], None],
    ) -> None:
        self._images, self._send_ahead = images, send_ahead
        groups: dict[tuple[int, ...], _Replicas] = {}
        for stage, own in enumerate(images):
            if any(x.copy.shared_offset >= 0 for x in own.copies):
                if (runs := tuple(run.number for run in own.manifest.runs)) not in groups:
                    groups[runs] = _replicas_like(own)
                groups[runs].stages.append(stage)
        self._groups = list(groups.values())
        # For each stage that holds any shared copy, the number of its group.
        self.holders = {stage: i for i, group in enumerate(self._groups) for stage in group.stages}
        self._tied = _tied_among(x for group in self._groups for x in group.trained)
        self._final_parts = [
            {run: self._final_part(x, run) for run in x.parts} for x in self._groups
        ]
        self._momenta = {x.copy.name: x.copy.momentum for y in self._groups for x in y.running}
        self._totals: list[Array] = []  # the latest message for each group
        self.stored: dict[tuple[int, int], Array] = {}  # this step's messages, by stage and run
        self._adder = TaskThread("exchange") if self._groups else None
        self._sums: list[Future[None]] = []
        self._lock = threading.Lock()
        # What every copy of those statistics holds now, and what it will after the update.
        self._statistics: Tensors = {}
        self._pending: Tensors = {}

    def close(self) -> None:
        if self._adder:
            self._adder.ends(None)

    def runs_of(self, stage: int) -> list[int]:
        """Those that have a `store_shared`."""
        return list(self._groups[self.holders[stage]].parts) if stage in self.holders else []

    def begin_step(self) -> None:
        self.stored, self._sums, self._totals = {}, [], self._blank_totals()

    def _blank_totals(self) -> list[Array]:
        return [self._images[x.stages[0]].blank_message("load_shared") for x in self._groups]

    def take(self, stage: int, run: int, message: Array) -> None:
        """Takes a `store_shared` message, on any thread, and does not wait for its sum."""
        group, total = self._groups[self.holders[stage]], self._totals[self.holders[stage]]
        with self._lock:
            self.stored[stage, run] = message
            if self._adder and all((i, run) in self.stored for i in group.stages):
                messages = [self.stored[i, run] for i in group.stages]
                adding = partial(_add, messages, total[group.parts[run]])
                self._sums.append(self._adder.submit(adding))
                if (final := self._final_parts[self.holders[stage]][run]).stop > final.start:
                    for replica in group.stages:
                        self._send_ahead(replica, final.start, total[final], self._sums[-1])

    def _final_part(self, group: _Replicas, run: int) -> slice:
        """What `replies` will not change of a run's sums. Its statistics follow its gradients."""
        part = group.parts[run]
        if any(x.copy.name in self._tied for x in group.trained):
            return slice(0, 0)
        later = (x.copy.shared_offset for x in group.running if x.copy.shared_offset >= part.start)
        return slice(part.start, min([part.stop, *later]))

    def loaded(self, values: Tensors) -> None:
        self._statistics = {name: np.array(values[name], np.float32) for name in self._momenta}
        self._pending = self._statistics

    def updated(self) -> None:
        self._statistics = self._pending

    def replies(self, micro_batches: int) -> Mapping[int, Array]:
        """For each holder, once it has taken all messages of a step of that many micro-batches."""
        self._pending, self.stored = self._merged(micro_batches), {}
        for adding in self._sums:
            adding.result()
        whole = {**summed(self._pieces(tied=True)), **self._pending}
        for group, total in zip(self._groups, self._totals, strict=True):
            for mapped in (x for x in (*group.trained, *group.running) if x.copy.name in whole):
                mapped.put(total, whole[mapped.copy.name])
        return {stage: self._totals[group] for stage, group in self.holders.items()}

    def given(self, gradients: Tensors) -> None:
        """Notes that every copy has been given these gradients in some other way."""
        self._totals = self._blank_totals()
        for group, total in zip(self._groups, self._totals, strict=True):
            for mapped in group.trained:
                mapped.put(total, gradients[mapped.copy.name])

    def squares(self) -> float:
        """The sum of the squares of the shared gradients, in which each value counts once."""
        tied = self._pieces(tied=True)
        zeros = {x.parameter.name: np.zeros(x.parameter.shape, np.float32) for x in tied}
        others = (piece.values for piece in self._pieces(tied=False))
        return sum_of_squares([*overlaid(zeros, tied).values(), *others])

    def _pieces(self, tied: bool) -> list[Piece]:
        return [
            Piece(x.copy, x.origins, x.take(total))
            for group, total in zip(self._groups, self._totals, strict=True)
            for x in group.trained
            if (x.copy.name in self._tied) == tied
        ]

    def _merged(self, micro_batches: int) -> Tensors:
        """What a single BatchNorm would hold after all the step's micro-batches, in order.

        All copies start equal. From its stage's first micro-batch to its last, a copy decays by the
        momentum with each one, and gains a term from each that is its own. So its terms are what it
        holds beyond its decayed start, and they decay further with each later micro-batch.
        """
        start = {name: x.astype(float).ravel() for name, x in self._statistics.items()}
        merged = {name: self._momenta[name] ** micro_batches * x for name, x in start.items()}
        for group, stage in ((x, stage) for x in self._groups for stage in x.stages):
            own = [m for m in self._images[stage].manifest.micro_batches if m < micro_batches]
            for mapped in group.running if own else ():
                name, momentum = mapped.copy.name, mapped.copy.momentum
                decayed = momentum ** (own[-1] + 1 - own[0]) * start[name][mapped.origins]
                offset = mapped.copy.shared_offset
                run, part = next(x for x in group.parts.items() if offset < x[1].stop)
                terms = mapped.at(offset - part.start).take(self.stored[stage, run]) - decayed
                merged[name][mapped.origins] += momentum ** (micro_batches - 1 - own[-1]) * terms
        return {name: x.astype(np.float32) for name, x in merged.items()}
