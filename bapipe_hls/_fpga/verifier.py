"""Checks the result of any pass. The tests run it after every one.

It shares no reasoning with the passes. To check addresses, it follows a micro-batch through the
stage and notes what each write overwrites.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import NamedTuple

from bapipe_hls._fpga.compile import PassResult
from bapipe_hls._fpga.isa import FlagUse, Place
from bapipe_hls._fpga.layout import Arena, Layout
from bapipe_hls._fpga.network import ByLayer, Network
from bapipe_hls._fpga.printer import names_for
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.stage import EACH_MICRO_BATCH, Section, StageCode, kind_of
from bapipe_hls._fpga.tasks import Burst, Phase, Task
from bapipe_hls._ir.primitive import Op, Primitive
from bapipe_hls._ir.printer import Names
from bapipe_hls._ir.verifier import InvalidIrError, verify_order, verify_primitives
from bapipe_hls._ir.views import Buffer, Home

_WRITTEN_BY_LAYERS = (Home.ACTIVATION, Home.GRADIENT, Home.PENDING, Home.SCALARS)
_SHORT_LIVED = (Home.ACTIVATION, Home.PARKED, Home.WINDOW, Home.FETCHED, Home.PASSING, Home.SPILLED)


def verify_result(result: PassResult, done: Iterable[str]) -> None:
    """Raises InvalidIrError. `done` names the passes that have run, since each makes promises."""
    names, passes = names_for(result), set(done)
    if isinstance(result, Network):
        _verify_network(result, passes, names)
    elif isinstance(result, Program):
        _verify_program(result, names)
    else:
        _verify_stage(result, passes, names)
        if isinstance(result, Layout):
            _verify_addresses(result, names)


@contextmanager
def _within(where: str) -> Iterator[None]:
    try:
        yield
    except InvalidIrError as error:
        error.add_note(f"in {where}")
        raise


def _verify_network(network: Network, done: set[str], names: Names) -> None:
    def named(layers: ByLayer) -> list[Section]:
        return [(x.name, own) for x, own in zip(network.graph.layers, layers, strict=True)]

    training, prediction = network.training, network.prediction
    sent = (
        *training.inputs.values(),
        training.shares,
        network.targets,
        network.target_weights,
        network.smoothing,
    )
    for layers, given, output in (
        (named(training.layers) + named(network.backward)[::-1], sent, network.loss),
        (named(prediction.layers), prediction.inputs.values(), prediction.output),
    ):
        defined = {view.buffer for view in given if view}
        for name, primitives in layers:
            with _within(f"the layer {name!r}"):
                verify_primitives(primitives, network.lanes, names)
                defined = verify_order(primitives, defined, names)
                for primitive in primitives:
                    for problem in _network_problems(network, primitive, done, names):
                        raise InvalidIrError(problem, primitive, names)
        if output.buffer not in defined:
            raise InvalidIrError(f"nothing writes the result, {names[output.buffer]}")


def _network_problems(
    network: Network, p: Primitive, done: set[str], names: Names
) -> Iterator[str]:
    store, tier, out = network.store, network.tier, p.out.buffer
    if out.home not in _WRITTEN_BY_LAYERS:
        yield f"a layer writes {names[out]}, which only the host or the update may change"
    for buffer in (x.buffer for x in p.inputs):
        is_loaded = buffer.home in (Home.TRAINED, Home.STATISTIC, Home.FIXED)
        if is_loaded and buffer not in store.copies and buffer not in store.constants:
            yield f"{names[buffer]} is not in the store, so the host would never load it"
    if out in tier.bf16 and not tier.holds(out):
        yield f"{names[out]} is bf16, but does not lie in DRAM"
    if out in tier.bf16 and p.adds_to_out:
        yield f"{names[out]} is bf16, and would be rounded each time that it is added to"
    if "split_reductions" in done and p.shares:
        yield "its shares have not become an operand, and the engine would ignore them"
    if "cut_into_bands" in done:
        if p.op is Op.LOOKUP and len(p.extents) - 1 in p.rounds:
            yield "a lookup's last loop must choose the row, but is one of its rounds"
        if p.resumes and tier.holds(out):
            yield f"{names[out]} is summed over several bands, but does not stay on chip"
        for x in (x for x in (p.out, *p.inputs) if tier.holds(x.buffer)):
            floats = len(x.span(p.inner_extents)) // (2 if x.buffer in tier.bf16 else 1)
            if floats > p.bands.room:
                yield f"a band of {names[x.buffer]} takes {floats} floats of {p.bands.room}"


def _verify_stage(stage: StageCode, done: set[str], names: Names) -> None:
    for name, blocks in stage.blocks.items():
        for steps, phase in ((block.steps, phase) for block in blocks for phase in block.phases):
            for task in phase.tasks:
                with _within(f"{task.owner!r}, in the routine {name!r}"):
                    verify_primitives([task.primitive], stage.network.lanes, names)
                    for problem in _task_problems(stage, name, steps, phase, task, done):
                        raise InvalidIrError(problem, task.primitive, names)
    if "add_bursts" not in done:  # afterwards bands stand for activations, and addresses show more
        _verify_flow(stage, "add_transfers" in done, names)


def _task_problems(
    stage: StageCode, routine: str, steps: int, phase: Phase, task: Task, done: set[str]
) -> Iterator[str]:
    p = task.primitive
    if p.scan and p.scan.steps != steps:
        yield f"a scan of {p.scan.steps} steps is in a block of {steps}"
    # Only the copy that starts a band, which is the same for every band, has no band loops.
    if p.band_counts != phase.counts and task.flag_use is not FlagUse.LEAVES_FLAG:
        yield f"a task with {p.band_counts} bands is in a phase with {phase.counts}"
    is_plain = p.op is Op.MULTIPLY_ADD and not p.reduced
    if task.rectifies and not (is_plain or (p.op is Op.PRODUCT and not p.adds_to_out)):
        yield "a ReLU is fused into something other than a plain multiply-add or a product"
    needs_copies = "page_weights" in done and stage.routines[routine].run and not _pages(p)
    if needs_copies and any(
        b in stage.state.in_dram for b in task.buffers - stage.network.tier.tables
    ):
        yield "a layer works on a parameter in DRAM, and not on a copy"
    if "add_bursts" in done:
        if any(map(stage.is_off_chip, task.buffers)):
            yield "a task reaches off the chip"
        if any(x.buffer.home is Home.SPILLED for x in (*p.inputs, *[p.out] * p.adds_to_out)):
            yield "a task reads the writer's memory"
        if p.out.buffer.home is Home.FETCHED:
            yield "a task writes the reader's memory"


def _pages(p: Primitive) -> bool:
    """Whether it only moves values into a window, or out of one."""
    is_move = p.op is Op.QUANTISE or p.operands[1:] == (math.inf,)
    return is_move and any(x.buffer.home is Home.WINDOW for x in (p.out, *p.inputs))


def _in_turn(stage: StageCode) -> list[list[str]]:
    """Each run's passes, in the order in which a micro-batch meets them; and each other routine."""
    passes = [
        [name for kind in EACH_MICRO_BATCH for name in stage.routines_of([kind], run)]
        for run in stage.runs
    ]
    return passes + [[name] for name in stage.routines if kind_of(name) not in EACH_MICRO_BATCH]


