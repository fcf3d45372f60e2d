"""One stage on its way through the compiler: its routines, its state and its messages.

A routine is one thing that the host can ask of a stage, such as "forward" or "update". If a stage
holds several runs of layers, each has its own passes, with names such as "forward of run 3".
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from bapipe_hls._fpga.isa import Place
from bapipe_hls._fpga.messages import RoutineMessages, Streams
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.state import Paging, State
from bapipe_hls._fpga.tasks import Block, Phase
from bapipe_hls._ir.primitive import Primitive, buffers_of
from bapipe_hls._ir.views import Buffer, Home

# The routines of a training step, each in the order in which they run.
EACH_STEP = ("clear", "report", "update")
# Only a stage with tied or replicated parameters has these. The first follows a run's last pass,
# and the second comes before the update.
SHARING = ("store_shared", "load_shared")
# A step runs these only if its settings need them, so they cost other steps nothing. The first two
# come before the update, and the last takes its place.
ON_REQUEST = ("sum_squares", "scale_gradients", "update_groups")
EACH_MICRO_BATCH = ("forward", "recompute", "backward", "weights")
LAYER_ROUTINES = (*EACH_MICRO_BATCH, "predict")  # the others work on the stage's state

Section = tuple[str, Sequence[Primitive]]  # a layer's name or a purpose, and its primitives


def kind_of(routine: str) -> str:
    """A routine's name without its run of layers."""
    return routine.partition(" ")[0]


class PassSchedule(NamedTuple):
    """How a run of layers takes its micro-batches."""

    in_flight: int  # how many may have had their forward pass and not yet their backward pass
    recomputes: bool = False  # it stashes only its inputs, and runs the forward pass again
    splits_backward: bool = False  # the weights' gradients have a routine of their own
    share: int = 0  # how many of a step's it takes, if other replicas take the rest


class Run(NamedTuple):
    """Consecutive layers that a stage holds.

    Its messages to and from the run on either side go by the host, by one of the stage's two stream
    links, or through the stage's own inbox if it holds that run too.
    """

    layers: range
    passes: PassSchedule = PassSchedule(in_flight=1)
    upstream: Place = Place.HOST
    downstream: Place = Place.HOST
    number: int = 0  # among the model's runs
    skips: bool = False  # other replicas take micro-batches between its own


def routine_name(kind: str, run: Run, runs: Sequence[Run]) -> str:
    """The name of a pass of one of a stage's `runs`."""
    return kind if len(runs) == 1 else f"{kind} of run {run.number}"


@dataclass(frozen=True, eq=False)
class Routine:
    """What a routine computes, between a message in and a message out. No pass changes it."""

    run: Run | None = None  # None if it works on the stage's state
    receives: tuple[Buffer, ...] = ()
    relayed: int = 0  # how many of `receives`, from the first, come from another run
    # If its run skips micro-batches, the last of `receives` has the decay of the running statistics
    # over those: one factor for each of these momenta.
    momenta: tuple[float, ...] = ()
    sections: tuple[Section, ...] = ()
    refreshes: tuple[Buffer, ...] = ()  # parameters whose working copies it puts out of date
    sends: tuple[Buffer, ...] = ()
    # The engine raises a flag when it computes a value that is not finite.
    clears_flag: bool = False
    sends_flag: bool = False
    leaves_flag: bool = False

    @property
    def primitives(self) -> list[Primitive]:
        return [primitive for _, section in self.sections for primitive in section]

    @cached_property
    def buffers(self) -> Mapping[Buffer, None]:
        """All that it receives, reads, writes or sends, as a set in order of first use."""
        return dict.fromkeys([*self.receives, *buffers_of(self.primitives), *self.sends])


class Stash(NamedTuple):
    """A run's activations that outlast the routine that makes them."""

    stashed: tuple[Buffer, ...]  # each micro-batch in flight has its own
    recomputed: tuple[Buffer, ...]  # these last only from a recomputation to its backward pass
    parked: Mapping[Buffer, Buffer]  # for the stashed ones that wait in DRAM, their places there


NO_STASH = Stash((), (), {})


