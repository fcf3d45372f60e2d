"""Quick estimates, for the search, of the cycles that every range of layers would take as a stage.

They come from the same formulas as a kernel's own, but messages and cuts through a fused phase are
only approximate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.chunks import band_room
from bapipe_hls._fpga.program import lower
from bapipe_hls._fpga.shape import EngineFeatures, EngineShape, depths_of
from bapipe_hls._fpga.tasks import Task
from bapipe_hls._fpga.units.engine import instruction_cycles
from bapipe_hls._fpga.units.memories import Counts
from bapipe_hls._fpga.units.movers import FULL_PACE, burst_cycles
from bapipe_hls._ir.primitive import Primitive, copy
from bapipe_hls._ir.views import Buffer
from bapipe_hls._planner.cost_model import Ends, RangeTable, copies_per_weight
from bapipe_hls._planner.fpga_model.pass_costs import PassCosts, PassCycles
from bapipe_hls._recipe.registry import OPTIMIZERS

_BANK_IN_USE = 0.6  # the usual share of the time, in a stage that has a DRAM tier
_SAMPLE_POOL = 1 << 20  # values; large enough that an update's fixed costs vanish beside it


class CycleTerms(NamedTuple):
    """What a range's cycles on an engine are the sum of. Engines may be stacked on a last axis."""

    at_first: RangeTable  # by its first cut point
    at_end: RangeTable
    per_weight: RangeTable
    per_weight_in_dram: RangeTable


def sample_update(network: Network) -> list[Primitive]:
    """The primitives that clear and update a large pool of weights."""
    optimizer = OPTIMIZERS[network.recipe.optimizer]
    weights, pool, *moments = (Buffer(_SAMPLE_POOL) for _ in range(2 + len(optimizer.moments)))
    steps = optimizer.update(weights, pool, moments, Buffer(network.lanes))
    return [copy("zero", pool, None), *steps]


