"""The actions that the validator, the simulator and every backend walk through."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """They are listed in the order in which one micro-batch meets them."""

    RECEIVE_ACTIVATION = "receive_activation"
    FORWARD = "forward"
    SEND_ACTIVATION = "send_activation"
    RECOMPUTE = "recompute"  # the forward pass again, from the input that was kept
    RECEIVE_GRADIENT = "receive_gradient"
    BACKWARD = "backward"
    SEND_GRADIENT = "send_gradient"
    WEIGHTS = "weights"  # the weights' gradients, where the backward pass leaves them out
    STORE_SHARED = "store_shared"  # a kernel hands the host a run's tied and replicated gradients
    ALL_REDUCE = "all_reduce"  # sums the gradients of a run's replicas
    UPDATE = "update"  # waits until every stage has got this far


class Action(NamedTuple):
    """One step of a stage's work."""

    kind: Kind
    micro_batch: int = 0
    paired: bool = False  # it runs together with the pass after it
    run: int = 0  # the run of layers that it belongs to
    peer: int = -1  # for a transfer, the stage at the other end


Edge = tuple[int, int]  # a sending stage and a receiving stage

COMPUTE = (Kind.FORWARD, Kind.RECOMPUTE, Kind.BACKWARD, Kind.WEIGHTS)
# Each transfer, with how far along the model the run at its other end lies.
SENDS = {Kind.SEND_ACTIVATION: 1, Kind.SEND_GRADIENT: -1}
RECEIVES = {Kind.RECEIVE_ACTIVATION: -1, Kind.RECEIVE_GRADIENT: 1}
TRANSFERS = SENDS | RECEIVES
# The receive before a pass, and the send after it.
AROUND = {
    Kind.FORWARD: (Kind.RECEIVE_ACTIVATION, Kind.SEND_ACTIVATION),
    Kind.BACKWARD: (Kind.RECEIVE_GRADIENT, Kind.SEND_GRADIENT),
}
PASS_OF = {transfer: kind for kind, transfers in AROUND.items() for transfer in transfers}


def transfer_edge(stage: int, transfer: Action) -> Edge:
    """The edge that one of `stage`'s sends or receives travels over."""
    return (stage, transfer.peer) if transfer.kind in SENDS else (transfer.peer, stage)


def in_order_of_sending(lists: Sequence[Sequence[Action]]) -> list[list[Action]]:
    """Moves receives earlier, so that each edge's messages are taken in the order that they left.

    Between stages that hold several runs, one edge carries messages for different passes, and the
    receiver may need them in another order. Taking the earlier ones first costs it no time.
    """
    coming: dict[Edge, deque[Action]] = defaultdict(deque)
    for stage, actions in enumerate(lists):
        for send in (x for x in actions if x.kind in SENDS):
            kind, run = AROUND[PASS_OF[send.kind]][0], send.run + SENDS[send.kind]
            coming[stage, send.peer].append(Action(kind, send.micro_batch, False, run, stage))
    ordered: list[list[Action]] = [[] for _ in lists]
    for stage, actions in enumerate(lists):
        taken = set[Action]()
        for action in actions:
            if action.kind not in RECEIVES:
                ordered[stage].append(action)
            while action.kind in RECEIVES and action not in taken:
                ordered[stage].append(coming[action.peer, stage].popleft())
                taken.add(ordered[stage][-1])
    return ordered


def with_stores(actions: Sequence[Action], runs: Iterable[int]) -> list[Action]:
    """Each of those runs stores its shared gradients as soon as they are whole. That includes the
    work of a later run in the stage, which may read the same weights."""
    result, endings = list(actions), (Kind.ALL_REDUCE, Kind.UPDATE)
    for run in sorted(runs, reverse=True):
        at = len(result)
        while at and (result[at - 1].run < run or result[at - 1].kind in endings):
            at -= 1
        result.insert(at, Action(Kind.STORE_SHARED, run=run))
    return result


def micro_batches_of(actions: Iterable[Action]) -> list[int]:
    """The micro-batches whose forward passes are among the actions, in order."""
    return [action.micro_batch for action in actions if action.kind is Kind.FORWARD]


def last_pass(actions: Iterable[Action]) -> Kind:
    """The kind of pass that frees a micro-batch's activations."""
    return Kind.WEIGHTS if any(x.kind is Kind.WEIGHTS for x in actions) else Kind.BACKWARD


def most_in_flight(actions: Iterable[Action]) -> int:
    """How many micro-batches' activations the stage must hold at once."""
    actions = list(actions)
    frees, now, most = last_pass(actions), 0, 0
    for action in actions:
        now += (action.kind is Kind.FORWARD) - (action.kind is frees)
        most = max(most, now)
    return most
