"""The planner's decisions, and the exact timeline that follows from them, on any kind of device."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby
from typing import NamedTuple, TypeVar

from bapipe_hls._cluster.cluster import Cluster, Worker
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._planner.routes import route, stream_edges
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._schedules.actions import Action
from bapipe_hls._schedules.one_f_one_b import SYNCHRONOUS
from bapipe_hls._schedules.placement import Placement
from bapipe_hls._schedules.registry import DATA_PARALLEL, SCHEDULES
from bapipe_hls._schedules.simulator import Event, Route, StageTimes, step_length, timeline
from bapipe_hls._schedules.validator import validate

Splits = Mapping[str, tuple[int, ...]]  # for each split layer, the channels at which parts start


@dataclass(frozen=True)
class Stage:
    """What one worker does."""

    worker: Worker
    runs: tuple[range, ...]  # the layers of each run that it holds, in the model's order
    engine: EngineShape | None = None  # on an FPGA
    recomputes: bool = False  # it keeps only its inputs, and runs each forward pass a second time
    share: int = 0  # for a replica, how many of the micro-batches it takes
    paged: int = 0  # how many of its weight tensors in DRAM have no copy that stays on chip
    gradient_values: int | None = None  # the size of its window for gradients, if that is set

    @property
    def layers(self) -> range:
        """Of a stage that holds one run."""
        (only,) = self.runs
        return only

    @property
    def is_replica(self) -> bool:
        return self.share > 0

    @property
    def shape(self) -> EngineShape:
        assert self.engine
        return self.engine


class StageCost(NamedTuple):
    """A run's own times in one stage, and the bytes that reach it for each micro-batch."""

    times: StageTimes
    activation_bytes: float
    gradient_bytes: float
    feed_bytes: float = 0


def runs_of(stages: Sequence[Stage]) -> list[range]:
    return sorted({run for stage in stages for run in stage.runs}, key=lambda run: run.start)


def groups_of(stages: Sequence[Stage]) -> list[list[Worker]]:
    """A stage's replicas follow one another."""
    return [[x.worker for x in own] for _, own in groupby(stages, key=lambda x: x.runs)]


def placement_of(stages: Sequence[Stage], micro_batches: int) -> Placement:
    """Stages that hold the same layers are replicas, and take their shares of the micro-batches."""
    shares: dict[range, dict[int, int]] = {run: {} for run in runs_of(stages)}
    for index, stage in enumerate(stages):
        for run in stage.runs:
            shares[run][index] = stage.share or micro_batches
    return Placement.sharing(list(shares.values()))


def with_routes(
    cluster: Cluster,
    placement: Placement,
    stages: Sequence[Stage],
    costs: Sequence[Sequence[StageCost]],
) -> list[dict[int, StageTimes]]:
    """The times of each stage's runs, with the routes of the messages that reach them."""
    workers = [stage.worker for stage in stages]
    streams = stream_edges(cluster, placement, workers)

    def routes(stage: int, run: int, step: int, size: float) -> dict[int, Route]:
        return {
            peer: route(cluster, workers[peer], workers[stage], size, (peer, stage) in streams)
            for peer in placement.peers(stage, run, step)
        }

    return [
        {
            run: cost.times._replace(
                activations_from=routes(i, run, -1, cost.activation_bytes),
                gradients_from=routes(i, run, 1, cost.gradient_bytes),
                feed=route(cluster, None, workers[i], cost.feed_bytes) if cost.feed_bytes else (),
            )
            for run, cost in zip(placement.runs_of(i), own, strict=True)
        }
        for i, own in enumerate(costs)
    ]


def summed(run_times: Sequence[Mapping[int, StageTimes]]) -> list[StageTimes]:
    return [reduce(StageTimes.plus, own.values()) for own in run_times]


class ResourceUse(NamedTuple):
    """How much of one resource a stage takes, and how much it may."""

    name: str
    used: int
    allowed: int
    in_bytes: bool = False


