"""The model of NCCL's ordering, and the process groups that it calls for."""

import pytest

from bapipe_hls._schedules.actions import Action, Kind
from bapipe_hls._schedules.registry import SCHEDULES, action_lists
from bapipe_hls._schedules.validator import ScheduleError, calls_of, check_nccl_order

PIPELINES = [name for name, schedule in SCHEDULES.items() if not schedule.replicates]
TRANSFER = Kind.SEND_ACTIVATION, Kind.RECEIVE_ACTIVATION
SIZES = [(stages, count) for stages in range(2, 9) for count in (1, 2, 3, 4, 8, 17)]


@pytest.mark.parametrize("schedule", PIPELINES)
def test_a_group_for_each_directed_edge_never_hangs(schedule):
    for stages, count in SIZES:
        for recomputes in {False, not SCHEDULES[schedule].splits_backward}:
            check_nccl_order(action_lists(schedule, [recomputes] * stages, count))


@pytest.mark.parametrize("group", [lambda edge: "all", frozenset], ids=["one", "both ways"])
def test_a_shared_group_would_hang(group):
    for stages, count in SIZES:
        with pytest.raises(ScheduleError, match="On NCCL the schedule deadlocks, with stage"):
            check_nccl_order(action_lists("1f1b-sno", [False] * stages, count), group)


def test_one_group_serves_transfers_that_go_one_way():
    lists = [[Action(kind, m) for m in range(3)] for kind in TRANSFER]
    check_nccl_order(lists, lambda edge: "all")


@pytest.mark.parametrize(
    ("sent", "received", "stuck"),
    [([0, 1], [1, 0], "stage 1 at micro-batch 1"), ([0, 1], [0], "stage 0 at micro-batch 1")],
)
def test_there_are_no_tags_and_no_buffers(sent, received, stuck):
    lists = [[Action(TRANSFER[0], m) for m in sent], [Action(TRANSFER[1], m) for m in received]]
    with pytest.raises(ScheduleError, match=stuck):
        check_nccl_order(lists)


def test_each_receive_is_posted_before_the_pass_ahead_of_it():
    calls = list(calls_of(action_lists("1f1b-so", [False] * 3, 6)[1]))
    for kind, work in (
        (Kind.RECEIVE_ACTIVATION, Kind.FORWARD),
        (Kind.RECEIVE_GRADIENT, Kind.BACKWARD),
    ):
        for m in range(1, 6):
            assert calls.index((Action(kind, m), True)) < calls.index((Action(work, m - 1), False))
