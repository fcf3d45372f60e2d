"""The Trainer."""

import math
import numbers
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from bapipe_hls._checks import check_count
from bapipe_hls._errors import InputError, RunError, about
from bapipe_hls._executor.backend import Backend, Options, Tensors
from bapipe_hls._executor.batch import dropout_seed
from bapipe_hls._files import PathLike, check_output, write_atomically
from bapipe_hls._fpga.network import trains_batchnorm
from bapipe_hls._frontend.saving import (
    outline_of,
    state_of,
    trained_proto,
    with_counters,
    write_model,
)
from bapipe_hls._graph.fresh import fresh_values
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.operations import Gather
from bapipe_hls._graph.weights import Floats, Role
from bapipe_hls._ir.views import ceil_div
from bapipe_hls._planner.plan import Plan, checked_plan
from bapipe_hls._recipe.recipe import Recipe
from bapipe_hls._recipe.registry import LOSSES, OPTIMIZERS
from bapipe_hls._schedules.trace import chrome_trace
from bapipe_hls._text import listed
from bapipe_hls._training.backends import BACKENDS, backend_name
from bapipe_hls._training.checkpoint import (
    Checkpoint,
    Counts,
    Origin,
    Position,
    checkpoint_file,
    non_finite,
    read_checkpoint,
    write_checkpoint,
    writing_checkpoint,
)
from bapipe_hls._training.checkpoint_v1 import migrate
from bapipe_hls._training.data import checked_batch, checked_inputs
from bapipe_hls._training.folder_lock import FolderLocks
from bapipe_hls._training.outputs import files_of_build
from bapipe_hls._training.same_model import check_same_model, check_suits, starting_values

_LARGEST_RATE, _LONGEST_WAIT = 1e30, 1e8
_ADVICE = "Lower the learning rate, or scale the inputs."


class DiscardedStepError(RunError):
    """The weights are as they were before the step."""


def _check_rate(what: str, value: object) -> float:
    rate = float(value) if isinstance(value, numbers.Real) else math.nan
    if not 0 <= rate < _LARGEST_RATE:
        raise InputError(f"{what} must be a finite number, zero or more, not {value!r}.")
    return rate


def graph_to_train(plan: Plan) -> Graph:
    if plan._graph is None:
        raise InputError(
            "This plan is for a PipeDream profile, so it can only be simulated. To train, plan an "
            "ONNX model."
        )
    return plan._graph


def lone_sample_fault(graph: Graph, recipe: Recipe) -> str:
    """Why a batch of one sample cannot be trained on, as in torch; or nothing, if it can."""
    for layer in graph.layers if trains_batchnorm(graph, recipe) else ():
        if layer.takes_statistics and math.prod(layer.shape) == layer.shape[1]:
            return (
                f"The batch has one sample, so BatchNorm {layer.name!r} would see one value a "
                "channel. Pass two samples or more, or plan with --batchnorm frozen."
            )
    return ""


