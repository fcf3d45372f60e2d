"""A chain of devices, the links between them, and the workers that can each run a stage."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, groupby, pairwise
from pathlib import Path

from bapipe_hls._cluster.board import Board, Device, Processor
from bapipe_hls._cluster.tables import Rate, Seconds, Table
from bapipe_hls._resources import Resources

_MOST_CHOICES = 20  # if there are no more ways to choose the workers, all are tried


class Link(Table):
    """A cable between neighbours."""

    rate: Rate
    latency: Seconds = 0.0
    full_duplex: bool = True
    aurora: bool = False  # the kernels stream over it; otherwise the host carries their messages


# 100 Gb/s ports. The latency is an allowance.
AURORA_LINK = Link(rate=12.5e9, latency=1e-6, aurora=True)


@dataclass(frozen=True)
class Worker:
    """What runs one stage: a GPU, a CPU process, or one die region (SLR) of an FPGA."""

    device: Device
    position: int  # of the device in the chain
    region: int  # the SLR, or 0
    aurora_cores: int = 0  # that lie in this region, for its board's cables
    may_stream: bool = False  # it has another region or an Aurora link beside it
    served: tuple[int, ...] = ()  # for each receiver that may lie here, the region of its stage
    # Streams that may pass through: between the cables and the first or last region, and in a
    # cramped region, between its neighbours or on their way to its own stage's receiver.
    relays: int = 0

    @property
    def board(self) -> Board:
        assert isinstance(self.device, Board)
        return self.device

    @property
    def processor(self) -> Processor:
        assert isinstance(self.device, Processor)
        return self.device

    @cached_property
    def budget(self) -> Resources:
        """What a kernel may use of the region."""
        return self.board.budgets[self.region]

    @property
    def hertz(self) -> float:
        return self.board.clock.mhz * 1e6

    @property
    def is_cramped(self) -> bool:
        """Whether it is a region that has lost much to its board's shell."""
        board = self.device
        return isinstance(board, Board) and board.receivers_region(self.region) != self.region

    @cached_property
    def kind(self) -> object:
        """A key that is equal for workers that can take the same stages, at the same speed."""
        is_board = isinstance(self.device, Board)
        budget = (self.budget, self.bank_bytes) if is_board else None
        next_door = tuple(region != self.region for region in self.served)
        return self.device.name, budget, self.aurora_cores, self.may_stream, next_door, self.relays

    def shares_bank(self, other: "Worker") -> bool:
        """Whether stages on the two draw on one DRAM bank. It is true of a worker and itself."""
        return self.position == other.position and other.region in self._bank_sharers

    @cached_property
    def _bank_sharers(self) -> set[int]:
        return self.board.bank_sharers(self.region) if isinstance(self.device, Board) else {0}

    @cached_property
    def bank_bytes(self) -> int:
        return self.board.bank_bytes(self.region)

    @property
    def power(self) -> float:
        """A rough size, by which workers of one cluster are ranked."""
        return self.budget.lut if isinstance(self.device, Board) else self.device.compute.flops

    def __str__(self) -> str:
        region = f" SLR{self.region}" if region_count(self.device) > 1 else ""
        return f"{self.device.name} #{self.position}{region}"


def region_count(device: Device) -> int:
    return len(device.regions.dsp) if isinstance(device, Board) else 1


