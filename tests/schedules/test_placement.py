"""One validator and one simulator take every placement."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bapipe_hls._schedules.actions import Action, Kind, with_stores
from bapipe_hls._schedules.placement import Placement, Replica
from bapipe_hls._schedules.registry import SCHEDULES
from bapipe_hls._schedules.schedule import Schedule
from bapipe_hls._schedules.simulator import Hop, StageTimes, timeline
from bapipe_hls._schedules.validator import ScheduleError, check_nccl_order, validate
from support.any_placement import on_path, placed_schedules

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
    assert Placement.sharing([dict(enumerate([2, 1]))]).edges == []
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


@settings(max_examples=300)
@given(placed_schedules(), st.data())
def test_no_placement_deadlocks_or_outgrows_its_slots(placed, data):
    schedule, placement = placed
    stages = range(placement.stage_count)
    allowed = {"never": [False], "if needed": [False, True], "always": [True]}[schedule.recomputes]
    recomputes = [data.draw(st.sampled_from(allowed)) for _ in stages]
    drawn = st.tuples(*[st.integers(1, 9)] * 3).map(lambda seconds: StageTimes(*seconds))
    times = [{run: data.draw(drawn) for run in placement.runs_of(stage)} for stage in stages]
    lists = schedule.action_lists(placement, recomputes, times)
    validate(lists, placement, [schedule.slots(placement, stage) for stage in stages])
    check_nccl_order(lists)
    predicting = placement.prediction_lists(range(3))
    check_nccl_order(predicting)


def test_copies_of_a_pipeline_never_meet_and_unequal_replicas_take_turns():
    plain = SCHEDULES["1f1b-sno"]
    copies, unequal = on_path(plain, [[3, 2]] * 2), on_path(plain, [[4, 2], [6]])
    assert copies.edges == [(0, 2), (2, 0), (1, 3), (3, 1)]
    assert [list(x.micro_batches) for x in copies.runs[1]] == [[0, 1, 2], [3, 4]]
    assert [list(x.micro_batches) for x in unequal.runs[0]] == [[0, 2, 3, 5], [1, 4]]


def idle(name, stages, count, seconds):
    """Each stage takes `seconds` for each of F, B and W, whatever its runs. Links are free."""
    schedule = SCHEDULES[name]
    placement, each = on_path(schedule, [[count]] * stages), seconds / schedule.runs_in_a_stage
    own = StageTimes(each, each, each) if schedule.splits_backward else StageTimes(each, 2 * each)
    times = [dict.fromkeys(placement.runs_of(stage), own) for stage in range(stages)]
    events = timeline(schedule.action_lists(placement, [False] * stages), times)
    return max(event.end for event in events) - 3 * count * seconds


def test_a_v_that_is_fitted_to_uneven_runs_waits_less():
    placement = on_path(SCHEDULES["zb-v"], [[12]] * 6)
    times = [
        dict(zip(placement.runs_of(stage), map(StageTimes, *[pair] * 3), strict=True))
        for stage, pair in enumerate([(4, 6), (6, 4), (4, 6), (6, 4), (6, 4), (4, 6)])
    ]
    fixed, fitted = (
        SCHEDULES[name].step(placement, [False] * 6, times)[0] for name in ("zb-v", "zb-v-auto")
    )
    assert 12 * 30 < fitted < fixed


@pytest.mark.parametrize("stages", range(2, 9))
def test_two_runs_in_a_stage_halve_the_bubble(stages):
    for count in (2 * stages, 4 * stages):
        assert idle("zb-v", stages, count, 2) == idle("zb-h1", stages, count, 2) / 2 == stages - 1
        assert idle("interleaved", stages, count, 2) == idle("1f1b-sno", stages, count, 2) / 2


@pytest.mark.parametrize("replicas", [(7, 1), (1, 3), (2, 3, 1)])
def test_replicas_in_proportion_to_their_work_are_kept_busy(replicas):
    """Twice the micro-batches add only their own work."""

    def step(count):
        schedule = SCHEDULES["1f1b-so"]
        placement = on_path(schedule, [[count // n] * n for n in replicas])
        times = [StageTimes(n, 2 * n) for n in replicas for _ in range(n)]
        lists = schedule.action_lists(placement, [False] * len(times))
        return max(event.end for event in timeline(lists, times))

    assert step(84) - step(42) == 3 * 42


def test_tied_gradients_are_exchanged_between_the_passes_and_the_update():
    lists = SCHEDULES["1f1b-sno"].action_lists(Placement.pipeline(3, 1), [False] * 3)
    events = timeline(lists, [StageTimes(1, 1, update=1, exchange=x) for x in (5, 0, 5)])
    assert [(x.stage, x.start) for x in events if x.name == "exchange"] == [(0, 6), (2, 6)]
    assert max(x.end for x in events) == 12


def test_a_runs_shared_gradients_reach_the_host_while_earlier_runs_compute():
    """Two copies of a stage with two runs, whose passes would end at 3 and at 4."""
    placement = Placement(((Replica(0, (0,)), Replica(1, (1,))),) * 2)
    lists = Schedule("v", run_by_run, path=lambda _: (0, 0)).action_lists(placement, [False] * 2)

    def summing(download, adding, link=None, upload=0):
        def late(stage):
            way, back = (Hop(link or stage, download),), (Hop(("back", link or stage), upload),)
            return StageTimes(1, 1, store_shared=0.25, download=way, adding=adding, upload=back)

        events = timeline(lists, [{0: StageTimes(1, 1), 1: late(stage)} for stage in (0, 1)])
        assert {x.start for x in events if x.name == "exchange"} == {3}
        return max(x.end for x in events)

    assert summing(0.5, 0.25) == 4.25  # only the store itself takes the stage's time
    assert summing(0.5, 1) == 3.75 + 2
    assert summing(1, 0, link="shared") == 3.25 + 2
    assert summing(0.25, 0.125, upload=0.5) == 4.25  # the sums are back before the passes end
    assert summing(0.25, 0, link="shared", upload=1) == 3.25 + 0.5 + 2


def test_a_run_stores_after_the_later_runs_of_its_stage_and_an_idle_stage_at_once():
    late, early = Action(Kind.WEIGHTS, run=3), Action(Kind.WEIGHTS, run=0)
    stores, update = [Action(Kind.STORE_SHARED, run=run) for run in (3, 0)], Action(Kind.UPDATE)
    assert with_stores([late, early, update], [0, 3]) == [late, stores[0], early, stores[1], update]
    assert with_stores([early, late, update], [0, 3]) == [early, late, *stores, update]
    assert with_stores([update], [0, 3]) == [*stores, update]


def test_a_v_keeps_its_fixed_order_if_it_knows_only_each_stages_times():
    schedule = SCHEDULES["zb-v-auto"]
    given = on_path(schedule, [[4]] * 2), [False] * 2
    assert schedule.action_lists(*given, [StageTimes(1, 2, 3)] * 2) == schedule.action_lists(*given)


def test_a_fitted_v_with_long_early_runs_ends_near_its_bound():
    """These are about ResNet-50's times. No stage can start before the forward passes above it."""
    placement, early, late = on_path(SCHEDULES["zb-v"], [[16]] * 8), (12, 17, 2), (7, 9, 8)
    times = [{i: StageTimes(*early), 15 - i: StageTimes(*late)} for i in range(8)]
    seconds, _ = SCHEDULES["zb-v-auto"].step(placement, [False] * 8, times)
    assert 1 <= seconds / (7 * 12 + 16 * sum(early + late)) < 1.03


@pytest.mark.parametrize("seed", range(5))
def test_further_attempts_at_a_v_never_lose_to_the_first(seed):
    draw, schedule = random.Random(seed), SCHEDULES["zb-v-auto"]
    placement = on_path(schedule, [[4, 4]] * 3)

    def times_of_a_run():
        store, download, adding, *passes = (draw.uniform(0.2, 2) for _ in range(6))
        way = (Hop("link", download),)
        return StageTimes(*passes, store_shared=store, download=way, adding=adding)

    times = [{run: times_of_a_run() for run in placement.runs_of(i)} for i in range(6)]
    lists = schedule.action_lists(placement, [False] * 6, times)
    validate(lists, placement, [schedule.slots(placement, i) for i in range(6)])
    first, best = (schedule.step(placement, [False] * 6, times, x)[0] for x in (True, False))
    assert best <= first
