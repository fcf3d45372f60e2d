"""Times one training step. Sends do not block, and a channel carries one message at a time."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import Any, Final, NamedTuple

from bapipe_hls._schedules.actions import COMPUTE, RECEIVES, SENDS, Action, Kind, with_stores

HOST = -1  # in place of a stage, as the sender of samples and targets
EXCHANGE = "exchange"  # the event in which tied gradients are summed


class Hop(NamedTuple):
    """A message's passage over one channel. Its latency leaves the channel free."""

    channel: Hashable
    seconds: float
    latency: float = 0.0
    streams: bool = False  # the message leaves while it is being computed


Route = tuple[Hop, ...]


class StageTimes(NamedTuple):
    """What one run of layers takes in one stage, in seconds. A pass is of one micro-batch."""

    forward: float
    backward: float
    weights: float = 0.0  # apart from `backward`, in a schedule that splits them
    recompute: float = 0.0
    activations_from: Mapping[int, Route] = {}  # by the sending stage; a missing route is free
    gradients_from: Mapping[int, Route] = {}
    feed: Route = ()  # what the host sends for each forward pass
    clear: float = 0.0  # this and the rest happen once in a step
    report: float = 0.0
    update: float = 0.0
    all_reduce: float = 0.0
    head_start: float = 0.0  # how much of the all-reduce the last backward pass hides
    exchange: float = 0.0  # of the gradients of tied weights, once all the rest is done
    # On FPGAs, those two only load the sums. Before that, when the run has had its last pass, the
    # kernel stores its shared gradients, they travel to the host, and the host adds them. It
    # uploads at once the sums that need nothing more.
    store_shared: float = 0.0
    download: Route = ()
    adding: float = 0.0
    upload: Route = ()

    @property
    def busy(self) -> float:
        """All the passes of one micro-batch."""
        return self.forward + self.backward + self.weights + self.recompute

    def in_a_step(self, micro_batches: int) -> float:
        """All that it computes in a step of that many micro-batches."""
        return micro_batches * self.busy + self.clear + self.report + self.update

    def plus(self, other: "StageTimes") -> "StageTimes":
        """The times of a stage that holds both runs. Routes from one peer are put end to end."""

        def both(own: Any, theirs: Any) -> Any:
            if isinstance(own, Mapping):
                return {peer: own.get(peer, ()) + theirs.get(peer, ()) for peer in {*own, *theirs}}
            return own + theirs

        return StageTimes(*map(both, self, other))


class Event(NamedTuple):
    """A span of a timeline, in seconds from the start of the step."""

    name: str
    micro_batch: int | None
    stage: int
    sender: int | None  # set for a transfer to `stage`
    start: float
    end: float
    run: int = 0  # the run of layers whose pass it is, or for whose pass a transfer is


RunTimes = Sequence[StageTimes | Mapping[int, StageTimes]]


def timeline(
    lists: Sequence[Sequence[Action]], times: RunTimes, streams: bool = False
) -> list[Event]:
    """Simulates valid action lists. With `streams`, messages leave while they are computed.

    A stage that holds several runs of layers gives its times as a mapping from the run.
    """
    return list(map(Event._make, _Simulation(lists, times, streams).run()))


def step_length(
    lists: Sequence[Sequence[Action]], times: RunTimes, streams: bool = False
) -> tuple[float, int]:
    """When `timeline` would end, and how many events it would have. This is quicker."""
    spans = _Simulation(lists, times, streams).run()
    return max(span[_END] for span in spans), len(spans)


# These are plain tuples, since a search makes millions of them.
_Span = tuple[str, int | None, int, int | None, float, float, int]  # the fields of an `Event`
_END: Final = 5
# Its name ("input", "activation" or "gradient"), its sender, and its stage, run and micro-batch.
_Delivery = tuple[str, int, int, int, int]
# When it can take its next hop, its number in the order of sending (which settles ties), where it
# goes, the hops that are still to come, and when its last value exists.
_Message = tuple[float, int, _Delivery, Route, float]

_SHARED = "shared"  # the name of a delivery to the host
_CONTENTS = {
    Kind.SEND_ACTIVATION: "activation",
    Kind.RECEIVE_ACTIVATION: "activation",
    Kind.SEND_GRADIENT: "gradient",
    Kind.RECEIVE_GRADIENT: "gradient",
}


