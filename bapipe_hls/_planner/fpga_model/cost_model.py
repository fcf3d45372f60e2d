"""The cost model for FPGAs."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from bapipe_hls._cluster.cluster import Cluster, Worker
from bapipe_hls._fpga.isa import Place
from bapipe_hls._fpga.kernel import Kernel
from bapipe_hls._fpga.messages import Streams
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.units.memories import Counts, capacity_bytes
from bapipe_hls._fpga.units.movers import FULL_PACE
from bapipe_hls._planner.cost_model import (
    Ends,
    MemoryDemand,
    RangeTable,
    Vector,
)
from bapipe_hls._planner.execution import ExecutionPlan, Stage, StageCost
from bapipe_hls._planner.fpga_model.design import FpgaDesign, message_bytes
from bapipe_hls._planner.fpga_model.engines import EngineChoices, passes_for
from bapipe_hls._planner.fpga_model.ports import buffer_bytes, dram_pace
from bapipe_hls._planner.fpga_model.range_costs import RangeCosts
from bapipe_hls._planner.partition import partition
from bapipe_hls._planner.routes import handing_back, takes_sums_ahead, with_launches, with_store
from bapipe_hls._schedules.placement import Placement
from bapipe_hls._schedules.schedule import Schedule
from bapipe_hls._schedules.simulator import StageTimes

_LINKS = (Place.NEXT_STAGE, Place.PREVIOUS_STAGE)
_MANY_TASKS = 500  # compiling a design then takes half a second or more


class FpgaCostModel:
    """The `CostModel` of one compiled network. Its estimates come from `RangeCosts`.

    `paging` says what a stage may do with its weights in DRAM: keep a copy on chip (False), page
    them (True), or either. If it pages, its scans may hold `held` of theirs, or none.
    `windows` has `Stage.gradient_values` for each kind of worker that sets it.
    """

    pairing_effort = 600.0

    def __init__(
        self,
        network: Network,
        paging: Iterable[bool] = (False,),
        cut_points: Sequence[int] = (),
        held: int = 0,
        windows: Mapping[object, int] = {},
    ) -> None:
        self.network = network
        ways = [(pages, n) for pages in sorted(paging) for n in sorted({held * pages, 0})[::-1]]
        self._windows, self._ways = windows, list[RangeCosts]()
        sizes: Sequence[int | None] = sorted({*windows.values()}, reverse=True)
        for window, (pages, count) in product(sizes or [None], ways):
            like = next(iter(self._ways), None)
            self._ways.append(RangeCosts(network, pages, cut_points, count, window, like))
        self._costs = self._ways[-1]  # which needs the least memory
        self.tasks = sum(way.compiled_tasks for way in self._ways)  # a measure of the work
        self.micro_batches = network.micro_batches
        self.cut_points: Sequence[int] = self._costs.cut_points
        self.activation_bytes, self.gradient_bytes = (
            np.array([message_bytes(network, cuts[i]) for i in self.cut_points], float)
            for cuts in (network.training.cuts, network.gradient_cuts)
        )
        self.is_slow_to_build = self._costs.tasks > _MANY_TASKS
        self._bytes: dict[object, Counts] = {}
        self._known: dict[object, Kernel] = {}
        self._by_kind: dict[object, EngineChoices] = {}

    def _options(self, worker: Worker) -> EngineChoices:
        if worker.kind not in self._by_kind:
            window = self._windows.get(worker.kind, self._costs.gradient_values)
            ways = [way for way in self._ways if way.gradient_values == window]
            self._by_kind[worker.kind] = EngineChoices(ways, worker)
        return self._by_kind[worker.kind]

    def layer_seconds(self, worker: Worker) -> Vector:
        return self._options(worker).layer_seconds

    def weight_shares(self, worker: Worker) -> Vector:
        return np.diagonal(self._costs.persistent_bytes, 1) / capacity_bytes(worker.budget)

    def seconds(self, worker: Worker, demand: MemoryDemand | None) -> RangeTable:
        """A recomputation's launch is left out, so that this stays a bound."""
        passes = 3 if demand and demand.splits_backward else 2
        return (
            self._options(worker).best(demand).seconds + passes * worker.board.host.launch_seconds
        )

    def may_hold(self, workers: Sequence[Worker], demands: Sequence[MemoryDemand]) -> bool:
        if not all(self._options(worker).shapes for worker in workers):
            return False
        places = {(x.position, x.region): capacity_bytes(x.budget) for x in workers}
        if self._costs.persistent_bytes[0, -1] > sum(places.values()):
            return False
        found = partition(list(map(self._least_share, workers, demands)))
        return found is not None and found.largest <= 1

    def fits_dram(self, workers: Sequence[Worker], demands: Sequence[MemoryDemand]) -> bool:
        """As `may_hold`, if the chips were endless."""
        shares = (
            self._options(worker).dram_share(demand, passes_for(demand)[-1]).astype(float)
            for worker, demand in zip(workers, demands, strict=True)
        )
        found = partition(list(shares))
        return found is not None and found.largest <= 1

    def _least_share(self, worker: Worker, demand: MemoryDemand) -> RangeTable:
        """Each range's least share of on-chip memory; infinite if it overfills its DRAM bank."""
        overfills = self._options(worker).overfills_dram
        sizes = []
        for passes in passes_for(demand):
            if (key := self._costs.memory_class(passes)) not in self._bytes:
                self._bytes[key] = self._costs.bytes_on_chip(passes)
            sizes.append(np.where(overfills(demand, passes), np.inf, self._bytes[key]))
        return np.asarray(np.minimum.reduce(sizes) / capacity_bytes(worker.budget))

    def stage(
        self, worker: Worker, demands: Sequence[MemoryDemand], runs: Sequence[tuple[int, int]]
    ) -> tuple[Stage, Sequence[StageCost]] | None:
        options = self._options(worker)
        best, where = (
            (options.best(demands[0]), runs[0])
            if len(runs) == 1
            else (options.best_for_pairs(demands, runs), ())
        )
        if np.isinf(best.seconds[where]):
            return None
        shape, again = options.shapes[best.shape[where]], bool(best.recomputes[where])
        way = options.ways[int(best.way[where])]
        stage = Stage(
            worker, self._layers(runs), shape, again, 0, way.paged(runs), way.gradient_values
        )
        return stage, [self._cost(stage, x, *ends) for x, ends in zip(demands, runs, strict=True)]

    def _ways_of(self, stage: Stage) -> list[RangeCosts]:
        """Those that page what the stage does. Where its layers have no scan, there may be two."""
        runs = list(map(self._costs.where, stage.runs))
        return [way for way in self._options(stage.worker).ways if way.paged(runs) == stage.paged]

    def _layers(self, runs: Sequence[tuple[int, int]]) -> tuple[range, ...]:
        return tuple(self._costs.layers(range(*ends)) for ends in runs)

    def _cost(self, stage: Stage, demand: MemoryDemand, first: int, end: int) -> StageCost:
        worker, shape, costs, network = (
            stage.worker,
            stage.shape,
            self._ways_of(stage)[0],
            self.network,
        )
        pace = self._options(worker).pace
        passes = costs.time.pass_cycles(shape, pace).between(first, end)
        ends = costs.time.transfers(shape, pace, worker.may_stream)
        forward, backward, weights = (passes / worker.hertz).tolist()
        messages = float(ends[first] + ends[end]) / 2 / worker.hertz
        times = StageTimes(
            forward + messages,
            backward + messages + weights * (not demand.splits_backward),
            weights * demand.splits_backward,
            forward * stage.recomputes,
            update=costs.time.update_cycles(shape, pace, (first, end)) / worker.hertz,
        )
        is_first = self.cut_points[first] == stage.runs[0].start
        times = with_launches(times, worker, is_first, demand.splits_backward)
        labels = message_bytes(network, network.loss_inputs)
        fed = self.activation_bytes[0] * (first == 0) + labels * (end == len(self.cut_points) - 1)
        return StageCost(times, self.activation_bytes[first], self.gradient_bytes[end], fed)

    def pair_costs(
        self, worker: Worker, demands: Sequence[MemoryDemand], runs: Sequence[Ends]
    ) -> tuple[RangeTable, RangeTable]:
        options = self._options(worker)
        return options.best_for_pairs(demands, runs).seconds, options.pairs_share(demands, runs)

    def _copying_seconds(self, worker: Worker, size: float) -> float:
        """For a kernel to store or to load that many bytes of gradients."""
        beat = worker.board.beat_lanes(self.network.widest_beat)
        trips = 1 + self.network.tier.holds_state  # through the bank
        pace = max(trips * dram_pace(worker, beat) / FULL_PACE, 1)
        return size / (4 * beat) * pace / worker.hertz

    def _returning_seconds(
        self, cluster: Cluster, holders: Sequence[tuple[Worker, float]], sends_ahead: bool = False
    ) -> float:
        """If the host `sends_ahead`, the workers that can take their sums early have them."""
        left = [(x, 0 if sends_ahead and takes_sums_ahead(x) else size) for x, size in holders]
        return handing_back(cluster, left) + max(self._copying_seconds(*x) for x in holders)

    def all_reduce_seconds(
        self, cluster: Cluster, workers: Sequence[Worker], points: Any = slice(None)
    ) -> RangeTable:
        """If no pass hides any of it. The way to the host takes as long as the way back."""
        none, one = (self._returning_seconds(cluster, [(x, n) for x in workers]) for n in (0, 4))
        each = 2 * (one - none) + sum(4 / x.board.host.bytes_per_second for x in workers)
        return np.asarray(2 * none + each * self._costs.trained[points][:, points])

    def with_sums(
        self,
        cluster: Cluster,
        schedule: Schedule,
        placement: Placement,
        stages: Sequence[Stage],
        costs: Sequence[Sequence[StageCost]],
    ) -> Sequence[Sequence[StageCost]]:
        """Tied weights are left to the exact costs."""
        if not placement.has_replicas:
            return costs

        def size_of(run: range) -> float:
            return 4.0 * float(self._costs.trained[self._costs.where(run)])

        holders = [(x.worker, sum(map(size_of, x.runs))) for x in stages if x.is_replica]
        seconds = self._returning_seconds(cluster, holders, sends_ahead=True)

        def shared(stage: Stage, run: range, cost: StageCost) -> StageCost:
            times, size = (
                cost.times._replace(exchange=seconds * (run is stage.runs[0])),
                size_of(run),
            )
            storing = self._copying_seconds(stage.worker, size)
            ahead = size * takes_sums_ahead(stage.worker)
            times = (
                with_store(times, cluster, stage.worker, size, storing, ahead) if size else times
            )
            return cost._replace(times=times)

        return [
            [shared(x, *both) for both in zip(x.runs, own, strict=True)] if x.is_replica else own
            for x, own in zip(stages, costs, strict=True)
        ]

    def memory_share(self, worker: Worker, demand: MemoryDemand) -> RangeTable:
        options = self._options(worker)
        if not options.shapes:
            return np.full((len(self.cut_points),) * 2, np.inf)
        return np.asarray(
            np.minimum.reduce([options.least_share(demand, x) for x in passes_for(demand)])
        )

    def leanest_stage(
        self, worker: Worker, demands: Sequence[MemoryDemand], runs: Sequence[tuple[int, int]]
    ) -> Stage:
        options, demand = self._options(worker), demands[0]
        passes = min(passes_for(demand), key=lambda x: options.least_share(demand, x)[runs[0]])
        memory = self._costs.paged(runs), options.ways[-1].gradient_values
        return Stage(worker, self._layers(runs), options.shapes[0], passes.recomputes, 0, *memory)

    def build(self, cluster: Cluster, schedule: str, stages: Sequence[Stage]) -> ExecutionPlan:
        return FpgaDesign(cluster, schedule, tuple(stages), self.network, self._known)

    def tighten(self, failed: ExecutionPlan, slow: Container[int] = ()) -> None:
        assert isinstance(failed, FpgaDesign)
        self._bytes.clear()
        for index, (stage, program) in enumerate(zip(failed.stages, failed.programs, strict=True)):
            if failed.board_excesses(index):
                self._tighten_dram(program)
            if failed.chip_excesses(index) or index in slow:
                self._options(stage.worker).refuse(stage, failed.kernels[index])
            if failed.chip_excesses(index) or (self.is_slow_to_build and len(stage.runs) == 1):
                for costs in self._ways_of(stage):
                    (costs.tighten if len(stage.runs) == 1 else costs.tighten_pair)(program)
        for options in self._by_kind.values():
            options.forget()

    def _tighten_dram(self, program: Program) -> None:
        runs = [
            (
                x.passes,
                Streams(x.upstream in _LINKS, x.downstream in _LINKS),
                self._costs.where(x.layers),
            )
            for x in program.layout.runs
        ]
        if len(runs) == 1:
            self._costs.dram.tighten(*runs[0], buffer_bytes(program))
        else:
            self._costs.dram.tighten_pairs(runs, buffer_bytes(program))
