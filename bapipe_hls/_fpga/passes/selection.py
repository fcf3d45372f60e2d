"""Makes a stage from one or more runs of a network's layers.

It decides what each routine receives, computes and sends, where the state lies, and which
activations are stashed. Each primitive starts as a task in a phase of its own.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby

from bapipe_hls._fpga.isa import Awaits, Place
from bapipe_hls._fpga.messages import RoutineMessages, message_of
from bapipe_hls._fpga.network import ByLayer, Network
from bapipe_hls._fpga.passes.chunks import sum_of_squares
from bapipe_hls._fpga.stage import (
    EACH_MICRO_BATCH,
    PassSchedule,
    Routine,
    Run,
    Section,
    StageCode,
    Stash,
    kind_of,
    routine_name,
)
from bapipe_hls._fpga.state import State, choose_paging, place_state
from bapipe_hls._fpga.tasks import Block, Task, block_of
from bapipe_hls._ir.primitive import Access, Primitive, buffers_of, copy, whole
from bapipe_hls._ir.tier import DramTier
from bapipe_hls._ir.views import Buffer, Home, flat_view, round_up
from bapipe_hls._recipe.optimizers import assign, scalar, scaled
from bapipe_hls._recipe.registry import OPTIMIZERS

# The token of the receiver at the end of each stream link.
_TOKENS = {Place.PREVIOUS_STAGE: Awaits.ACTIVATIONS, Place.NEXT_STAGE: Awaits.GRADIENTS}


def select_stage(
    network: Network, runs: Sequence[Run], paged: int, shared: Container[Buffer] = ()
) -> StageCode:
    """The `paged` smallest of its parameters in DRAM have no lasting copy on chip.

    `shared` has the copies of parameters that the host keeps equal to other copies.
    """
    by_run = {run: _layer_routines(network, run) for run in runs}
    routines = {routine_name(k, run, runs): x for run in runs for k, x in by_run[run].items()}
    used = buffers_of(p for routine in routines.values() for p in routine.primitives)
    buffers = ({b for x in own.values() for b in x.buffers} for own in by_run.values())
    state = place_state(network, used, [{b for b in own if b in shared} for own in buffers])
    routines = _state_routines(network, state) | _sharing_routines(state, runs) | routines
    stashes = {run: _stash(own, network.tier, run.passes) for run, own in by_run.items()}
    return _stage(network, runs, routines, state, paged, stashes)


def select_layers(
    network: Network, sections: Mapping[str, Sequence[Section]], paged: int
) -> StageCode:
    """A stage that has only these routines, and neither messages nor stashes."""
    run = Run(range(len(network.graph.layers)))
    routines = {name: Routine(run, sections=tuple(own)) for name, own in sections.items()}
    state = place_state(network, list(routines["forward"].buffers))
    return _stage(network, [run], routines, state, paged, {})


def _stage(
    network: Network,
    runs: Sequence[Run],
    routines: Mapping[str, Routine],
    state: State,
    paged: int,
    stashes: Mapping[Run, Stash],
) -> StageCode:
    flag, paging = Buffer(network.lanes), choose_paging(network, state, paged)
    messages = {
        name: _messages(kind_of(name), x, network.tier, flag) for name, x in routines.items()
    }
    blocks = {name: _blocks(routine) for name, routine in routines.items()}
    return StageCode(network, tuple(runs), routines, state, paging, stashes, messages, flag, blocks)


def _layer_routines(network: Network, run: Run) -> dict[str, Routine]:
    """By their kinds."""
    layers, passes = run.layers, run.passes
    first, end = layers.start, layers.stop
    training, prediction = network.training, network.prediction

    def sections(by_layer: ByLayer) -> tuple[Section, ...]:
        return tuple((network.graph.layers[i].name, by_layer[i]) for i in layers)

    has_loss = end == len(network.graph.layers)
    labels = network.loss_inputs if has_loss else ()
    backward = network.split_backward[0] if passes.splits_backward else network.backward
    routines = {
        "forward": Routine(
            run,
            receives=training.cuts[first] + labels,
            relayed=len(training.cuts[first]) if first else 0,
            sections=sections(training.layers),
            sends=training.cuts[end],
        ),
        "backward": Routine(
            run,
            receives=network.gradient_cuts[end],
            relayed=len(network.gradient_cuts[end]),
            sections=sections(backward)[::-1],
            sends=network.gradient_cuts[first],
        ),
        "predict": Routine(
            run,
            receives=prediction.cuts[first],
            relayed=len(prediction.cuts[first]) if first else 0,
            sections=sections(prediction.layers),
            sends=prediction.cuts[end],
        ),
    }
    if passes.recomputes:  # the loss and the running statistics have been added to already
        again = tuple(
            (name, tuple(p for p in primitives if p.out.buffer.home is Home.ACTIVATION))
            for name, primitives in sections(training.layers)
        )
        routines["recompute"] = Routine(run, sections=again)
    if passes.splits_backward:
        routines["weights"] = Routine(run, sections=sections(network.split_backward[1])[::-1])
    if run.skips:
        routines["forward"] = _with_decay(network, layers, routines["forward"])
    return routines


def _with_decay(network: Network, layers: range, forward: Routine) -> Routine:
    """First lets the pending statistics decay, as the micro-batches of other replicas would have.

    Each micro-batch's term then has its right weight beside the others in the same copy.
    """
    moving = {
        b: x
        for i in layers
        for b in network.changing[i]
        if (x := network.momenta.get(b)) is not None
    }
    if not (momenta := tuple(sorted(set(moving.values())))):
        return forward
    factors, steps = Buffer(round_up(len(momenta), network.lanes)), []
    for buffer, momentum in moving.items():
        pending = network.store.copies[buffer].partner
        assert pending
        every = whole(flat_view(pending))
        steps.append(assign("decay", every, every, scalar(factors, momenta.index(momentum))))
    return replace(
        forward,
        receives=(*forward.receives, factors),
        momenta=momenta,
        sections=(("running statistics", tuple(steps)), *forward.sections),
    )


def _state_routines(network: Network, state: State) -> dict[str, Routine]:
    clear = [
        copy("zero the loss", state.loss, None),
        *(copy("zero the gradients", pool, None) for pool in state.gradients),
        copy("start from the running statistics", state.pending, state.statistics),
    ]
    optimizer = OPTIMIZERS[network.recipe.optimizer]
    # The step size and the decay of each value. They are read from the message, and take no memory.
    sizes, decays = ([Buffer(x.size, Home.MESSAGE) for x in state.trained] for _ in range(2))
    clip = (scaled(pool, state.scalars) for pool in state.gradients)

    def section(name: str, primitives: Iterable[Primitive]) -> tuple[Section]:
        return ((name, tuple(p for p in primitives if p.out.buffer.size)),)

    def update(*rates: Sequence[Buffer]) -> Routine:
        steps: list[Primitive] = []
        for i, pools in enumerate(zip(state.trained, state.gradients, strict=True)):
            moments, own = ([x[i] for x in both] for both in (state.moments, rates))
            updating = optimizer.update(*pools, moments, state.scalars, own)
            is_far = pools[1] in state.in_dram and not rates
            steps += _sparing(updating, pools[1]) if is_far else updating
        steps.append(copy("commit the running statistics", state.statistics, state.pending))
        return Routine(
            receives=(state.scalars, *(pool for both in rates for pool in both if pool.size)),
            sections=section("optimizer", steps),
            refreshes=tuple(buffer for buffer in state.members if buffer.home is Home.TRAINED),
            sends_flag=True,
        )

    gradients = tuple(pool for pool in state.gradients if pool.size)
    # The host has the shared gradients, and counts them once.
    squares = [
        sum_of_squares(pool, shared, pool in state.in_dram, network)
        for i, pool in enumerate(state.gradients)
        if pool.size > (shared := sum(own[i].size for own in state.shared_parts))
    ]
    return {
        "load": Routine(receives=state.image, refreshes=state.members),
        "store": Routine(sends=state.image),
        "load_gradients": Routine(receives=gradients),
        "store_gradients": Routine(sends=gradients),
        "clear": Routine(sections=section("new step", clear), clears_flag=True),
        "report": Routine(sends=(state.loss,), sends_flag=True),
        "update": update(),
        # The host takes the norm itself if these sums overflow, so they are no fault.
        "sum_squares": Routine(
            sections=section("optimizer", squares),
            sends=tuple(p.out.buffer for p in squares),
            leaves_flag=True,
        ),
        "scale_gradients": Routine(receives=(state.scalars,), sections=section("optimizer", clip)),
        "update_groups": update(sizes, decays),
    }


def _sharing_routines(state: State, runs: Sequence[Run]) -> dict[str, Routine]:
    """Each run sends its own shared gradients, and one message brings all their sums back."""
    parts = [tuple(x for x in own if x.size) for own in state.shared_parts]
    routines = {
        routine_name("store_shared", run, runs): Routine(sends=own)
        for run, own in zip(runs, parts, strict=True)
        if own
    }
    return routines and routines | {"load_shared": Routine(receives=tuple(chain(*parts)))}


def _sparing(primitives: Iterable[Primitive], gradients: Buffer) -> Iterator[Primitive]:
    """With a scratch space of their own in place of the gradients. It only passes through the chip
    band by band, whereas the gradients would be written back to DRAM."""
    scratch, is_written = Buffer(gradients.size), False

    def moved(x: Access) -> Access:
        return x.over(scratch) if x.buffer is gradients else x

    for p in primitives:
        yield p.with_accesses(moved) if is_written else replace(p, out=moved(p.out))
        is_written |= p.out.buffer is gradients


def _stash(routines: Mapping[str, Routine], tier: DramTier, passes: PassSchedule) -> Stash:
    used = {name: routines[name].buffers for name in EACH_MICRO_BATCH if name in routines}
    if (again := used.get("recompute")) is not None:
        later = {*used["backward"], *used.get("weights", ())}
        stashed = [b for b in routines["forward"].receives if b in later or b in again]
        made = (b for b in again if b.home is Home.ACTIVATION and b not in stashed)
        recomputed = [buffer for buffer in made if buffer in later]
    else:
        users = Counter(b for own in used.values() for b in own if b.home is Home.ACTIVATION)
        stashed, recomputed = [buffer for buffer, count in users.items() if count > 1], []
    # With DRAM at hand, small activations wait there too, and the chip needs no stashes.
    small = [buffer for buffer in stashed if tier.band_values and not tier.holds(buffer)]
    # A single stash takes about as much room as a few of them do in a pass, and saves instructions.
    are_few = sum(buffer.size for buffer in small) <= tier.most_parked_at_once
    stays = tier.is_lean and passes.in_flight == 1 and are_few
    parked = {buffer: Buffer(buffer.size, Home.PARKED) for buffer in small if not stays}
    return Stash(tuple(stashed), tuple(recomputed), parked)


def _messages(kind: str, routine: Routine, tier: DramTier, flag: Buffer) -> RoutineMessages:
    source = out = Place.HOST
    if routine.run and kind in ("forward", "predict"):
        source, out = routine.run.upstream, routine.run.downstream
    elif routine.run and kind == "backward":
        source, out = routine.run.downstream, routine.run.upstream
    streamed = 0 if source is Place.HOST else routine.relayed
    sends = (*routine.sends, flag) if routine.sends_flag else routine.sends
    return RoutineMessages(
        from_host=message_of(Place.HOST, routine.receives[streamed:], tier),
        inbox=message_of(Place.INBOX, routine.receives[:streamed], tier),
        out=message_of(out, sends, tier),
        awaits=_TOKENS.get(source, Awaits.NOTHING),
    )


def _blocks(routine: Routine) -> tuple[Block, ...]:
    """One for each scan, and one for each run of primitives between scans."""
    tasks = (Task(owner, p) for owner, primitives in routine.sections for p in primitives)
    runs = groupby(tasks, lambda task: task.primitive.scan)
    return tuple(block_of(run, scan.steps if scan else 1) for scan, run in runs)
