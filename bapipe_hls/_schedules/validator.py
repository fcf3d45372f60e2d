"""Proves that a set of action lists is a whole training step that can run."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from bapipe_hls._errors import BapipeError
from bapipe_hls._schedules.actions import RECEIVES, SENDS, Action, Kind, last_pass

Lists = Sequence[Sequence[Action]]
_ORDER = list(Kind)  # in which one micro-batch meets them
_ENDINGS = (Kind.ALL_REDUCE, Kind.UPDATE)


class ScheduleError(BapipeError):
    pass


def validate(lists: Lists, micro_batches: int, slots: Sequence[int]) -> None:
    """A stage with n `slots` keeps micro-batch m in slot m % n."""
    replicas = any(action.kind is Kind.ALL_REDUCE for actions in lists for action in actions)
    covered: Counter[int] = Counter()
    for stage, actions in enumerate(lists):
        ending = [Action(kind) for kind in _ENDINGS[not replicas :]]
        if list(actions[-len(ending) :]) != ending:
            raise ScheduleError(f"Stage {stage} does not end with {_named(ending)}.")
        body = actions[: -len(ending)]
        neighbours = (
            [] if replicas else [step for step in (-1, 1) if 0 <= stage + step < len(lists)]
        )
        covered.update(_check_order(stage, body, neighbours))
        _check_memory(stage, body, slots[stage])
    if covered != Counter(dict.fromkeys(range(micro_batches), 1 if replicas else len(lists))):
        raise ScheduleError(f"The lists do not cover each of {micro_batches} micro-batches once.")
    _check_progress(lists)


def _named(actions: Sequence[Action]) -> str:
    return ", ".join(action.kind.value for action in actions)


def _check_order(stage: int, actions: Sequence[Action], neighbours: Sequence[int]) -> list[int]:
    """Returns its micro-batches, each of which gets each of the stage's actions once, in order."""
    by_micro_batch = defaultdict(list)
    for action in actions:
        by_micro_batch[action.micro_batch].append(action)
    kinds = {Kind.FORWARD, Kind.BACKWARD}
    kinds |= {kind for kind, step in (SENDS | RECEIVES).items() if step in neighbours}
    kinds |= {action.kind for action in actions} & {Kind.RECOMPUTE, Kind.WEIGHTS}
    expected = sorted(kinds, key=_ORDER.index)
    for micro_batch, own in by_micro_batch.items():
        if [action.kind for action in own] != expected:
            raise ScheduleError(
                f"Stage {stage} gives micro-batch {micro_batch} {_named(own)}, and not "
                f"{_named([Action(kind) for kind in expected])}."
            )
    return list(by_micro_batch)


def _check_memory(stage: int, actions: Sequence[Action], slots: int) -> None:
    """What is recomputed has one place, which every forward pass uses too."""
    frees, held, recomputed = last_pass(actions), dict[int, int](), None
    for kind, micro_batch, _ in actions:
        if kind in (Kind.FORWARD, Kind.RECOMPUTE):
            victim = held.get(micro_batch % slots) if kind is Kind.FORWARD else None
            if victim is not None or recomputed is not None:
                raise ScheduleError(
                    f"In stage {stage}, {kind.value} {micro_batch} overwrites micro-batch "
                    f"{recomputed if victim is None else victim}, which is still in flight."
                )
            held[micro_batch % slots] = micro_batch
            recomputed = micro_batch if kind is Kind.RECOMPUTE else None
        elif kind is frees:
            del held[micro_batch % slots]
            recomputed = None


def _check_progress(lists: Lists) -> None:
    """Sends never block, and a link delivers its messages in order."""
    links: dict[tuple[int, int], deque[int]] = defaultdict(deque)
    remaining = [deque(actions) for actions in lists]
    awake = set(range(len(lists)))
    while awake:
        actions = remaining[stage := awake.pop()]
        while actions:
            kind, micro_batch, _ = actions[0]
            if kind in SENDS:
                links[stage, stage + SENDS[kind]].append(micro_batch)
                awake.add(stage + SENDS[kind])
            elif kind in RECEIVES:
                if not (link := links[stage + RECEIVES[kind], stage]):
                    break
                if (sent := link.popleft()) != micro_batch:
                    raise ScheduleError(
                        f"Stage {stage} expects micro-batch {micro_batch}, but {sent} arrives."
                    )
            actions.popleft()
    waits = [
        f"stage {i} at {x[0].kind.value} {x[0].micro_batch}" for i, x in enumerate(remaining) if x
    ]
    if waits:
        raise ScheduleError(f"The schedule deadlocks, with {' and '.join(waits)}.")


Edge = tuple[int, int]  # from one stage to another


class Call(NamedTuple):
    """An action; or if it `posts`, the start of the receive that this action will wait for."""

    action: Action
    posts: bool = False


def calls_of(actions: Sequence[Action]) -> Iterator[Call]:
    """Each link has one receive posted ahead, so a message travels while the stage computes."""
    coming = {kind: deque(x for x in actions if x.kind is kind) for kind in RECEIVES}

    def post(kind: Kind) -> list[Call]:
        return [Call(coming[kind].popleft(), posts=True)] if coming.get(kind) else []

    for kind in RECEIVES:
        yield from post(kind)
    for action in actions:
        yield from (Call(action), *post(action.kind))


def edge_of(stage: int, kind: Kind) -> Edge:
    return (stage, stage + SENDS[kind]) if kind in SENDS else (stage + RECEIVES[kind], stage)


def group_of(edge: Edge) -> Hashable:
    """A process group for each directed edge."""
    return edge


def check_nccl_order(lists: Lists, group: Callable[[Edge], Hashable] = group_of) -> None:
    """A rank is followed as its compute stream, which stands still only to wait for a receive."""
    calls = [deque(calls_of(actions)) for actions in lists]
    streams: dict[tuple[int, Hashable], deque[tuple[Edge, int]]] = defaultdict(deque)
    arrived: set[tuple[Edge, int]] = set()
    awake = set(range(len(lists)))

    def match(key: Hashable, stage: int) -> None:
        while streams[stage, key]:
            (sender, receiver), _ = transfer = streams[stage, key][0]
            ends = streams[sender, key], streams[receiver, key]
            if not all(end and end[0] == transfer for end in ends):
                return
            for end in ends:
                end.popleft()
            arrived.add(transfer)
            awake.update((sender, receiver))

    used: dict[int, set[Hashable]] = defaultdict(set)
    while awake:
        own = calls[stage := awake.pop()]
        while own:
            (kind, micro_batch, _), posts = own[0]
            if posts or kind in SENDS:
                edge = edge_of(stage, kind)
                streams[stage, group(edge)].append((edge, micro_batch))
                used[stage].add(group(edge))
            elif kind in RECEIVES and (edge_of(stage, kind), micro_batch) not in arrived:
                break
            own.popleft()
        for key in used[stage]:
            match(key, stage)
    stuck = [
        f"stage {stage} at micro-batch {x[0][1]} from stage {x[0][0][0]} to {x[0][0][1]}"
        for (stage, _), x in streams.items()
        if x
    ]
    if stuck:
        raise ScheduleError(f"On NCCL the schedule deadlocks, with {' and '.join(stuck)}.")
