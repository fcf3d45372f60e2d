"""Gives activations their addresses in one memory: scratch space, which is reused within an action,
and then one stash for each micro-batch in flight."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate

from bapipe_hls._ir.views import Buffer

Uses = Sequence[Iterable[Buffer]]  # for each step of a routine, the buffers that it must have


class Arena:
    """`stashed` last from pass to pass, and `kept` from a recomputation to its backward pass."""

    def __init__(
        self,
        uses: Mapping[str, Uses],
        stashed: Iterable[Buffer],
        kept: Iterable[Buffer],
        in_flight: int,
        size_of: Callable[[Buffer], int],
    ) -> None:
        self._size_of, self._in_flight = size_of, in_flight
        lives = {name: _lifetimes(steps) for name, steps in uses.items()}
        present = {buffer for life in lives.values() for buffer in life}
        self.stash, shared = (
            self._in_a_row([b for b in x if b in present]) for x in (stashed, kept)
        )
        self._scratch = {"predict": self._allocate(lives.pop("predict"), 0)}
        for name, life in lives.items():
            own = {b: span for b, span in life.items() if b not in self.stash and b not in shared}
            self._scratch[name] = shared | self._allocate(own, self._extent(shared))
        self.scratch_size = max(self._extent(self._scratch[name]) for name in lives)
        self.stash_size = self._extent(self.stash)
        # Prediction has no stash, so it may use the whole memory.
        training = self.scratch_size + in_flight * self.stash_size
        self.size = max(training, self._extent(self._scratch["predict"]))

    def stash_address(self, micro_batch: int) -> int:
        return self.scratch_size + micro_batch % self._in_flight * self.stash_size

    def address(self, routine: str, buffer: Buffer) -> int:
        """Within its stash, if it is in one."""
        return self.stash[buffer] if buffer in self.stash else self._scratch[routine][buffer]

    def _in_a_row(self, buffers: Sequence[Buffer]) -> dict[Buffer, int]:
        return dict(zip(buffers, accumulate(map(self._size_of, buffers), initial=0), strict=False))

    def _extent(self, addresses: Mapping[Buffer, int]) -> int:
        return max((at + self._size_of(buffer) for buffer, at in addresses.items()), default=0)

    def _allocate(self, spans: Mapping[Buffer, range], least: int) -> dict[Buffer, int]:
        """Largest first, each at the lowest address that is free for its whole life."""
        taken: dict[int, list[tuple[int, int]]] = {}  # for each step, the ranges in use
        addresses = {}
        for buffer in sorted(spans, key=lambda buffer: -self._size_of(buffer)):
            address, size = least, self._size_of(buffer)
            for start, end in sorted({used for i in spans[buffer] for used in taken.get(i, ())}):
                if address + size <= start:
                    break
                address = max(address, end)
            addresses[buffer] = address
            for step in spans[buffer]:
                taken.setdefault(step, []).append((address, address + size))
        return addresses


def _lifetimes(uses: Uses) -> dict[Buffer, range]:
    spans: dict[Buffer, range] = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            spans[buffer] = range(spans[buffer].start if buffer in spans else step, step + 1)
    return spans
