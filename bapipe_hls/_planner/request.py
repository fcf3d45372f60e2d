"""What a user has fixed, and the settings that leave the rest open."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bapipe_hls._cluster.cluster import Cluster, Site
from bapipe_hls._planner.setting import Chain, Setting
from bapipe_hls._planner.workload import Workload
from bapipe_hls._recipe.recipe import MAX_PASSES
from bapipe_hls._schedules.registry import SCHEDULES

_EVERY_COUNT_UP_TO = 16  # stages; beyond it, the counts that are tried grow by a fifth
_SIMPLEST = "1f1b-sno"  # with one stage there is no link, and the schedules are all the same


@dataclass(frozen=True)
class Request:
    cluster: Cluster
    sizes: Sequence[int]  # of micro-batches, largest first
    stages: int | None = None
    schedule: str | None = None
    split_layers: bool = True
    spill_weights: bool = False
    sized_for_batchnorm: bool = False  # smaller micro-batches were left out for its sake

    @property
    def replicates(self) -> bool:
        """Whether it asks for data parallelism."""
        return self.schedule is not None and SCHEDULES[self.schedule].replicates

    @property
    def stage_counts(self) -> list[int]:
        most = len(self.cluster.sites)
        if self.stages:
            return [self.stages]
        steps = math.ceil(math.log(max(most / _EVERY_COUNT_UP_TO, 1), 1.2))
        large = np.geomspace(_EVERY_COUNT_UP_TO, most, steps + 1).round().astype(int).tolist()
        return sorted(
            {*range(1, min(most, _EVERY_COUNT_UP_TO) + 1), *(x for x in large if x <= most), most}
        )

    def schedules(self, sites: Sequence[Site]) -> list[str]:
        """On stream links 1f1b-sno is 1f1b-as, and `--stages` asks for a pipeline. Only there
        are times so exact that an order can be fitted to them."""
        streams = self.cluster.all_stream(sites)
        if self.schedule:
            runs = streams or not (SCHEDULES[self.schedule].streams and self.cluster.has_fpgas)
            return [self.schedule] * runs
        if len(sites) == 1:
            return [_SIMPLEST]
        return [
            name
            for name, schedule in SCHEDULES.items()
            if (name != _SIMPLEST if streams else not (schedule.streams or schedule.adapted))
            and not (schedule.replicates and self.stages)
        ]

    def settings(self, workloads: Iterable[Workload], counts: Sequence[int] = ()) -> list[Setting]:
        found = []
        choices = [
            sites for n in counts or self.stage_counts for sites in self.cluster.site_choices(n)
        ]
        for workload in workloads:
            for sites in choices:
                chain = Chain(workload, self.cluster, sites)
                for name in self.schedules(sites):
                    if len(sites) <= most_stages(workload, SCHEDULES[name].replicates):
                        found.append(Setting(chain, name))
        return found


def most_stages(workload: Workload, replicates: bool) -> int:
    """Each replica needs a micro-batch, and each stage of a pipeline a layer."""
    if replicates:
        return workload.micro_batches
    return min(len(workload.places) - 1, MAX_PASSES // workload.micro_batches)