class Bottleneck(NamedTuple):
    seconds: float  # for one micro-batch
    name: str


def bottleneck_of(
    placement: Placement, run_times: Sequence[Mapping[int, StageTimes]]
) -> Bottleneck:
    """The busiest stage or channel. A replica's load is spread over all the micro-batches."""
    loads: dict[object, float] = defaultdict(float)
    names: dict[object, str] = {}
    stages, total = [], placement.micro_batches
    for index, own in enumerate(run_times):
        taken = placement.micro_batches_of(index)
        busy = sum(times.busy for times in own.values())
        stages.append(Bottleneck(busy * (len(taken) / total), f"stage {index}"))
        for run, times in own.items():
            routes = [(times.feed, len(taken))]
            for step, by_peer in ((-1, times.activations_from), (1, times.gradients_from)):
                counts = placement.messages(index, run, step)
                routes += [(hops, counts[peer]) for peer, hops in by_peer.items()]
            for hop, count in ((hop, count) for hops, count in routes for hop in hops):
                loads[hop.channel] += hop.seconds * (count / total)
                names.setdefault(hop.channel, f"a link to stage {index}")
    links = [Bottleneck(loads[channel], name) for channel, name in names.items()]
    return max([*stages, *links], key=lambda found: found.seconds)


@dataclass(frozen=True, eq=False)
class ExecutionPlan(ABC):
    """A whole set of decisions. A subclass for each kind of device says what a stage costs.

    Methods that take an `index` are about that stage.
    """

    cluster: Cluster
    schedule: str  # a key of `SCHEDULES`, and so never "dp"
    stages: tuple[Stage, ...]

    @property
    @abstractmethod
    def recipe(self) -> Recipe: ...

    @property
    @abstractmethod
    def samples(self) -> int:
        """The size of a micro-batch."""

    @property
    @abstractmethod
    def layer_names(self) -> Sequence[str]: ...

    @property
    @abstractmethod
    def splits(self) -> Splits: ...

    @property
    @abstractmethod
    def basis(self) -> str:
        """In words, where the layers' times come from."""

    @abstractmethod
    def costs(self, index: int) -> Sequence[StageCost]:
        """One for each of the stage's runs. The first has what the stage does once in a step."""

    @abstractmethod
    def memory_bytes(self, index: int) -> int:
        """The most that a stage holds at once. On an FPGA, this is what lies on the chip."""

    @abstractmethod
    def layer_seconds(self, index: int) -> dict[str, float]:
        """The time of each of a stage's layers, over all the passes of one micro-batch."""

    @abstractmethod
    def uses(self, index: int) -> list[ResourceUse]:
        """What a stage takes of each of its worker's resources."""

    @abstractmethod
    def excesses(self, index: int) -> list[str]:
        """In words, each resource of a stage that is over budget."""

    def kernel_excesses(self, index: int) -> list[str]:
        """The excesses that would keep a stage from running anywhere, even in emulation."""
        return self.excesses(index)

    @abstractmethod
    def memory_use(self, index: int) -> str:
        """In words, what fills a stage's memory."""

    @property
    def micro_batches(self) -> int:
        return self.recipe.batch // self.samples

    @property
    def splits_backward(self) -> bool:
        return SCHEDULES[self.schedule].splits_backward

    @property
    def fits(self) -> bool:
        return not any(map(self.excesses, range(len(self.stages))))

    @property
    def schedule_name(self) -> str:
        """The name that users, plan files and manifests give it, which may be "dp"."""
        is_whole = len(self.runs) == 1 and self.schedule == SYNCHRONOUS.name
        return DATA_PARALLEL if is_whole and self.stages[0].is_replica else self.schedule

    @cached_property
    def runs(self) -> list[range]:
        """The layers of each run."""
        return runs_of(self.stages)

    @property
    def groups(self) -> list[list[Worker]]:
        """For each position in the pipeline, the workers of its replicas."""
        return groups_of(self.stages)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the decisions. Plans that differ in any of them have different ones."""
        stages = [
            (x.worker.position, x.worker.region, self.names_of(x), *map(len, x.runs), x.share)
            for x in self.stages
        ]
        shapes = [x.shape for x in self.stages if x.engine]
        engines = [(x.lanes, x.rows, x.columns, x.vector_lanes) for x in shapes]
        memory = [(x.recomputes, x.paged, *filter(None, [x.gradient_values])) for x in self.stages]
        step = self.recipe, self.samples, self.schedule_name
        described = str(self.cluster), step, stages, engines, memory
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    @cached_property
    def placement(self) -> Placement:
        return placement_of(self.stages, self.micro_batches)

    @cached_property
    def action_lists(self) -> list[Sequence[Action]]:
        """Each stage's actions for one step, validated."""
        recomputes = [stage.recomputes for stage in self.stages]
        lists = SCHEDULES[self.schedule].action_lists(self.placement, recomputes, self.run_times)
        validate(lists, self.placement, self.slots)
        return lists

    @cached_property
    def slots(self) -> list[dict[int, int]]:
        """For each run of each stage, the most micro-batches whose activations it holds at once."""
        return [SCHEDULES[self.schedule].slots(self.placement, i) for i in range(len(self.stages))]

    @cached_property
    def in_flight(self) -> list[int]:
        """For each stage, the most micro-batches that any of its runs holds at once."""
        return [max(own.values()) for own in self.slots]

    def names_of(self, stage: Stage) -> list[str]:
        return [self.layer_names[layer] for run in stage.runs for layer in run]

    def describe_stage(self, index: int) -> str:
        stage, names = self.stages[index], self.layer_names
        ends = (dict.fromkeys(repr(names[x[end]]) for end in (0, -1)) for x in stage.runs)
        return f"stage {index} ({' and '.join(map(' to '.join, ends))}) on {stage.worker}"

    @cached_property
    def run_times(self) -> list[dict[int, StageTimes]]:
        """For each stage, the times of each of its runs."""
        costs = list(map(self.costs, range(len(self.stages))))
        return with_routes(self.cluster, self.placement, self.stages, costs)

    @cached_property
    def times(self) -> list[StageTimes]:
        """For each stage, the times of all its runs together."""
        return summed(self.run_times)

    @cached_property
    def events(self) -> list[Event]:
        """The simulated timeline of one step."""
        return timeline(self.action_lists, self.run_times, SCHEDULES[self.schedule].streams)

    @cached_property
    def step_seconds(self) -> float:
        return step_length(self.action_lists, self.run_times, SCHEDULES[self.schedule].streams)[0]

    def share_of(self, index: int) -> int:
        """How many of a step's micro-batches pass through a stage."""
        return len(self.placement.micro_batches_of(index))

    def busy_seconds(self, index: int) -> float:
        """How long a stage computes in one step."""
        return self.times[index].in_a_step(self.share_of(index))

    @property
    def bubble(self) -> float:
        """The share of a step for which the average stage waits."""
        busy = sum(map(self.busy_seconds, range(len(self.stages))))
        return max(0.0, 1 - busy / (len(self.stages) * self.step_seconds))

    @property
    def bottleneck(self) -> Bottleneck:
        return bottleneck_of(self.placement, self.run_times)


_Plan = TypeVar("_Plan", bound=ExecutionPlan)


def moved_to(cluster: Cluster, plan: _Plan) -> _Plan:
    """The same stages on the corresponding workers of `cluster`."""
    workers = {(worker.position, worker.region): worker for worker in cluster.workers}
    stages = (replace(x, worker=workers[x.worker.position, x.worker.region]) for x in plan.stages)
    return replace(plan, cluster=cluster, stages=tuple(stages))