def _verify_flow(stage: StageCode, has_transfers: bool, names: Names) -> None:
    """Each routine reads only what it has received or made, or what has been kept for it."""
    for group in _in_turn(stage):
        defined: set[Buffer] = set()
        for name in (name for name in group if stage.routines[name].run):
            routine, stash = stage.routines[name], stage.stash_of(name)
            given = defined & {*stash.stashed, *stash.recomputed}
            if has_transfers:
                given -= stash.parked.keys()
                given |= set(filter(stage.is_off_chip, stage.messages[name].inbox.stand_ins))
            else:
                given |= set(routine.receives)
            tasks = (task for block in stage.blocks[name] for task in block.tasks)
            with _within(f"the routine {name!r}"):
                made = verify_order((task.primitive for task in tasks), given, names)
            for buffer in routine.sends:
                if buffer not in made:
                    raise InvalidIrError(f"{name} sends {names[buffer]}, which it does not have")
            defined |= made


class _Extent(NamedTuple):
    """Where a buffer lies."""

    memory: str
    start: int
    end: int

    def overlaps(self, other: "_Extent") -> bool:
        return self.memory == other.memory and self.start < other.end and other.start < self.end


class _Memories:
    """Which short-lived buffers still hold their values, as one micro-batch runs."""

    def __init__(self, layout: Layout, names: Names) -> None:
        self._layout, self._names = layout, names
        self._sizes = {**layout.chip_map.sizes, "DRAM": layout.dram_size}
        self._intact: dict[Buffer, _Extent] = {}
        self._overwritten_by: dict[Buffer, Buffer] = {}
        self._routine = ""

    def run(self, routine: str) -> None:
        layout = self._layout
        # Other micro-batches may have run since the last routine, and used the scratch space. Only
        # a backward pass is sure to follow its recomputation at once.
        lasting = {
            *layout.chip.slots(routine).offsets,
            *layout.dram.slots(routine).offsets,
            *filter(layout.is_off_chip, layout.inbox[routine]),
        }
        if kind_of(routine) == "backward":
            lasting.update(layout.stash_of(routine).recomputed)
        self._intact = {b: x for b, x in self._intact.items() if b in lasting}
        self._routine = routine
        for buffer in filter(layout.is_off_chip, layout.messages[routine].inbox.stand_ins):
            self._write(buffer)
        for block in layout.blocks[routine]:
            # A second round of each loop shows what the first has overwritten too soon.
            for phase in block.phases * min(block.steps, 2):
                for _ in range(1 if phase.counts == (1, 1) else 2):
                    self._run_band(phase)

    def _run_band(self, phase: Phase) -> None:
        self._intact = {
            b: x for b, x in self._intact.items() if b not in self._layout.chip_map.bands
        }
        for burst in phase.fetches:
            self._write(burst.on_chip)
        for task in phase.tasks:
            p = task.primitive
            if p.adds_to_out:
                self._read(p.out.buffer, p)
            # A pipeline stores its first results while it still reads, so the write comes first.
            for buffer in filter(None, (p.out.buffer, task.echo)):
                self._write(buffer, p)
            for source in p.inputs:
                self._read(source.buffer, p)
        # The reader and the writer work at once, on different bands.
        for burst in phase.spills:
            self._read(burst.on_chip)
            self._write(burst.band.buffer)
        for burst in phase.fetches:
            self._read(burst.band.buffer)

    def _write(self, buffer: Buffer, by: Primitive | None = None) -> None:
        if buffer.home in _SHORT_LIVED and buffer not in self._intact:
            extent = self._extent(buffer, by)
            for other in [b for b, x in self._intact.items() if x.overlaps(extent)]:
                del self._intact[other]
                self._overwritten_by[other] = buffer
            self._intact[buffer] = extent

    def _read(self, buffer: Buffer, by: Primitive | None = None) -> None:
        if buffer.home in _SHORT_LIVED and buffer not in self._intact:
            other = self._overwritten_by.get(buffer)
            reason = f"{self._names[other]} has overwritten it" if other else "it has no value"
            raise self._error(f"{self._names[buffer]} is read when {reason}", by)

    def _extent(self, buffer: Buffer, by: Primitive | None) -> _Extent:
        layout, chip, size = self._layout, self._layout.chip_map, buffer.size
        word = layout.network.lanes
        if layout.is_off_chip(buffer):
            memory, start, word = "DRAM", self._dram_address(buffer), layout.network.widest_beat
            size = layout.network.tier.floats(buffer)
        elif buffer in chip.bands:
            memory, (start, is_bf16) = buffer.home.name.lower(), chip.bands[buffer]
            size = size // 2 if is_bf16 else size
        elif buffer.home is Home.WINDOW:
            is_packed = layout.paging.is_packed(buffer)
            memory = "weights" if is_packed else "state"
            start = chip.locate(self._routine, buffer, is_packed)[1]
        else:
            memory, start = "tensors", chip.tensors.address(self._routine, buffer)
            if chip.tensors.is_stashed(self._routine, buffer):
                start += chip.tensors.slots(self._routine).start
        if start % word:
            raise self._error(f"{self._names[buffer]} does not start on a word", by)
        if start < 0 or start + size > self._sizes[memory]:
            raise self._error(f"{self._names[buffer]} does not fit in the {memory} memory", by)
        return _Extent(memory, start, start + size)

    def _dram_address(self, buffer: Buffer) -> int:
        layout = self._layout
        place, address = layout.locate_off_chip(self._routine, buffer)
        if place is Place.DRAM_STASH:
            return layout.dram_stash_address(self._routine, 0) + address
        return layout.inbox_address(0) + address if place is Place.INBOX else address

    def _error(self, problem: str, by: Primitive | None) -> InvalidIrError:
        return InvalidIrError(f"in {self._routine}, {problem}", by, self._names)


