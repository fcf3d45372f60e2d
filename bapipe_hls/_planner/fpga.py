"""A model as the search sees it on FPGAs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import islice, product

import numpy as np

from bapipe_hls._cluster.cluster import Cluster, Site
from bapipe_hls._fpga.compile import compile_network
from bapipe_hls._fpga.kernel import Kernel
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.bands import BandError
from bapipe_hls._fpga.shape import Extras
from bapipe_hls._fpga.units.memories import capacity_bytes
from bapipe_hls._graph import rewrites
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Role
from bapipe_hls._ir.views import ceil_div, round_up
from bapipe_hls._planner.allocation import buffer_bytes
from bapipe_hls._planner.arrangement import Arrangement, Splits, Stage, Work
from bapipe_hls._planner.costs import RangeCosts
from bapipe_hls._planner.design import Design, message_bytes
from bapipe_hls._planner.partition import partition
from bapipe_hls._planner.routes import host_all_reduce
from bapipe_hls._planner.shapes import LANES, SiteOptions, passes_for, shapes_for
from bapipe_hls._planner.workload import Holding, Table, Vector, Workload
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_hls._schedules.simulator import StageTimes

_BYTES_FOR_A_BAND_VALUE = 64  # of a region's memory; the rest is for weights
_BAND_FACTORS = (1, 1 / 4, 1 / 16, 4)
_MANY_TASKS = 1400  # laying a design out then takes a second or more
_WIDEST_TRIED = 2  # word widths, for a model that is large enough to need DRAM


class Spill(IntEnum):
    """What of the large parameters lies in DRAM."""

    NOTHING = 0
    STATE = 1  # masters, gradients and optimizer state
    WEIGHTS = 2  # even the copies that the layers read


# No layer's weights should take more than one of this many parts of a region.
_PARTS_OF_A_REGION = {Spill.NOTHING: 1, Spill.STATE: 8, Spill.WEIGHTS: 4}


class FpgaWorkload:
    def __init__(self, network: Network, pages: bool = False) -> None:
        self._network, self._costs, self._pages = network, RangeCosts(network, pages), pages
        self.micro_batches = network.micro_batches
        self.places: Sequence[int] = self._costs.places
        self.activation_bytes, self.gradient_bytes = (
            np.array([message_bytes(network, cuts[i]) for i in self.places], float)
            for cuts in (network.training.cuts, network.gradient_cuts)
        )
        self.is_slow_to_arrange = self._costs.tasks > _MANY_TASKS
        self._known: dict[object, Kernel] = {}
        self._by_kind: dict[object, SiteOptions] = {}

    def _options(self, site: Site) -> SiteOptions:
        if site.kind not in self._by_kind:
            self._by_kind[site.kind] = SiteOptions(self._costs, site)
        return self._by_kind[site.kind]

    def layer_seconds(self, site: Site) -> Vector:
        return self._options(site).layer_seconds

    def layer_shares(self, site: Site) -> Vector:
        return np.diagonal(self._costs.lasting_bytes, 1) / capacity_bytes(site.budget)

    def seconds(self, site: Site, holding: Holding | None) -> Table:
        return self._options(site).best(holding).seconds

    def may_hold(self, sites: Sequence[Site], holdings: Sequence[Holding]) -> bool:
        if not all(self._options(site).shapes for site in sites):
            return False
        found = partition(list(map(self._least_share, sites, holdings)))
        return found is not None and found[0] <= 1

    def _least_share(self, site: Site, holding: Holding) -> Table:
        """Of the chip's memory. It is infinite where the DRAM bank would be overfilled."""
        overfills = self._options(site).overfills_dram
        sizes = [
            np.where(overfills(holding, x), np.inf, self._costs.bytes_on_chip(x))
            for x in passes_for(holding)
        ]
        return np.asarray(np.minimum.reduce(sizes) / capacity_bytes(site.budget))

    def stage(
        self, site: Site, holding: Holding, first: int, end: int
    ) -> tuple[Stage, Work] | None:
        options, costs = self._options(site), self._costs
        best = options.best(holding)
        if np.isinf(best.seconds[first, end]):
            return None
        shape, again = options.shapes[best.shape[first, end]], bool(best.recomputes[first, end])
        running = costs.running_cycles(shape, options.pace)
        ends = costs.transfers(shape, options.pace, site.may_stream)
        forward, backward, weights = ((running[:, end] - running[:, first]) / site.hertz).tolist()
        messages = float(ends[first] + ends[end]) / 2 / site.hertz
        times = StageTimes(
            forward + messages,
            backward + messages + weights * (not holding.splits_backward),
            weights * holding.splits_backward,
            forward * again,
            update=float(costs.update_cycles(shape, options.pace, (first, end))) / site.hertz,
        )
        network = self._network
        labels = message_bytes(network, [network.targets.buffer, network.target_weights.buffer])
        fed = self.activation_bytes[0] * (first == 0) + labels * (end == len(self.places) - 1)
        work = Work(times, self.activation_bytes[first], self.gradient_bytes[end], fed)
        return Stage(site, costs.layers(range(first, end)), shape, again), work

    def all_reduce(self, cluster: Cluster, stages: Sequence[Stage], site: Site, work: Work) -> Work:
        size = 4.0 * self._costs.trained[0, -1]
        slowest = min(x.site.hertz * x.shape.beat_lanes for x in stages)
        seconds = host_all_reduce(cluster, [stage.site for stage in stages], size)
        return work._replace(times=work.times._replace(all_reduce=seconds + size / 2 / slowest))

    def strain(self, site: Site, holding: Holding) -> Table:
        options = self._options(site)
        if not options.shapes:
            return np.full((len(self.places),) * 2, np.inf)
        return np.asarray(
            np.minimum.reduce([options.least_strain(holding, x) for x in passes_for(holding)])
        )

    def frugal_stage(self, site: Site, holding: Holding, first: int, end: int) -> Stage:
        options = self._options(site)
        passes = min(
            passes_for(holding), key=lambda x: options.least_strain(holding, x)[first, end]
        )
        return Stage(
            site, self._costs.layers(range(first, end)), options.shapes[0], passes.recomputes
        )

    def arrange(self, cluster: Cluster, schedule: str, stages: Sequence[Stage]) -> Arrangement:
        paged = len(self._network.store.copies) * self._pages
        return Design(
            cluster,
            schedule,
            tuple(replace(x, paged=paged) for x in stages),
            self._network,
            self._known,
        )

    def learn(self, failed: Arrangement) -> None:
        assert isinstance(failed, Design)
        for index, (stage, kernel) in enumerate(zip(failed.stages, failed.kernels, strict=True)):
            layout = kernel.program.layout
            where, buffers = self._costs.where(stage.layers), buffer_bytes(kernel.program)
            if failed.board_excesses(index):
                self._costs.dram.learn(layout.passes, layout.streams, where, buffers)
            if kernel.resources.excesses(stage.site.budget):
                self._options(stage.site).refuse(stage.layers, stage.shape, layout.passes)
                self._costs.learn(kernel.program)
        for options in self._by_kind.values():
            options.forget()


