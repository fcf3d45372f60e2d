"""A quick estimate of each layer's cycles on any engine, for `range_costs`.

It takes the phases that the whole network would have as one stage, and shares each phase's time
among its layers in proportion to their instructions' cycles. A cut through a phase leaves two
parts, each with bursts of its own, and those are timed too.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from bapipe_hls._fpga.encoding import entry_count
from bapipe_hls._fpga.isa import Instruction
from bapipe_hls._fpga.program import lower
from bapipe_hls._fpga.shape import Depths, EngineFeatures, EngineShape, depths_of
from bapipe_hls._fpga.tasks import Block, Burst, Phase, Task
from bapipe_hls._fpga.units.engine import instruction_cycles
from bapipe_hls._fpga.units.memories import Counts
from bapipe_hls._fpga.units.movers import Mover, burst_cycles, phase_cycles
from bapipe_hls._ir.primitive import UNARY_OPS, Access, Op
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import Buffer, Home
from bapipe_hls._planner.cost_model import RangeTable

_PREDICTION = 0.5  # its routine has at least about this share of the forward pass's rows
_ON_THE_ARRAY = (Op.PRODUCT, Op.QUANTISE)


def _form(task: Task) -> object:
    """A key of all that lowering looks at, so that tasks with equal keys are lowered only once."""

    def form_of(x: Access | float) -> object:
        if not isinstance(x, Access):
            return x == 0
        view, buffer = x.view, x.buffer
        return (
            view.shape,
            view.strides,
            view.lane,
            x.indices,
            buffer.tiled,
            buffer.home is Home.FETCHED,
        )

    p = task.primitive
    flags = (
        p.op,
        p.by_max,
        p.adds_to_out,
        p.rounds,
        p.operands[:1] == p.operands[1:2],
        p.draw and p.draw._replace(salt=0),
        task.rectifies,
        task.stores_bf16,
        task.echo is None,
    )
    return flags, p.extents, tuple(map(form_of, (p.out, *p.operands)))


def band_floats(bursts: Sequence[Burst], tier: DramTier) -> int:
    """The floats of on-chip memory that the bursts' bands fill."""
    return sum(x.band.size >> (x.band.buffer in tier.bf16) for x in bursts)


def _part_movers(phase: Phase, part: Sequence[Task], tier: DramTier) -> Iterator[int]:
    """If those tasks had a phase to themselves: its fetches and their floats, the same for its
    spills, and the floats of those with what it sends to the other part."""
    fetches = {x.on_chip: x for x in phase.fetches}
    spills = {x.band.buffer: x for x in phase.spills}
    fetched, spilled, sent = (dict[Buffer, Burst]() for _ in range(3))
    made: dict[Buffer, Burst] = {}
    for task in phase.tasks:
        if task in part:
            sources = (fetches[x.buffer] for x in task.primitive.inputs if x.buffer in fetches)
            fetched |= {x.band.buffer: x for x in sources}
            fetches.pop(task.primitive.out.buffer, None)
            if task.written:
                made[task.written.on_chip] = task.written
            if task.written and (buffer := task.written.band.buffer) in spills:
                spilled[buffer] = spills[buffer]
        else:
            taken = (made[x.buffer] for x in task.primitive.inputs if x.buffer in made)
            sent |= {x.band.buffer: x for x in taken}
            if task.written:  # the other part's result then comes through DRAM
                fetches[task.written.on_chip] = task.written
                made.pop(task.written.on_chip, None)
    for bursts in (list(fetched.values()), list(spilled.values())):
        yield from (len(bursts), band_floats(bursts, tier))
    yield band_floats(list((sent | spilled).values()), tier)


class PassCycles(NamedTuple):
    """Tables by pass and cut point."""

    running: RangeTable  # the cycles up to that point
    # What a cut there adds to the layers on either side, since it parts their phases.
    before: RangeTable
    after: RangeTable

    def between(self, first: int, end: int) -> RangeTable:
        own = self.running[:, end] - self.running[:, first]
        return np.asarray(np.maximum(own + self.after[:, first] + self.before[:, end], 0))