def _verify_addresses(layout: Layout, names: Names) -> None:
    _verify_lasting(layout, names)
    for arena, size_of in ((layout.chip, _values), (layout.dram, layout.network.tier.floats)):
        _verify_arena(layout, arena, size_of, names)
    for group in _in_turn(layout):
        memories = _Memories(layout, names)
        for name in group:
            memories.run(name)
    for name, blocks in layout.blocks.items():
        for steps, phase in ((block.steps, phase) for block in blocks for phase in block.phases):
            for burst in phase.spills:
                _verify_spill(burst, (steps, *phase.counts), name, names)


def _verify_arena(
    layout: Layout, arena: Arena, size_of: Callable[[Buffer], int], names: Names
) -> None:
    """Every micro-batch in flight needs a whole stash, which no other training routine touches."""
    scratch = (own for name, own in arena.scratch.items() if kind_of(name) != "predict")
    used = (x for own in scratch for x in own.items())
    _verify_within(used, size_of, arena.scratch_size, "the scratch space", names)
    end = arena.scratch_size
    for run in layout.runs:
        (slots,) = set(map(arena.slots, layout.routines_of(EACH_MICRO_BATCH, run)))
        _verify_within(slots.offsets.items(), size_of, slots.size, "its stash", names)
        if slots.start < end or slots.count < run.passes.in_flight or slots.end > arena.size:
            raise InvalidIrError("there is no room for a stash for each micro-batch in flight")
        end = slots.end


