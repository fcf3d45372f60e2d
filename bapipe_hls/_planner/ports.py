"""What a site's DRAM bank and stream links give its kernel, and what they take of its region."""

import math
from collections.abc import Sequence

from bapipe_hls._cluster.board import LINK_WORD_BYTES
from bapipe_hls._cluster.cluster import Cluster, Site
from bapipe_hls._fpga.units.movers import AURORA, FULL_PACE, NARROW_RECEIVER, RECEIVER, SENDER
from bapipe_hls._resources import Resources

# An allowance for refresh, and for turning between reads and writes.
_DRAM_EFFICIENCY = 0.9


def dram_pace(site: Site, beat_lanes: int) -> int:
    rate = _DRAM_EFFICIENCY * site.board.region_bytes_per_second
    return math.ceil(FULL_PACE * 4 * beat_lanes * site.hertz / rate)


def receiver_lanes(site: Site, beat_lanes: int) -> int:
    """A receiver that is a guest in the next region has half a port, so as not to crowd it."""
    is_guest = site.board.receivers_region(site.region) != site.region
    return min(beat_lanes, LINK_WORD_BYTES // 8) if is_guest else beat_lanes


def link_pace(cluster: Cluster, sender: Site, receiver: Site, beat_lanes: int) -> int:
    """By the sender's clock. It is no faster than its cable, or the receiver's port and bank."""
    link = None
    if sender.position != receiver.position:
        link = cluster.links[min(sender.position, receiver.position)]
    cable = FULL_PACE * LINK_WORD_BYTES * sender.hertz / link.rate if link else 0
    port = FULL_PACE * beat_lanes // receiver_lanes(receiver, beat_lanes)
    draining = max(port, dram_pace(receiver, LINK_WORD_BYTES // 4)) * sender.hertz / receiver.hertz
    return math.ceil(max(FULL_PACE, cable, draining))


def beside_the_kernel(site: Site, sends: bool, served: Sequence[int]) -> Resources:
    """`served` has, for each receiver in this region, the region of its stage."""
    receivers = [RECEIVER if region == site.region else NARROW_RECEIVER for region in served]
    parts = [*receivers, *[SENDER] * sends, *[AURORA] * site.aurora_cores]
    return Resources(*map(sum, zip((0, 0, 0, 0), *parts, strict=True)))