class PassCosts:
    """`passes` has each pass's blocks. A task's owner is the number of the cut point before it.

    `like` is for the same network, and a task that it has lowered is not lowered again.
    """

    def __init__(
        self,
        passes: Sequence[Sequence[Block]],
        layers: int,
        tier: DramTier,
        like: "PassCosts | None" = None,
    ) -> None:
        self._shape = (len(passes), layers)
        examples: dict[object, tuple[int, Task]] = {}
        tasks, phases = list[tuple[int, ...]](), list[tuple[int, ...]]()
        parts, members = list[tuple[int, ...]](), list[tuple[int, int]]()
        for number, blocks in enumerate(passes):
            for block, phase in ((x, phase) for x in blocks for phase in x.phases):
                rounds, owners = (block.steps, math.prod(phase.counts)), set[int]()
                for task in phase.tasks:
                    owners.add(int(task.owner))
                    form, _ = examples.setdefault(_form(task), (len(examples), task))
                    tasks.append((form, len(phases), number * layers + int(task.owner)))
                movers = (
                    n for x in (phase.fetches, phase.spills) for n in (len(x), band_floats(x, tier))
                )
                phases.append((*rounds, *movers))
                cuts = range(min(owners) + 1, max(owners) + 1) if not phase.is_plain else ()
                for cut, is_after in product(cuts, (False, True)):
                    own = {
                        task: at
                        for at, task in enumerate(phase.tasks, len(tasks) - len(phase.tasks))
                        if (int(task.owner) >= cut) == is_after
                    }
                    members += ((len(parts), at) for at in own.values())
                    place = (is_after * len(passes) + number) * (layers + 1) + cut
                    parts.append((place, *rounds, *_part_movers(phase, list(own), tier)))
        self.examples = [task for _, task in examples.values()]
        self._forms, self._phases, self._owners = np.array(tasks, np.int64).reshape(-1, 3).T
        self._sizes = np.array(phases, np.int64).reshape(-1, 6).T
        self._places, *self._part_sizes, self._part_output = (
            np.array(parts, np.int64).reshape(-1, 8).T
        )
        self._parts, self._members = np.array(members, np.int64).reshape(-1, 2).T
        self._by_form: dict[object, Counts] = {}
        # For each form of task, its cycles on each unit.
        self._known: dict[object, dict[object, int]] = like._known if like else {}
        self._cycles = [self._known.setdefault(form, {}) for form in examples]

    @property
    def examples_by_layer(self) -> list[list[Task]]:
        """For each layer, one task of each form that any of its passes has."""
        layers = self._shape[1]
        found: list[list[Task]] = [[] for _ in range(layers)]
        pairs = zip(self._forms.tolist(), (self._owners % layers).tolist(), strict=True)
        for form, layer in dict.fromkeys(pairs):
            found[layer].append(self.examples[form])
        return found

    def bands_at_cuts(self) -> dict[str, Counts]:
        """For each band memory, the floats that the parts of a phase need if a cut parts it: a
        table for the layers before each cut point, and one for those after it.

        A part that would need more than any whole phase does is not fused that far.
        """
        passes, layers = self._shape
        found = {}
        for name, parts, whole in (
            ("fetched", self._part_sizes[3], self._sizes[3]),
            ("spilled", self._part_output, self._sizes[5]),
        ):
            table = np.zeros(2 * passes * (layers + 1), np.int64)
            np.maximum.at(table, self._places, np.minimum(parts, whole.max(initial=0)))
            found[name] = table.reshape(2, passes, -1).max(axis=1)
        return found

    def _running(self, by_task: RangeTable | Counts) -> RangeTable:
        """Adds up a figure for each task, to running totals by pass and cut point."""
        totals = np.bincount(self._owners, by_task, math.prod(self._shape)).reshape(self._shape)
        return np.pad(totals.cumsum(axis=1), ((0, 0), (1, 0))).astype(float)

    def cycles(self, shape: EngineShape, features: EngineFeatures, dram_pace: int) -> PassCycles:
        depths = depths_of(shape, features)
        by_task = (self._unit(shape, depths, True) + self._unit(shape, depths, False))[self._forms]

        def timed(engine: RangeTable, steps: Counts, bands: Counts, *movers: Counts) -> RangeTable:
            reader, writer = (
                Mover(
                    bursts * burst_cycles(0, depths, spills)
                    + (beats := floats // shape.beat_lanes)
                    // (1 if spills else shape.fetch_ports(features)),
                    beats,
                )
                for spills, (bursts, floats) in ((False, movers[:2]), (True, movers[2:]))
            )
            each = phase_cycles(bands, reader, engine.astype(np.int64), writer, dram_pace)
            return np.asarray(steps * each)

        def in_parts(figures: RangeTable | Counts) -> RangeTable:
            return np.bincount(self._parts, figures[self._members], len(self._places)).astype(float)

        engine = np.bincount(self._phases, by_task, self._sizes.shape[1]).astype(float)
        shares = by_task * (timed(engine, *self._sizes) / np.maximum(engine, 1))[self._phases]
        running = self._running(shares)
        added = timed(in_parts(by_task), *self._part_sizes) - in_parts(shares)
        sides = np.bincount(self._places, added, 2 * running.size).astype(float)
        return PassCycles(running, *sides.reshape(2, *running.shape))

    def _unit(self, shape: EngineShape, depths: Depths, array: bool) -> Counts:
        """For each form of task, its cycles on the array, or else on the vector unit.

        Neither depends on the size of the other unit, so many engines share one result.
        """
        vector = shape.vector_lanes, shape.vector_folds
        size = (shape.rows, shape.columns) if array else vector
        timing = shape.array_adders_in_fabric if array else shape.vector_adders_in_fabric
        plain = (array, *size, timing, shape.clock)
        key = plain if array else (*plain, shape.function_lanes)
        if key not in self._by_form:
            cycles = []
            for task, known in zip(self.examples, self._cycles, strict=True):
                op = task.primitive.op
                own = key if op in UNARY_OPS else plain
                if own not in known and (op in _ON_THE_ARRAY) == array:
                    known[own] = instruction_cycles(lower(task, shape), shape, depths)
                cycles.append(known.get(own, 0))
            self._by_form[key] = np.array(cycles, np.int64)
        return self._by_form[key]

    def running_rows(self, instructions: Sequence[Instruction]) -> RangeTable:
        """Up to each cut point, the rows in each of the tables that `TableLengths` lists.

        `instructions` are those of the examples.
        """
        entries = np.array([1 + entry_count(x) for x in instructions], np.int64)
        share = 1 / np.bincount(self._phases, minlength=self._sizes.shape[1])[self._phases]
        rows = (
            entries[self._forms],
            share,
            *(share * self._sizes[i][self._phases] for i in (2, 4)),
        )
        passes = np.ones(self._shape[0])
        passes[0] += _PREDICTION
        return np.array([passes @ self._running(x.astype(float)) for x in rows])
