"""The engine shapes that a site has the logic for, and the best one for each range of layers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._cluster.cluster import Site
from bapipe_hls._fpga.passes.routines import Passes
from bapipe_hls._fpga.shape import ADDER_KINDS, EngineShape, Extras
from bapipe_hls._fpga.units.engine import logic_of
from bapipe_hls._fpga.units.memories import placements
from bapipe_hls._ir.number_format import NumberFormat
from bapipe_hls._planner.allocation import largest_buffer_bytes
from bapipe_hls._planner.costs import RangeCosts
from bapipe_hls._planner.ports import beside_the_kernel, dram_pace
from bapipe_hls._planner.workload import Holding, Table, Vector
from bapipe_hls._resources import Resources

LANES = (32, 16, 8, 4)
ARRAY_WORDS = (1, 2, 3, 4)
VECTOR_WORDS = (1, 2, 4)
# Twice the hardware must save about this share of the time: larger kernels are slower to build.
_SIZE_PENALTY = 0.02


def _room(site: Site) -> Resources:
    """For a stage that has as many receivers as it may come to need."""
    beside = beside_the_kernel(site, site.may_stream, site.served)
    return Resources(*(whole - taken for whole, taken in zip(site.budget, beside, strict=True)))


def shapes_for(
    site: Site, number_format: NumberFormat, lanes: int, extras: Extras, widest_beat: int
) -> list[EngineShape]:
    """Smallest first. Where nothing else fits, the vector unit is folded."""
    beat, room = site.board.beat_lanes(widest_beat), _room(site)
    shapes = [
        EngineShape(number_format, lanes, p * lanes, q * lanes, v * lanes, beat)
        for p, q, v in product(ARRAY_WORDS, ARRAY_WORDS, VECTOR_WORDS)
    ]
    fitting = [x for shape in shapes for x in _fitted(shape, extras, room)]
    return fitting or _fitted(replace(shapes[0], vector_folds=2), extras, room)


def _fitted(shape: EngineShape, extras: Extras, room: Resources) -> list[EngineShape]:
    """If it fits. Float adders are built in fabric where the DSPs would not do."""
    while logic_of(shape, extras).dsp > room.dsp and shape.fabric_adders < ADDER_KINDS:
        shape = replace(shape, fabric_adders=shape.fabric_adders + 1)
    dsp, lut = logic_of(shape, extras)
    return [shape] * (dsp <= room.dsp and lut <= room.lut)


class Best(NamedTuple):
    score: Table  # the seconds, with a penalty for the engine's size
    seconds: Table  # for one micro-batch; infinite where nothing fits
    shape: NDArray[np.int8]
    recomputes: NDArray[np.bool_]

    def without(self, ranges: NDArray[np.bool_]) -> "Best":
        if not ranges.any():
            return self
        score, seconds = (np.where(ranges, np.inf, x) for x in (self.score, self.seconds))
        return self._replace(score=score, seconds=seconds)

    def or_better(self, other: "Best") -> "Best":
        better = other.score < self.score
        return Best(
            np.where(better, other.score, self.score),
            np.where(better, other.seconds, self.seconds),
            np.where(better, other.shape, self.shape),
            np.where(better, other.recomputes, self.recomputes),
        )


def passes_for(holding: Holding) -> list[Passes]:
    return [Passes(holding.in_flight, again, holding.splits_backward) for again in holding.options]


class SiteOptions:
    """Each shape that one site could take, tried on every range of layers."""

    def __init__(self, costs: RangeCosts, site: Site) -> None:
        network = costs.network
        self.shapes, self._for_any_layer = (
            shapes_for(site, network.recipe.number_format, network.lanes, x, network.widest_beat)
            for x in (costs.extras_before_loss, costs.extras)
        )
        self.shapes += [x for x in self._for_any_layer if x not in self.shapes]
        beat = site.board.beat_lanes(network.widest_beat)
        self.pace, self._largest_buffer = dram_pace(site, beat), largest_buffer_bytes(site, beat)
        self._costs, self._site = costs, site
        self._refused: set[tuple[Passes, EngineShape, tuple[int, int]]] = set()
        self._best: dict[object, Best] = {}
        self._overfull: dict[object, NDArray[np.bool_]] = {}

    @cached_property
    def layer_seconds(self) -> Vector:
        """On the shape that suits each layer best."""
        running = (self._costs.running_cycles(x, self.pace) for x in self.shapes)
        cycles = [np.full(self._costs.count, np.inf), *(np.diff(x.sum(axis=0)) for x in running)]
        return np.asarray(np.min(cycles, axis=0) / self._site.hertz)

    def refuse(self, layers: range, shape: EngineShape, passes: Passes) -> None:
        """Laid out whole, this turned out not to fit."""
        self._refused.add((passes, shape, self._costs.where(layers)))

    def forget(self) -> None:
        self._best = {holding: best for holding, best in self._best.items() if holding is None}
        self._overfull.clear()

    def strain(self, shape: EngineShape, passes: Passes) -> Table:
        """The share of the scarcer kind of memory that each range would take, at best."""
        budget, costs = _room(self._site), self._costs
        options = placements(shape, costs.sizes(shape, passes), costs.roms, costs.extras)
        shares = [
            np.maximum(blocks.bram18 / budget.bram18, blocks.uram / max(budget.uram, 1e-9))
            for _, blocks in options
        ]
        return np.asarray(np.minimum.reduce(shares))

    def dram_strain(self, holding: Holding, passes: Passes) -> Table:
        """The same of DRAM. Stages that share a bank get equal parts of it."""
        largest, whole = self._costs.dram.sizes(passes, holding.streams)
        room = self._site.bank_bytes / holding.bank_sharers
        return np.asarray(np.maximum(largest / self._largest_buffer, whole / room))

    def least_strain(self, holding: Holding, passes: Passes) -> Table:
        """On the smallest engine, of whichever memory is scarcest."""
        return np.maximum(self.strain(self.shapes[0], passes), self.dram_strain(holding, passes))

    def overfills_dram(self, holding: Holding, passes: Passes) -> NDArray[np.bool_]:
        if (key := (passes, holding.streams, holding.bank_sharers)) not in self._overfull:
            self._overfull[key] = self.dram_strain(holding, passes) > 1
        return self._overfull[key]

    def best(self, holding: Holding | None) -> Best:
        """With None, memory is not counted."""
        if holding is None:
            return self._fastest(None)
        if holding not in self._best:
            options = (
                self._fastest(x).without(self.overfills_dram(holding, x))
                for x in passes_for(holding)
            )
            self._best[holding] = reduce(Best.or_better, options)
        return self._best[holding]

    def _fastest(self, passes: Passes | None) -> Best:
        """Among the shapes that fit on chip."""
        key = passes and (passes.recomputes, self._costs.demand(passes))
        if key not in self._best:
            size = (self._costs.count + 1,) * 2
            recomputes = np.full(size, bool(passes and passes.recomputes))
            best = Best(
                np.full(size, np.inf), np.full(size, np.inf), np.zeros(size, np.int8), recomputes
            )
            smallest = logic_of(self.shapes[0], Extras()).lut
            for index, seconds in enumerate(self._seconds(passes)):
                growth = logic_of(self.shapes[index], Extras()).lut / smallest
                score = seconds * (1 + _SIZE_PENALTY * np.log2(growth))
                better = score < best.score
                np.copyto(best.score, score, where=better)
                np.copyto(best.seconds, seconds, where=better)
                best.shape[better] = index
            self._best[key] = best
        return self._best[key]

    def _seconds(self, passes: Passes | None) -> Iterator[Table]:
        """For each shape."""
        costs, recomputes = self._costs, bool(passes and passes.recomputes)
        for shape in self.shapes:
            seconds = (
                costs.cycles(shape, self.pace, self._site.may_stream, recomputes) / self._site.hertz
            )
            if shape not in self._for_any_layer:
                seconds[:, -1] = np.inf
            if passes:
                key = (*map(shape.banks, ("tensors", "weights", "partials")), costs.demand(passes))
                if key not in self._overfull:
                    self._overfull[key] = self.strain(shape, passes) > 1
                seconds[self._overfull[key]] = np.inf
                for refused, of_shape, where in self._refused:
                    more = refused[1:] == passes[1:] and refused <= passes
                    if of_shape == shape and (more or costs.demand(passes) is None):
                        seconds[where] = np.inf
            yield seconds
