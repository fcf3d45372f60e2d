"""Measures a run of layers on one rank, with marks between them in the passes that training runs.

A layer that ran alone would find its weights in the cache, and pay for a call to autograd.
"""

import time
from collections.abc import Callable, Container, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bapipe_hls._backends.torch.layers.call import Mode
from bapipe_hls._backends.torch.passes import Tape
from bapipe_hls._backends.torch.profiling.gauges import Clock, Memory
from bapipe_hls._backends.torch.ranks.context import RankContext
from bapipe_hls._backends.torch.spec import NetSpec
from bapipe_hls._backends.torch.stage import Stage, Tensors
from bapipe_hls._backends.torch.state import State, any_non_finite, suspicion
from bapipe_hls._graph.weights import Floats

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200
Table = NDArray[np.float64]  # with a column for each layer


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    INPUTS = 2  # the halves of a split backward pass
    WEIGHTS = 3


class Figures(NamedTuple):
    seconds: Table  # by phase
    kept: Table
    scratch: Table  # in a forward or a whole backward pass, and in each half of a split one
    waiting: Table


class Reading(NamedTuple):
    figures: dict[int, Figures]  # for each micro-batch size that fitted
    update_seconds: float
    outputs: dict[str, Floats]  # of the largest
    unkept: set[str]  # those of them that no layer so far keeps for its backward pass


class _Saved(NamedTuple):
    """The bytes that a forward pass leaves for the backward pass."""

    kept: Table  # by autograd, for the layer that made them
    inherited: int  # of the inputs that no earlier layer keeps
    waiting: Table  # between the halves of a split pass
    waiting_inputs: Table  # the part of those that is the stage's input
    unkept: set[str]  # the outputs that nothing keeps


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class _Trial:
    """One micro-batch's passes. Each mark ends a stretch of one layer's work."""

    def __init__(
        self, stage: Stage, inputs: Mapping[str, Floats], unkept: Container[str], samples: int
    ) -> None:
        self._stage, self._mode = stage, Mode(True, stage.net.batch_statistics, True)
        self._inputs = {
            x.name: torch.tensor(inputs[x.name][:samples], device=stage.device)
            for x in stage.entering
        }
        self._targets, net = None, stage.net
        if stage.layers.stop == len(net.layers):
            self._targets = torch.zeros(samples, *net.loss.target_shape, device=stage.device)
        self.outputs = self._tape(False).forward(stage, self._mode, self._targets)
        self._upstream = {name: torch.ones_like(x) for name, x in self.outputs.items()}
        self._rounds: list[Table] = []
        saved = self._saved(unkept)
        scratch, kept = self._scratch(saved), saved.kept.copy()
        kept[0] += saved.inherited
        self._sizes, self.unkept = (kept, scratch, saved.waiting), saved.unkept

    def _tape(self, splits: bool) -> Tape:
        return Tape(self._stage, self._inputs, splits)

    def _run(self, splits: bool, mark: Callable[[], None]) -> list[tuple[Phase, int]]:
        """Returns whose work each stretch was. The loss counts as the last layer's."""
        layers, stretches, seen = self._stage.layers, [], set[object]()
        backward, running = Phase.INPUTS if splits else Phase.BACKWARD, layers[-1]

        def end(phase: Phase, position: int) -> None:
            mark()
            stretches.append((phase, position - layers.start))

        def reached(position: int, _: object) -> None:
            nonlocal running
            end(backward, running)
            running = position

        def after_each(position: int, made: Tensors) -> None:
            for node in {x.grad_fn for x in made.values()} - seen:
                if node:  # autograd runs the newest node first, so a layer's follow each other
                    node.register_prehook(partial(reached, position))
                    seen.add(node)
            end(Phase.FORWARD, position)

        mark()
        tape = self._tape(splits)
        tape.forward(self._stage, self._mode, self._targets, after_each)
        seen.clear()
        end(Phase.FORWARD, running)
        tape.backward(self._upstream)
        end(backward, running)
        for position in tape.weight_gradients():
            end(Phase.WEIGHTS, position)
        return stretches

    def time(self) -> None:
        """The forward pass counts from the whole run only."""
        table = np.zeros((len(Phase), len(self._stage.layers)))
        for splits in (True, False):
            clock, table[Phase.FORWARD] = Clock(self._stage.device), 0
            places = tuple(zip(*self._run(splits, clock.mark), strict=True))
            np.add.at(table, places, np.diff(clock.seconds()))
        self._rounds.append(table)

    def _saved(self, unkept: Container[str]) -> _Saved:
        stage, position = self._stage, self._stage.layers.start
        lasting = (*stage.trained.values(), *stage.fixed.values(), *stage.pending.values())
        given = set(map(_address, self._inputs.values()))
        counted = given | set(map(_address, lasting))
        spare = {_address(x): x.nbytes for name, x in self._inputs.items() if name in unkept}
        offered = sum(spare.values())
        makers, alive = dict[int, int](), dict(self._inputs)  # so that no address is used twice
        kept, waiting, waiting_inputs = np.zeros((3, len(stage.layers)))

        def save(x: Tensor) -> Tensor:
            spare.pop(address := _address(x), None)
            if address not in counted:
                counted.add(address)
                maker = min(makers.get(address, position), stage.layers[-1])
                kept[maker - stage.layers.start] += x.untyped_storage().nbytes()
            return x.detach()

        def after_each(done: int, made: Tensors) -> None:
            nonlocal position
            position, column = done + 1, done - stage.layers.start
            alive.update(made)
            for x in made.values():
                makers.setdefault(_address(x), done)
            if done in stage.deferring:
                names = (*stage.net.layers[done].inputs, *made)
                held = [alive[name] for name in names if isinstance(name, str)]
                waiting[column] = sum(x.nbytes for x in held)
                waiting_inputs[column] = sum(x.nbytes for x in held if _address(x) in given)

        with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
            self._tape(False).forward(stage, self._mode, self._targets, after_each)
        counted.difference_update(spare)
        passed_on = {x.name for x in stage.leaving if _address(alive[x.name]) not in counted}
        return _Saved(kept, offered - sum(spare.values()), waiting, waiting_inputs, passed_on)

    def _scratch(self, saved: _Saved) -> Table:
        """The inputs were there before the passes, so no peak has them."""
        peaks, device = np.zeros((len(Phase), len(self._stage.layers))), self._stage.device
        for splits in (False, True):
            self._run(splits, lambda: None)  # the first pass also allocates what libraries keep
            with (memory := Memory(device)).following():
                places = tuple(zip(*self._run(splits, memory.mark), strict=True))
            np.maximum.at(peaks, places, memory.peaks[1:])
        forward, whole, early, late = peaks
        kept, waiting = saved.kept.cumsum(), (saved.waiting - saved.waiting_inputs).cumsum()
        early -= waiting[-1] - waiting  # of the layers that it has passed
        return np.maximum([np.maximum(forward, whole) - kept, early - kept, late - waiting], 0)

    def figures(self) -> Figures:
        """Each layer's median, scaled so that they add up to the median of the whole passes."""
        each, whole = np.median(self._rounds, 0), np.median(np.sum(self._rounds, 2), 0)
        return Figures(each * (whole / np.maximum(each.sum(1), 1e-12))[:, None], *self._sizes)