class RangeCycles:
    """`trained` counts each range's trained values, and `trained_in_dram` those that lie there.

    `update` is the network's `sample_update`. Where a stage `pages`, it packs no weights after it.
    """

    def __init__(
        self,
        network: Network,
        cut_points: Sequence[int],
        passes: PassCosts,
        features: EngineFeatures,
        update: Sequence[Primitive],
        pages: bool,
        trained: Counts,
        trained_in_dram: Counts,
    ) -> None:
        self._network, self._passes, self._features = network, passes, features
        self._trained, self._trained_in_dram = trained, trained_in_dram
        self._update, self._pages = update, pages
        self._cycles: dict[tuple[EngineShape, int], PassCycles] = {}
        self._update_cycles: dict[object, float] = {}
        # What crosses each cut point, both ways: tensors, floats, floats that lie in DRAM, and the
        # floats of the largest of those in each message.
        floats, holds = network.tier.floats, network.tier.holds

        def sizes(message: Sequence[Buffer]) -> tuple[int, ...]:
            copied = [b for b in message if b not in network.training.lined_up]
            far = [floats(b) for b in copied if holds(b)]
            return len(message), sum(map(floats, copied)), sum(far), max(far, default=0)

        both = ((network.training.cuts[i], network.gradient_cuts[i]) for i in cut_points)
        self._crossing = np.array([list(map(sizes, x)) for x in both]).sum(axis=1).T

    def pass_cycles(self, shape: EngineShape, pace: int) -> PassCycles:
        """Of three passes: forward, backward and weight gradients. `pace` is the DRAM bank's."""
        if (shape, pace) not in self._cycles:
            self._cycles[shape, pace] = self._passes.cycles(shape, self._features, pace)
        return self._cycles[shape, pace]

    def layer_cycles(self, shape: EngineShape, pace: int) -> RangeTable:
        """For each layer, all the passes of a micro-batch and its share of the update."""
        each, in_dram = np.array(self._update_rates(shape, pace)) / self._network.micro_batches
        update = self._trained.diagonal(1) * each + self._trained_in_dram.diagonal(1) * in_dram
        return np.asarray(np.diff(self.pass_cycles(shape, pace).running.sum(axis=0)) + update)

    def update_cycles(self, shape: EngineShape, pace: int, where: tuple[int, int]) -> float:
        """The cycles to clear and update the weights of a range."""
        each, in_dram = self._update_rates(shape, pace)
        return float(self._trained[where] * each + self._trained_in_dram[where] * in_dram)

    def _update_rates(self, shape: EngineShape, pace: int) -> tuple[float, float]:
        """Those cycles for one weight, and what they grow by if it lies in DRAM."""
        vector = shape.vector_lanes, shape.vector_folds, shape.function_lanes
        if (unit := (*vector, shape.reuse.vector, shape.clock)) not in self._update_cycles:
            steps = (lower(Task("", p), shape) for p in self._update)
            cycles = sum(
                instruction_cycles(x, shape, depths_of(shape, self._features)) for x in steps
            )
            self._update_cycles[unit] = cycles / _SAMPLE_POOL
        # A master is copied to the tensors, and the array then reads it twice to pack it.
        packing = (
            shape.vector_folds / shape.vector_lanes + 2 * (1 + 1 / shape.lanes) / shape.columns
        )
        each = self._update_cycles[unit] + packing * shape.number_format.shares_exponents
        # From DRAM, each pool is read and written; gradients are cleared, and weights read again.
        copies, bank = copies_per_weight(self._network.recipe), pace / FULL_PACE
        port = 1 / shape.fetch_ports(self._features)
        beats = max((2 * copies - 1) * bank, copies * port, copies - 1)
        beats += max(bank, 1) + max(2 * bank, port) * (not self._pages)
        return each, max(beats / shape.beat_lanes - each, 0)

    def terms(self, shape: EngineShape, pace: int, streams: bool, recomputes: bool) -> CycleTerms:
        ends = self.transfers(shape, pace, streams)
        passes, before, after = (
            x.sum(axis=0) + recomputes * x[0] for x in self.pass_cycles(shape, pace)
        )
        rates = np.array(self._update_rates(shape, pace)) / self._network.micro_batches
        return CycleTerms(ends + after - passes, ends + before + passes, *rates)

    def cycles(self, terms: CycleTerms, where: Ends | None = None) -> RangeTable:
        """The cycles of one micro-batch, with its messages and its share of the update.

        They are for every range, or for those at `where`.
        """
        first, end = where or np.ogrid[: len(self._trained), : len(self._trained)]
        update = np.multiply.outer(self._trained[where or ()], terms.per_weight)
        update += np.multiply.outer(self._trained_in_dram[where or ()], terms.per_weight_in_dram)
        return np.asarray(terms.at_first[first] + terms.at_end[end] + update)

    def transfers(self, shape: EngineShape, pace: int, streams: bool) -> RangeTable:
        """For each cut point, about the cycles that a stage on either side spends on its messages.

        A large tensor from a stream is read where it lands, but its receiver competes for the
        bank. One tensor of a message leaves as it is made, and the others are fetched to be sent.
        A tensor from the host is first copied within DRAM, unless its reader does that on the way.
        """
        tensors, floats, in_dram, largest = self._crossing
        trips = 1.5 * in_dram
        if streams:  # a side sends one of the two messages, and receives the other
            trips = (_BANK_IN_USE * in_dram + in_dram - largest) / 2
        trips[0] = 2 * in_dram[0]
        moving = (floats - in_dram + trips) / shape.beat_lanes * max(pace / FULL_PACE, 1)
        # The engine's copy of the first chunk has nothing to hide behind.
        moving += np.minimum(floats - in_dram, tensors * band_room(self._network)) / shape.lanes
        moving[0] += (
            sum(x.size for x in self._network.training.lined_up)
            * shape.vector_folds
            / shape.vector_lanes
        )
        depths = depths_of(shape, self._features)
        return np.asarray(moving + tensors * (burst_cycles(0, depths, True) + depths.vector_cycles))
