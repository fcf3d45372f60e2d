"""The four optimizers as primitives over a stage's whole pool of parameters.

They follow torch.optim's arithmetic and defaults. What changes from step to step arrives as
scalars, so a new learning rate never needs a new bitstream.
"""

import math
from collections.abc import Iterator, Sequence

from bapipe_hls._ir.primitive import Access, Index, Op, Operand, Primitive, access
from bapipe_hls._ir.views import Buffer, flat_view

MOMENTS = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2}
DEFAULT_WEIGHT_DECAY = {"sgd": 0.0, "momentum": 0.0, "adam": 0.0, "adamw": 0.01}
SCALAR_COUNT = 3
MOMENTUM, BETA1, BETA2, EPSILON = 0.9, 0.9, 0.999, 1e-8


def step_scalars(optimizer: str, lr: float, weight_decay: float, step: int) -> list[float]:
    """The step size, the decay and Adam's correction, for the `step`-th update (from 1)."""
    if MOMENTS[optimizer] < 2:
        return [-lr, weight_decay, 1.0]
    decay = 1 - lr * weight_decay if optimizer == "adamw" else weight_decay
    return [-lr / (1 - BETA1**step), decay, 1 / math.sqrt(1 - BETA2**step)]


def _assign(note: str, out: Access, *operands: Operand, op: Op = Op.MULTIPLY_ADD) -> Primitive:
    return Primitive(op, out.view.shape, out, operands, note)


def update(
    optimizer: str, weights: Buffer, gradients: Buffer, moments: Sequence[Buffer], scalars: Buffer
) -> Iterator[Primitive]:
    """Uses the gradients as scratch space."""
    w, g, *state = (access(flat_view(buffer), 0) for buffer in (weights, gradients, *moments))
    size, decay, correction = (
        access(flat_view(scalars), Index((), i)) for i in range(SCALAR_COUNT)
    )
    if optimizer == "adamw":
        yield _assign("weight decay", w, w, decay)
    else:
        yield _assign("weight decay", g, w, decay, g)
    direction = g
    if optimizer == "momentum":
        (direction,) = state
        yield _assign("momentum", direction, direction, MOMENTUM, g)
    elif state:
        mean, variance = state
        yield _assign("first moment", mean, mean, BETA1)
        yield _assign("first moment", mean, g, 1 - BETA1, mean)
        yield _assign("second moment", g, g, op=Op.SQUARE)
        yield _assign("second moment", variance, variance, BETA2)
        yield _assign("second moment", variance, g, 1 - BETA2, variance)
        yield _assign("denominator", g, variance, op=Op.SQRT)
        yield _assign("denominator", g, g, correction, EPSILON)
        yield _assign("direction", g, mean, g, op=Op.DIVIDE)
    yield _assign("step", w, direction, size, w)