@dataclass(frozen=True, eq=False)
class StageCode:
    """`select_stage` makes it, and each later pass rewrites only its `blocks`."""

    network: Network
    runs: tuple[Run, ...]
    routines: Mapping[str, Routine]
    state: State
    paging: Paging
    stashes: Mapping[Run, Stash]
    messages: Mapping[str, RoutineMessages]  # by routine
    flag: Buffer  # the word into which a routine reads the flag, to send it
    blocks: Mapping[str, tuple[Block, ...]]  # by routine: what the engine does
    # Tasks share a phase only if it then fetches and spills no more floats for a band than this.
    band_limit: float = field(default=math.inf, kw_only=True)
    # How much of a gradient in DRAM is summed on chip at once. With None, as little as will do.
    gradient_values: int | None = field(default=None, kw_only=True)

    @property
    def layers(self) -> range:
        """Of a stage with one run."""
        (run,) = self.runs
        return run.layers

    @property
    def passes(self) -> PassSchedule:
        """Of a stage with one run."""
        (run,) = self.runs
        return run.passes

    @property
    def streams(self) -> Streams:
        ways = {way for run in self.runs for way in (run.upstream, run.downstream)}
        return Streams(Place.PREVIOUS_STAGE in ways, Place.NEXT_STAGE in ways)

    @property
    def has_inboxes(self) -> bool:
        """Whether any of its messages comes by another way than through the host."""
        return any(x is not Place.HOST for run in self.runs for x in (run.upstream, run.downstream))

    @property
    def layer_numbers(self) -> list[int]:
        return [layer for run in self.runs for layer in run.layers]

    def routine_for(self, kind: str, number: int) -> str:
        """The routine that does this for the run with that number, or else for the whole stage."""
        if kind not in (*LAYER_ROUTINES, "store_shared"):
            return kind
        return routine_name(kind, next(x for x in self.runs if x.number == number), self.runs)

    def routines_of(self, kinds: Container[str], run: Run | None = None) -> list[str]:
        """The stage's routines of those kinds, for one run or for all."""
        routines = self.routines.items()
        return [name for name, x in routines if kind_of(name) in kinds and run in (None, x.run)]

    def taker_of(self, routine: str) -> str | None:
        """The routine that takes this one's message, if that is handed over within the stage."""
        run, kind = self.routines[routine].run, kind_of(routine)
        if not run or self.messages[routine].out.place is not Place.INBOX:
            return None
        return self.routine_for(kind, run.number + (-1 if kind == "backward" else 1))

    def stash_of(self, routine: str) -> Stash:
        run = self.routines[routine].run
        return self.stashes.get(run, NO_STASH) if run else NO_STASH

    def rewritten(
        self, rewrite: Callable[["StageCode", str], Iterable[Block]], only: Iterable[str] = ()
    ) -> "StageCode":
        """With the blocks that `rewrite` gives for each routine, or `only` for those kinds."""
        names = self.routines_of(kinds) if (kinds := set(only)) else self.routines
        return replace(self, blocks={**self.blocks, **{x: tuple(rewrite(self, x)) for x in names}})

    def phases(self, routine: str | None = None) -> list[Phase]:
        """Of one routine, or of all."""
        names = [routine] if routine else self.blocks
        return [phase for name in names for block in self.blocks[name] for phase in block.phases]

    def is_off_chip(self, buffer: Buffer) -> bool:
        """Whether the buffer lies in DRAM or in a message, where only bursts can reach it."""
        return (
            buffer.home in (Home.MESSAGE, Home.PARKED)
            or buffer in self.state.in_dram
            or self.network.tier.holds(buffer)
        )

    def used_before(self, routine: str) -> set[Buffer]:
        """What its run's earlier routines use for the same micro-batch."""
        return self._used_beside(routine, EACH_MICRO_BATCH[::-1])

    def used_after(self, routine: str) -> set[Buffer]:
        """What its run's later routines use for the same micro-batch."""
        return self._used_beside(routine, EACH_MICRO_BATCH)

    def _used_beside(self, routine: str, order: Sequence[str]) -> set[Buffer]:
        kinds = order[order.index(kind) + 1 :] if (kind := kind_of(routine)) in order else ()
        names = self.routines_of(kinds, self.routines[routine].run)
        return {buffer for name in names for buffer in self.routines[name].buffers}
