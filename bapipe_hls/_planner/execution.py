"""The planner's decisions, and the exact timeline that follows from them, on any kind of device."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from bapipe_hls._cluster.cluster import Cluster, Worker
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._planner.routes import route
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._schedules.actions import Action, most_in_flight
from bapipe_hls._schedules.placement import Placement
from bapipe_hls._schedules.registry import DATA_PARALLEL, SCHEDULES
from bapipe_hls._schedules.simulator import Event, Route, StageTimes, timeline
from bapipe_hls._schedules.validator import validate

Splits = Mapping[str, tuple[int, ...]]  # for each split layer, the channels at which parts start


@dataclass(frozen=True)
class Stage:
    """What one worker does."""

    worker: Worker
    layers: range
    engine: EngineShape | None = None  # on an FPGA
    recomputes: bool = False  # it keeps only its inputs, and runs each forward pass a second time
    share: int = 0  # for a replica, how many of the micro-batches it takes
    paged: int = 0  # how many of its weight tensors in DRAM have no copy that stays on chip

    @property
    def is_replica(self) -> bool:
        return self.share > 0

    @property
    def shape(self) -> EngineShape:
        assert self.engine
        return self.engine


class StageCost(NamedTuple):
    """A stage's own times, and the bytes that reach it for each micro-batch."""

    times: StageTimes
    activation_bytes: float
    gradient_bytes: float
    feed_bytes: float = 0


def placement_of(stages: Sequence[Stage], micro_batches: int) -> Placement:
    """Stages that have shares are replicas of the whole model. Others form a pipeline."""
    if stages[0].is_replica:
        return Placement.data_parallel([stage.share for stage in stages])
    return Placement.pipeline(len(stages), micro_batches)


def with_routes(
    cluster: Cluster, placement: Placement, stages: Sequence[Stage], costs: Sequence[StageCost]
) -> list[StageTimes]:
    """Each stage's times, with the routes of the messages that reach it."""

    def routes(senders: Sequence[int], receiver: Worker, size: float) -> dict[int, Route]:
        return {i: route(cluster, stages[i].worker, receiver, size) for i in senders}

    return [
        cost.times._replace(
            activations_from=routes(placement.upstream(i), stage.worker, cost.activation_bytes),
            gradients_from=routes(placement.downstream(i), stage.worker, cost.gradient_bytes),
            feed=route(cluster, None, stage.worker, cost.feed_bytes) if cost.feed_bytes else (),
        )
        for i, (stage, cost) in enumerate(zip(stages, costs, strict=True))
    ]


class ResourceUse(NamedTuple):
    """How much of one resource a stage takes, and how much it may."""

    name: str
    used: int
    allowed: int
    in_bytes: bool = False


class Bottleneck(NamedTuple):
    seconds: float  # for one micro-batch
    name: str


def bottleneck_of(all_times: Sequence[StageTimes]) -> Bottleneck:
    """The busiest stage or channel."""
    loads: dict[object, float] = defaultdict(float)
    names: dict[object, str] = {}
    for index, times in enumerate(all_times):
        routes = (*times.activations_from.values(), *times.gradients_from.values(), times.feed)
        for hop in chain(*routes):
            loads[hop.channel] += hop.seconds
            names.setdefault(hop.channel, f"a link to stage {index}")
    stages = [Bottleneck(times.busy, f"stage {i}") for i, times in enumerate(all_times)]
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
    def cost(self, index: int) -> StageCost: ...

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
        return DATA_PARALLEL if self.stages[0].is_replica else self.schedule

    @cached_property
    def placement(self) -> Placement:
        return placement_of(self.stages, self.micro_batches)

    def _lists(self, times: Sequence[StageTimes] = ()) -> list[Sequence[Action]]:
        recomputes = [stage.recomputes for stage in self.stages]
        return SCHEDULES[self.schedule].action_lists(self.placement, recomputes, times)

    @cached_property
    def action_lists(self) -> list[Sequence[Action]]:
        """Each stage's actions for one step, validated."""
        lists = self._lists(self.times)
        validate(lists, self.placement, self.in_flight)
        return lists

    @cached_property
    def in_flight(self) -> list[int]:
        """For each stage, the most micro-batches whose activations it holds at once."""
        return list(map(most_in_flight, self._lists()))

    def names_of(self, stage: Stage) -> list[str]:
        return list(self.layer_names[stage.layers.start : stage.layers.stop])

    def describe_stage(self, index: int) -> str:
        names = self.names_of(self.stages[index])
        ends = dict.fromkeys(map(repr, (names[0], names[-1])))
        return f"stage {index} ({' to '.join(ends)}) on {self.stages[index].worker}"

    @cached_property
    def times(self) -> list[StageTimes]:
        costs = list(map(self.cost, range(len(self.stages))))
        return with_routes(self.cluster, self.placement, self.stages, costs)

    @cached_property
    def events(self) -> list[Event]:
        """The simulated timeline of one step."""
        return timeline(self.action_lists, self.times, SCHEDULES[self.schedule].streams)

    @cached_property
    def step_seconds(self) -> float:
        return max(event.end for event in self.events)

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
        return bottleneck_of(self.times)
