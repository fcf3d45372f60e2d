"""Which stage holds each run of layers, and which micro-batches it takes there.

The model is cut into runs of consecutive layers, numbered in the order of the forward pass. A run
has one or more replicas, which share out a step's micro-batches. Each replica lies in a stage: one
device or die region, with one list of actions.

    a pipeline          run 0 -> stage 0        run 1 -> stage 1      run 2 -> stage 2
    data parallelism    run 0 -> stages 0, 1, 2
    a replicated stage  run 0 -> stages 0, 1    run 1 -> stage 2
    a V shape           runs 0, 3 -> stage 0    runs 1, 2 -> stage 1

The planner makes only the first two. The validator, the simulator and the torch backend take all
four, and their tests build the others by hand.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from bapipe_hls._schedules.actions import AROUND, TRANSFERS, Action, Edge, Kind


class Replica(NamedTuple):
    """One copy of a run of layers."""

    stage: int
    micro_batches: range


@dataclass(frozen=True)
class Placement:
    runs: tuple[tuple[Replica, ...], ...]  # for each run of layers, its replicas

    @staticmethod
    @lru_cache(maxsize=256)  # the search asks for the same few again and again
    def pipeline(stages: int, micro_batches: int) -> "Placement":
        """Stage i holds run i, and every micro-batch passes through all of them."""
        return Placement(tuple((Replica(i, range(micro_batches)),) for i in range(stages)))

    @staticmethod
    def data_parallel(shares: Sequence[int]) -> "Placement":
        """Each stage holds the whole model. Stage i takes the next `shares[i]` micro-batches."""
        ends = pairwise(accumulate(shares, initial=0))
        return Placement((tuple(Replica(i, range(*own)) for i, own in enumerate(ends)),))

    @cached_property
    def _by_stage(self) -> list[dict[int, range]]:
        """For each stage, its runs and the micro-batches that it takes in each."""
        stages = 1 + max(replica.stage for replicas in self.runs for replica in replicas)
        found: list[dict[int, range]] = [{} for _ in range(stages)]
        for run, replicas in enumerate(self.runs):
            for stage, micro_batches in replicas:
                found[stage][run] = micro_batches
        return found

    @property
    def stage_count(self) -> int:
        return len(self._by_stage)

    @property
    def micro_batches(self) -> int:
        """How many a step has."""
        return sum(len(replica.micro_batches) for replica in self.runs[0])

    @property
    def has_replicas(self) -> bool:
        """Whether any run lies in several stages, which must then sum their gradients."""
        return any(len(replicas) > 1 for replicas in self.runs)

    def stages_of(self, run: int) -> list[int]:
        """The stages that hold a replica of the run."""
        return [replica.stage for replica in self.runs[run]]

    def stage_for(self, run: int, micro_batch: int) -> int:
        """The stage in which a micro-batch passes through the run."""
        return next(stage for stage, own in self.runs[run] if micro_batch in own)

    def runs_of(self, stage: int) -> list[int]:
        return list(self._by_stage[stage])

    def micro_batches_of(self, stage: int, run: int | None = None) -> range:
        """Those that the stage takes in that run, or else in its first."""
        own = self._by_stage[stage]
        return own[min(own) if run is None else run]

    def upstream(self, stage: int) -> list[int]:
        """The stages that send it activations, and take its gradients."""
        return self._peers(stage, -1)

    def downstream(self, stage: int) -> list[int]:
        """The stages that take its activations, and send it gradients."""
        return self._peers(stage, 1)

    def _peers(self, stage: int, step: int) -> list[int]:
        found = (
            peer
            for run, own in self._by_stage[stage].items()
            if 0 <= run + step < len(self.runs)
            for peer, theirs in self.runs[run + step]
            if any(micro_batch in theirs for micro_batch in own)
        )
        return list(dict.fromkeys(found))

    @property
    def edges(self) -> list[Edge]:
        """Every (sender, receiver) that carries messages. Each is followed by its way back."""
        pairs = ((a, b) for a in range(self.stage_count) for b in self.downstream(a))
        return list(dict.fromkeys(edge for a, b in pairs for edge in ((a, b), (b, a))))

    def action(self, kind: Kind, micro_batch: int, run: int) -> Action:
        """An action of that run. If it is a transfer, it names the stage at the other end."""
        if kind not in TRANSFERS:
            return Action(kind, micro_batch, False, run)
        peer = self.stage_for(run + TRANSFERS[kind], micro_batch)
        return Action(kind, micro_batch, False, run, peer)

    def with_transfers(self, passes: Iterable[Action]) -> Iterator[Action]:
        """Puts each pass, or each pair of passes, between its receives and its sends."""
        together: list[Action] = []
        for action in passes:
            together.append(action)
            if not action.paired:
                yield from self._transfers(together, 0)
                yield from together
                yield from self._transfers(together, 1)
                together = []

    def _transfers(self, passes: Sequence[Action], side: int) -> Iterator[Action]:
        for x in passes:
            if x.kind in AROUND:
                kind = AROUND[x.kind][side]
                if 0 <= x.run + TRANSFERS[kind] < len(self.runs):
                    yield self.action(kind, x.micro_batch, x.run)

    def ending(self, stage: int) -> list[Action]:
        """The last actions of a stage's step: an all-reduce for each replica, and the update."""
        runs = self.runs_of(stage)
        sums = (Action(Kind.ALL_REDUCE, run=run) for run in runs if len(self.runs[run]) > 1)
        return [*sums, Action(Kind.UPDATE, run=runs[0])]

    def prediction_lists(self, micro_batches: range) -> list[list[Action]]:
        """Each stage's actions for forward passes alone, on any number of micro-batches.

        They all go through the first replica of each run, and the other replicas do nothing.
        """
        path = Placement(tuple((Replica(own[0].stage, micro_batches),) for own in self.runs))
        lists: list[list[Action]] = [[] for _ in range(self.stage_count)]
        for micro_batch in micro_batches:
            for run, (replica,) in enumerate(path.runs):
                forward = Action(Kind.FORWARD, micro_batch, False, run)
                lists[replica.stage] += path.with_transfers([forward])
        return lists
