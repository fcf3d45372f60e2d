"""Chooses a stage's engine: its shape, and whether it pages its weights from DRAM."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._cluster.cluster import Worker
from bapipe_hls._fpga.kernel import Kernel
from bapipe_hls._fpga.shape import EngineFeatures, EngineShape
from bapipe_hls._fpga.stage import PassSchedule
from bapipe_hls._fpga.units.engine import logic_of
from bapipe_hls._planner.cost_model import Ends, MemoryDemand, RangeTable, Vector
from bapipe_hls._planner.execution import Stage
from bapipe_hls._planner.fpga_model.fitting import Fitting
from bapipe_hls._planner.fpga_model.ports import dram_pace, largest_buffer_bytes
from bapipe_hls._planner.fpga_model.range_costs import RangeCosts
from bapipe_hls._planner.fpga_model.range_cycles import CycleTerms
from bapipe_hls._planner.fpga_model.shapes import (
    fitted,
    memory_form,
    room_in,
    shapes_for,
    with_adders_for,
    with_function_lanes,
)
from bapipe_hls._resources import Resources

# Twice the hardware must save about this share of the time: larger kernels are slower to build.
_SIZE_PENALTY = 0.02
_PAGING_PENALTY = 0.005  # so that weights stay on chip where that is no slower
_WORTH_FUNCTION_LANES = 0.005  # the share of the whole model's time that they must be able to save
_MOST_CONTENDERS = 12  # shapes that are kept for their speed on the whole model
_AMPLE_LUTS = 0.8  # an engine that takes no more of the room leaves enough for any memories
# The fields of `BestEngines` where nothing fits.
_NONE = (np.inf, np.inf, np.int16(0), np.int8(0), False)

_Runs = Sequence[tuple[PassSchedule, Ends]]


class BestEngines(NamedTuple):
    """The best engine for each of some ranges of layers."""

    score: RangeTable  # the seconds, with a penalty for the engine's size
    seconds: RangeTable  # for one micro-batch; infinite where nothing fits
    shape: NDArray[np.int16]  # an index into the worker's shapes
    way: NDArray[np.int8]  # an index into the ways to page
    recomputes: NDArray[np.bool_]

    def without(self, ranges: NDArray[np.bool_]) -> "BestEngines":
        if not ranges.any():
            return self
        score, seconds = (np.where(ranges, np.inf, x) for x in (self.score, self.seconds))
        return self._replace(score=score, seconds=seconds)

    def or_better(self, other: "BestEngines") -> "BestEngines":
        better = other.score < self.score
        return BestEngines._make(map(partial(np.where, better), other, self))


class _Refusal(NamedTuple):
    """An engine whose compiled kernel did not fit."""

    shape: int
    paged: int
    passes: PassSchedule  # of its first run
    ends: tuple[int, ...]  # of each of its runs


def passes_for(demand: MemoryDemand) -> list[PassSchedule]:
    """The ways to meet a demand: without recomputation and with it, as far as it allows."""
    return [
        PassSchedule(demand.in_flight, again, demand.splits_backward, demand.share)
        for again in demand.recompute_options
    ]


def _with_passes(demands: Sequence[MemoryDemand], runs: Sequence[Ends]) -> _Runs:
    return [(passes_for(demand)[0], where) for demand, where in zip(demands, runs, strict=True)]


class EngineChoices:
    """Each shape that one worker could take, estimated on every range of layers.

    `ways` has the costs of each way to page, from the one that keeps most weights on chip.
    """

    def __init__(self, ways: Sequence[RangeCosts], worker: Worker) -> None:
        self.ways, self._costs, self._site = ways, ways[-1], worker
        beat = worker.board.beat_lanes(self._costs.network.widest_beat)
        self.pace = dram_pace(worker, beat)
        self._largest_buffer = largest_buffer_bytes(worker, beat)
        self._room = room_in(worker)
        self._refused: set[_Refusal] = set()
        self._best: dict[object, BestEngines] = {}
        self._terms: dict[object, CycleTerms] = {}

    def _shapes_with(self, features: EngineFeatures) -> list[EngineShape]:
        network = self._costs.network
        number_format = network.recipe.number_format
        return shapes_for(self._site, number_format, network.lanes, features, network.widest_beat)

    @cached_property
    def shapes(self) -> list[EngineShape]:
        """Those that are worth a look, from the smallest."""
        parts = self._costs.parts
        shapes = list(dict.fromkeys(chain(*map(self._shapes_with, (parts.fewest, parts.whole)))))
        if shapes and self._gains_by_function_lanes(shapes):
            wider = (x for shape in shapes for x in with_function_lanes(shape))
            shapes += [x for shape in wider for x in fitted(shape, parts.fewest, self._room)]
        # A stage with more of the optional parts may have to spare more DSPs.
        sparing = [with_adders_for(x, parts.whole, self._room) for x in shapes]
        shapes += [x for shape in sparing for x in fitted(shape, parts.fewest, self._room)]
        shapes = list(dict.fromkeys(shapes))
        return self._unbeaten(self._contenders(shapes)) if len(shapes) > 1 else shapes

    def _scores(self, shapes: Sequence[EngineShape]) -> RangeTable:
        return np.asarray(list(map(self._by_layer, shapes)) * _penalties(shapes)[:, None])

    def _contenders(self, shapes: Sequence[EngineShape]) -> list[EngineShape]:
        """Leaves out those that are slow for the model, unless one is the smallest, or the best
        for some layer or for its form of memories. Those with room for every optional part
        are also judged among themselves."""
        scores = self._scores(shapes)
        whole = scores.sum(axis=1)
        logic = np.array([logic_of(x, self._costs.parts.whole) for x in shapes])
        suits_all = (logic[:, 0] <= self._room.dsp) & (logic[:, 1] <= self._room.lut)
        kept, order = {0}, np.argsort(whole, kind="stable")
        for own in (order, order[suits_all[order]]):
            by_form = {memory_form(shapes[i]): i for i in own[::-1]}
            kept.update(own[:_MOST_CONTENDERS], by_form.values())
            kept.update(own[scores[own].argmin(axis=0)] if own.size else ())
        return [shapes[i] for i in sorted(kept)]

    def _unbeaten(self, shapes: Sequence[EngineShape]) -> list[EngineShape]:
        """Leaves one out if another needs no more, and is as good for every layer."""
        ample = self._room.dsp, _AMPLE_LUTS * self._room.lut
        logic = np.maximum([logic_of(x, self._costs.parts.whole) for x in shapes], ample)
        figures = np.hstack([logic, list(map(memory_form, shapes)), self._scores(shapes)])
        return [
            shape
            for i, (shape, own) in enumerate(zip(shapes, figures, strict=True))
            if not i or not ((figures <= own).all(axis=1) & (figures < own).any(axis=1)).any()
        ]

    def _gains_by_function_lanes(self, shapes: Sequence[EngineShape]) -> bool:
        if not self._costs.parts.whole.unary_ops:
            return False
        fastest = min(shapes, key=lambda x: self._by_layer(x).sum())
        unfolded = replace(fastest, vector_folds=1)
        one, many = (self._by_layer(x).sum() for x in (unfolded, with_function_lanes(unfolded)[-1]))
        return bool(many < (1 - _WORTH_FUNCTION_LANES) * one)

    def _by_layer(self, shape: EngineShape) -> Vector:
        """Each layer's cycles, in each way."""
        return np.concatenate([way.time.layer_cycles(shape, self.pace) for way in self.ways])

    @cached_property
    def _fitting(self) -> Fitting:
        return Fitting(self.shapes, self._room, self._costs.parts)

    @cached_property
    def _penalties(self) -> Vector:
        return _penalties(self.shapes)

    @cached_property
    def layer_seconds(self) -> Vector:
        """Each layer's time, on the shape that suits that layer best."""
        running = (
            way.time.pass_cycles(x, self.pace).running for way in self.ways for x in self.shapes
        )
        cycles = [np.full(self._costs.count, np.inf), *(np.diff(x.sum(axis=0)) for x in running)]
        return np.asarray(np.min(cycles, axis=0) / self._site.hertz)

    def refuse(self, stage: Stage, kernel: Kernel) -> None:
        """Rules out the stage's engine for its layers, since its compiled kernel did not fit.

        If its links or its logic took more than was thought, all engines get that much less room.
        """
        parts = self._costs.parts
        bits = reduce(np.bitwise_or, (parts[self._costs.where(run)] for run in stage.runs))
        expected = logic_of(stage.shape, parts.features(int(bits))).lut
        surprise = max(logic_of(stage.shape, kernel.program.features).lut - expected, 0)
        taken = kernel.beside._replace(lut=kernel.beside.lut + surprise)
        left = (whole - own for whole, own in zip(self._site.budget, taken, strict=True))
        if (room := Resources(*map(min, self._room, left))) != self._room:
            self._room, self._fitting = room, Fitting(self.shapes, room, parts)
        passes = kernel.program.layout.runs[0].passes
        if stage.shape in self.shapes:
            ends = tuple(chain(*map(self._costs.where, stage.runs)))
            self._refused.add(_Refusal(self.shapes.index(stage.shape), stage.paged, passes, ends))

    def forget(self) -> None:
        """Drops the results that depend on memory, after those estimates have changed."""
        self._best = {demand: best for demand, best in self._best.items() if demand is None}

    def dram_share(self, demand: MemoryDemand, passes: PassSchedule) -> RangeTable:
        """The share of DRAM that each range takes. Stages on one bank get equal parts of it."""
        room = self._site.bank_bytes / demand.bank_sharers
        return self._costs.dram.share(passes, demand.streams, self._largest_buffer, room)

    def overfills_dram(self, demand: MemoryDemand, passes: PassSchedule) -> NDArray[np.bool_]:
        return self.dram_share(demand, passes) > 1

    def least_share(self, demand: MemoryDemand, passes: PassSchedule) -> RangeTable:
        """The share of the scarcest memory that each range would take on the smallest engine."""
        on_chip = self._fitting.share(self._costs.needs((passes, ())))
        return np.maximum(on_chip, self.dram_share(demand, passes))

    def pairs_share(self, demands: Sequence[MemoryDemand], runs: Sequence[Ends]) -> RangeTable:
        """What `least_share` would say of stages that hold two ranges each."""
        on_chip = self._fitting.share(self._costs.needs(*_with_passes(demands, runs)))
        return np.maximum(on_chip, self._pairs_dram_share(demands, runs))

    def _pairs_dram_share(
        self, demands: Sequence[MemoryDemand], runs: Sequence[Ends]
    ) -> RangeTable:
        each = zip(demands, _with_passes(demands, runs), strict=True)
        shares = (self.dram_share(demand, passes)[where] for demand, (passes, where) in each)
        return np.asarray(sum(shares) * self._costs.dram.pair_margin)

    def best_for_pairs(self, demands: Sequence[MemoryDemand], runs: Sequence[Ends]) -> BestEngines:
        """What `best` would say of stages that hold two ranges each."""
        streams = any(any(x.streams) for x in demands)
        found = self._chosen(_with_passes(demands, runs), streams)
        return found.without(self._pairs_dram_share(demands, runs) > 1)

    def best(self, demand: MemoryDemand | None) -> BestEngines:
        """The best engines that meet the demand, for every range. With None, memory is endless."""
        if demand is None:
            return self._fastest(None)
        if demand not in self._best:
            options = (
                self._fastest(x).without(self.overfills_dram(demand, x)) for x in passes_for(demand)
            )
            self._best[demand] = reduce(BestEngines.or_better, options)
        return self._best[demand]

    def _fastest(self, passes: PassSchedule | None) -> BestEngines:
        """The best of the engines whose memories fit on chip."""
        key = passes and (passes.recomputes, self._costs.memory_class(passes))
        if key not in self._best:
            size = self._costs.count + 1
            first, end = np.triu_indices(size, 1)
            runs = [(passes or PassSchedule(1), (first, end))]
            found = self._chosen(runs, self._site.may_stream, is_endless=not passes)
            tables = [np.full((size, size), x) for x in _NONE]
            for table, own in zip(tables, found, strict=True):
                table[first, end] = own
            self._best[key] = BestEngines._make(tables)
        return self._best[key]

    def _chosen(self, runs: _Runs, streams: bool, is_endless: bool = False) -> BestEngines:
        if not self.shapes:
            size = np.broadcast_shapes(*(np.shape(x) for _, where in runs for x in where))
            return BestEngines._make(np.full(size, x) for x in _NONE)
        recomputes, options = runs[0][0].recomputes, []
        for way, costs in enumerate(self.ways):
            terms = self._all_terms(costs, streams, recomputes)
            scale = self._penalties * (1 + _PAGING_PENALTY * way) / self._site.hertz
            scores = reduce(np.add, (costs.time.cycles(terms, where) * scale for _, where in runs))
            needs = costs.needs(*runs)
            if is_endless:
                scores[self._fitting.spare_luts(needs.parts) < 0] = np.inf
            else:
                scores[~self._fitting.fits(needs)] = np.inf
                for shape, ranges in self._refusals(costs, runs):
                    scores[..., shape][ranges] = np.inf
            best, score = scores.argmin(axis=-1).astype(np.int16), scores.min(axis=-1)
            flags = (np.full(best.shape, x) for x in (np.int8(way), recomputes))
            options.append(BestEngines(score, score / scale[best] / self._site.hertz, best, *flags))
        return reduce(BestEngines.or_better, options)

    def _refusals(self, costs: RangeCosts, runs: _Runs) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        """Shapes, each with the ranges among `runs` for which it is ruled out."""
        passes, ends = runs[0][0], [x for _, where in runs for x in where]
        is_any = len(runs) > 1 or costs.memory_class(passes) is None
        for x in self._refused:
            needs_more = x.passes[1:] == passes[1:] and x.passes <= passes
            is_alike = len(x.ends) == len(ends) and (is_any or needs_more)
            if is_alike and x.paged == costs.paged(zip(x.ends[::2], x.ends[1::2], strict=True)):
                yield x.shape, np.asarray(reduce(np.logical_and, map(np.equal, ends, x.ends)))

    def _all_terms(self, costs: RangeCosts, streams: bool, recomputes: bool) -> CycleTerms:
        """With a last axis for the shapes."""
        if (key := (costs, streams, recomputes)) not in self._terms:
            each = [costs.time.terms(x, self.pace, streams, recomputes) for x in self.shapes]
            self._terms[key] = CycleTerms(*(np.stack(x, axis=-1) for x in zip(*each, strict=True)))
        return self._terms[key]


def _penalties(shapes: Sequence[EngineShape]) -> Vector:
    luts = np.array([logic_of(shape, EngineFeatures()).lut for shape in shapes])
    return np.asarray(1 + _SIZE_PENALTY * np.log2(luts / luts[:1]))
