"""One validator and one simulator take every placement, not only those that the planner makes."""

import pytest

from bapipe_hls._schedules.actions import Action, Kind
from bapipe_hls._schedules.placement import Placement, Replica
from bapipe_hls._schedules.registry import SCHEDULES, restore_step, schedule_named
from bapipe_hls._schedules.schedule import Schedule
from bapipe_hls._schedules.simulator import Hop, StageTimes, timeline
from bapipe_hls._schedules.validator import ScheduleError, check_nccl_order, validate

# Two replicas of the first run take turns to feed one stage that holds the second.
FUNNEL = Placement(
    ((Replica(0, range(0, 4, 2)), Replica(1, range(1, 4, 2))), (Replica(2, range(4)),))
)
V_SHAPE = Placement(tuple((Replica(stage, range(2)),) for stage in (0, 1, 1, 0)))


def run_by_run(_stage, _stages, count):
    for kind, runs in ((Kind.FORWARD, (0, 1)), (Kind.BACKWARD, (1, 0))):
        yield from (Action(kind, m, run=run) for run in runs for m in range(count))


def test_who_talks_to_whom():
    assert Placement.pipeline(3, 2).edges == [(0, 1), (1, 0), (1, 2), (2, 1)]
    assert Placement.data_parallel([2, 1]).edges == []
    assert (FUNNEL.upstream(2), FUNNEL.downstream(1), FUNNEL.stages_of(0)) == ([0, 1], [2], [0, 1])


def test_a_replicated_stage_has_a_route_from_each_peer_and_an_all_reduce_of_its_own():
    lists = SCHEDULES["1f1b-sno"].action_lists(FUNNEL, [False] * 3)
    validate(lists, FUNNEL, [4, 4, 1])
    check_nccl_order(lists)
    assert [x.peer for x in lists[2] if x.kind is Kind.RECEIVE_ACTIVATION] == [0, 1, 0, 1]
    head = StageTimes(1, 1, activations_from={0: (Hop("near", 1),), 1: (Hop("far", 5),)})
    events = timeline(lists, [*[StageTimes(2, 2, all_reduce=3)] * 2, head])
    assert [x.start for x in events if (x.name, x.stage) == ("forward", 2)] == [3, 7, 9, 12]
    assert [(x.stage, x.end) for x in events if x.name == "all_reduce"] == [(0, 19), (1, 19)]


def test_a_stage_may_hold_several_runs():
    lists = Schedule("v", run_by_run).action_lists(V_SHAPE, [False] * 2)
    validate(lists, V_SHAPE, [2, 2])
    check_nccl_order(lists)
    times = [{run: StageTimes(run + 1, 1) for run in runs} for runs in ((0, 3), (1, 2))]
    forwards = [x.end for x in timeline(lists, times) if (x.name, x.stage) == ("forward", 0)]
    assert forwards == [1, 2, 12, 16]


def test_a_wrong_peer_and_a_micro_batch_that_no_replica_takes_are_found():
    lists = list(map(list, SCHEDULES["1f1b-sno"].action_lists(FUNNEL, [False] * 3)))
    lists[2][0] = lists[2][0]._replace(peer=1)
    with pytest.raises(ScheduleError, match="receive_activation 0 names the wrong peer"):
        validate(lists, FUNNEL, [4] * 3)
    with pytest.raises(ScheduleError, match="Run 1 does not take each of 4 micro-batches"):
        validate(lists, Placement((FUNNEL.runs[0], (Replica(2, range(3)),))), [4] * 3)


def test_predictions_take_the_first_replica_of_each_run():
    first, idle, last = FUNNEL.prediction_lists(range(7, 9))
    assert [(x.kind, x.peer) for x in first[1::2]] == [(Kind.SEND_ACTIVATION, 2)] * 2
    assert [(x.micro_batch, x.peer) for x in last[::2]] == [(7, 0), (8, 0)]
    assert not idle


@pytest.mark.parametrize(
    ("name", "placement"),
    [("zb-h1", Placement.pipeline(3, 4)), ("dp", Placement.data_parallel([1, 3, 2]))],
)
def test_a_manifest_holds_enough_to_restore_runs_and_peers(name, placement):
    lists = schedule_named(name).action_lists(placement, [False] * 3)
    stored = [[(x.kind.value, x.micro_batch) for x in own] for own in lists]
    assert restore_step(name, stored) == (placement, list(map(list, lists)))
