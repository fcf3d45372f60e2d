"""The forms in which a model can be planned on FPGAs: memory tiers, word widths and band sizes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, filterfalse, product

from bapipe_hls._cluster.cluster import Cluster, Worker
from bapipe_hls._fpga.network import Network, widest_beat
from bapipe_hls._fpga.passes.tables import is_read_by_rows
from bapipe_hls._fpga.passes.tiles import BandError
from bapipe_hls._fpga.shape import EngineFeatures
from bapipe_hls._fpga.units.memories import capacity_bytes
from bapipe_hls._fpga.widths import widths_of
from bapipe_hls._graph import rewrites
from bapipe_hls._graph.graph import Graph, Layer
from bapipe_hls._graph.operations import Gather
from bapipe_hls._graph.weights import Role
from bapipe_hls._ir.views import ceil_div, round_up
from bapipe_hls._planner.cost_model import (
    CostModel,
    copies_per_weight,
)
from bapipe_hls._planner.execution import ExecutionPlan, Splits
from bapipe_hls._planner.fpga_model.cost_model import FpgaCostModel
from bapipe_hls._planner.fpga_model.design import FpgaDesign, NetworkOptions
from bapipe_hls._planner.fpga_model.shapes import LANES, shapes_for
from bapipe_hls._recipe.recipe import Recipe

_BYTES_FOR_A_BAND_VALUE = 64  # of a region's memory; the rest is for weights
_BANDS_IN_A_WINDOW = 5
_BYTES_FOR_A_GRADIENT_VALUE, _BANDS_OF_GRADIENTS = 28, 3  # each limits the window for gradients
_MOST_FULLNESS = 2  # with more weights than this, hardly a stage could keep its own on chip
_ROOM_FOR_A_SCAN = 0.6  # the share of a region's memory that is left beside its bands and tables
WIDEST_TRIED = 2  # word widths, for a model that is large enough to need DRAM


class Spill(IntEnum):
    """How much of the large parameters lies in DRAM."""

    NOTHING = 0
    STATE = 1  # masters, gradients and optimizer state
    WEIGHTS = 2  # and in a stage that pages them, even the copies that the layers read


class Thrift(IntEnum):
    """How much speed a stage gives up, to need less of the chip."""

    ROOMY = 0  # its window for gradients is as large as suits its region
    PLAIN = 1
    LEAN = 2  # see `DramTier.is_lean`; only then are primitives cut into tiles


# Multiples of the usual band size, each with a thrift, in the order of trying until something fits.
LADDER = (
    *product((1, 1 / 2, 1 / 4), (Thrift.PLAIN, Thrift.LEAN)),
    *product((1 / 16, 4), [Thrift.PLAIN]),
)


def _is_read_by_rows(layer: Layer) -> bool:
    """Whether it is an embedding whose table takes no memory on chip, if that lies in DRAM."""
    if not isinstance(layer.operation, Gather) or (channels := rewrites.channels_of(layer)) == 1:
        return False
    values = rewrites.split_values(layer)
    return is_read_by_rows(values // channels, channels, math.prod(layer.shape) // channels)


@dataclass(frozen=True)
class FpgaSearchSpace:
    """The `SearchSpace` of a graph on FPGAs, in one memory tier."""

    graph: Graph
    recipe: Recipe
    cluster: Cluster
    spill: Spill = Spill.NOTHING
    thrift: Thrift = Thrift.PLAIN

    @property
    def lean(self) -> bool:
        return self.thrift is Thrift.LEAN

    @property
    def names(self) -> Sequence[str]:
        return [layer.name for layer in self.graph.layers]

    @property
    def sources(self) -> Sequence[Sequence[int]]:
        return rewrites.sources_of(self.graph)

    @property
    def channels(self) -> Sequence[int]:
        """A recurrent layer counts as two, which are its halves, and so do bidirectional steps."""
        return [rewrites.pieces_in(layer) for layer in self.graph.layers]

    def reordered(self, order: Sequence[int]) -> "FpgaSearchSpace":
        return replace(self, graph=rewrites.reordered(self.graph, order))

    def split(self, splits: Splits) -> "FpgaSearchSpace":
        return replace(self, graph=rewrites.split(self.graph, splits))

    @cached_property
    def _largest(self) -> Worker:
        return max(self.cluster.workers, key=lambda worker: worker.power)

    def _widths(self, features: EngineFeatures) -> list[int]:
        """The word widths for which the largest worker can hold an engine, from the widest."""
        number_format, features = self.recipe.number_format, features._replace(widths=widths_of([]))
        beats = {x: widest_beat(self.recipe, x, features.uses_dram) for x in LANES}
        return [x for x in LANES if shapes_for(self._largest, number_format, x, features, beats[x])]

    @cached_property
    def _lanes(self) -> list[int]:
        return self._widths(EngineFeatures())

    @cached_property
    def lanes_with_dram(self) -> list[int]:
        return self._widths(EngineFeatures(uses_dram=True))

    def _weight_bytes(self, values: int) -> int:
        """The least on-chip memory that so many trained weights need in this tier."""
        packed = self.recipe.number_format.packed_bytes
        if self.spill is Spill.NOTHING:
            return values * (4 * copies_per_weight(self.recipe) + packed)
        return values * (packed or 4)

    @cached_property
    def _fullness(self) -> float:
        """The share of all the chips' memory that the trained weights would take in this tier."""
        room = sum(capacity_bytes(worker.budget) for worker in self.cluster.workers)
        trained = (x.value.size for x in self.graph.parameters.values() if x.role is Role.TRAINED)
        tables = filter(_is_read_by_rows, self.graph.layers if self.spill else ())
        return self._weight_bytes(sum(trained) - sum(map(rewrites.split_values, tables))) / room

    def with_state_in_dram(
        self, may_page: bool, thrift: Thrift = Thrift.PLAIN
    ) -> "FpgaSearchSpace":
        return replace(self, spill=Spill.WEIGHTS if may_page else Spill.STATE, thrift=thrift)

    @property
    def usual_parts(self) -> int:
        """Weights that stay on chip must pack well, and paged ones need only fit a window."""
        return 4 if self.spill is Spill.WEIGHTS and self._fullness > 1 else 8

    def needed_splits(self, parts: int) -> Splits:
        """With state in DRAM, no layer's weights may take more than one of so many parts of a
        region. Large recurrent layers are taken apart only if they cannot be paged."""
        most = capacity_bytes(self._largest.budget) // parts
        lanes, splits = max(self._lanes, default=1), {}
        if self.spill is Spill.STATE:
            room = capacity_bytes(self._largest.budget) // (2 if self.lean else 1)
            splits = rewrites.recurrent_splits(self.graph, room // self._weight_bytes(1))
        for layer in filterfalse(_is_read_by_rows, rewrites.split(self.graph, splits).layers):
            channels = rewrites.channels_of(layer)
            size = self._weight_bytes(rewrites.split_values(layer)) if channels > lanes else 0
            widest = max(channels * most // size // lanes, 1) * lanes if size > most else channels
            if self.lean and self.spill is Spill.WEIGHTS:  # a window must hold a row of squares
                widest = max(self.band_values(lanes, 1) // lanes**2, 1) * lanes
            if size and channels > widest:
                step = round_up(ceil_div(channels, ceil_div(channels, widest)), lanes)
                splits[layer.name] = tuple(range(step, channels, step))
        return splits

    def cost_models(self, sizes: Sequence[int]) -> Sequence[CostModel]:
        """With everything on chip. There are none if the weights and their state are too large."""
        widths = self._lanes if self._fullness <= 1 else []
        return [self.cost_model(n, lanes, None) for lanes in widths for n in sizes]

    def narrowest(self, samples: int) -> CostModel | None:
        """The one that takes the least logic, or None if no worker could hold even that."""
        return self.cost_model(samples, self._lanes[-1], None) if self._lanes else None

    def usual_samples(self, sizes: Sequence[int]) -> int:
        """Bands are cut from single samples, so a larger micro-batch only saves on the traffic of
        gradients. This is the largest that still leaves two micro-batches for each region."""
        most = self.recipe.batch // (2 * len(self.cluster.workers))
        return max((n for n in sizes if n <= most), default=min(sizes))

    def fallbacks(self, sizes: Sequence[int]) -> Iterator[Sequence[CostModel]]:
        """Large activations move to DRAM and are cut into bands, of another size in each round."""
        sizes = sorted({self.usual_samples(sizes), sizes[-1]}, reverse=True)
        for factor in (x for x, thrift in LADDER if thrift is Thrift.PLAIN):
            found = []
            for lanes, samples in product(self._lanes[:WIDEST_TRIED], sizes):
                with suppress(BandError):
                    found.append(self.cost_model(samples, lanes, self.band_values(lanes, factor)))
            if found:
                yield found

    def _options(self, lanes: int, band_values: int | None) -> NetworkOptions:
        """Weights that are not paged need no dividing, so their window is as large as a region."""
        window = None
        if self.lean and band_values:
            pages = self.spill is Spill.WEIGHTS
            window = band_values * (_BANDS_IN_A_WINDOW if pages else _BYTES_FOR_A_BAND_VALUE)
        return NetworkOptions(lanes, band_values, bool(self.spill), window)

    def band_values(self, lanes: int, factor: float) -> int:
        room = capacity_bytes(self._largest.budget) // _BYTES_FOR_A_BAND_VALUE
        usual = 1 << (room.bit_length() - 1)  # rounded down to a power of two
        return max(int(usual * factor), 64 * lanes)

    def cost_model_of(self, execution: ExecutionPlan) -> CostModel:
        assert isinstance(execution, FpgaDesign)
        options = NetworkOptions.of(execution.network)
        paging = {False, *(stage.paged > 0 for stage in execution.stages)}
        network = options.compiled(self.graph, self.recipe, execution.samples)
        thrift = Thrift.ROOMY if execution.stages[0].gradient_values else Thrift.PLAIN
        paged = self.with_state_in_dram(True, thrift)
        return FpgaCostModel(network, paging, (), paged._held(network), paged._windows(network))

    def cost_models_from(
        self, first: NetworkOptions, pages: bool, samples: int, cut_points: Sequence[int]
    ) -> Iterator[FpgaCostModel]:
        """For a cut that is already made: those options, and then ever leaner ones.

        It tries each band size in each further memory tier, and only then narrower words.
        """
        in_dram = Spill.WEIGHTS if pages else Spill.STATE
        least = in_dram if first.state_in_dram else Spill.NOTHING
        widths = [lanes for lanes in self._lanes if lanes <= first.lanes]
        thrifts = list(Thrift)[Thrift.LEAN if first.window_values else Thrift.PLAIN :]
        for thrift, lanes, spill in product(thrifts, widths, list(Spill)[least:]):
            lean, factors = thrift is Thrift.LEAN, (x for x, own in LADDER if own is thrift)
            bands = [first.band_values, *(self.band_values(lanes, x) for x in factors)]
            for band_values in dict.fromkeys(
                x for x in bands if lean <= spill and (x or not spill)
            ):
                options = replace(self, spill=spill, thrift=thrift)._options(lanes, band_values)
                with suppress(BandError):
                    network = options.compiled(self.graph, self.recipe, samples, lean)
                    yield FpgaCostModel(network, [spill is Spill.WEIGHTS], cut_points)

    def cost_model(self, samples: int, lanes: int, band_values: int | None) -> FpgaCostModel:
        """Where weights may be paged, some stages may keep theirs on chip, if that has a chance."""
        network = self._options(lanes, band_values).compiled(
            self.graph, self.recipe, samples, self.lean
        )
        may_page = self.spill is Spill.WEIGHTS
        is_hopeless = self._fullness > min(len(self.cluster.workers), _MOST_FULLNESS)
        paging = {may_page, may_page and is_hopeless}
        return FpgaCostModel(network, paging, (), self._held(network), self._windows(network))

    def _windows(self, network: Network) -> dict[object, int]:
        """For each kind of worker. They are rounded down, so that like regions have the same."""
        band_values = network.tier.band_values
        if self.thrift is not Thrift.ROOMY or not band_values:
            return {}

        def window(worker: Worker) -> int:
            most = capacity_bytes(worker.budget) // _BYTES_FOR_A_GRADIENT_VALUE
            half = 1 << most.bit_length() - 2
            return min(most // half * half, _BANDS_OF_GRADIENTS * band_values)

        return {worker.kind: window(worker) for worker in self.cluster.workers}

    def _held(self, network: Network) -> int:
        """How many of its weights the largest scan could hold on chip."""
        room = _ROOM_FOR_A_SCAN * capacity_bytes(self._largest.budget)
        sizes = max(([b.size for b in own] for own in network.scanned), key=sum, default=[])
        return sum(self._weight_bytes(size) <= room for size in accumulate(sizes))
