"""What the search needs to know of a model at one micro-batch size, on any kind of device."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._cluster.cluster import Cluster, Site
from bapipe_hls._fpga.passes.messages import Streams
from bapipe_hls._planner.arrangement import Arrangement, Splits, Stage, Work
from bapipe_hls._schedules.schedule import Recomputes

Table = NDArray[np.float64]  # by [first place, end place]; a place is a cut that may be made
Vector = NDArray[np.float64]


class Holding(NamedTuple):
    """What a schedule and a choice of sites ask of a stage's memory."""

    in_flight: int
    recomputes: Recomputes = "never"
    splits_backward: bool = False
    streams: Streams = Streams()  # a stream link's messages wait in its DRAM
    bank_sharers: int = 1  # the stages that draw on its DRAM bank, itself among them

    @property
    def options(self) -> tuple[bool, ...]:
        """Whether to recompute. With one micro-batch in flight, that saves nothing."""
        if self.recomputes == "if needed" and self.in_flight > 1:
            return (False, True)
        return (self.recomputes == "always",)


class Workload(Protocol):
    micro_batches: int
    places: Sequence[int]  # how many layers lie before each
    activation_bytes: Vector  # across each place
    gradient_bytes: Vector
    is_slow_to_arrange: bool  # so the search makes do with estimates where it can

    def layer_seconds(self, site: Site) -> Vector:
        """From each place to the next, for one micro-batch."""

    def layer_shares(self, site: Site) -> Vector:
        """From each place to the next, about how much of the site's memory the weights take."""

    def seconds(self, site: Site, holding: Holding | None) -> Table:
        """For one micro-batch; infinite where the range does not fit. With None, all fit."""

    def may_hold(self, sites: Sequence[Site], holdings: Sequence[Holding]) -> bool:
        """A quick test that spares a hopeless setting all other work."""

    def stage(
        self, site: Site, holding: Holding, first: int, end: int
    ) -> tuple[Stage, Work] | None:
        """None if it does not fit."""

    def all_reduce(self, cluster: Cluster, stages: Sequence[Stage], site: Site, work: Work) -> Work:
        """A replica's work, with its exchange of gradients."""

    def strain(self, site: Site, holding: Holding) -> Table:
        """The share of the site's memory that each range takes at its most frugal."""

    def frugal_stage(self, site: Site, holding: Holding, first: int, end: int) -> Stage: ...

    def arrange(self, cluster: Cluster, schedule: str, stages: Sequence[Stage]) -> Arrangement: ...

    def learn(self, failed: Arrangement) -> None:
        """From an arrangement that fits by the estimates, but not when it is laid out."""


class Subject(Protocol):
    """A model as the planner may rewrite it: in another running order, or with layers split."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def sources(self) -> Sequence[Sequence[int]]:
        """For each layer, the layers that it reads."""

    @property
    def channels(self) -> Sequence[int]:
        """For each layer, among how many channels it can be split."""

    def reordered(self, order: Sequence[int]) -> "Subject": ...

    def split(self, splits: Splits) -> "Subject": ...

    def workloads(self, sizes: Sequence[int]) -> Sequence[Workload]:
        """For micro-batches of those sizes, from the fastest kind to the most frugal."""

    def tiers(self, spill_weights: bool) -> Iterable["Subject"]:
        """Itself, and then forms of it that keep less of the parameters close at hand."""

    def needed_splits(self) -> Splits: ...

    def fallbacks(self, sizes: Sequence[int]) -> Iterable[Sequence[Workload]]:
        """Rounds of slower ones that need less memory."""

    def like(self, arrangement: Arrangement) -> Workload: ...


def places_for(widths: Sequence[float], most: int) -> list[int]:
    """Every cut; or in a deep model, the narrowest of each run of neighbouring cuts."""
    count = len(widths) - 1
    runs = np.array_split(np.arange(1, count), most - 1)
    return [0, *(int(min(run, key=widths.__getitem__)) for run in runs if run.size), count]


def over_ranges(totals: NDArray[np.generic]) -> Table:
    """From running totals by place."""
    running = np.asarray(totals, float)
    return np.asarray(running[None, :] - running[:, None])
