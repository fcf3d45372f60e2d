"""All that a Trainer needs of a running plan.

Tensors go by the model's own parameter names, in the model's own shapes, so that nothing here
depends on the cut or the devices. Under torchrun every process makes the same calls with the same
arguments, and gets the same results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from bapipe_hls._executor.batch import Batch
from bapipe_hls._schedules.simulator import Event
from bapipe_host.packing import Array

Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class Options:
    """What the user asks of a backend as it opens."""

    build: Path | None = None  # the project folder, with its bitstreams
    trace: bool = False  # `events` will be called
    bf16: bool = False  # torch's autocast
    timeout: float | None = None  # seconds for any one wait, in place of what the plan suggests


class Report(NamedTuple):
    loss: float
    non_finite_stages: list[int]


class Prediction(NamedTuple):
    outputs: Array
    non_finite_stages: list[int]


class Backend(Protocol):
    @property
    def writes_files(self) -> bool:
        """True in exactly one of a run's processes."""

    def load(self, values: Tensors, moments: Sequence[Tensors] = ()) -> None:
        """`values` has every parameter of the graph. Without `moments`, they start at zero."""

    def values(self) -> dict[str, Array]:
        """Every parameter that training changes, at least."""

    def moments(self) -> list[dict[str, Array]]:
        """For the trained parameters: none for SGD, the momentum, or Adam's mean and variance."""

    def gradients(self) -> dict[str, Array]:
        """After `accumulate`: for each trained parameter, the sum over its copies."""

    def accumulate(self, batch: Batch, seed: int) -> Report:
        """Finds gradients and BatchNorm's next statistics. Only `step_optimizer` makes them last.

        The batch may be short. `seed` sets the step's dropout masks.
        """

    def share_tied_gradients(self) -> None:
        """Gives every copy of a parameter the sum of their gradients, so that they stay equal."""

    def step_optimizer(self, lr: float, weight_decay: float, step: int) -> list[int]:
        """The `step`-th update, from 1. Returns the stages in which it overflowed."""

    def infer(self, inputs: Tensors) -> Prediction:
        """For any number of samples, without dropout and with the running statistics."""

    def events(self) -> list[Event]:
        """The latest step as measured, in seconds from its start, with the simulator's names."""

    def in_any_process(self, flag: bool) -> bool:
        """Lets the processes of a run agree, such as on stopping after a signal."""

    def close(self) -> None: ...
