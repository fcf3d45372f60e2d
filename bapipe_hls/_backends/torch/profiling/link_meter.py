"""Measures what it costs ranks to talk, over the process groups that training uses."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import distributed

from bapipe_hls._backends.torch.links import edge_groups
from bapipe_hls._backends.torch.ranks.context import RankContext, Ranks
from bapipe_hls._cluster.cluster import Link

_FIRST_BYTES, _MOST_BYTES = 2**16, 2**26
_ENOUGH_SECONDS = 0.1  # for one message, so that neither latency nor a shaper's burst counts
_PINGS, _REPEATS, _LOSS_REPEATS = 21, 3, 7
_SQUARE, _CALM_PRODUCTS = 256, 60


def _round_trip(
    context: RankContext, first: int, size: int, both_ways: bool, repeats: int, nccl: bool
) -> float:
    """The median time from a message's start until an answer has come to say that it arrived."""
    wire, own = context.device(nccl), context.rank.number
    groups = edge_groups(context, context.rank.total, wire)
    if own not in (first, first + 1):
        return 0.0
    other, leads, times = 2 * first + 1 - own, own == first, []
    outward, inward = groups[own, other], groups[other, own]
    sent, got = torch.zeros(2, size // 4, device=wire)
    token = torch.zeros(1, device=wire)
    for _ in range(repeats + 1):  # the first also waits for the other rank to start
        start = time.perf_counter()
        works = [distributed.irecv(got, other, inward)] if both_ways or not leads else []
        works += [distributed.isend(sent, other, outward)] if both_ways or leads else []
        for work in filter(None, works):
            work.wait()
        if leads:
            distributed.recv(token, other, inward)
        else:
            distributed.send(token, other, outward)
        token.item()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure_link(ranks: Ranks, names: Sequence[str], first: int, nccl: bool) -> Link:
    """From that rank to the next. It is half duplex if that describes it better than full."""

    def seconds(size: int, repeats: int, both_ways: bool = False) -> float:
        task = partial(
            _round_trip, first=first, size=size, both_ways=both_ways, repeats=repeats, nccl=nccl
        )
        return ranks.run(lambda _: task, names, f"time {size} bytes after rank {first}")[first]

    ping, size = seconds(4, _PINGS), _FIRST_BYTES
    while size < _MOST_BYTES and seconds(size, 1) < _ENOUGH_SECONDS:
        size *= 4
    one, two = seconds(size, _REPEATS), seconds(size, _REPEATS, both_ways=True)
    return Link(rate=size / max(one - ping, one / 2), latency=ping / 2, full_duplex=two < 1.5 * one)


def _lost_seconds(context: RankContext, size: int) -> float:
    """How much less arithmetic gets done while the ranks sum that many bytes."""
    group = context.group("all", range(context.rank.total), nccl=False)
    message, square = torch.zeros(size // 4), torch.ones(_SQUARE, _SQUARE)
    losses = []

    def products(until: Callable[[int], bool]) -> tuple[int, float]:
        count, start = 0, time.perf_counter()
        while not until(count := count + 1):
            torch.mm(square, square)
        return count - 1, time.perf_counter() - start

    for _ in range(_LOSS_REPEATS):
        distributed.barrier(group)
        calm_count, calm = products(lambda count: count > _CALM_PRODUCTS)
        distributed.barrier(group)
        work = distributed.all_reduce(message, group=group, async_op=True)
        count, seconds = products(partial(_has_ended, work))
        work.wait()
        losses.append(seconds - count * calm / calm_count)
    return max(statistics.median(losses), 0.0)


def _has_ended(work: distributed.Work, _count: int) -> bool:
    return work.is_completed()


def measure_loss(ranks: Ranks, names: Sequence[str], links: Sequence[Link]) -> list[float]:
    """For each rank on a CPU, whose cores also drive the network: the seconds lost to a byte."""
    size = min(
        _MOST_BYTES // 4, max(_FIRST_BYTES, int(min(x.rate for x in links) * _ENOUGH_SECONDS))
    )
    task, moved = partial(_lost_seconds, size=size), 4 * (1 - 1 / ranks.total) * size
    return [x / moved for x in ranks.run(lambda _: task, names, "compute during an all-reduce")]


def _nothing(_: RankContext) -> None:
    pass


def measure_control(ranks: Ranks, names: Sequence[str]) -> float:
    """A step calls on the ranks twice: for the gradients, and then for the update."""
    times = []
    for _ in range(_PINGS):
        start = time.perf_counter()
        ranks.run(lambda _: _nothing, names, "do nothing")
        times.append(time.perf_counter() - start)
    return 2 * statistics.median(times)
