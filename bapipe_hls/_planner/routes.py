"""The channels that a message takes through a cluster."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from bapipe_hls._cluster.board import LINK_WORD_BYTES
from bapipe_hls._cluster.cluster import Cluster, Site
from bapipe_hls._schedules.simulator import Hop, Route


def route(cluster: Cluster, sender: Site | None, receiver: Site | None, size: float) -> Route:
    """None is the host. Neighbours use their cables, if those reach all the way."""
    if cluster.what_if_rate:
        ends = tuple(site and (site.position, site.region) for site in (sender, receiver))
        return (Hop(ends, size / cluster.what_if_rate),)
    if sender and receiver and sender.position == receiver.position:
        seconds = size / (LINK_WORD_BYTES * sender.hertz)
        return (Hop((sender.position, sender.region, receiver.region), seconds, streams=True),)
    if sender and receiver:
        low, high = sorted((sender.position, receiver.position))
        cables = [(i, link) for i in range(low, high) if (link := cluster.links[i])]
        relays = len(cables) > 1 and any(link.aurora for _, link in cables)  # no kernel does
        if len(cables) == high - low and not relays:
            onward = sender.position == low
            return tuple(
                Hop((i, onward and link.full_duplex), size / link.rate, link.latency, link.aurora)
                for i, link in cables[:: 1 if onward else -1]
            )
    ways = ((sender, "to the host"), (receiver, "from the host"))
    return tuple(
        Hop((site.position, way), size / site.device.host_link.bytes_per_second)
        for site, way in ways
        if site
    )


def slowest(hops: Route) -> float:
    return max((hop.seconds for hop in hops), default=0.0)


def ring_all_reduce(cluster: Cluster, sites: Sequence[Site], size: float) -> float:
    """2(N - 1) rounds, in each of which every device passes on one Nth of the gradients."""
    if len(sites) == 1:
        return 0.0
    routes = (route(cluster, a, b, size / len(sites)) for a, b in pairwise([*sites, sites[0]]))
    return 2 * (len(sites) - 1) * max(slowest(x) + sum(hop.latency for hop in x) for x in routes)


def host_all_reduce(cluster: Cluster, sites: Sequence[Site], size: float) -> float:
    """The host collects every gradient, and hands the sum back."""
    if len(sites) == 1:
        return 0.0
    loads: dict[object, float] = defaultdict(float)
    for hop in (hop for site in sites for hop in route(cluster, site, None, size)):
        loads[hop.channel] += hop.seconds
    return 2 * max(loads.values())
