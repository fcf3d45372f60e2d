"""What a user has fixed, and the configurations among which the search may still choose."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from bapipe_hls._cluster.cluster import Cluster
from bapipe_hls._planner.cost_model import CostModel
from bapipe_hls._planner.routes import all_stream
from bapipe_hls._planner.search.cuts import Configuration
from bapipe_hls._planner.search.partitioner import Groups, Partitioner
from bapipe_hls._planner.search.replicas import cramped_last, groupings, proposals
from bapipe_hls._recipe.recipe import MAX_PASSES
from bapipe_hls._schedules.one_f_one_b import SYNCHRONOUS
from bapipe_hls._schedules.placement import Placement
from bapipe_hls._schedules.registry import DATA_PARALLEL, SCHEDULES, schedule_named

_EVERY_COUNT_UP_TO = 16  # stages; beyond it, the counts that are tried grow by a fifth
_HOPELESS = 1.5  # mixed devices can beat the ideal time, since each is better at some layers


@dataclass(frozen=True)
class Request:
    cluster: Cluster
    sizes: Sequence[int]  # of micro-batches, largest first
    stages: int | None = None  # the length of the pipeline; under `dp`, the number of replicas
    schedule: str | None = None  # as `--schedule` names it
    split_layers: bool = True
    spill_weights: bool = False
    sized_for_batchnorm: bool = False  # smaller micro-batches were left out for its sake
    replicas: int | tuple[int, ...] | None = None  # of every stage, or of each

    @property
    def data_parallel(self) -> bool:
        return self.schedule == DATA_PARALLEL

    @property
    def runs_in_a_stage(self) -> int:
        return schedule_named(self.schedule).runs_in_a_stage if self.schedule else 1

    @property
    def stage_counts(self) -> list[int]:
        """The numbers of stages to try, from the least."""
        if self.stages:
            return [self.stages]
        most = len(self.cluster.workers) // self.replica_counts(1)[0]
        steps = math.ceil(math.log(max(most / _EVERY_COUNT_UP_TO, 1), 1.2))
        large = np.geomspace(_EVERY_COUNT_UP_TO, most, steps + 1).round().astype(int).tolist()
        return sorted(
            {*range(1, min(most, _EVERY_COUNT_UP_TO) + 1), *(x for x in large if x <= most), most}
        )

    def replica_counts(self, stages: int) -> tuple[int, ...]:
        """For each stage of a pipeline that long. What is not forced is one."""
        own = self.replicas
        return own if isinstance(own, tuple) else (own or 1,) * stages

    def groupings(self, stages: int) -> Iterator[Groups]:
        return groupings(
            self.cluster, (stages,) if self.data_parallel else self.replica_counts(stages)
        )

    def streams(self, groups: Groups) -> bool:
        """Whether they form copies of one pipeline, each with stream links all the way."""
        copies = len(groups[0])
        if not self.cluster.has_fpgas or any(len(group) != copies for group in groups):
            return False
        stages = [range(i * copies, (i + 1) * copies) for i in range(len(groups))]
        placement = Placement.sharing([dict.fromkeys(own, 1) for own in stages])
        return all_stream(self.cluster, placement, list(chain(*groups)))

    def _schedule_names(self, groups: Groups) -> list[str]:
        streams = self.streams(groups)
        if self.schedule:
            needs_streams = schedule_named(self.schedule).streams and self.cluster.has_fpgas
            return [self.schedule] if streams or not needs_streams else []
        if len(groups) == 1:  # there is no link, so the schedules are all the same
            return [SYNCHRONOUS.name if len(groups[0]) == 1 else DATA_PARALLEL]
        if streams:  # then 1f1b-sno is the same as 1f1b-as
            return [name for name in SCHEDULES if name != SYNCHRONOUS.name]
        # Times through the host are not exact enough to adapt an order to them.
        return [name for name, x in SCHEDULES.items() if not (x.streams or x.adapted)]

    def on(
        self, cost_model: CostModel, groups: Groups, runs: Container[int] = (1, 2)
    ) -> list[Configuration]:
        """A configuration for each schedule that it leaves open to those workers, if that has so
        many `runs` in a stage."""
        partitioners: dict[Sequence[int], Partitioner] = {}
        found = []
        for name in self._schedule_names(groups):
            path = tuple(schedule_named(name).path(len(groups)))
            is_wanted = len(path) // len(groups) in runs
            if is_wanted and is_possible(cost_model, list(map(len, groups)), len(path)):
                if path not in partitioners:
                    partitioners[path] = Partitioner(cost_model, self.cluster, groups, path)
                found.append(Configuration(partitioners[path], name))
        return found

    def configurations(
        self, cost_models: Iterable[CostModel], stage_counts: Sequence[int] = ()
    ) -> list[Configuration]:
        """The simplest that it allows. Unless forced, they are straight pipelines and `dp`."""
        choices = []
        for count in stage_counts or self.stage_counts:
            for groups in self.groupings(count):
                choices.append(groups)
                if count > 1 and not (self.stages or self.schedule or self.replicas):
                    choices.append([list(chain(*groups))])
        runs = [self.runs_in_a_stage]
        return [x for costs in cost_models for own in choices for x in self.on(costs, own, runs)]

    def further_configurations(
        self, cost_models: Iterable[CostModel], to_beat: float
    ) -> list[Configuration]:
        """The rest: two runs in each stage, and replicas of some stages.

        It leaves out the cost models with which not even all the workers could beat that time.
        """
        if self.data_parallel or self.replicas == 1:
            return []
        counts, everyone = self.stage_counts, [self.cluster.workers]
        # With a pipeline's schedule, one stage with replicas would be `dp` by another name.
        lengths = [n for n in counts if n > 1 or self.stages]
        plain = [x for n in counts for x in self.groupings(n)]
        given = [] if self.schedule else plain
        found = []
        for costs in cost_models:
            ideal = Partitioner(costs, self.cluster, everyone, [0]).ideal_seconds
            if costs.micro_batches * ideal > _HOPELESS * to_beat:
                continue
            proposed = [] if self.replicas else [*proposals(costs, self.cluster, lengths, to_beat)]
            turned = filter(None, map(cramped_last, (*plain, *proposed)))
            found += [x for groups in given for x in self.on(costs, groups, [2])]
            found += [x for groups in proposed for x in self.on(costs, groups)]
            found += [x for groups in turned for x in self.on(costs, groups, [2])]
        return found


def is_possible(cost_model: CostModel, replicas: Sequence[int], runs: int) -> bool:
    """Each replica needs a micro-batch, and each run needs a layer."""
    count, layers = cost_model.micro_batches, len(cost_model.cut_points) - 1
    can_pair = runs == len(replicas) or len(set(replicas)) == 1
    return can_pair and max(replicas) <= count and runs <= min(layers, MAX_PASSES // count)