@dataclass(frozen=True)
class FpgaSubject:
    graph: Graph
    recipe: Recipe
    cluster: Cluster
    spill: Spill = Spill.NOTHING

    @property
    def names(self) -> Sequence[str]:
        return [layer.name for layer in self.graph.layers]

    @property
    def sources(self) -> Sequence[Sequence[int]]:
        return rewrites.sources_of(self.graph)

    @property
    def channels(self) -> Sequence[int]:
        return list(map(rewrites.channels_of, self.graph.layers))

    def reordered(self, order: Sequence[int]) -> "FpgaSubject":
        return replace(self, graph=rewrites.reordered(self.graph, order))

    def split(self, splits: Splits) -> "FpgaSubject":
        return replace(self, graph=rewrites.split(self.graph, splits))

    @cached_property
    def _largest(self) -> Site:
        return max(self.cluster.sites, key=lambda site: site.power)

    @cached_property
    def _lanes(self) -> list[int]:
        number_format = self.recipe.number_format
        return [x for x in LANES if shapes_for(self._largest, number_format, x, Extras(), x)]

    def _weight_bytes(self, values: int) -> int:
        """On chip, at the least."""
        packed = self.recipe.number_format.packed_bytes
        if self.spill is Spill.NOTHING:
            return values * (4 * (2 + len(OPTIMIZERS[self.recipe.optimizer].moments)) + packed)
        return values * (packed or 4)

    def tiers(self, spill_weights: bool) -> Iterator["FpgaSubject"]:
        """Each keeps less on chip than the one before. What is bound to fail is left out."""
        room = sum(capacity_bytes(site.budget) for site in self.cluster.sites)
        trained = sum(
            x.value.size for x in self.graph.parameters.values() if x.role is Role.TRAINED
        )
        for spill in list(Spill)[: 2 + spill_weights]:
            subject, is_last = replace(self, spill=spill), spill == 1 + spill_weights
            if is_last or subject._weight_bytes(trained) <= room:
                yield subject

    def needed_splits(self) -> Splits:
        """With state in DRAM, large layers are cut into parts that pack well, or fit a window."""
        most = capacity_bytes(self._largest.budget) // _PARTS_OF_A_REGION[self.spill]
        lanes, splits = max(self._lanes, default=1), {}
        for layer in self.graph.layers if self.spill else ():
            channels = rewrites.channels_of(layer)
            size = self._weight_bytes(rewrites.split_values(layer)) if channels > lanes else 0
            if size > most:
                widest = max(channels * most // size // lanes, 1) * lanes
                step = round_up(ceil_div(channels, ceil_div(channels, widest)), lanes)
                splits[layer.name] = tuple(range(step, channels, step))
        return splits

    def workloads(self, sizes: Sequence[int]) -> Sequence[Workload]:
        if self.spill:
            return next(filter(None, self._banded(sizes)), [])
        return [self._workload(n, lanes, None) for lanes in self._lanes for n in sizes]

    def fallbacks(self, sizes: Sequence[int]) -> Iterator[Sequence[Workload]]:
        """Activations leave the chip only where they must."""
        return islice(filter(None, self._banded(sizes)), bool(self.spill), None)

    def _banded(self, sizes: Sequence[int]) -> Iterator[list[Workload]]:
        """Bands are cut from single samples, so a larger micro-batch only saves on the gradients'
        traffic. It is tried while it leaves two for each region."""
        most = self.recipe.batch // (2 * len(self.cluster.sites))
        sizes = sorted(
            {max((n for n in sizes if n <= most), default=sizes[-1]), sizes[-1]}, reverse=True
        )
        usual = (
            1 << (capacity_bytes(self._largest.budget) // _BYTES_FOR_A_BAND_VALUE).bit_length() - 1
        )
        for factor in _BAND_FACTORS:
            found = []
            for lanes, samples in product(self._lanes[:_WIDEST_TRIED], sizes):
                with suppress(BandError):
                    found.append(
                        self._workload(samples, lanes, max(int(usual * factor), 64 * lanes))
                    )
            yield found

    def like(self, arrangement: Arrangement) -> Workload:
        assert isinstance(arrangement, Design)
        network = arrangement.network
        pages = any(stage.paged for stage in arrangement.stages)
        subject = replace(self, spill=Spill(network.tier.holds_state + pages))
        return subject._workload(network.samples, network.lanes, network.tier.band_values)

    def _workload(self, samples: int, lanes: int, band_values: int | None) -> Workload:
        network = compile_network(
            self.graph, self.recipe, samples, lanes, band_values, bool(self.spill)
        )
        if band_values:  # it must have bands too
            _ = network.prediction
        return FpgaWorkload(network, self.spill is Spill.WEIGHTS)
