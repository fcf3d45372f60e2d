"""The channels that a message takes through a cluster, an all-reduce, and an FPGA's host."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

from bapipe_hls._cluster.board import LINK_WORD_BYTES, Board
from bapipe_hls._cluster.cluster import Cluster, Worker
from bapipe_hls._schedules.actions import Edge
from bapipe_hls._schedules.placement import Placement
from bapipe_hls._schedules.simulator import Hop, Route, StageTimes


def stream_edges(cluster: Cluster, placement: Placement, workers: Sequence[Worker]) -> set[Edge]:
    """The edges that are stream links between kernels. The host relays all others.

    A kernel has one stream port each way, so each end must have only that peer on that side. The
    ports join the stages' first runs of layers, and a later run uses them if it has the same peer.
    A cable between two boards carries one such pair.
    """
    edges: set[Edge] = set()
    cables: set[frozenset[int]] = set()
    for stage, worker in enumerate(workers if cluster.has_fpgas else ()):
        run = placement.runs_of(stage)[0]
        peer, *others = placement.peers(stage, run, 1) or [stage]
        if others or placement.runs_of(peer)[0] != run + 1:
            continue
        boards = frozenset((worker.position, workers[peer].position))
        is_only = placement.peers(peer, run + 1, -1) == [stage] and boards not in cables
        if is_only and cluster.streams(worker, workers[peer]):
            edges |= {(stage, peer), (peer, stage)}
            cables |= {boards} if len(boards) > 1 else set()
    return edges


def all_stream(cluster: Cluster, placement: Placement, workers: Sequence[Worker]) -> bool:
    """Whether the host relays no message between these stages."""
    return cluster.has_fpgas and set(placement.edges) <= stream_edges(cluster, placement, workers)


def route(
    cluster: Cluster,
    sender: Worker | None,
    receiver: Worker | None,
    size: float,
    may_stream: bool = True,
) -> Route:
    """The route of a message of `size` bytes. None stands for the host.

    Two regions of one board have a stream between them. Two boards use their cables if those reach
    all the way. Anything else goes through the host.
    """
    if sender is receiver:  # a stage hands it from one of its runs to the next
        return ()
    if cluster.what_if_rate:
        ends = tuple(worker and (worker.position, worker.region) for worker in (sender, receiver))
        return (Hop(ends, size / cluster.what_if_rate),)
    if sender and receiver and sender.position == receiver.position and may_stream:
        seconds = size / (LINK_WORD_BYTES * sender.hertz)
        return (Hop((sender.position, sender.region, receiver.region), seconds, streams=True),)
    if sender and receiver and sender.position != receiver.position:
        low, high = sorted((sender.position, receiver.position))
        cables = [(i, link) for i in range(low, high) if (link := cluster.links[i])]
        is_usable = (may_stream and len(cables) == 1) or not any(x.aurora for _, x in cables)
        if len(cables) == high - low and is_usable:  # no kernel can pass a stream on
            onward = sender.position == low
            return tuple(
                Hop((i, onward and link.full_duplex), size / link.rate, link.latency, link.aurora)
                for i, link in cables[:: 1 if onward else -1]
            )
    ways = ((sender, "to the host"), (receiver, "from the host"))
    return tuple(
        Hop((worker.position, way), _host_link_seconds(worker, size))
        for worker, way in ways
        if worker
    )


def _host_link_seconds(worker: Worker, size: float) -> float:
    """A board's host also copies each message between its own arrays and the board's buffer."""
    device = worker.device
    copying = size / device.host.bytes_per_second if isinstance(device, Board) else 0.0
    return size / device.host_link.bytes_per_second + copying


def with_launches(
    times: StageTimes, worker: Worker, is_first_run: bool = True, splits_backward: bool = False
) -> StageTimes:
    """Adds the host's time to start each of a kernel's calls: every pass that the run of layers
    has, and with a stage's first run the calls that it gets once in a step.

    If it `splits_backward`, even a run without weights has a call for their gradients.
    """
    passes = ["weights"] * bool(times.weights or splits_backward) + ["recompute"] * bool(
        times.recompute
    )
    calls = ["forward", "backward", *passes, *["clear", "report", "update"] * is_first_run]
    launch = worker.board.host.launch_seconds
    return times._replace(**{name: getattr(times, name) + launch for name in calls})


def slowest(hops: Route) -> float:
    """The seconds for which a message holds the slowest channel of its route."""
    return max((hop.seconds for hop in hops), default=0.0)


Ring = tuple[Sequence[Worker], float]  # the devices of an all-reduce, and the bytes that each has


def ring_all_reduce(
    cluster: Cluster, workers: Sequence[Worker], size: float, beside: Iterable[Ring] = ()
) -> float:
    """In seconds. In each of 2(N - 1) rounds, every device passes on one Nth of the gradients.

    The rings `beside` it run at the same time, and hold it up on the channels that they share.
    """
    routes = _ring_routes(cluster, workers, size)
    loads = dict.fromkeys((hop.channel for hops in routes for hop in hops), 0.0)
    for hop in chain(*routes, *(x for ring in beside for x in _ring_routes(cluster, *ring))):
        if hop.channel in loads:
            loads[hop.channel] += hop.seconds
    latency = max(sum(hop.latency for hop in hops) for hops in routes)
    return max(loads.values(), default=0.0) + 2 * (len(workers) - 1) * latency


def _ring_routes(cluster: Cluster, workers: Sequence[Worker], size: float) -> list[Route]:
    """From each device to the next, for all that it sends in all the rounds."""
    sent = 2 * (len(workers) - 1) * size / len(workers)
    return [route(cluster, a, b, sent) for a, b in pairwise([*workers, workers[0]])]


def with_store(
    times: StageTimes, cluster: Cluster, worker: Worker, size: float, seconds: float, ahead: float
) -> StageTimes:
    """A run's times, if its kernel takes `seconds` to store so many bytes of shared gradients,
    and the host uploads that many bytes of their sums `ahead` of the rest."""
    host = worker.board.host
    return times._replace(
        store_shared=host.launch_seconds + seconds,
        download=route(cluster, worker, None, size),
        adding=size / host.bytes_per_second,
        upload=route(cluster, None, worker, ahead) if ahead else (),
    )


def takes_sums_ahead(worker: Worker) -> bool:
    """A card does. A board that the host reaches through an agent gets each message whole."""
    return worker.board.flow == "vitis"


def handing_back(cluster: Cluster, holders: Sequence[tuple[Worker, float]]) -> float:
    """In seconds. The host uploads that many bytes of sums to each worker, and starts its kernel.

    The regions of a board share its link to the host. The calls' own cycles are extra.
    """
    loads: dict[object, float] = defaultdict(float)
    for hop in (hop for worker, size in holders for hop in route(cluster, None, worker, size)):
        loads[hop.channel] += hop.seconds
    return max(worker.board.host.launch_seconds for worker, _ in holders) + max(loads.values())
