"""A model as the search sees it on GPUs and CPUs, and an arrangement there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bapipe_hls._cluster.cluster import Cluster, Site
from bapipe_hls._cluster.units import format_size
from bapipe_hls._planner.arrangement import Arrangement, Splits, Stage, Use, Work
from bapipe_hls._planner.gpu.footprint import Footprint, Load, loads_of, running
from bapipe_hls._planner.gpu.profile import Overheads, Profile, update_traffic
from bapipe_hls._planner.routes import ring_all_reduce
from bapipe_hls._planner.workload import Holding, Table, Vector, Workload, over_ranges, places_for
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_hls._schedules.registry import SCHEDULES
from bapipe_hls._schedules.simulator import StageTimes

_MOST_PLACES = 768


class Totals:
    """Running totals over a profile's nodes, by cut."""

    def __init__(self, profile: Profile, recipe: Recipe) -> None:
        nodes, self._optimizer = profile.nodes, recipe.optimizer
        self._overheads = defaultdict(Overheads, profile.overheads)
        seconds = {name: running(x.seconds[name] for x in nodes) for name in nodes[0].seconds}
        self.seconds = {name: own[:, :3] for name, own in seconds.items()}
        self.apart = {name: own[:, 3] for name, own in seconds.items()}
        self.trained = running(x.trained_bytes for x in nodes)
        copies = 2 + len(OPTIMIZERS[recipe.optimizer].moments)
        self.lasting = copies * self.trained + running(x.frozen_bytes for x in nodes)
        self.footprint = Footprint(profile)
        self.activations, self.gradients = self.footprint.activations, self.footprint.gradients

    def memory(self, first: Any, end: Any, holding: Holding, recomputes: bool) -> Any:
        """For numbers or arrays of them."""
        in_flight, splits = holding.in_flight, holding.splits_backward
        passing = self.footprint.bound(first, end, in_flight, recomputes, splits)
        return self.lasting[end] - self.lasting[first] + passing

    def work(self, stage: Stage, splits_backward: bool) -> Work:
        first, end, device = stage.layers.start, stage.layers.stop, stage.site.device
        seconds, apart = self.seconds[device.name], self.apart[device.name]
        forward, backward, weights = (seconds[end] - seconds[first]).tolist()
        traffic = update_traffic(float(self.trained[end] - self.trained[first]), self._optimizer)
        rate, control, per_byte = self._overheads[device.name]
        onward = float(self.activations[first] * (first > 0) + self.activations[end]) * per_byte
        back = float(self.gradients[first] + self.gradients[end]) * per_byte
        times = StageTimes(
            forward + onward,
            backward + back + weights * (not splits_backward),
            (weights + float(apart[end] - apart[first])) * splits_backward,
            forward * stage.recomputes,
            report=control,
            update=traffic / (rate or device.memory.bytes_per_second),
        )
        return Work(times, float(self.activations[first]), float(self.gradients[end]))

    def with_all_reduce(
        self, cluster: Cluster, stages: Sequence[Stage], site: Site, work: Work
    ) -> Work:
        """As in DDP, a layer's gradients leave as soon as the last backward pass has made them.

        That hides none of the time that the exchange takes from the device itself.
        """
        seconds = ring_all_reduce(cluster, [stage.site for stage in stages], self.trained[-1])
        if not seconds or not self.trained[-1]:
            return work
        # At each cut, the backward time that is still to come, and the gradients not yet made.
        to_come, unmade = self.seconds[site.device.name][:-1, 1:].sum(axis=1), self.trained[1:]
        exposed = float((seconds * unmade / self.trained[-1] - to_come).max())
        moved = 4 * (1 - 1 / len(stages)) * float(self.trained[-1])
        lost = moved * self._overheads[site.device.name].seconds_per_byte
        seconds, exposed = max(seconds, lost), max(exposed, lost)
        return work._replace(
            times=work.times._replace(all_reduce=seconds, head_start=seconds - exposed)
        )


@dataclass(frozen=True, eq=False)
class ProfiledDesign(Arrangement):
    profile: Profile
    trained_by: Recipe

    @property
    def recipe(self) -> Recipe:
        return self.trained_by

    @property
    def samples(self) -> int:
        return self.profile.samples

    @cached_property
    def layer_names(self) -> Sequence[str]:
        return [node.name for node in self.profile.nodes]

    @property
    def splits(self) -> Splits:
        return self.profile.splits

    @cached_property
    def _totals(self) -> Totals:
        return Totals(self.profile, self.recipe)

    def work(self, index: int) -> Work:
        stage = self.stages[index]
        work = self._totals.work(stage, SCHEDULES[self.schedule].splits_backward)
        return (
            self._totals.with_all_reduce(self.cluster, self.stages, stage.site, work)
            if stage.share
            else work
        )

    def activation_bytes(self, index: int) -> int:
        """The peak of all but the weights, their gradients and the optimizer's state."""
        stage, splits = self.stages[index], SCHEDULES[self.schedule].splits_backward
        peak = partial(self._totals.footprint.peak, stage.layers.start, stage.layers.stop)
        is_plain = self._totals.footprint.is_plain
        loads = {Load(self.in_flight[index])} if is_plain else loads_of(self.action_lists[index])
        return round(float(max(peak(load, stage.recomputes, splits) for load in loads)))

    def _lasting_bytes(self, index: int) -> int:
        layers, totals = self.stages[index].layers, self._totals.lasting
        return round(float(totals[layers.stop] - totals[layers.start]))

    def memory_bytes(self, index: int) -> int:
        return self._lasting_bytes(index) + self.activation_bytes(index)

    def layer_seconds(self, index: int) -> dict[str, float]:
        stage, splits = self.stages[index], SCHEDULES[self.schedule].splits_backward
        nodes = self.profile.nodes[stage.layers.start : stage.layers.stop]
        return {
            name: x.forward * (1 + stage.recomputes) + x.backward + x.weights + x.apart * splits
            for name, x in ((node.name, node.seconds[stage.site.device.name]) for node in nodes)
        }

    def uses(self, index: int) -> list[Use]:
        allowed = self.stages[index].site.device.memory.bytes
        return [Use("Memory", self.memory_bytes(index), allowed, in_bytes=True)]

    def excesses(self, index: int) -> list[str]:
        [(_, used, allowed, _)] = self.uses(index)
        if used <= allowed:
            return []
        sizes = map(format_size, (used, allowed, used - allowed))
        return ["{} of memory where it has {} ({} too much)".format(*sizes)]

    def memory_use(self, index: int) -> str:
        return (
            f"{format_size(self._lasting_bytes(index))} of weights, gradients and optimizer state "
            f"and {format_size(self.activation_bytes(index))} of activations"
        )


