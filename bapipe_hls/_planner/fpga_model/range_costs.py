"""Quick estimates, for the search, of what every range of layers would cost as a stage.

The network is compiled once, as if it were a single stage, and each figure is added up over the
layers of a range. Weights, their state and DRAM are lower bounds. Activations on chip are close,
and may be a little too high. `tighten` raises the sizes when a compiled stage turns out to need
more.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import chain, pairwise
from typing import Any

import numpy as np

from bapipe_hls._fpga.compile import compile_routine
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.chunks import band_room
from bapipe_hls._fpga.passes.selection import select_layers
from bapipe_hls._fpga.program import Program, lower
from bapipe_hls._fpga.shape import EngineShape, features_for
from bapipe_hls._fpga.stage import PassSchedule, StageCode
from bapipe_hls._fpga.state import State, choose_paging, place_state
from bapipe_hls._fpga.tasks import Block, Task
from bapipe_hls._fpga.units.memories import Counts, TableLengths, table_blocks
from bapipe_hls._fpga.widths import widths_of
from bapipe_hls._ir.primitive import Op, Primitive, buffers_of
from bapipe_hls._ir.views import Buffer, Home
from bapipe_hls._planner.cost_model import (
    choose_cut_points,
    copies_per_weight,
    over_ranges,
)
from bapipe_hls._planner.fpga_model.dram_costs import DramCosts
from bapipe_hls._planner.fpga_model.fitting import Needs, OptionalParts
from bapipe_hls._planner.fpga_model.pass_costs import PassCosts, band_floats
from bapipe_hls._planner.fpga_model.range_cycles import RangeCycles, sample_update

MOST_CUT_POINTS = 256  # the tables grow with the square of their number
# About the rows that the update, loading and storing add to each table, if state lies in DRAM.
_ROWS_FOR_STATE = (800, 40, 40, 30)
_ByLayer = Sequence[Sequence[Buffer]]


class RangeCosts:
    """On-chip memory, beside `time` and `dram`. Sizes count floats, unless a name says otherwise.

    If it `pages`, every weight in DRAM is fetched when it is needed, and has no copy that stays on
    chip. But the largest scans hold `held` of their weights for all their steps.
    Without `cut_points` it chooses its own. `like` has the same network, and shares its work.
    """

    def __init__(
        self,
        network: Network,
        pages: bool = False,
        cut_points: Sequence[int] = (),
        held: int = 0,
        gradient_values: int | None = None,
        like: "RangeCosts | None" = None,
    ) -> None:
        widths = [sum(map(network.tier.floats, cut)) for cut in network.training.cuts]
        self.network, self.pages, self.gradient_values = network, pages, gradient_values
        self.cut_points = cut_points or choose_cut_points(widths, MOST_CUT_POINTS)
        self.count = len(self.cut_points) - 1
        # The primitives between each two cut points, in the order in which each pass runs them.
        directions = {"forward": 1, "backward": -1, "weights": -1}
        parts = [
            [list(chain(*layers[first:end][::way])) for first, end in pairwise(self.cut_points)]
            for layers, way in zip(
                (network.training.layers, *network.split_backward), directions.values(), strict=True
            )
        ]
        sections = {
            name: [(str(number), primitives) for number, primitives in enumerate(part)][::way]
            for (name, way), part in zip(directions.items(), parts, strict=True)
        }
        paged = _paged_count(network, held) * pages
        stage = replace(select_layers(network, sections, paged), gradient_values=gradient_values)
        state, self._pager = stage.state, stage.paging
        self._routines: dict[object, Sequence[Block]] = like._routines if like else {}
        keys = {name: _all_that_matters(stage, name) for name in sections}
        new = {
            x: compile_routine(stage, name) for name, x in keys.items() if x not in self._routines
        }
        self._routines.update(new.items())
        blocks = [self._routines[key] for key in keys.values()]

        known = like._passes if like else None
        self._passes: PassCosts = PassCosts(blocks, self.count, network.tier, known)
        self.tasks = sum(len(block.tasks) for block in chain(*blocks))
        self.compiled_tasks = sum(len(block.tasks) for block in chain(*new.values()))
        update = sample_update(network)
        primitives = [*(task.primitive for task in self._passes.examples), *update]
        # The tables' lengths and the cursors' widths hardly depend on the engine, so any will do.
        lanes = network.lanes
        shape = EngineShape(network.recipe.number_format, lanes, lanes, lanes, lanes, 1)
        self._instructions = [lower(task, shape) for task in self._passes.examples]
        bits = widths_of([*self._instructions, *(lower(Task("", p), shape) for p in update)])
        features = features_for(primitives, network.tier.band_values is not None)
        self.features = features._replace(widths=bits)
        uses_dram = self.features.uses_dram
        by_layer = ([task.primitive for task in own] for own in self._passes.examples_by_layer)
        self.parts = OptionalParts(
            self.features, (features_for([*own, *update], uses_dram) for own in by_layer)
        )
        self.pair_extras = Counter[str]()  # by how much stages with two runs have been underrated

        # The stash is what a forward pass leaves for the backward pass to read. If that pass is
        # split, the inputs of its second half must wait too.
        used = [list(map(buffers_of, part)) for part in parts]
        made_forward = set(chain(*used[0]))
        read_back = [
            [b for b in chain(*both) if b in made_forward] for both in zip(*used[1:], strict=True)
        ]
        waiting = [x + _inputs_of(late) for x, late in zip(read_back, parts[2], strict=True)]
        self._stash = self._union(read_back, self._on_chip)
        self._split_stash = self._union(waiting, self._on_chip)
        self._peaks = self._largest(chain(*blocks), set(chain(*read_back)))
        for name, (before, after) in self._passes.bands_at_cuts().items():
            self._peaks[name] = reduce(np.maximum, (self._peaks[name], after[:, None], before))
        inputs = (filter(self._on_chip, network.training.cuts[i]) for i in self.cut_points)
        self._inputs = np.array([sum(b.size for b in cut) for cut in inputs])
        self._count_parameters(used[0], state)
        trained = self.trained, self._trained_in_dram
        self.time = RangeCycles(
            network, self.cut_points, self._passes, self.features, update, pages, *trained
        )
        self.dram: DramCosts = (
            like.dram if like else self._dram_costs(used[0], state, read_back, waiting)
        )

    def _count_parameters(self, used: _ByLayer, state: State) -> None:
        paging, copies = self._pager, copies_per_weight(self.network.recipe)
        self.trained = self._union(used, lambda b: b.home is Home.TRAINED)
        self._trained_in_dram = self._union(
            used, lambda b: b.home is Home.TRAINED and b in state.in_dram
        )
        self._paged = self._union(used, set(paging.paged).__contains__, lambda _: 1)
        held = self._union(
            used, lambda b: b in state.on_chip or (b in paging.resident and not paging.is_packed(b))
        )
        if self.network.tier.is_lean:  # all moments lie in DRAM
            copies = 2
        # Training reads only the pending copy of a running statistic.
        running = self._union(used, lambda b: b.home is Home.PENDING)
        self._state = held + running + (self.trained - self._trained_in_dram) * (copies - 1)
        self._weights = self._union(
            used, lambda b: paging.is_packed(b) and (b in state.on_chip or b in paging.resident)
        )

    def _dram_costs(
        self, used: _ByLayer, state: State, read_back: _ByLayer, waiting: _ByLayer
    ) -> DramCosts:
        network, tier = self.network, self.network.tier
        copies = copies_per_weight(network.recipe)
        fixed = self._union(used, lambda b: b.home in (Home.FIXED, Home.STATISTIC))
        fixed_in_dram = self._union(used, lambda b: b.home is Home.FIXED and b in state.in_dram)

        def stash(buffers: _ByLayer) -> Counts:
            uses_dram = self.features.uses_dram
            return self._union(
                buffers, lambda b: uses_dram and b.home is Home.ACTIVATION, tier.floats
            )

        def crossing(cuts: _ByLayer) -> Counts:
            return np.array([sum(map(tier.floats, cuts[i])) for i in self.cut_points], np.int64)

        def stashed(cuts: _ByLayer, is_later: bool) -> Counts:
            """Of what crosses each cut point, what the layers after it or before it stash."""
            users: dict[Buffer, list[int]] = {}
            for layer, buffers in enumerate(waiting):
                for buffer in filter(tier.holds if is_later else None, buffers):
                    users.setdefault(buffer, []).append(layer)
            return np.array(
                [
                    sum(
                        tier.floats(b)
                        for b in cuts[point]
                        if any((layer >= i) == is_later for layer in users.get(b, ()))
                    )
                    for i, point in enumerate(self.cut_points)
                ],
                np.int64,
            )

        return DramCosts(
            network.micro_batches,
            copies * self.trained + fixed,
            copies * self._trained_in_dram + fixed_in_dram,
            stash(read_back),
            stash(waiting),
            crossing(network.training.cuts),
            stashed(network.training.cuts, True),
            crossing(network.gradient_cuts),
            stashed(network.gradient_cuts, False),
        )

    def _on_chip(self, buffer: Buffer) -> bool:
        return buffer.home is Home.ACTIVATION and not self.network.tier.holds(buffer)

    def _union(
        self,
        by_layer: _ByLayer,
        counts: Callable[[Buffer], bool],
        size_of: Callable[[Buffer], int] = lambda buffer: buffer.size,
    ) -> Counts:
        """The total size of the distinct buffers that the range uses and `counts` accepts."""
        corners = np.zeros((self.count + 1, self.count + 1), np.int64)
        last_use: dict[Buffer, int] = {}
        for layer, buffers in enumerate(by_layer):
            for buffer in filter(counts, dict.fromkeys(buffers)):
                # This use is the range's first if the range starts after the use before it.
                corners[last_use.get(buffer, -1) + 1, layer + 1] += size_of(buffer)
                corners[layer + 1, layer + 1] -= size_of(buffer)
                last_use[buffer] = layer
        return corners.cumsum(axis=0).cumsum(axis=1)

    def _largest(self, blocks: Iterable[Block], stashed: set[Buffer]) -> dict[str, Counts]:
        """For each memory, the most scratch space that any one step of the range needs."""
        names = ("tensors", "state", "weights", "fetched", "spilled")
        peaks = {name: np.zeros((self.count + 1,) * 2, np.int64) for name in names}
        for tasks, needs in (x for block in blocks for x in self._needs(block, stashed)):
            owners = [int(task.owner) for task in tasks]
            corner = min(owners), max(owners) + 1
            for name, size in needs.items():
                peaks[name][corner] = max(peaks[name][corner], size)
        return {
            name: np.maximum.accumulate(np.maximum.accumulate(x[::-1])[::-1], axis=1)
            for name, x in peaks.items()
        }

    def _needs(
        self, block: Block, stashed: set[Buffer]
    ) -> Iterator[tuple[Sequence[Task], Counter[str]]]:
        """For each group of tasks that run together, the scratch space that they need."""
        tier, paging = self.network.tier, self._pager
        written = {task.primitive.out.buffer for task in block.tasks}
        used = buffers_of(task.primitive for task in block.tasks) if block.steps > 1 else []
        held = Counter[str]()
        for b in (b for b in used if b.home is Home.WINDOW and b not in written):
            held["weights" if paging.is_packed(b) else "state"] += b.size
        for phase in block.phases:
            yield (
                phase.tasks,
                Counter(
                    fetched=band_floats(phase.fetches, tier),
                    spilled=band_floats(phase.spills, tier),
                ),
            )
            passing = _passing(phase.tasks)
            if block.steps == 1 and phase.counts != (1, 1):  # its sums last for all its bands
                own = buffers_of(task.primitive for task in phase.tasks)
                sums = sum(b.size for b in own if b.home is Home.ACTIVATION and b not in stashed)
                yield phase.tasks, Counter(tensors=sums + max(passing.values()))
            for tasks in [phase.tasks] if block.steps > 1 else ([task] for task in phase.tasks):
                needs = Counter[str]()
                for b in buffers_of(task.primitive for task in tasks):
                    if b.home is Home.WINDOW and (b in written or not held):
                        name = "weights" if paging.is_packed(b) else "state"
                        needs[name] = max(needs[name], b.size)
                    elif b.home is Home.ACTIVATION and b not in stashed:
                        needs["tensors"] += b.size
                yield tasks, needs + held + Counter(tensors=max(map(passing.__getitem__, tasks)))

    def paged(self, runs: Iterable[tuple[int, int]]) -> int:
        """`Stage.paged` for a stage with those ranges."""
        return max(sum(int(self._paged[where]) for where in runs), int(self.pages))

    def layers(self, cut_points: range) -> range:
        return range(self.cut_points[cut_points.start], self.cut_points[cut_points.stop])

    def where(self, layers: range) -> tuple[int, int]:
        """The index into the tables of a range of layers."""
        return self.cut_points.index(layers.start), self.cut_points.index(layers.stop)

    def tighten(self, program: Program) -> None:
        """A range that contains a compiled stage's layers needs about as much as that stage did."""
        layout = program.layout
        where = first, end = self.where(layout.layers)
        found = {name: program.sizes[name] for name in ("fetched", "spilled")}
        found["state"] = program.sizes["state"] - self._state[where]
        tables = [(self._peaks[name], size) for name, size in found.items()]
        if not layout.passes.recomputes:
            scratch = layout.chip.scratch_size - self._stash_in_transit[where]
            tables += [
                (self._peaks["tensors"], scratch),
                (self.roms, int(table_blocks(program.tables))),
            ]
        for table, size in tables:
            supersets = table[: first + 1, end:]
            np.maximum(supersets, size, out=supersets)

    def tighten_pair(self, program: Program) -> None:
        """Likewise for a stage with two runs, whose scratch space cannot be put down to either.

        So all such stages are taken to need as much more. Only bands go to their own run.
        """
        runs = [(run.passes, self.where(run.layers)) for run in program.layout.runs]
        estimates = self.needs(*runs).sizes
        for name in ("tensors", "state"):
            self.pair_extras[name] += max(program.sizes[name] - int(estimates[name]), 0)
        roms = int(table_blocks(program.tables)) - max(int(self.roms[where]) for _, where in runs)
        self.pair_extras["roms"] = max(self.pair_extras["roms"], roms)
        layout, tier = program.layout, self.network.tier
        for name, bursts in (("fetched", "fetches"), ("spilled", "spills")):
            largest = {
                routine: max(band_floats(getattr(x, bursts), tier) for x in layout.phases(routine))
                for routine in filter(layout.phases, layout.routines)
            }
            run = layout.routines[max(largest, key=largest.__getitem__)].run or layout.runs[0]
            first, end = self.where(run.layers)
            supersets = self._peaks[name][: first + 1, end:]
            np.maximum(supersets, program.sizes[name], out=supersets)

    @cached_property
    def persistent_bytes(self) -> Counts:
        """What stays on chip from step to step: weights, gradients and optimizer state."""
        return np.asarray(4 * self._state + 2 * self._weights)

    @cached_property
    def _stash_in_transit(self) -> Counts:
        """The small activations that wait in DRAM, but lie on chip in a pass: all, or a batch."""
        most = self.network.tier.most_parked_at_once
        return np.where(self._stash <= most, self._stash, most // 4)

    def _stashes(self, passes: PassSchedule) -> Counts:
        """The activations on chip, besides scratch space."""
        if self.features.uses_dram:
            return self._stash_in_transit
        if passes.recomputes:
            return np.asarray(self._stash + (passes.in_flight - 1) * self._inputs[:, None])
        return passes.in_flight * (self._split_stash if passes.splits_backward else self._stash)

    def memory_class(self, passes: PassSchedule) -> object:
        """A key that is equal for passes that take the same memory on chip."""
        return None if self.features.uses_dram else passes

    def bytes_on_chip(self, passes: PassSchedule) -> Counts:
        peaks = self._peaks
        bands = 2 * (peaks["fetched"] + peaks["spilled"])  # each is a ping-pong memory
        floats = self._stashes(passes) + peaks["tensors"] + peaks["state"] + bands
        return np.asarray(4 * floats + 2 * peaks["weights"] + self.persistent_bytes)

    def needs(self, *runs: tuple[PassSchedule, Any]) -> Needs:
        """What a stage with these runs asks of its chip.

        Each run is its passes and an index into the tables. Runs share only their scratch space.
        """
        room = band_room(self.network) // (1 if self.network.tier.holds_state else 2)
        peaks = {
            name: reduce(np.maximum, (table[where] for _, where in runs))
            for name, table in self._peaks.items()
        }
        if len(runs) > 1:
            peaks = {name: size + self.pair_extras[name] for name, size in peaks.items()}
        sizes = {
            "tensors": peaks["tensors"] + sum(self._stashes(x)[where] for x, where in runs),
            "state": peaks["state"] + sum(self._state[where] for _, where in runs),
            "weights": peaks["weights"] + sum(self._weights[where] for _, where in runs),
            **{name: np.maximum(peaks[name], room) for name in ("fetched", "spilled")},
        }
        roms = reduce(np.maximum, (self.roms[where] for _, where in runs))
        roms = roms + self.pair_extras["roms"] * (len(runs) > 1)
        parts = reduce(np.bitwise_or, (self.parts[where] for _, where in runs))
        return Needs(sizes, np.asarray(roms), parts)

    @cached_property
    def roms(self) -> Counts:
        """The BRAMs of the instruction tables."""
        rows = zip(self._passes.running_rows(self._instructions), _ROWS_FOR_STATE, strict=True)
        entries, phases, fetches, spills = (
            over_ranges(own).astype(np.int64) + more * (self._trained_in_dram > 0)
            for own, more in rows
        )
        return table_blocks(
            TableLengths(entries, phases, fetches, spills, 3 * self.network.micro_batches)
        )


def _all_that_matters(stage: StageCode, routine: str) -> object:
    """A key of the choices on which the routine's phases depend."""
    primitives, far = stage.routines[routine].primitives, stage.state.in_dram
    reads = any(
        x.buffer in far and x.buffer.home is not Home.GRADIENT for p in primitives for x in p.inputs
    )
    sums = (p for p in primitives if p.out.buffer in far and p.op is Op.PRODUCT)
    is_windowed = not all(map(stage.network.shares_its_fetch, sums))
    return routine, reads and len(stage.paging.paged), is_windowed and stage.gradient_values


def _paged_count(network: Network, held: int) -> int:
    """How many of all the parameters in DRAM to page, so that each scan holds that many."""
    state = place_state(network, buffers_of(chain(*network.training.layers)))
    order = choose_paging(network, state, len(state.members)).paged
    longest = max(map(len, network.scanned), default=0)
    kept = {b for own in network.scanned for b in own[: max(len(own) - longest + held, 0)]}
    return sum(b not in kept for b in order)


def _passing(tasks: Sequence[Task]) -> dict[Task, int]:
    """While each of a phase's tasks runs, the size of the bands that are on their way."""
    first, last = dict[Buffer, int](), dict[Buffer, int]()
    for index, task in enumerate(tasks):
        for buffer in (b for b in task.buffers if b.home is Home.PASSING):
            first.setdefault(buffer, index)
            last[buffer] = index
    return {
        task: sum(b.size for b in first if first[b] <= index <= last[b])
        for index, task in enumerate(tasks)
    }


def _inputs_of(layer: Sequence[Primitive]) -> list[Buffer]:
    made = {p.out.buffer for p in layer}
    return [x.buffer for p in layer for x in p.inputs if x.buffer not in made]
