"""Where a stage's instructions find each buffer on chip, and how large the memories must be."""

from collections import Counter
from collections.abc import Iterable

from bapipe_hls._fpga.layout import Layout
from bapipe_hls._fpga.network import buffers_of
from bapipe_hls._fpga.tasks import Burst
from bapipe_hls._ir.views import Buffer, Home, round_up


class ChipMap:
    """Addresses count values. The two band memories are counted in floats."""

    def __init__(self, layout: Layout) -> None:
        self._layout, state, pager = layout, layout.state, layout.pager
        self._addresses: dict[tuple[Buffer, bool], int] = {
            (b, False): x for b, x in state.on_chip.items()
        }
        self._ends = Counter({False: state.chip_size})  # of the state memory, and of packed weights
        near = [b for b in state.members if b in state.on_chip and pager.is_packed(b)]
        self._place([*near, *pager.resident.values()], self._ends)
        self.bands: dict[Buffer, tuple[int, bool]] = {}  # its first float, and whether it is bf16
        ends, fetched, spilled = self._ends.copy(), 0, 0
        for phase in layout.phases():
            fetched = max(fetched, self._place_bands(phase.fetches))
            spilled = max(spilled, self._place_bands(phase.spills))
        # A primitive that needs several windows has them side by side, so it is placed first.
        tasks = (task for phase in layout.phases() for task in phase.tasks)
        windows = ([b for b in buffers_of([x.primitive]) if b.home is Home.WINDOW] for x in tasks)
        for together in sorted(filter(None, windows), key=len, reverse=True):
            ends |= self._place(together, self._ends.copy())
        self.sizes = {
            "tensors": layout.chip.size,
            "state": ends[False],
            "weights": ends[True],
            "fetched": fetched,
            "spilled": spilled,
        }

    def _place(self, buffers: Iterable[Buffer], ends: Counter[bool]) -> Counter[bool]:
        for buffer in buffers:
            packed = self._layout.pager.is_packed(buffer)
            ends[packed] = self._addresses.setdefault((buffer, packed), ends[packed]) + buffer.size
        return ends

    def _place_bands(self, bursts: Iterable[Burst]) -> int:
        end = 0
        for band, near in bursts:
            if near not in self.bands:
                bf16 = self._layout.is_bf16(band.buffer)
                self.bands[near] = end, bf16
                end += round_up(near.size >> bf16, self._layout.network.lanes)
        return end

    def locate(self, routine: str, buffer: Buffer, packed: bool = False) -> tuple[str, int]:
        """The engine's name for its space, and its address there."""
        chip = self._layout.chip
        if buffer in self.bands:
            start, bf16 = self.bands[buffer]
            return "kHalvedBand" if bf16 else "kBand", start << bf16
        if buffer.home in (Home.ACTIVATION, Home.PASSING):
            return "kStash" if buffer in chip.stash else "kTensors", chip.address(routine, buffer)
        return "kWeights" if packed else "kState", self._addresses[buffer, packed]
