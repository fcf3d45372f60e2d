"""The zero-bubble schedules: 1F1B with the weights' gradients held back, to fill the bubble.

Under ZB-H1, stage i holds i of them back, so no stage has more in flight than the first does under
1F1B. ZB-auto has twice that memory, as ZB-H2 does, and takes its order from the stages' times.
"""

from collections.abc import Iterator
from functools import partial

from bapipe_hls._schedules.actions import Action, Kind
from bapipe_hls._schedules.fitted import fitted_orders
from bapipe_hls._schedules.one_f_one_b import alternate
from bapipe_hls._schedules.schedule import Schedule


def _order(depth: int, stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    """ZB-H1 with a `depth` of 1, and ZB-H2 with a `depth` of 2."""
    held = depth * stage
    for action in alternate(depth * (stages - stage - 1) + 1, micro_batches):
        yield action
        if action.kind is Kind.BACKWARD and action.micro_batch >= held:
            yield Action(Kind.WEIGHTS, action.micro_batch - held)
    for micro_batch in range(max(micro_batches - held, 0), micro_batches):
        yield Action(Kind.WEIGHTS, micro_batch)


def _held_twice_over(_stage: int, stages: int, _run: int) -> int:
    return 2 * stages - 1


ZERO_BUBBLE = Schedule(
    "zb-h1",
    partial(_order, 1),
    preference=5,
    recomputes="never",
    splits_backward=True,
    holds=lambda _stage, stages, _run: stages,
)
AUTOMATIC = ZERO_BUBBLE._replace(
    name="zb-auto",
    order=partial(_order, 2),
    preference=6,
    adapted=partial(fitted_orders, range, _held_twice_over),
    holds=_held_twice_over,
)
