"""Chooses a running order in which a graph with branches can be cut evenly.

What lies before a cut is a set of layers that holds everything its members read. Dynamic
programming over such sets finds the best chain of them, and the order follows from that chain.
"""

from collections.abc import Sequence

import numpy as np

from bapipe_hls._ir.views import ceil_div
from bapipe_hls._planner.gpu.footprint import running
from bapipe_hls._planner.partition import partition
from bapipe_hls._planner.workload import Vector, over_ranges

_MOST_LISTED, _MOST_TRIED = 20_000, 600  # sets


def best_order(sources: Sequence[Sequence[int]], seconds: Sequence[Vector]) -> list[int] | None:
    """`seconds` has each layer's time for each stage. None if the given order is as good."""
    count = len(sources)
    listed = _closed_sets(sources, seconds[0].tolist())
    if len(listed) <= count + 1:
        return None
    # A cut matters by how much work lies before it, so one set stands for all of about its time.
    width = float(seconds[0].sum()) / _MOST_TRIED or 1.0
    by_time = {round(time / width): bits for bits, time in sorted(listed.items(), reverse=True)}
    sets = sorted({*by_time.values(), *((1 << n) - 1 for n in range(count + 1))}, key=int.bit_count)
    members = np.array([[bits >> layer & 1 for layer in range(count)] for bits in sets], np.float32)
    nested = members @ (1 - members).T == 0
    found = partition([np.where(nested, over_ranges(members @ x), np.inf) for x in seconds])
    given = partition([over_ranges(running(x)) for x in seconds])
    if not found or not given or found[0] >= given[0] * (1 - 1e-3):
        return None
    stages_before = (1 - members[list(found[1])]).sum(axis=0)
    return list(map(int, np.argsort(stages_before, kind="stable")))


def _closed_sets(sources: Sequence[Sequence[int]], seconds: Sequence[float]) -> dict[int, float]:
    """As bit masks, with their times. Where there are too many of a size, a spread is kept."""
    needs = [sum(1 << source for source in set(own)) for own in sources]
    readers: list[set[int]] = [set() for _ in sources]
    for layer, own in enumerate(sources):
        for source in own:
            readers[source].add(layer)
    times, most = {0: 0.0}, max(_MOST_LISTED // len(sources), 1)
    level = {0: [layer for layer, needed in enumerate(needs) if not needed]}  # with what may follow
    while level:
        steps = {bits | 1 << x: (bits, x) for bits, ready in level.items() for x in ready}
        times |= {bits: times[before] + seconds[x] for bits, (before, x) in steps.items()}
        earlier, level = level, {}
        for bits in sorted(steps, key=times.__getitem__)[:: ceil_div(len(steps), most) or 1]:
            before, added = steps[bits]
            freed = [x for x in readers[added] if needs[x] & bits == needs[x]]
            level[bits] = [x for x in earlier[before] if x != added] + freed
    return times
