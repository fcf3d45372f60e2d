"""Quick estimates, for the search, of the DRAM that every range of layers would need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bapipe_hls._fpga.messages import Streams
from bapipe_hls._fpga.stage import PassSchedule
from bapipe_hls._fpga.units.memories import Counts
from bapipe_hls._planner.cost_model import RangeTable
from bapipe_host.board import SLOTS


@dataclass(eq=False)
class DramCosts:
    """A lower bound on the DRAM that the host would allocate for every range as a stage.

    It leaves out scratch space until a compiled stage has shown its size. The fields count floats,
    by range or by cut point.
    """

    micro_batches: int
    state: Counts  # parameters, gradients and optimizer state, as the host loads and stores them
    state_in_dram: Counts  # the part of that which stays in DRAM
    stash: Counts  # for one micro-batch
    split_stash: Counts  # the same, if the weights' gradients have a pass of their own
    activations: Counts  # across each cut
    stashed_activations: Counts  # those of them that a later layer's stash has in DRAM
    gradients: Counts
    stashed_gradients: Counts  # those that wait for an earlier layer's weight gradient
    pair_margin: float = 1.0  # by how much a stage with two runs has outgrown their sum
    _missed: dict[tuple[PassSchedule, Streams], Counts] = field(default_factory=dict)
    _shares: dict[object, RangeTable] = field(default_factory=dict)

    def share(
        self, passes: PassSchedule, streams: Streams, largest_buffer: int, room: float
    ) -> RangeTable:
        """What each range takes of so many bytes, by its largest buffer or by all of them."""
        if (key := (passes, streams, largest_buffer, room)) not in self._shares:
            largest, whole = self.sizes(passes, streams)
            shares = np.maximum(largest / largest_buffer, whole / room)
            self._shares[key] = shares.astype(np.float32)
        return self._shares[key]

    def sizes(self, passes: PassSchedule, streams: Streams) -> Counts:
        """Two tables, in bytes: the largest buffer, and all buffers together."""
        is_first = np.arange(len(self.activations))[:, None] == 0
        arriving, leaving = self.activations[:, None], self.activations[None, :]
        returning, going_back = self.gradients[None, :], self.gradients[:, None]
        inbox = arriving * ~is_first * streams.before + returning * streams.after
        # What a receiver has brought is read where it lies.
        split_stash = self.split_stash - self.stashed_gradients[None, :] * streams.after
        stash = split_stash if passes.splits_backward else self.stash
        stash = np.maximum(stash - self.stashed_activations[:, None] * streams.before, 0)
        stashes = stash * (1 if passes.recomputes else passes.in_flight)
        tier = self.state_in_dram + stashes + (passes.share or self.micro_batches) * inbox
        incoming = np.maximum(arriving * (not streams.before), returning * (not streams.after))
        outgoing = np.maximum(going_back * (not streams.before), leaving * (not streams.after))
        whole = tier + self.state + SLOTS * (incoming + outgoing)
        bound = 4 * np.array([np.maximum(tier, self.state), whole])
        return np.asarray(bound + self._missed.get((passes, streams), 0))

    def tighten_pairs(
        self, runs: Iterable[tuple[PassSchedule, Streams, tuple[int, int]]], buffers: Sequence[int]
    ) -> None:
        """All stages with two runs are underrated as much as this compiled one was."""
        both = sum(
            self.sizes(passes, streams)[:, first, end] for passes, streams, (first, end) in runs
        )
        ratio = np.max(np.divide([max(buffers), sum(buffers)], both))
        self.pair_margin = max(1.01 * self.pair_margin, float(ratio))

    def tighten(
        self, passes: PassSchedule, streams: Streams, where: tuple[int, int], buffers: Sequence[int]
    ) -> None:
        """Any range that contains a compiled stage is underrated as much as that stage was."""
        sizes, (first, end) = self.sizes(passes, streams), where
        missed = self._missed.setdefault((passes, streams), np.zeros_like(sizes))
        more = missed[:, first, end] + [max(buffers), sum(buffers)] - sizes[:, first, end]
        supersets = missed[:, : first + 1, end:]
        np.maximum(supersets, more[:, None, None], out=supersets)
        self._shares.clear()
