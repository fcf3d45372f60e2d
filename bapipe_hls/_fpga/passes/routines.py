"""What one stage can be asked to do, as primitives between an incoming and an outgoing message."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bapipe_hls._fpga.network import ByLayer, Network, buffers_of
from bapipe_hls._fpga.passes.state import State
from bapipe_hls._ir.primitive import Primitive, copy
from bapipe_hls._ir.views import Buffer, Home
from bapipe_hls._recipe.registry import OPTIMIZERS

EACH_STEP = ("clear", "report", "update")
PASSES = ("forward", "recompute", "backward", "weights")  # for each micro-batch

Section = tuple[str, Sequence[Primitive]]  # a layer's name, or what the primitives are for


class Passes(NamedTuple):
    """How a stage runs its micro-batches."""

    in_flight: int
    recomputes: bool = False
    splits_backward: bool = False


@dataclass(frozen=True)
class Routine:
    receives: Sequence[Buffer] = ()
    sections: Sequence[Section] = ()
    refreshes: Sequence[Buffer] = ()  # parameters whose working copies are out of date
    sends: Sequence[Buffer] = ()
    clears_flag: bool = False
    sends_flag: bool = False
    relayed: int = 0  # how many of `receives` come from another stage

    @property
    def primitives(self) -> list[Primitive]:
        return [primitive for _, section in self.sections for primitive in section]


def stage_routines(
    network: Network, layers: range, how: Passes
) -> tuple[Mapping[str, Routine], State]:
    first, end = layers.start, layers.stop
    is_last = end == len(network.graph.layers)
    training, prediction = network.training, network.prediction

    def sections(by_layer: ByLayer) -> list[Section]:
        return [(network.graph.layers[i].name, by_layer[i]) for i in layers]

    from_host = [network.targets.buffer, network.target_weights.buffer] if is_last else []
    passes = {
        "forward": Routine(
            training.cuts[first] + from_host,
            sections(training.layers),
            sends=training.cuts[end],
            relayed=len(training.cuts[first]) * (first > 0),
        ),
        "backward": Routine(
            network.gradient_cuts[end],
            sections(network.split_backward[0] if how.splits_backward else network.backward)[::-1],
            sends=network.gradient_cuts[first],
            relayed=len(network.gradient_cuts[end]),
        ),
        "predict": Routine(
            prediction.cuts[first],
            sections(prediction.layers),
            sends=prediction.cuts[end],
            relayed=len(prediction.cuts[first]) * (first > 0),
        ),
    }
    if how.recomputes:  # the loss and the running statistics have been added to already
        again = [
            (name, [p for p in part if p.out.buffer.home is Home.ACTIVATION])
            for name, part in sections(training.layers)
        ]
        passes["recompute"] = Routine(sections=again)
    if how.splits_backward:
        passes["weights"] = Routine(sections=sections(network.split_backward[1])[::-1])
    state = State(network, buffers_of(p for routine in passes.values() for p in routine.primitives))
    return {**dict(_services(network, state)), **passes}, state


def _services(network: Network, state: State) -> Iterator[tuple[str, Routine]]:
    clear = [
        copy("zero the loss", state.loss, None),
        *(copy("zero the gradients", pool, None) for pool in state.gradients),
        copy("start from the running statistics", state.pending, state.statistics),
    ]
    update = [
        step
        for weights, gradients, *moments in zip(
            state.trained, state.gradients, *state.moments, strict=True
        )
        for step in OPTIMIZERS[network.recipe.optimizer].update(
            weights, gradients, moments, state.scalars
        )
    ]
    update.append(copy("commit the running statistics", state.statistics, state.pending))

    def not_empty(name: str, primitives: list[Primitive]) -> list[Section]:
        return [(name, [primitive for primitive in primitives if primitive.out.buffer.size])]

    gradients = [pool for pool in state.gradients if pool.size]
    trained = [buffer for buffer in state.members if buffer.home is Home.TRAINED]
    yield "load", Routine(state.image, refreshes=state.members)
    yield "store", Routine(sends=state.image)
    yield "load_gradients", Routine(gradients)
    yield "store_gradients", Routine(sends=gradients)
    yield "clear", Routine(sections=not_empty("new step", clear), clears_flag=True)
    yield "report", Routine(sends=[state.loss], sends_flag=True)
    yield (
        "update",
        Routine([state.scalars], not_empty("optimizer", update), trained, sends_flag=True),
    )