def _update_seconds(state: State, device: torch.device) -> float:
    """All that a step does once: clearing, checking and applying the gradients."""
    clock = Clock(device)
    clock.mark()
    state.clear()
    suspicion(state.gradients, device)
    any_non_finite(state.update(0.0, 0.0, 1), device)
    clock.mark()
    return clock.seconds()[-1]


def measure_layers(
    context: RankContext,
    net: NetSpec,
    layers: range,
    values: Mapping[str, Floats],
    inputs: Mapping[str, Floats],
    sizes: Sequence[int],
    on_gpu: bool,
    seconds: float,
    unkept: Container[str] = (),
) -> Reading:
    """The sizes take turns for about `seconds`, so that a drift in speed touches all alike.

    `unkept` is from the reading of the layers before. If these keep any, the first is charged.
    """
    stage = Stage(net, layers, context.device(on_gpu))
    state, trials, updates = State(stage), {}, []
    state.load(values, ())
    for samples in sorted(sizes):
        try:
            trials[samples] = _Trial(stage, inputs, unkept, samples)
        except torch.OutOfMemoryError:
            break
    end = time.perf_counter() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > end:
            break
        for trial in trials.values():
            trial.time()
        updates.append(_update_seconds(state, stage.device))
    largest = trials[max(trials)] if trials else None
    return Reading(
        {samples: trial.figures() for samples, trial in trials.items()},
        float(np.median(updates)),
        {name: x.cpu().numpy() for name, x in largest.outputs.items()} if largest else {},
        largest.unkept if largest else set(),
    )
