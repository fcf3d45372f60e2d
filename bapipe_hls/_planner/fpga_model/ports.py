"""A kernel's ports to DRAM and to stream links: their speed, their logic and their buffers.

A pace is the number of cycles that a port takes for `FULL_PACE` beats, so a larger one is slower.
"""

import math
from collections.abc import Sequence

from bapipe_hls._cluster.board import LINK_WORD_BYTES
from bapipe_hls._cluster.cluster import Cluster, Worker
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.stage import kind_of
from bapipe_hls._fpga.units.movers import (
    AURORA,
    FULL_PACE,
    NARROW_RECEIVER,
    RECEIVER,
    RELAY,
    SENDER,
)
from bapipe_hls._resources import Resources
from bapipe_host.board import SLOTS, WHOLE_STATE

# An allowance for refresh, and for turning between reads and writes.
_DRAM_EFFICIENCY = 0.9
_MOST_BEATS = 2**31 - 1  # the movers count them in 32 signed bits
# XRT supports no buffer of 4 GiB (github.com/Xilinx/XRT, issue 6131), and rounds each up to a page.
_MOST_XRT_BYTES = 2**32 - 4096


def dram_pace(worker: Worker, beat_lanes: int) -> int:
    """The pace of the worker's DRAM port."""
    rate = _DRAM_EFFICIENCY * worker.board.region_bytes_per_second
    return math.ceil(FULL_PACE * 4 * beat_lanes * worker.hertz / rate)


def receiver_lanes(worker: Worker, beat_lanes: int) -> int:
    """The width of a receiver's DRAM port. In a neighbouring region it is halved, to save logic."""
    is_next_door = worker.board.receivers_region(worker.region) != worker.region
    return min(beat_lanes, LINK_WORD_BYTES // 8) if is_next_door else beat_lanes


def link_pace(cluster: Cluster, sender: Worker, receiver: Worker, beat_lanes: int) -> int:
    """The pace of a stream, by the sender's clock.

    It is no faster than its cable, the receiver's port or the receiver's bank.
    """
    link = None
    if sender.position != receiver.position:
        link = cluster.links[min(sender.position, receiver.position)]
    cable = FULL_PACE * LINK_WORD_BYTES * sender.hertz / link.rate if link else 0
    port = FULL_PACE * beat_lanes // receiver_lanes(receiver, beat_lanes)
    draining = max(port, dram_pace(receiver, LINK_WORD_BYTES // 4)) * sender.hertz / receiver.hertz
    return math.ceil(max(FULL_PACE, cable, draining))


def beside_the_kernel(
    worker: Worker, sends: bool, served: Sequence[int], relays: int = 0
) -> Resources:
    """What senders, receivers, relays and Aurora cores take of the worker's region.

    `served` has, for each receiver in this region, the region of its stage.
    """
    receivers = [RECEIVER if region == worker.region else NARROW_RECEIVER for region in served]
    parts = [*receivers, *[SENDER] * sends, *[RELAY] * relays, *[AURORA] * worker.aurora_cores]
    return Resources(*map(sum, zip((0, 0, 0, 0), *parts, strict=True)))


def buffer_bytes(program: Program) -> list[int]:
    """The size of each buffer that the host allocates for a stage.

    They are its DRAM tier, which its receivers write to as well; one buffer for its whole
    state, and one for what goes the other way meanwhile; and the buffers for its other messages.
    """
    messages, floats = program.layout.messages, [program.layout.dram_size]
    for is_state, buffers in ((True, 1), (False, SLOTS)):
        own = [x for name, x in messages.items() if (kind_of(name) in WHOLE_STATE) == is_state]
        pairs = ([x.from_host.size, x.to_host] for x in own)
        floats += buffers * list(map(max, *(sorted(x)[::-1] if is_state else x for x in pairs)))
    return [4 * max(count, program.shape.beat_lanes) for count in floats]


def allocated_bytes(program: Program) -> int:
    return sum(buffer_bytes(program))


def addressable_bytes(beat_lanes: int) -> int:
    """The largest buffer that a kernel can address. This holds in emulation too."""
    return 4 * beat_lanes * _MOST_BEATS


def largest_buffer_bytes(worker: Worker, beat_lanes: int) -> int:
    """The largest buffer that can be used on a real board."""
    reach = addressable_bytes(beat_lanes)
    return min(reach, _MOST_XRT_BYTES) if worker.board.flow == "vitis" else reach
