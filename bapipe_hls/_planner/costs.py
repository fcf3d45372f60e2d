"""What every range of layers would cost as a stage, added up from the layers' own programs.

Tables are indexed [first place, end place], where a place is a cut that the search may make. Cycles
come from the code that lowers the layers. Memory is a lower bound, which a layout makes exact.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from bapipe_hls._fpga.compile import compile_layers
from bapipe_hls._fpga.network import Network, buffers_of
from bapipe_hls._fpga.passes.chunks import band_room
from bapipe_hls._fpga.passes.routines import Passes
from bapipe_hls._fpga.passes.state import State
from bapipe_hls._fpga.program import Program, lower
from bapipe_hls._fpga.shape import EngineShape, extras_for
from bapipe_hls._fpga.tasks import Block, Task
from bapipe_hls._fpga.units.cursors import PARTIAL_ROWS
from bapipe_hls._fpga.units.engine import instruction_cycles
from bapipe_hls._fpga.units.memories import Counts, Tables, table_blocks
from bapipe_hls._fpga.units.movers import FULL_PACE, burst_cycles
from bapipe_hls._ir.primitive import Primitive, copy
from bapipe_hls._ir.views import Buffer, Home
from bapipe_hls._planner.dram_costs import DramCosts
from bapipe_hls._planner.pass_costs import PassCosts, band_floats
from bapipe_hls._planner.workload import Table, over_ranges, places_for
from bapipe_hls._recipe.registry import OPTIMIZERS

MOST_STAGES = 256  # also bounds the places: tables grow with the square of their number
_SAMPLE_POOL = 1 << 20  # values; large enough that an update's fixed costs vanish beside it
_ByLayer = Sequence[Sequence[Buffer]]


class RangeCosts:
    def __init__(self, network: Network, pages: bool = False) -> None:
        """If it `pages`, no weights in DRAM have a copy that stays on chip."""
        widths = [sum(map(network.tier.floats, cut)) for cut in network.training.cuts]
        self.network, self.places = network, places_for(widths, MOST_STAGES)
        self.count = len(self.places) - 1
        parts = [
            [list(chain(*layers[first:end][::way])) for first, end in pairwise(self.places)]
            for layers, way in zip(
                (network.training.layers, *network.split_backward), (1, -1, -1), strict=True
            )
        ]
        used = [list(map(buffers_of, part)) for part in parts]
        sections = {
            name: [(str(number), layer) for number, layer in enumerate(part)][::way]
            for name, part, way in zip(
                ("forward", "backward", "weights"), parts, (1, -1, -1), strict=True
            )
        }
        compiled = compile_layers(network, sections, pages)
        blocks, state, self._pager = list(compiled.blocks.values()), compiled.state, compiled.pager
        self._passes = PassCosts(blocks, self.count, network.tier)
        self.tasks = sum(len(x.tasks) for block in chain(*blocks) for x in block.phases)
        primitives = [*(task.primitive for task in self._passes.examples), *self._update]
        self.extras = extras_for(primitives, network.tier.band_values is not None)
        sooner = chain(*(layer for part in parts for layer in part[:-1]), self._update)
        self.extras_before_loss = extras_for(sooner, self.extras.uses_dram)
        self._running: dict[tuple[EngineShape, int], Table] = {}
        self._update_cycles: dict[tuple[int, int], float] = {}

        made_forward = set(chain(*used[0]))
        read_back = [
            [b for b in chain(*both) if b in made_forward] for both in zip(*used[1:], strict=True)
        ]
        self._stash = self._union(read_back, self._on_chip)
        waiting = [x + _inputs_of(late) for x, late in zip(read_back, parts[2], strict=True)]
        self._split_stash = self._union(waiting, self._on_chip)
        cuts = [(network.training.cuts[i], network.gradient_cuts[i]) for i in self.places]
        self._inputs = np.array([sum(b.size for b in cut if self._on_chip(b)) for cut, _ in cuts])
        floats, both = network.tier.floats, [x + y for x, y in cuts]
        self._crossing = np.array(
            [
                (len(x), sum(map(floats, x)), sum(map(floats, filter(network.tier.holds, x))))
                for x in both
            ]
        ).T
        self._peaks = self._largest(chain(*blocks), set(chain(*read_back)))
        self._count_parameters(used[0], state)
        self.dram = self._dram_costs(used[0], state, read_back, waiting)

    def _count_parameters(self, used: _ByLayer, state: State) -> None:
        pager, moments = self._pager, len(OPTIMIZERS[self.network.recipe.optimizer].moments)
        self.trained = self._union(used, lambda b: b.home is Home.TRAINED)
        self._far_trained = self._union(
            used, lambda b: b.home is Home.TRAINED and b in state.in_dram
        )
        held = self._union(
            used, lambda b: b in state.on_chip or (b in pager.resident and not pager.is_packed(b))
        )
        self._state = held + (self.trained - self._far_trained) * (1 + moments)
        self._weights = self._union(
            used, lambda b: pager.is_packed(b) and (b in state.on_chip or b in pager.resident)
        )

    def _dram_costs(
        self, used: _ByLayer, state: State, read_back: _ByLayer, waiting: _ByLayer
    ) -> DramCosts:
        network, tier = self.network, self.network.tier
        copies = 2 + len(OPTIMIZERS[network.recipe.optimizer].moments)
        fixed = self._union(used, lambda b: b.home in (Home.FIXED, Home.STATISTIC))
        far_fixed = self._union(used, lambda b: b.home is Home.FIXED and b in state.in_dram)

        def stash(buffers: _ByLayer) -> Counts:
            uses_dram = self.extras.uses_dram
            return self._union(
                buffers, lambda b: uses_dram and b.home is Home.ACTIVATION, tier.floats
            )

        def crossing(cuts: _ByLayer) -> Counts:
            return np.array([sum(map(tier.floats, cuts[i])) for i in self.places], np.int64)

        return DramCosts(
            network.micro_batches,
            copies * self.trained + fixed,
            copies * self._far_trained + far_fixed,
            stash(read_back),
            stash(waiting),
            crossing(network.training.cuts),
            crossing([list(filter(tier.holds, cut)) for cut in network.training.cuts]),
            crossing(network.gradient_cuts),
        )

    def _on_chip(self, buffer: Buffer) -> bool:
        return buffer.home is Home.ACTIVATION and not self.network.tier.holds(buffer)

    @property
    def _update(self) -> list[Primitive]:
        optimizer = self.network.recipe.optimizer
        pool = Buffer(_SAMPLE_POOL)
        moments = [pool] * len(OPTIMIZERS[optimizer].moments)
        steps = OPTIMIZERS[optimizer].update(pool, pool, moments, Buffer(self.network.lanes))
        return [copy("zero", pool, None), *steps]

    def _union(
        self,
        by_layer: _ByLayer,
        counts: Callable[[Buffer], bool],
        size_of: Callable[[Buffer], int] = lambda buffer: buffer.size,
    ) -> Counts:
        """The size of the buffers that some layer of the range uses, each counted once."""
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
        """For each memory, the most that any one step of the range needs for a while."""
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
        tier, pager = self.network.tier, self._pager
        for phase in block.phases:
            yield (
                phase.tasks,
                Counter(
                    fetched=band_floats(phase.fetches, tier),
                    spilled=band_floats(phase.spills, tier),
                ),
            )
            for tasks in [phase.tasks] if block.steps > 1 else ([task] for task in phase.tasks):
                needs = Counter[str]()
                for b in buffers_of(task.primitive for task in tasks):
                    if b.home is Home.WINDOW:
                        name = "weights" if pager.is_packed(b) else "state"
                        needs[name] = max(needs[name], b.size)
                    elif b.home in (Home.ACTIVATION, Home.PASSING) and b not in stashed:
                        needs["tensors"] += b.size
                yield tasks, needs

    def layers(self, places: range) -> range:
        return range(self.places[places.start], self.places[places.stop])

    def where(self, layers: range) -> tuple[int, int]:
        return self.places.index(layers.start), self.places.index(layers.stop)

    def learn(self, program: Program) -> None:
        """A range that holds a stage's layers needs about as much as that stage was found to."""
        layout = program.layout
        where = first, end = self.where(layout.layers)
        found = {name: program.sizes[name] for name in ("fetched", "spilled")}
        found["state"] = program.sizes["state"] - self._state[where]
        tables = [(self._peaks[name], size) for name, size in found.items()]
        if not layout.passes.recomputes:
            scratch = layout.chip.scratch_size - self._parked[where]
            tables += [
                (self._peaks["tensors"], scratch),
                (self.roms, int(table_blocks(program.tables))),
            ]
        for table, size in tables:
            holders = table[: first + 1, end:]
            np.maximum(holders, size, out=holders)

    @property
    def lasting_bytes(self) -> Counts:
        return np.asarray(4 * self._state + 2 * self._weights)

    @property
    def _parked(self) -> Counts:
        """Small activations, which wait in DRAM but are on chip during a pass."""
        return self._stash * self.extras.uses_dram

    def _tensors(self, passes: Passes) -> Counts:
        scratch = self._peaks["tensors"]
        if self.extras.uses_dram:
            return scratch + self._parked
        if passes.recomputes:
            return np.asarray(
                scratch + self._stash + (passes.in_flight - 1) * self._inputs[:, None]
            )
        return scratch + passes.in_flight * (
            self._split_stash if passes.splits_backward else self._stash
        )

    def demand(self, passes: Passes) -> object:
        """Passes with the same demand take the same memory on chip."""
        return None if self.extras.uses_dram else passes

    def bytes_on_chip(self, passes: Passes) -> Counts:
        return np.asarray(4 * self._tensors(passes) + self.lasting_bytes)

    def sizes(self, shape: EngineShape, passes: Passes) -> dict[str, Counts]:
        room = band_room(self.network) // (1 if self.network.tier.holds_state else 2)
        return {
            "tensors": self._tensors(passes),
            "state": self._state + self._peaks["state"],
            "weights": self._weights + self._peaks["weights"],
            **{name: np.maximum(self._peaks[name], room) for name in ("fetched", "spilled")},
            "partials": np.array(PARTIAL_ROWS * shape.banks("partials") * shape.lanes),
        }

    @cached_property
    def roms(self) -> Counts:
        """The tables' blocks. They hardly depend on the engine's shape, so any one will do."""
        lanes = self.network.lanes
        shape = EngineShape(self.network.recipe.number_format, lanes, lanes, lanes, lanes, 1)
        entries, phases, bursts = (
            over_ranges(x).astype(np.int64) for x in self._passes.running_rows(shape)
        )
        return table_blocks(Tables(entries, phases, bursts, 3 * self.network.micro_batches))

    def running_cycles(self, shape: EngineShape, pace: int) -> Table:
        """Up to each place: of the forward pass, of the backward pass, and of the weights'
        gradients. `pace` is the DRAM bank's."""
        if (shape, pace) not in self._running:
            self._running[shape, pace] = self._passes.running_cycles(shape, self.extras, pace)
        return self._running[shape, pace]

    def update_cycles(self, shape: EngineShape, pace: int, where: tuple[int, ...] = ()) -> Table:
        if (unit := (shape.vector_lanes, shape.vector_folds)) not in self._update_cycles:
            steps = (lower(Task("", p), shape) for p in self._update)
            cycles = sum(instruction_cycles(x, shape, self.extras) for x in steps)
            self._update_cycles[unit] = cycles / _SAMPLE_POOL
        packing = 2 * (1 + 1 / shape.lanes) / shape.columns * shape.number_format.shares_exponents
        each = self._update_cycles[unit] + packing
        # From DRAM, each pool is read and written; gradients are cleared, and weights read again.
        floats = 2 * (3 + len(OPTIMIZERS[self.network.recipe.optimizer].moments))
        far = max(floats * pace / FULL_PACE / shape.beat_lanes - each, 0)
        return np.asarray(self.trained[where] * each + self._far_trained[where] * far)

    def cycles(self, shape: EngineShape, pace: int, streams: bool, recomputes: bool) -> Table:
        """For one micro-batch, with its share of the update."""
        running, ends = self.running_cycles(shape, pace), self.transfers(shape, pace, streams)
        passes = over_ranges(running.sum(axis=0) + recomputes * running[0])
        update = self.update_cycles(shape, pace) / self.network.micro_batches
        return np.asarray(passes + update + ends[:, None] + ends[None, :])

    def transfers(self, shape: EngineShape, pace: int, streams: bool) -> Table:
        """For each cut, about what a stage on either side spends on the messages that cross it.

        A large tensor from a stream is read where it lands, so only sending takes time. One from
        the host is first copied within DRAM.
        """
        tensors, floats, far = self._crossing
        trips = np.full(len(far), -0.5 if streams else 0.5)
        trips[0] = 1
        moving = (floats + far * trips) / shape.beat_lanes * max(pace / FULL_PACE, 1)
        # The engine's copy of the first chunk has nothing to hide behind.
        moving += np.minimum(floats - far, tensors * band_room(self.network)) / shape.lanes
        return np.asarray(moving + tensors * (burst_cycles(0) + self.extras.vector_depth))


def _inputs_of(layer: Sequence[Primitive]) -> list[Buffer]:
    made = {p.out.buffer for p in layer}
    return [x.buffer for p in layer for x in p.inputs if x.buffer not in made]
