"""A chain of devices, the links between them, and the sites in it that can each hold a stage."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, groupby, pairwise
from pathlib import Path

from bapipe_hls._cluster.board import Board, Device, Processor
from bapipe_hls._cluster.tables import Rate, Seconds, Table
from bapipe_hls._resources import Resources

_MOST_CHOICES = 20  # of sites for a number of stages, to try them all


class Link(Table):
    """A cable between neighbours."""

    rate: Rate
    latency: Seconds = 0.0
    full_duplex: bool = True
    aurora: bool = False  # the kernels stream over it; otherwise the host carries their messages


# 100 Gb/s ports. The latency is an allowance.
AURORA_LINK = Link(rate=12.5e9, latency=1e-6, aurora=True)


@dataclass(frozen=True)
class Site:
    device: Device
    position: int  # of the device in the chain
    region: int
    aurora_cores: int = 0  # in this region, for its board's cables
    may_stream: bool = False
    served: tuple[int, ...] = ()  # for each receiver that may lie here, the region of its stage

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
        return self.board.budgets[self.region]

    @property
    def hertz(self) -> float:
        return self.board.clock.mhz * 1e6

    @cached_property
    def kind(self) -> object:
        """Sites of one kind can take the same stages, at the same speed."""
        is_board = isinstance(self.device, Board)
        budget = (self.budget, self.bank_bytes) if is_board else None
        guests = tuple(region != self.region for region in self.served)
        return self.device.name, budget, self.aurora_cores, self.may_stream, guests

    def shares_bank(self, other: "Site") -> bool:
        """Whether stages on the two draw on one DRAM bank. It is true of a site and itself."""
        return self.position == other.position and other.region in self._bank_sharers

    @cached_property
    def _bank_sharers(self) -> set[int]:
        return self.board.bank_sharers(self.region) if isinstance(self.device, Board) else {0}

    @cached_property
    def bank_bytes(self) -> int:
        return self.board.bank_bytes(self.region)

    @property
    def power(self) -> float:
        return self.budget.lut if isinstance(self.device, Board) else self.device.compute.flops

    def __str__(self) -> str:
        region = f" SLR{self.region}" if region_count(self.device) > 1 else ""
        return f"{self.device.name} #{self.position}{region}"


def region_count(device: Device) -> int:
    return len(device.regions.dsp) if isinstance(device, Board) else 1


@dataclass(frozen=True)
class Cluster:
    devices: tuple[Device, ...]
    links: tuple[Link | None, ...]  # after each device but the last; None is through the host
    addresses: tuple[str | None, ...]
    what_if_rate: float | None = None  # every transfer has a link of its own, at this rate
    commands: tuple[str | None, ...] = ()  # that start Python on each board, if any is given
    files: tuple[Path, ...] = field(default=(), compare=False)  # that it was read from

    @property
    def has_fpgas(self) -> bool:
        return isinstance(self.devices[0], Board)

    def _cables(self, position: int) -> int:
        return sum(bool(x and x.aurora) for x in self.links[max(position - 1, 0) : position + 1])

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
    def sites(self) -> list[Site]:
        sites = []
        for position, device in enumerate(self.devices):
            cables = self._cables(position)
            ports = device.qsfp.region if isinstance(device, Board) and device.qsfp else 0
            regions = range(region_count(device))
            homes = []
            if isinstance(device, Board) and (cables or len(regions) > 1):
                homes = list(map(device.receivers_region, regions))
            for region in regions:
                served = 2 * tuple(i for i, home in enumerate(homes) if home == region)
                cores = cables * (region == ports)
                sites.append(Site(device, position, region, cores, bool(homes), served))
        return sites

    def streams(self, one: Site, other: Site) -> bool:
        """Whether a stream link joins them: within a board, or by Aurora to the next."""
        low, high = sorted((one.position, other.position))
        link = self.links[low] if high == low + 1 else None
        return low == high or bool(link and link.aurora)

    def all_stream(self, sites: Sequence[Site]) -> bool:
        return all(self.streams(*ends) for ends in pairwise(sites))

    def site_choices(self, count: int) -> list[list[Site]]:
        """Where `count` stages might go, each list in chain order and each unlike the others."""
        choices: dict[object, list[Site]] = {}
        for chosen in self._choices(count):
            sites = sorted(chosen, key=lambda site: (site.position, site.region))
            ways = [self.links[a.position : b.position] for a, b in pairwise(sites)]
            shape = [tuple(way) if all(way) else None for way in ways]
            choices.setdefault((*(site.kind for site in sites), *shape), sites)
        return list(choices.values())

    def _choices(self, count: int) -> Iterator[Sequence[Site]]:
        """Dealt out to every device in turn, largest region first; the largest sites of all; the
        fewest boards; and then either every other choice, or the runs at both ends of the chain."""
        by_power = sorted(self.sites, key=lambda site: -site.power)
        turn: dict[tuple[int, int], int] = {}
        taken = [0] * len(self.devices)
        for site in by_power:
            turn[site.position, site.region] = taken[site.position]
            taken[site.position] += 1
        yield sorted(by_power, key=lambda site: turn[site.position, site.region])[:count]
        yield by_power[:count]
        yield sorted(by_power, key=lambda site: site.position)[:count]
        if len(self.sites) == len(self.devices):
            few = math.comb(len(self.sites), count) <= _MOST_CHOICES
            yield from (
                combinations(self.sites, count)
                if few
                else (self.sites[:count], self.sites[-count:])
            )

    def repeated(self, times: int) -> "Cluster":
        joint = self.links[-1:] or (None,)
        links = ((*self.links, *joint) * times)[:-1]
        return Cluster(
            self.devices * times, links, (None,) * len(self.devices) * times, self.what_if_rate
        )

    def __str__(self) -> str:
        runs = groupby(device.name for device in self.devices)
        return "+".join(f"{len(list(run))}x{name}" for name, run in runs)