class _Simulation:
    """A stage runs ahead until it needs a message. Messages take channels in order of time."""

    def __init__(self, lists: Sequence[Sequence[Action]], times: RunTimes, streams: bool) -> None:
        self._streams = streams
        self._times = [
            {actions[0].run: own} if isinstance(own, StageTimes) else own
            for actions, own in zip(lists, times, strict=True)
        ]
        storing = ([run for run, x in own.items() if x.store_shared] for own in self._times)
        self._lists = [with_stores(*x) if x[1] else x[0] for x in zip(lists, storing, strict=True)]
        self._downloads: list[_Delivery | None] = [None] * len(lists)  # that may be under way
        self._is_held_up = [False] * len(lists)  # whether a pass has begun since that download did
        self._stored: dict[_Delivery, float] = {}  # when each store began
        self._spans: list[_Span] = []
        self._clocks = [0.0] * len(lists)
        self._positions = [0] * len(lists)  # of each stage's next action
        self._pass_starts = [0.0] * len(lists)  # when each stage's latest pass began
        self._channel_free: dict[Hashable, float] = defaultdict(float)
        self._arrivals: dict[_Delivery, float] = {}
        self._awaited: list[_Delivery | None] = [None] * len(lists)
        self._messages: list[_Message] = []
        self._numbers = count()
        self._unfed = [
            iter([x for x in actions if x.kind is Kind.FORWARD and own[x.run].feed])
            if any(x.feed for x in own.values())
            else iter(())
            for actions, own in zip(lists, self._times, strict=True)
        ]

    def run(self) -> list[_Span]:
        for stage in range(len(self._lists)):
            self._once(stage, "clear")
            self._feed(stage, 0.0)
            self._advance(stage)
        while self._messages:
            self._carry(heapq.heappop(self._messages))
        assert self._positions == list(map(len, self._lists)), "the lists deadlock"
        for stage in range(len(self._lists)):
            self._finish_download(stage)
            self._once(stage, "report")
        self._add_up()
        summed = self._exchange(max(*self._clocks, self._all_reduce()))
        self._clocks = [summed] * len(self._clocks)
        for stage in range(len(self._lists)):
            self._once(stage, "update")
        return self._spans

    def _once(self, stage: int, name: str) -> None:
        """Something that a stage does once in a step, for all its runs."""
        start = self._clocks[stage]
        self._clocks[stage] += sum(getattr(x, name) for x in self._times[stage].values())
        self._spans.append((name, None, stage, None, start, self._clocks[stage], 0))

    def _feed(self, stage: int, ready: float) -> None:
        """The host sends a stage's next micro-batch when the one before it has arrived."""
        if (forward := next(self._unfed[stage], None)) is not None:
            delivery = "input", HOST, stage, forward.run, forward.micro_batch
            self._send(ready, delivery, self._times[stage][forward.run].feed, ready)

    def _send(self, ready: float, delivery: _Delivery, hops: Route, computed: float) -> None:
        heapq.heappush(self._messages, (ready, next(self._numbers), delivery, hops, computed))

    def _carry(self, message: _Message) -> None:
        """Takes a message over its next hop. After the last one, its stage goes on."""
        end, _, delivery, hops, computed = message
        name, sender, stage, run, micro_batch = delivery
        if hops:
            channel, seconds, latency, _ = hops[0]
            start = max(end, self._channel_free[channel])
            self._channel_free[channel] = start + seconds
            end = max(start + seconds, computed) + latency
            if name != _SHARED:
                self._spans.append((name, micro_batch, stage, sender, start, end, run))
        if len(hops) > 1:
            self._send(end, delivery, hops[1:], computed)
            return
        self._arrivals[delivery] = max(end, computed)
        if sender == HOST:
            self._feed(stage, end)
        if delivery == self._awaited[stage]:
            self._advance(stage)

    def _advance(self, stage: int) -> None:
        """Runs a stage's actions until one needs a message that has not arrived."""
        actions, times, at = self._lists[stage], self._times[stage], self._positions[stage]
        while at < len(actions):
            kind, micro_batch, paired, run, peer = action = actions[at]
            if kind in SENDS:
                self._start_transfer(stage, action)
            elif kind in RECEIVES:
                if not self._await((_CONTENTS[kind], peer, stage, run, micro_batch)):
                    break
            elif kind is Kind.STORE_SHARED:
                if not self._finish_download(stage):
                    break
                self._store(stage, run)
            elif kind in COMPUTE:
                if self._is_held_up[stage] and not self._finish_download(stage):
                    break
                is_fed = times[run].feed and kind is Kind.FORWARD
                if is_fed and not self._await(("input", HOST, stage, run, micro_batch)):
                    break
                self._is_held_up[stage] = self._downloads[stage] is not None
                start = self._clocks[stage]
                if paired or not (at and actions[at - 1].paired):
                    self._pass_starts[stage] = start
                end = self._clocks[stage] = start + getattr(times[run], kind)
                self._spans.append((kind, micro_batch, stage, None, start, end, run))
            at += 1
        self._positions[stage] = at

    def _start_transfer(self, stage: int, send: Action) -> None:
        kind, micro_batch, _, run, peer = send
        step, now = SENDS[kind], self._clocks[stage]
        theirs = self._times[peer][run + step]
        route = (theirs.activations_from if step > 0 else theirs.gradients_from).get(stage, ())
        streams = self._streams or (route and route[0].streams)
        delivery = _CONTENTS[kind], stage, peer, run + step, micro_batch
        self._send(self._pass_starts[stage] if streams else now, delivery, route, now)

    def _await(self, delivery: _Delivery) -> bool:
        stage, arrival = delivery[2], self._arrivals.get(delivery)
        if arrival is None:
            self._awaited[stage] = delivery
        elif arrival > self._clocks[stage]:
            self._clocks[stage] = arrival
        return arrival is not None

    def _store(self, stage: int, run: int) -> None:
        """While the host downloads the result, it starts only one more pass."""
        times, start = self._times[stage][run], self._clocks[stage]
        delivery = self._downloads[stage] = _SHARED, stage, stage, run, 0
        self._stored[delivery], self._clocks[stage] = start, start + times.store_shared
        self._send(self._clocks[stage], delivery, times.download, self._clocks[stage])

    def _finish_download(self, stage: int) -> bool:
        if (delivery := self._downloads[stage]) and not self._await(delivery):
            return False
        self._downloads[stage], self._is_held_up[stage] = None, False
        return True

    def _add_up(self) -> None:
        """The host adds for one run at a time, as soon as all of its replicas' gradients are in."""
        by_run: dict[int, list[_Delivery]] = defaultdict(list)
        for delivery in self._stored:
            by_run[delivery[3]].append(delivery)
        end, arrival = 0.0, self._arrivals.__getitem__
        for ready, run in sorted((max(map(arrival, own)), run) for run, own in by_run.items()):
            end = max(end, ready) + sum(self._times[x[2]][run].adding for x in by_run[run])
            for delivery in by_run[run]:
                times, back = self._times[stage := delivery[2]][run], end
                for channel, seconds, latency, _ in times.upload:
                    self._channel_free[channel] = max(back, self._channel_free[channel]) + seconds
                    back = self._channel_free[channel] + latency
                name = Kind.ALL_REDUCE.value if times.all_reduce else EXCHANGE
                self._spans.append((name, None, stage, stage, self._stored[delivery], back, run))
                self._clocks[stage] = max(self._clocks[stage], back)

    def _all_reduce(self) -> float:
        """The replicas of each run sum their gradients. Returns when the last of them is done."""
        replicas: dict[int, dict[int, StageTimes]] = defaultdict(dict)
        for stage, own in enumerate(self._times):
            for run, times in own.items():
                replicas[run][stage] = times
        free = [0.0] * len(self._times)  # a stage with two runs sums one after the other
        for run, group in sorted(replicas.items(), reverse=True):
            if seconds := max(times.all_reduce for times in group.values()):
                start = max(max(free[i], self._clocks[i] - x.head_start) for i, x in group.items())
                end = max(start + seconds, *(self._clocks[i] for i in group))
                for stage in group:
                    free[stage] = end
                    self._spans.append((Kind.ALL_REDUCE.value, None, stage, stage, start, end, run))
        return max(free)

    def _exchange(self, start: float) -> float:
        """The stages that hold tied weights sum their gradients. Returns when all are done."""
        ends = [start + sum(x.exchange for x in own.values()) for own in self._times]
        self._spans += [
            (EXCHANGE, None, i, i, start, end, 0) for i, end in enumerate(ends) if end > start
        ]
        return max(ends)
