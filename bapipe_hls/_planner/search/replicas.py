"""Proposes how many replicas each stage of a pipeline should have, and on which workers.

On a few workers it proposes every way. On more, dynamic programming over the layers and the chain
of workers finds the most promising counts, by a rough time and on a few of the cut points. The
search then cuts and simulates each proposal like any other configuration.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from bapipe_hls._cluster.cluster import Cluster, Worker
from bapipe_hls._planner.cost_model import (
    CostModel,
    MemoryDemand,
    RangeTable,
    choose_cut_points,
    running_totals,
)
from bapipe_hls._planner.routes import route, slowest
from bapipe_hls._planner.search.cuts import compositions
from bapipe_hls._planner.search.partitioner import Groups, replicated

_EVERY_WAY_UP_TO = 5  # workers
_MOST_WORKERS = 64  # on more, only copies of one pipeline are proposed
_MOST_CUT_POINTS = 64
_MOST_STAGES = 16
_MOST_PROPOSALS = 5
_LARGE_COUNTS = (20, 24, 28, 30, 31, 32, 40, 48, 56, 60, 62, 63)  # tried beside all up to 16


def groupings(cluster: Cluster, counts: Sequence[int]) -> Iterator[Groups]:
    """The ways worth trying to give each stage its count of workers.

    A stage's replicas are neighbours in the chain. If all counts are equal, each copy of the
    pipeline may instead lie together, as on a board of its own.
    """
    for workers in cluster.worker_choices(sum(counts)):
        if len(set(counts)) == 1 and 1 < len(counts) < len(workers):
            yield [workers[stage :: len(counts)] for stage in range(len(counts))]
        yield _in_order(workers, counts)


def cramped_last(groups: Groups) -> Groups | None:
    """Another order, if a pipeline's last board has a cramped region that is not its last stage.

    Each stage of a V holds late layers, which need memory, except the last: its two runs are the
    model's middle. It also starts latest, and a small region loses least by that.
    """
    for stage, group in enumerate(groups[:-1]):
        pairs = zip(group, groups[-1], strict=False)
        if all(x.is_cramped and x.position == last.position for x, last in pairs):
            return [*groups[:stage], *groups[stage + 1 :], group]
    return None


def _in_order(workers: Sequence[Worker], counts: Sequence[int]) -> Groups:
    return [workers[a:b] for a, b in pairwise(accumulate(counts, initial=0))]


def proposals(
    cost_model: CostModel, cluster: Cluster, stage_counts: Sequence[int], to_beat: float
) -> Iterator[Groups]:
    """Pipelines of one of those lengths, in which some stage has several replicas."""
    most, room = cost_model.micro_batches, len(cluster.workers)
    lengths = [n for n in stage_counts if n < room]
    if room <= _EVERY_WAY_UP_TO:
        ways = [
            x for n in lengths for used in range(n + 1, room + 1) for x in compositions(used, n)
        ]
    else:
        ways = [(min(room // n, most),) * n for n in lengths]
        if len(cluster.devices) < room:  # a board for each copy
            boards = len(cluster.devices)
            ways += [(boards,) * n for n in lengths if n * boards <= room]
    for counts in dict.fromkeys(ways):
        if 1 < max(counts) <= most:
            yield from groupings(cluster, counts)
    if _EVERY_WAY_UP_TO < room <= _MOST_WORKERS and lengths and most > 1:
        found = sorted(_Counts(cost_model, cluster).best(lengths))
        unequal = [x for seconds, x in found if seconds < 1.2 * to_beat and len(set(x)) > 1]
        yield from (_in_order(cluster.workers, x) for x in unequal[:_MOST_PROPOSALS])


class _Counts:
    """Gives each stage the next few workers of the chain, so that the slowest is fastest."""

    def __init__(self, cost_model: CostModel, cluster: Cluster) -> None:
        self._costs, self._cluster, self._workers = cost_model, cluster, cluster.workers
        crossing = np.maximum(cost_model.activation_bytes, cost_model.gradient_bytes)
        points = choose_cut_points(crossing.tolist(), _MOST_CUT_POINTS)
        self._points, self._crossing = np.array(points), crossing[points]
        self._crossing[[0, -1]] = 0
        kinds = {worker.kind: worker for worker in self._workers}
        demand = MemoryDemand(min(2, cost_model.micro_batches), "if needed")
        self._seconds = {
            kind: cost_model.seconds(x, demand)[np.ix_(points, points)] for kind, x in kinds.items()
        }
        # A stage waits for the layers before it, for about their forward pass and half the rest.
        fastest = min(map(cost_model.layer_seconds, kinds.values()), key=sum)
        lead = np.nan_to_num(running_totals(fastest)[points], posinf=0)[:, None] * 2 / 3
        self._lead = np.where(np.tri(len(points), dtype=bool), np.inf, lead)

    def _table(self, first: int, count: int) -> RangeTable:
        """For every range, about the step of a stage on `count` workers from that one on."""
        costs, cluster, group = self._costs, self._cluster, self._workers[first : first + count]
        total = costs.micro_batches
        seconds = total * replicated([self._seconds[x.kind] for x in group], total)
        if count > 1:
            seconds += costs.all_reduce_seconds(cluster, group, self._points)
        after = len(self._workers) - first - count
        for others, crossing, ends in (
            (first, self._crossing[:, None], slice(first - 1, first + 1)),
            (after, self._crossing[None, :], slice(first + count - 1, first + count + 1)),
        ):
            if others:
                sender, receiver = self._workers[ends]
                each = crossing * slowest(route(cluster, sender, receiver, 1.0, count == 1))
                links = max(count, others) if cluster.what_if_rate else count
                seconds = np.maximum(seconds, each * total / links) + each
        return np.asarray(seconds + self._lead)

    def best(self, lengths: Sequence[int]) -> Iterator[tuple[float, tuple[int, ...]]]:
        """A time and counts for each length of pipeline, on the two best numbers of workers."""
        room, points = len(self._workers), len(self._points)
        deepest = min(max(lengths), _MOST_STAGES)
        # By the workers taken, the stages made and the cut point reached.
        best = np.full((room + 1, deepest + 1, points), np.inf)
        came_from = np.zeros((*best.shape, 2), int)
        best[0, 0, 0] = 0
        counts = [n for n in (*range(1, 17), *_LARGE_COUNTS) if n <= self._costs.micro_batches]
        for first in range(room):
            made = min(first + 1, deepest)
            for count in (n for n in counts if first + n <= room):
                times = np.maximum(best[first, :made, :, None], self._table(first, count))
                least, held = times.min(axis=1), best[first + count, 1 : made + 1]
                better = least < held
                held[better] = least[better]
                came_from[first + count, 1 : made + 1, :, 0][better] = count
                came_from[first + count, 1 : made + 1, :, 1][better] = times.argmin(axis=1)[better]
        for length in (n for n in lengths if n <= deepest):
            for used in np.argsort(best[:, length, -1], kind="stable")[:2].tolist():
                seconds, point, found = float(best[used, length, -1]), -1, []
                for stage in range(length, 0, -1) if np.isfinite(seconds) else ():
                    count, point = came_from[used, stage, point].tolist()
                    found.append(count)
                    used -= count
                if found:
                    yield seconds, tuple(found[::-1])
