"""A stage's parameters, gradients and optimizer state: on chip, in DRAM, and to the host."""

from collections.abc import Sequence

from bapipe_hls._fpga.network import Network
from bapipe_hls._ir.views import Buffer, Home, end_to_end, round_up
from bapipe_hls._recipe.registry import OPTIMIZERS

Pools = list[Buffer]  # the one on chip and the one in DRAM


class State:
    """Like things lie together in pools, so one instruction covers them all.

    Trained parameters come first in the image, and their gradients and moments in the same order.
    """

    def __init__(self, network: Network, used: Sequence[Buffer]) -> None:
        store, tier = network.store, network.tier
        self.offsets: dict[Buffer, int] = {}  # in the image
        self.on_chip: dict[Buffer, int] = {}
        self.in_dram: dict[Buffer, int] = {}
        self.chip_size = self.dram_size = 0
        self._pools: list[Buffer] = []

        def parted(home: Home) -> list[list[Buffer]]:
            found = [buffer for buffer in used if buffer.home is home]
            return [
                [b for b in found if far == (tier.holds_state and tier.is_large(b.size))]
                for far in (False, True)
            ]

        def partners(buffers: list[Buffer]) -> list[Buffer]:
            return [partner for buffer in buffers if (partner := store.copies[buffer].partner)]

        trained, fixed = parted(Home.TRAINED), parted(Home.FIXED)
        statistics = [buffer for buffer in used if buffer.home is Home.STATISTIC]
        self.members = [*trained[0], *trained[1], *statistics, *fixed[0], *fixed[1]]
        self.trained = self._both(Home.TRAINED, trained)
        self.gradients = self._both(Home.GRADIENT, list(map(partners, trained)))
        self.moments = [
            self._both(Home.MOMENT, [[Buffer(pool.size, Home.MOMENT)] for pool in self.trained])
            for _ in OPTIMIZERS[network.recipe.optimizer].moments
        ]
        self.statistics = self._pool(Home.STATISTIC, statistics)
        self.pending = self._pool(Home.PENDING, partners(statistics))
        self._both(Home.FIXED, fixed)
        self.loss = self._pool(Home.SCALARS, [store.loss.buffer])
        scalars = Buffer(
            round_up(OPTIMIZERS[network.recipe.optimizer].scalar_count, network.lanes), Home.SCALARS
        )
        self.scalars = self._pool(Home.SCALARS, [scalars])
        self.image = [pool for pool in self._pools if pool.size]
        if not self.dram_size:  # one buffer is one transfer
            self.image = [Buffer(self.chip_size, Home.FIXED)]
            self.offsets[self.image[0]] = self.on_chip[self.image[0]] = 0

    @property
    def size(self) -> int:
        return self.chip_size + self.dram_size

    def _both(self, home: Home, members: Sequence[Sequence[Buffer]]) -> Pools:
        return [self._pool(home, members[0]), self._pool(home, members[1], far=True)]

    def _pool(self, home: Home, members: Sequence[Buffer], far: bool = False) -> Buffer:
        pool = Buffer(sum(member.size for member in members), home)
        addresses, start = (self.in_dram, self.dram_size) if far else (self.on_chip, self.chip_size)
        for buffer, place in {pool: 0, **end_to_end(members)}.items():
            addresses[buffer], self.offsets[buffer] = start + place, self.size + place
        self.dram_size += pool.size * far
        self.chip_size += pool.size * (not far)
        self._pools.append(pool)
        return pool
