"""The planner's closed form for memory, against a walk through every action and layer."""

import random
from itertools import combinations

import numpy as np
import pytest

from bapipe_hls._planner.gpu_model.footprint import Footprint, Load, loads_of
from bapipe_hls._planner.gpu_model.profile import Node, Profile
from bapipe_hls._schedules.actions import Kind, most_in_flight
from bapipe_hls._schedules.registry import SCHEDULES


def second_half(nodes, held):
    """Its peak, and what is left."""
    most = 0
    for node in nodes[::-1]:
        most = max(most, held + node.halves_scratch_bytes[1])
        held -= node.waiting_bytes
    return most, held


def walked(nodes, actions, splits):
    """With room for the second half of a backward pass to follow the first at once, and for the
    pass to run whole, since one figure covers that and the forward pass."""
    held = most = 0
    for kind, *_ in actions:
        for node in nodes if kind is Kind.FORWARD else ():
            held += node.kept_bytes
            most = max(most, held + node.scratch_bytes)
        if_whole = held
        for node in nodes[::-1] if kind is Kind.BACKWARD else ():
            early = node.halves_scratch_bytes[0] * splits
            most = max(most, held + early, if_whole + node.scratch_bytes)
            if_whole -= node.kept_bytes
            held += node.waiting_bytes * splits - node.kept_bytes
        if splits and kind is not Kind.FORWARD:
            peak, left = second_half(nodes, held)
            most, held = max(most, peak), left if kind is Kind.WEIGHTS else held
    return most


def random_node(name, draw):
    kept, scratch, early, late, waiting = (draw.randint(0, 9) ** 2 for _ in range(5))
    sizes = {"scratch_bytes": scratch, "halves_scratch_bytes": (early, late)}
    return Node(name, (), {}, 0, kept, waiting_bytes=waiting, **sizes)


def test_a_weights_gradient_that_waits_holds_no_copy_of_a_shared_batch():
    """Each layer waits with its input and its output's gradient. Only a later stage is sent `x`."""
    nodes = tuple(Node(name, ("x",), {}, 10, 0, waiting_bytes=110) for name in "ab")

    def for_each_that_waits(first, end, shares_batch):
        footprint = Footprint(Profile("", 1, {"x": 100}, nodes, shares_batch=shares_batch))
        return np.ptp([footprint.peak(first, end, Load(1, x), False, True) for x in (1, 2)])

    assert for_each_that_waits(0, 2, shares_batch=False) == 220
    assert for_each_that_waits(0, 2, shares_batch=True) == 20
    assert for_each_that_waits(1, 2, shares_batch=True) == 110


@pytest.mark.parametrize("seed", range(12))
def test_every_range_of_layers(seed):
    draw = random.Random(seed)
    nodes = [random_node(str(i), draw) for i in range(seed + 1)]
    footprint, cuts = Footprint(Profile("random", 1, {}, tuple(nodes))), np.arange(len(nodes) + 1)
    for name in ("1f1b-sno", "1f1b-so", "zb-h1", "zb-auto"):
        actions = list(SCHEDULES[name].order(draw.randrange(4), 4, draw.randint(1, 9)))
        splits = SCHEDULES[name].splits_backward
        bounds = footprint.bound(cuts[:, None], cuts, most_in_flight(actions), False, splits)
        for first, end in combinations(cuts.tolist(), 2):
            peak = max(footprint.peak(first, end, x, False, splits) for x in loads_of(actions))
            assert peak == walked(nodes[first:end], actions, splits) <= bounds[first, end]