class ProfiledWorkload:
    is_slow_to_arrange = False

    def __init__(self, profile: Profile, recipe: Recipe) -> None:
        self._profile, self._recipe, self._totals = profile, recipe, Totals(profile, recipe)
        self.micro_batches = recipe.batch // profile.samples
        self.places: Sequence[int] = places_for(self._totals.activations.tolist(), _MOST_PLACES)
        self._cuts = np.array(self.places)
        self.activation_bytes = self._totals.activations[self._cuts]
        self.gradient_bytes = self._totals.gradients[self._cuts]

    def _running(self, site: Site) -> Vector:
        return np.take(self._totals.seconds[site.device.name], self._cuts, axis=0)

    def layer_seconds(self, site: Site) -> Vector:
        return np.asarray(np.diff(self._running(site).sum(axis=1)))

    def layer_shares(self, site: Site) -> Vector:
        return np.asarray(np.diff(self._totals.lasting[self._cuts]) / site.device.memory.bytes)

    def _needed(self, holding: Holding, recomputes: bool) -> Table:
        first, end = self._cuts[:, None], self._cuts[None, :]
        return np.asarray(self._totals.memory(first, end, holding, recomputes))

    def seconds(self, site: Site, holding: Holding | None) -> Table:
        passes = self._running(site)
        if holding is None:
            return over_ranges(passes.sum(axis=1))
        apart = self._totals.apart[site.device.name][self._cuts] * holding.splits_backward
        table: Table | float = np.inf
        for again in holding.options[::-1]:
            seconds = over_ranges(passes.sum(axis=1) + apart + again * passes[:, 0])
            table = np.where(
                self._needed(holding, again) <= site.device.memory.bytes, seconds, table
            )
        return np.asarray(table)

    def may_hold(self, sites: Sequence[Site], holdings: Sequence[Holding]) -> bool:
        least = self._totals.lasting[-1] + self._totals.footprint.kept[-1]
        return bool(least <= sum(site.device.memory.bytes for site in sites))

    def _stage(self, site: Site, first: int, end: int, recomputes: bool) -> Stage:
        return Stage(site, range(self.places[first], self.places[end]), None, recomputes)

    def stage(
        self, site: Site, holding: Holding, first: int, end: int
    ) -> tuple[Stage, Work] | None:
        for again in holding.options:
            needed = self._totals.memory(self.places[first], self.places[end], holding, again)
            if needed <= site.device.memory.bytes:
                stage = self._stage(site, first, end, again)
                return stage, self._totals.work(stage, holding.splits_backward)
        return None

    def all_reduce(self, cluster: Cluster, stages: Sequence[Stage], site: Site, work: Work) -> Work:
        return self._totals.with_all_reduce(cluster, stages, site, work)

    def strain(self, site: Site, holding: Holding) -> Table:
        return self._needed(holding, holding.options[-1]) / site.device.memory.bytes

    def frugal_stage(self, site: Site, holding: Holding, first: int, end: int) -> Stage:
        return self._stage(site, first, end, holding.options[-1])

    def arrange(self, cluster: Cluster, schedule: str, stages: Sequence[Stage]) -> Arrangement:
        return ProfiledDesign(cluster, schedule, tuple(stages), self._profile, self._recipe)

    def learn(self, failed: Arrangement) -> None:
        raise AssertionError("its estimates are the design's own figures")


@dataclass(frozen=True)
class ProfiledSubject:
    profile_for: Callable[[int], Profile]  # by the samples in a micro-batch
    recipe: Recipe
    any_size: int

    @cached_property
    def _example(self) -> Profile:
        return self.profile_for(self.any_size)

    @property
    def names(self) -> Sequence[str]:
        return [node.name for node in self._example.nodes]

    @property
    def sources(self) -> Sequence[Sequence[int]]:
        return self._example.sources

    @property
    def channels(self) -> Sequence[int]:
        return [node.channels for node in self._example.nodes]

    def reordered(self, order: Sequence[int]) -> "ProfiledSubject":
        return replace(self, profile_for=lambda samples: self.profile_for(samples).reordered(order))

    def split(self, splits: Splits) -> "ProfiledSubject":
        return replace(self, profile_for=lambda samples: self.profile_for(samples).split(splits))

    def workloads(self, sizes: Sequence[int]) -> Sequence[Workload]:
        return [ProfiledWorkload(self.profile_for(samples), self.recipe) for samples in sizes]

    def tiers(self, spill_weights: bool) -> Iterable["ProfiledSubject"]:
        return [self]

    def needed_splits(self) -> Splits:
        return {}

    def fallbacks(self, sizes: Sequence[int]) -> Iterable[Sequence[Workload]]:
        return ()

    def like(self, arrangement: Arrangement) -> Workload:
        return self.workloads([arrangement.samples])[0]