def _values(buffer: Buffer) -> int:
    return buffer.size


def _verify_within(
    addresses: Iterable[tuple[Buffer, int]],
    size_of: Callable[[Buffer], int],
    room: int,
    where: str,
    names: Names,
) -> None:
    for buffer, start in addresses:
        if start + size_of(buffer) > room:
            raise InvalidIrError(f"{names[buffer]} reaches past the end of {where}")


def _verify_lasting(layout: Layout, names: Names) -> None:
    """Parameters, gradients and working copies overlap neither one another nor any window."""
    state, chip = layout.state, layout.chip_map
    # A pool covers its members on purpose. Those of moments and settings are used only as pools.
    pools = {*state.trained, *state.gradients, *chain(*state.moments), *state.image}
    pools |= {state.statistics, state.pending, state.loss, state.scalars}
    pools |= {part for own in state.shared_parts for part in own}
    memories: Mapping[str, tuple[Mapping[Buffer, int], int]] = {
        "the state memory": (chip.state, chip.sizes["state"]),
        "the weights memory": (chip.weights, chip.sizes["weights"]),
        "the state in DRAM": (state.in_dram, state.dram_size),
    }
    used = {b for routine in layout.routines.values() for b in routine.buffers}
    for where, (addresses, room) in memories.items():
        _verify_within(addresses.items(), _values, room, where, names)
        members = [
            (start, buffer)
            for buffer, start in addresses.items()
            if buffer.home in (Home.WORKING, Home.WINDOW)
            or (buffer in used and buffer not in pools)
        ]
        for (start, first), (after, second) in pairwise(sorted(members, key=lambda x: x[0])):
            if start + first.size > after and {first.home, second.home} != {Home.WINDOW}:
                raise InvalidIrError(f"{names[first]} and {names[second]} overlap in {where}")


def _verify_spill(burst: Burst, counts: tuple[int, ...], routine: str, names: Names) -> None:
    """A fetch may reach into padding, but a spill outside its tensor would spoil a neighbour."""
    band = burst.band
    moves = [step * (count - 1) for step, count in zip(band.advances, counts, strict=True)]
    first = band.start + sum(move for move in moves if move < 0)
    end = band.end + sum(move for move in moves if move > 0)
    if first < 0 or end > band.buffer.size:
        raise InvalidIrError(f"in {routine}, a spill reaches outside {names[band.buffer]}")


def _verify_program(program: Program, names: Names) -> None:
    """The phase table points into the instruction table, so their orders must agree."""
    tasks = [task for phase in program.layout.phases() for task in phase.tasks]
    if list(program.instructions) != tasks:
        raise InvalidIrError("the instructions are not those of the phases' tasks, in their order")
    for task, instruction in program.instructions.items():
        if set(instruction.buffers.values()) != task.buffers:
            raise InvalidIrError("its instruction works on other buffers", task.primitive, names)
