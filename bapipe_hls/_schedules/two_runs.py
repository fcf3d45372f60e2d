"""Schedules in which each stage holds two runs of layers.

A run is half as long as a stage of a straight pipeline, so the pipeline fills and drains in half
the time. In return, twice as many messages travel.

Each order is written for a round number of micro-batches, and then drops those that the step lacks.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from bapipe_hls._schedules.actions import Action, Kind
from bapipe_hls._schedules.fitted import fitted_orders
from bapipe_hls._schedules.schedule import Schedule

_EARLY, _LATE = 0, 1  # a stage's runs
_Pass = tuple[Kind, int]  # with its run
_F0, _F1 = (Kind.FORWARD, _EARLY), (Kind.FORWARD, _LATE)
_B0, _B1 = (Kind.BACKWARD, _EARLY), (Kind.BACKWARD, _LATE)
_W0, _W1 = (Kind.WEIGHTS, _EARLY), (Kind.WEIGHTS, _LATE)


def _numbered(passes: Iterable[_Pass], micro_batches: int) -> Iterator[Action]:
    """Each kind of pass takes the micro-batches in order, until there are no more."""
    done: dict[_Pass, int] = {}
    for kind, run in passes:
        micro_batch = done[kind, run] = done.get((kind, run), -1) + 1
        if micro_batch < micro_batches:
            yield Action(kind, micro_batch, run=run)


def _twice_through(stages: int) -> Sequence[int]:
    return [*range(stages)] * 2


def _interleaved(stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    """1F1B, in which a stage changes runs after as many micro-batches as there are stages."""
    rounds = -(-micro_batches // stages)
    forwards = ([_F0] * stages + [_F1] * stages) * rounds
    backwards = ([_B1] * stages + [_B0] * stages) * rounds
    warm_up = stages + 2 * (stages - stage) - 1
    passes = forwards[:warm_up]
    for index, backward in enumerate(backwards, warm_up):
        passes += [backward, *forwards[index : index + 1]]
    return _numbered(passes, micro_batches)


def _held_in_turns(stage: int, stages: int, run: int) -> int:
    return min(2 * (stages - stage) - 1, stages) + stages * (run == _EARLY)


def _there_and_back(stages: int) -> Sequence[int]:
    return [*range(stages), *reversed(range(stages))]


def _v_shaped(stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    """ZB-V. With equal passes, a stage waits only until its first input arrives."""
    left, steady = stages - stage, max(micro_batches, 2 * stages - 1) - stages
    passes = [
        *[_F0] * (2 * left - 1),
        *[_F1, _F0] * stage,
        *[_F1, _B1, _W1] * left,
        *[_F0, _B0, _W0, _F1, _B1, _W1] * steady,
        *[_B0, _B1] * stage,
        *[_B0, _W0] * left,
        *[_W1] * stage,
        *[_W0] * stage,
    ]
    return _numbered(passes, micro_batches)


def _held_in_a_v(stage: int, stages: int, run: int) -> int:
    return 2 * stages - stage if run == _EARLY else stage + 1


def _held_in_a_deep_v(stage: int, stages: int, run: int) -> int:
    return 2 * stages if run == _EARLY else stages + stage


INTERLEAVED = Schedule(
    "interleaved",
    _interleaved,
    preference=8,
    recomputes="never",
    holds=_held_in_turns,
    path=_twice_through,
)
V_SHAPED = Schedule(
    "zb-v",
    _v_shaped,
    preference=9,
    recomputes="never",
    splits_backward=True,
    holds=_held_in_a_v,
    path=_there_and_back,
)
AUTOMATIC_V = V_SHAPED._replace(
    name="zb-v-auto",
    preference=10,
    adapted=partial(fitted_orders, _there_and_back, _held_in_a_deep_v),
    holds=_held_in_a_deep_v,
)
