"""The search for a V's cuts, and for the order of its regions."""

import math
import random
from itertools import combinations

import numpy as np
import pytest

from bapipe_hls._cluster.cluster_spec import parse_cluster
from bapipe_hls._planner.cost_model import over_ranges, running_totals
from bapipe_hls._planner.search.annealing import Outline, annealed
from bapipe_hls._planner.search.replicas import cramped_last
from bapipe_hls._schedules.registry import SCHEDULES
from bapipe_hls._schedules.simulator import StageTimes
from support.any_placement import on_path


def rugged(seed, layers=24):
    """Two stages. Most cuts cost as much as several layers, and long runs do not fit."""
    draw = random.Random(seed)
    cuts = np.array([draw.choice([0, 3, 3, 3]) for _ in range(layers + 1)])
    table = over_ranges(running_totals(draw.uniform(0.5, 1.5) for _ in range(layers)))
    table = np.where(table > layers / 2, math.inf, table + np.add.outer(cuts, cuts))
    return Outline([table.tolist()] * 4, 8, 4, 1 / 3)


@pytest.mark.parametrize("seed", range(4))
def test_the_walks_find_the_best_of_all_cuts(seed):
    outline = rugged(seed)
    every = [outline.step_seconds((0, *x, 24)) for x in combinations(range(1, 24), 3)]
    found = list(annealed(outline, (0, 6, 12, 18, 24)))
    assert min(map(outline.step_seconds, found)) == min(filter(math.isfinite, every))
    assert found == list(annealed(outline, (0, 6, 12, 18, 24)))


@pytest.mark.parametrize("runs", [[6] * 8, [4, 6, 6, 6, 6, 6, 6, 9], [7, 7, 6, 5, 5, 5, 5, 5]])
def test_the_formula_is_near_the_simulator(runs):
    """No run has so much of its stage that the formula would count it as a hindrance."""
    schedule, tables = SCHEDULES["zb-v-auto"], [np.full((9, 9), 3 * x) for x in runs]
    times = [{run: StageTimes(*[runs[run]] * 3) for run in (i, 7 - i)} for i in range(4)]
    seconds, _ = schedule.step(on_path(schedule, [[8]] * 4), [False] * 4, times)
    assert Outline(tables, 8, 8, 1 / 3).step_seconds(range(9)) == pytest.approx(seconds, rel=0.1)


@pytest.mark.parametrize(
    ("cluster", "copies", "regions"),
    [
        ("u250", 1, [0, 2, 3, 1]),
        ("2xu250", 2, [0, 2, 3, 1]),
        ("2xu250", 1, [0, 1, 2, 3, 0, 2, 3, 1]),
        ("u200", 1, [0, 2, 1]),
        ("u280", 1, None),
        ("2xv100", 1, None),
    ],
)
def test_a_cramped_region_on_the_last_board_may_be_the_last_stage(cluster, copies, regions):
    workers = parse_cluster(cluster).workers
    count = len(workers) // copies
    found = cramped_last([workers[stage::count] for stage in range(count)])
    assert (found and [group[-1].region for group in found]) == regions