class Trainer:
    """Trains a plan's model on its kernels, starting from the weights in the model's file.

    `backend="emu"` compiles the generated C++ for this machine; `"xrt"` and `"pynq"` run the
    bitstreams of the project in `build`, and wait at most `timeout` seconds for a board.
    `"torch"` runs the stages on GPUs or CPUs, and with `bf16` under autocast.

    `weight_decay` defaults to torch's for the plan's optimizer, and `seed`, which sets the dropout
    masks, to 0. Unless they are given, a checkpoint that is loaded brings its own. With `reinit`,
    it starts from fresh weights instead, which `seed` sets too. `trace` allows `save_trace`. Use it
    in a `with` block.
    """

    def __init__(
        self,
        plan: Plan,
        backend: str | None = None,
        *,
        lr: float,
        weight_decay: float | None = None,
        seed: int | None = None,
        reinit: bool = False,
        bf16: bool = False,
        build: PathLike | None = None,
        timeout: float | None = None,
        trace: bool = False,
    ) -> None:
        self._arrangement, self._model = checked_plan(plan)._arrangement, plan._model
        self._graph, self._recipe = graph_to_train(plan), self._arrangement.recipe
        self._trains_batchnorm = trains_batchnorm(self._graph, self._recipe)
        self._loss = LOSSES[self._recipe.loss](self._graph)
        self._backend = backend_name(plan, backend, bf16)
        self._has_own_seed, self._has_own_decay = seed is not None, weight_decay is not None
        if weight_decay is None:
            weight_decay = OPTIMIZERS[self._recipe.optimizer].weight_decay
        self._lr = _check_rate("The learning rate", lr)
        self._weight_decay = _check_rate("The weight decay", weight_decay)
        self._seed = check_count("The seed", 0 if seed is None else seed, least=0)
        if timeout is not None and not 0 < _check_rate("The time-out", timeout) < _LONGEST_WAIT:
            raise InputError(f"The time-out must be above 0 and below {_LONGEST_WAIT:g} seconds.")
        self._options = Options(None if build is None else Path(build), trace, bf16, timeout)
        self._counts = Counts()
        self._frozen: Tensors = {}
        self._outlines: dict[tuple[str, ...], bytes] = {}
        self._position: Position | None = None  # kept for whoever feeds it
        self._spoiled, self._locks = False, FolderLocks()
        self._inputs = {*self._model._files, *plan._files, *files_of_build(self._options.build)}
        tracked = self._graph.momenta if self._trains_batchnorm else {}
        self._changing = [
            name
            for name, p in self._graph.parameters.items()
            if p.role is Role.TRAINED or (p.role is Role.STATISTIC and name in tracked)
        ]
        fresh = fresh_values(self._graph, self._changing, self._seed) if reinit else {}
        self._running: Backend | None = BACKENDS[self._backend](plan, self._options)
        try:
            self._running.load(self._graph.values() | fresh)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the stages and frees them. Weights that were not saved are gone."""
        self._locks.release()
        if self._running:
            self._running.close()
            self._running = None

    @property
    def _pipeline(self) -> Backend:
        if self._running is None:
            raise InputError("This Trainer is closed. Use it inside its `with` block.")
        return self._running

    @property
    def steps(self) -> int:
        """How many updates the weights have had, counting those before a checkpoint."""
        return self._counts.steps

    def step(self, x: Any, y: Any, lr: float | None = None) -> float:
        """One update from one batch. Returns the batch's mean loss before the update.

        `x` and `y` are NumPy arrays or torch tensors; with several inputs, `x` is a tuple of them
        or maps their names to them. The batch may be shorter than the plan's. `lr` holds for this
        step only.
        """
        rate = self._lr if lr is None else _check_rate("The learning rate", lr)
        batch = checked_batch(self._graph, self._loss, x, y)
        self._check_length(len(batch))
        self._check_unspoiled()
        report = self._pipeline.accumulate(batch, dropout_seed(self._seed, self.steps))
        if report.non_finite_stages:
            stages = self._named(report.non_finite_stages)
            raise DiscardedStepError(
                f"Step {self.steps + 1} met {self._fault} in {stages}. The step was discarded, "
                f"and the weights are as before it. {_ADVICE}"
            )
        self._pipeline.share_tied_gradients()
        tracked = self._counts.micro_batches + ceil_div(len(batch), self._arrangement.samples)
        self._counts, self._position = Counts(self.steps + 1, tracked, float(report.loss)), None
        if overflowed := self._pipeline.step_optimizer(rate, self._weight_decay, self.steps):
            self._spoiled = True
            raise RunError(
                f"The update of step {self.steps} overflowed in {self._named(overflowed)}, which "
                f"spoils its weights or optimizer state. {_ADVICE}"
            )
        return report.loss

    @property
    def _fault(self) -> str:
        """What the kernels' one flag can mean."""
        looks_up = any(isinstance(layer.operation, Gather) for layer in self._graph.layers)
        return "infinity or NaN" + ", or a position outside a table," * looks_up

    def _named(self, stages: list[int]) -> str:
        return ", ".join(map(self._arrangement.describe_stage, stages))

    def _check_unspoiled(self) -> None:
        if self._spoiled:
            raise RunError(
                f"The update of step {self.steps} overflowed, so the run can neither go on nor be "
                "kept. Load a checkpoint, or start again."
            )

    def _check_length(self, count: int) -> None:
        if count > self._recipe.batch:
            raise InputError(
                f"The batch has {count} samples, but the plan is for {self._recipe.batch}. "
                "Pass smaller batches, or plan again."
            )
        if count == 1 and (fault := lone_sample_fault(self._graph, self._recipe)):
            raise InputError(fault)

    def predict(self, x: Any) -> Floats:
        """The model's output for any number of samples, without dropout and with BatchNorm's
        running statistics. A trailing Softmax is applied, as in the ONNX file."""
        inputs = checked_inputs(self._graph, x)
        outputs, stages = self._pipeline.infer(inputs)
        if stages:
            raise RunError(f"The prediction met {self._fault} in {self._named(stages)}.")
        return outputs

    def state_dict(self) -> dict[str, Any]:
        """The stored tensors by their ONNX names; or, after `from_torch`, the module's whole state.

        They are torch tensors if the program has imported torch, and NumPy arrays otherwise.
        """
        values = {**self._values(), **self._frozen}
        state = state_of(self._model, self._graph, values, self._counts.micro_batches)
        torch = sys.modules.get("torch")
        return {name: torch.from_numpy(v) for name, v in state.items()} if torch else state

    def save(self, path: PathLike) -> None:
        """Writes the model's own ONNX graph with the trained values, and past 2 GB a side file."""
        state = self._state(whole=False)
        if self._pipeline.writes_files:
            check_output(Path(path), *self._inputs - {self._model.path})  # which it may update
            self._write_model(Path(path), state)

    def _write_model(self, path: Path, state: Checkpoint, like: Path | None = None) -> None:
        values = {**state.values, **state.frozen}
        values = with_counters(self._model, self._graph, values, state.counts.micro_batches)
        write_model(path, trained_proto(self._model, values), like, self._model._files)

    def save_checkpoint(self, folder: PathLike) -> None:
        """Replaces the folder's checkpoint with the weights, statistics, optimizer and step.

        No other run can write there until this Trainer is closed.
        """
        state, folder = self._state(), Path(folder)
        if self._pipeline.writes_files:
            with writing_checkpoint(folder, state):
                self._locks.take(folder)
            write_checkpoint(folder, state)
            self._inputs.add(checkpoint_file(folder.absolute()))

    def _state(self, whole: bool = True) -> Checkpoint:
        """On the host. Unless it is `whole`, it has only what the model's file needs."""
        self._check_unspoiled()
        values, moments = self._values(), self._pipeline.moments() if whole else []
        self._check_finite(*moments)
        origin = self._origin(self._frozen) if whole else None
        optimizer = self._recipe.optimizer
        state = Checkpoint(optimizer, values, moments, self._counts, self._position, origin)
        return replace(state, frozen=self._frozen)

    def _origin(self, frozen: Tensors) -> Origin:
        if (saved := (*self._changing, *frozen)) not in self._outlines:
            self._outlines[saved] = outline_of(self._model, self._graph, saved)
        task = self._outlines[saved], self._recipe.input_shapes, self._recipe.loss
        return Origin(*task, self._lr, self._weight_decay, self._seed)

    def load_checkpoint(self, folder: PathLike) -> None:
        """It may come from any plan and backend that train the same model in the same way.

        It warns if this Trainer was given another learning rate, weight decay or seed.
        """
        for change in self._restore(read_checkpoint(Path(folder), self._graph), Path(folder)):
            warnings.warn(change[0].upper() + change[1:], stacklevel=2)

    def _restore(self, checkpoint: Checkpoint, folder: Path) -> list[str]:
        """Returns a notice for each setting that differs from the checkpoint's."""
        model, graph, recipe = self._model, self._graph, self._recipe
        saved, notices = checkpoint.origin, list[str]()
        if saved is None:
            checkpoint, notices = migrate(checkpoint, model, graph, recipe, self._changing)
        with about(checkpoint_file(folder)):
            check_suits(checkpoint, recipe.optimizer, graph, self._changing)
            check_same_model(checkpoint, self._origin(checkpoint.frozen), model, recipe)
        self._pipeline.load(starting_values(checkpoint, model, graph, recipe), checkpoint.moments)
        self._frozen = checkpoint.frozen
        self._counts, self._position, self._spoiled = checkpoint.counts, checkpoint.position, False
        self._inputs.add(checkpoint_file(folder.absolute()))
        if checkpoint.seed is not None and not self._has_own_seed:
            self._seed = checkpoint.seed
        if saved and not self._has_own_decay:
            self._weight_decay = saved.weight_decay
        settings = {
            "learning rate": (saved and saved.lr, self._lr),
            "weight decay": (saved and saved.weight_decay, self._weight_decay),
            "seed": (checkpoint.seed, self._seed),
        }
        return notices + [
            f"the {what} has changed since the checkpoint, from {old} to {new}."
            for what, (old, new) in settings.items()
            if old not in (None, new)
        ]

    def save_trace(self, path: PathLike) -> None:
        """Writes the latest step's measured timeline. Call it right after that step."""
        if not self._options.trace:
            raise InputError("Make the Trainer with trace=True to save its timeline.")
        events = self._pipeline.events()
        if self._pipeline.writes_files:
            check_output(Path(path), *self._inputs)
            write_atomically(Path(path), chrome_trace(events, self._backend).encode())

    def _values(self) -> dict[str, Floats]:
        """Only those that change, so a mask that holds infinity is not among them."""
        every = self._pipeline.values()
        values = {name: every[name] for name in self._changing}
        self._check_finite(values)
        return values

    def _check_finite(self, *groups: Tensors) -> None:
        if spoiled := non_finite(*groups):
            raise RunError(
                f"An update overflowed and left infinity or NaN in {listed(spoiled)}, so nothing "
                f"is saved. Load a checkpoint, or start again. {_ADVICE}"
            )
