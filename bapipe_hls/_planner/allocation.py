"""What the host allocates for each stage on a real board, and what that board has to give."""

from bapipe_hls._cluster.cluster import Site
from bapipe_hls._fpga.program import Program
from bapipe_host.board import SLOTS, WHOLE_STATE

_MOST_BEATS = 2**31 - 1  # the movers count them in 32 signed bits
_MOST_XRT_BYTES = 2**32 - 1  # XRT supports no buffer of 4 GiB (github.com/Xilinx/XRT, issue 6131)


def buffer_bytes(program: Program) -> list[int]:
    """Its DRAM tier, which its receivers write to as well; a buffer each way for its whole state;
    and those for its other messages."""
    mail, floats = program.layout.mail, [program.layout.dram_size]
    for is_state, buffers in ((True, 1), (False, SLOTS)):
        own = [x for name, x in mail.items() if (name in WHOLE_STATE) == is_state]
        floats += buffers * [max(x.from_host.size for x in own), max(x.to_host for x in own)]
    return [4 * max(count, program.shape.beat_lanes) for count in floats]


def allocated_bytes(program: Program) -> int:
    return sum(buffer_bytes(program))


def addressable_bytes(beat_lanes: int) -> int:
    """Of one buffer, by the kernel: this holds in emulation too."""
    return 4 * beat_lanes * _MOST_BEATS


def largest_buffer_bytes(site: Site, beat_lanes: int) -> int:
    """On a real board."""
    reach = addressable_bytes(beat_lanes)
    return min(reach, _MOST_XRT_BYTES) if site.board.flow == "vitis" else reach