@dataclass(frozen=True)
class Cluster:
    """Devices in a chain. Neighbours have a cable, or talk through the host."""

    devices: tuple[Device, ...]
    links: tuple[Link | None, ...]  # after each device but the last; None is through the host
    addresses: tuple[str | None, ...]
    what_if_rate: float | None = None  # every transfer has a link of its own, at this rate
    commands: tuple[str | None, ...] = ()  # that start Python on each board, if any is given
    files: tuple[Path, ...] = field(default=(), compare=False)  # the ones it was read from

    @property
    def has_fpgas(self) -> bool:
        return isinstance(self.devices[0], Board)

    def _has_cable(self, index: int) -> bool:
        """Whether there is such a link, and it is an Aurora one."""
        link = self.links[index] if 0 <= index < len(self.links) else None
        return bool(link and link.aurora)

    def _cables(self, position: int) -> int:
        return self._has_cable(position - 1) + self._has_cable(position)

    @property
    def short_of_ports(self) -> list[int]:
        """The positions of cards whose platform lacks a QSFP port for one of their cables."""
        return [
            position
            for position, card in enumerate(self.devices)
            if isinstance(card, Board) and card.flow == "vitis" and card.platform
            if self._cables(position) > (len(card.qsfp.ports) if card.qsfp else 0)
        ]

    @cached_property
    def workers(self) -> list[Worker]:
        """In the order of the chain."""
        workers = []
        for position, device in enumerate(self.devices):
            cables = self._cables(position)
            ports = device.qsfp.region if isinstance(device, Board) and device.qsfp else 0
            regions = range(region_count(device))
            before, after = (self._has_cable(link) for link in (position - 1, position))
            homes = []
            if isinstance(device, Board) and (cables or len(regions) > 1):
                homes = list(map(device.receivers_region, regions))
            for region in regions:
                served = 2 * tuple(i for i, home in enumerate(homes) if home == region)
                cores = cables * (region == ports)
                relays = 2 * (
                    (before and 0 < region < ports) or (after and ports < region < regions[-1])
                )
                relays += 2 * (bool(homes) and 0 < region < homes[region])
                workers.append(Worker(device, position, region, cores, bool(homes), served, relays))
        return workers

    def streams(self, one: Worker, other: Worker) -> bool:
        """Whether a stream link joins them: within a board, or by Aurora to the next."""
        low, high = sorted((one.position, other.position))
        link = self.links[low] if high == low + 1 else None
        return low == high or bool(link and link.aurora)

    def worker_choices(self, count: int) -> list[list[Worker]]:
        """The sets of `count` workers that are worth trying.

        Each is in the order of the chain, and differs from the others in its kinds of worker or in
        its links.
        """
        choices: dict[object, list[Worker]] = {}
        for chosen in self._choices(count):
            workers = sorted(chosen, key=lambda worker: (worker.position, worker.region))
            ways = [self.links[a.position : b.position] for a, b in pairwise(workers)]
            shape = [tuple(way) if all(way) else None for way in ways]
            choices.setdefault((*(worker.kind for worker in workers), *shape), workers)
        return list(choices.values())

    def _choices(self, count: int) -> Iterator[Sequence[Worker]]:
        """Likely sets of workers, with repeats.

        They are: one from every device in turn, largest region first; the largest workers of all;
        those on the fewest boards; and, if each device is one worker, either every other choice or
        the two ends of the chain.
        """
        by_power = sorted(self.workers, key=lambda worker: -worker.power)
        turn: dict[tuple[int, int], int] = {}
        taken = [0] * len(self.devices)
        for worker in by_power:
            turn[worker.position, worker.region] = taken[worker.position]
            taken[worker.position] += 1
        yield sorted(by_power, key=lambda worker: turn[worker.position, worker.region])[:count]
        yield by_power[:count]
        yield sorted(by_power, key=lambda worker: worker.position)[:count]
        if len(self.workers) == len(self.devices):
            few = math.comb(len(self.workers), count) <= _MOST_CHOICES
            yield from (
                combinations(self.workers, count)
                if few
                else (self.workers[:count], self.workers[-count:])
            )

    def running_at(self, clocks_mhz: Sequence[float]) -> "Cluster":
        """The same boards, each at exactly its own rate."""
        boards = (x for x in self.devices if isinstance(x, Board))
        clocked = (board.running_at(mhz) for board, mhz in zip(boards, clocks_mhz, strict=True))
        return replace(self, devices=tuple(clocked))

    def repeated(self, times: int) -> "Cluster":
        """A longer chain of the same devices and links, as a refusal may suggest."""
        joint = self.links[-1:] or (None,)
        links = ((*self.links, *joint) * times)[:-1]
        return Cluster(
            self.devices * times, links, (None,) * len(self.devices) * times, self.what_if_rate
        )

    def __str__(self) -> str:
        runs = groupby(device.name for device in self.devices)
        return "+".join(f"{len(list(run))}x{name}" for name, run in runs)
