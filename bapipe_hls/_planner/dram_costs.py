"""What the host would allocate for every range of layers as a stage.

It is a lower bound, which leaves out the scratch space until a layout has shown its size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bapipe_hls._fpga.passes.messages import Streams
from bapipe_hls._fpga.passes.routines import Passes
from bapipe_hls._fpga.units.memories import Counts
from bapipe_host.board import SLOTS


@dataclass(frozen=True, eq=False)
class DramCosts:
    """The fields count floats. Tables are by [first place, end place], and vectors by place."""

    micro_batches: int
    state: Counts  # parameters, gradients and optimizer state, as the host loads and stores them
    far_state: Counts  # the part of that which stays in DRAM
    stash: Counts  # for one micro-batch
    split_stash: Counts  # the same, if the weights' gradients have a pass of their own
    activations: Counts  # across each cut
    far_activations: Counts  # those of them that are too large for the chip
    gradients: Counts
    _missed: dict[tuple[Passes, Streams], Counts] = field(default_factory=dict)

    def sizes(self, passes: Passes, streams: Streams) -> Counts:
        """Two tables, in bytes: of the largest buffer, and of all buffers together."""
        is_first = np.arange(len(self.activations))[:, None] == 0
        arriving, leaving = self.activations[:, None], self.activations[None, :]
        returning, going_back = self.gradients[None, :], self.gradients[:, None]
        inbox = arriving * ~is_first * streams.before + returning * streams.after
        # What a receiver has brought is read where it lies.
        stash = (
            self.split_stash - returning * streams.after if passes.splits_backward else self.stash
        )
        stash = np.maximum(stash - self.far_activations[:, None] * streams.before, 0)
        stashes = stash * (1 if passes.recomputes else passes.in_flight)
        tier = self.far_state + stashes + self.micro_batches * inbox
        incoming = np.maximum(arriving * (not streams.before), returning * (not streams.after))
        outgoing = np.maximum(going_back * (not streams.before), leaving * (not streams.after))
        whole = tier + 2 * self.state + SLOTS * (incoming + outgoing)
        bound = 4 * np.array([np.maximum(tier, self.state), whole])
        return np.asarray(bound + self._missed.get((passes, streams), 0))

    def learn(
        self, passes: Passes, streams: Streams, where: tuple[int, int], buffers: Sequence[int]
    ) -> None:
        """A range that holds a laid-out stage's layers is underrated as much as that stage was."""
        sizes, (first, end) = self.sizes(passes, streams), where
        missed = self._missed.setdefault((passes, streams), np.zeros_like(sizes))
        more = missed[:, first, end] + [max(buffers), sum(buffers)] - sizes[:, first, end]
        holders = missed[:, : first + 1, end:]
        np.maximum(holders, more[:, None, None], out=holders)
