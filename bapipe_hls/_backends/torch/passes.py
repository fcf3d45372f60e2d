"""One micro-batch's passes through a stage, with the backward pass whole or in two halves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from bapipe_hls._backends.torch.layers.call import Mode
from bapipe_hls._backends.torch.links import Links
from bapipe_hls._backends.torch.spec import Crossing
from bapipe_hls._backends.torch.stage import Stage, Tensors
from bapipe_hls._backends.torch.state import taint
from bapipe_hls._backends.torch.weight_gradients import Deferred, Dense
from bapipe_hls._executor.batch import micro_batches_in
from bapipe_hls._schedules.actions import PASS_OF, RECEIVES, SENDS, Action, Kind, micro_batches_of
from bapipe_hls._schedules.validator import calls_of
from bapipe_host.packing import Array

LOSS = ""  # no activation has this name


class Tape:
    """It holds the stage's inputs and what autograd saves, but not the stage's outputs."""

    def __init__(self, stage: Stage, inputs: Tensors, splits_backward: bool) -> None:
        self._stage, self._splits = stage, splits_backward
        self._leaves = {
            x.name: inputs[x.name].detach().requires_grad_()
            for x in stage.entering
            if x.has_gradient
        }
        self._inputs = inputs | self._leaves
        self._roots: dict[str, Any] = {}  # gradient edges, which torch's annotations leave out
        self._deferred: list[Deferred | Dense] = []

    def forward(
        self,
        module: Callable[..., Tensors],
        mode: Mode,
        targets: Tensor | None,
        after_each: Callable[[int, Tensors], None] | None = None,
    ) -> Tensors:
        """`module` is the stage or a wrapper of it. With targets, it gives the summed loss."""
        net = self._stage.net
        outputs = module(self._inputs, mode, self._deferred if self._splits else None, after_each)
        if targets is not None:
            outputs = {
                LOSS: net.loss.on_torch(torch.nn.functional, outputs[net.output_name], targets)
            }
        if torch.is_grad_enabled():
            self._roots = {n: get_gradient_edge(x) for n, x in outputs.items() if x.requires_grad}
        return {name: x.detach() for name, x in outputs.items()}

    def backward(self, upstream: Tensors) -> Tensors:
        """Gives the inputs' gradients. The products' weights get theirs only if it is whole."""
        names = [name for name in self._roots if name in upstream]
        roots, given = [self._roots[name] for name in names], [upstream[name] for name in names]
        self._roots = {}
        if roots:
            torch.autograd.backward(roots, given)
        gradients = {
            name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            for name, leaf in self._leaves.items()
        }
        self._inputs, self._leaves = {}, {}
        return gradients

    def weight_gradients(self) -> Iterator[int]:
        """The second half. It gives each product's position once that is done."""
        while self._deferred:
            product = self._deferred.pop()
            product.add_weight_gradients()
            yield product.position


@dataclass(frozen=True)
class Feed:
    """As much of a batch as one stage needs."""

    total: int  # samples in the whole batch
    first: int = 0  # the sample at which its arrays start
    inputs: Mapping[str, Array] = field(default_factory=dict)
    targets: Array | None = None
    weight: float = 0.0  # of one target in the loss
    seed: int = 0
    needs_pairs: bool = False  # as `micro_batches_in` takes it


class Walk:
    def __init__(self, stage: Stage, links: Links, samples: int, feed: Feed, mode: Mode) -> None:
        self._stage, self._links, self._samples, self._feed = stage, links, samples, feed
        self._mode = mode
        self._runs = micro_batches_in(feed.total, samples, feed.needs_pairs)
        self._splits = self._recomputes = False
        self._messages: dict[Kind, Tensors] = {}  # that have come for a pass, or that it has made
        self._kept: dict[int, Tensors] = {}  # inputs, for a recomputation
        self._tapes: dict[int, Tape] = {}
        self.results: list[Tensor] = []  # at the model's end: each summed loss, or prediction
        self.taints = [taint([], stage.device)]

    def run(
        self, actions: Sequence[Action], module: nn.Module, noting: Callable[[Action], None]
    ) -> None:
        """`module` is the stage, or DDP around it. `noting` is called as each action ends."""
        kinds, last = {action.kind for action in actions}, micro_batches_of(actions)[-1:]
        self._splits, self._recomputes = Kind.WEIGHTS in kinds, Kind.RECOMPUTE in kinds
        for action, posts in calls_of(actions):
            kind, micro_batch = action.kind, action.micro_batch
            if posts:
                self._links.post(kind, self._contents(kind), self._count(micro_batch))
                continue
            waits = isinstance(module, DistributedDataParallel) and [micro_batch] != last
            with module.no_sync() if waits else nullcontext():  # type: ignore[operator]
                self._act(kind, micro_batch, module)
            noting(action)
        self._links.flush()

    def _act(self, kind: Kind, micro_batch: int, module: nn.Module) -> None:
        if kind in RECEIVES:
            received = self._links.receive(kind, self._contents(kind), self._count(micro_batch))
            self._messages[PASS_OF[kind]] = received
        elif kind in SENDS:
            if not self._mode.training:  # nothing comes back to hold a fast stage up
                self._links.flush()
            self._links.send(kind, self._contents(kind), self._messages.pop(PASS_OF[kind]))
        elif kind is Kind.FORWARD:
            self._forward(micro_batch, module)
        elif kind is Kind.RECOMPUTE:
            mode = replace(self._mode, tracks=False, faults=[])
            self._taped(micro_batch, module, self._kept.pop(micro_batch), mode)
        elif kind is Kind.BACKWARD:
            self._backward(micro_batch)
        elif kind is Kind.WEIGHTS:
            list(self._tapes.pop(micro_batch).weight_gradients())

    def _contents(self, kind: Kind) -> list[Crossing]:
        is_entering = kind in (Kind.RECEIVE_ACTIVATION, Kind.SEND_GRADIENT)
        crossings = self._stage.entering if is_entering else self._stage.leaving
        return [x for x in crossings if x.has_gradient or PASS_OF[kind] is Kind.FORWARD]

    def _count(self, micro_batch: int) -> int:
        run = self._runs[micro_batch]
        return int(run.stop - run.start)

    def _fed(self, array: Array, micro_batch: int) -> Tensor:
        at, device = self._runs[micro_batch].start - self._feed.first, self._stage.device
        rows = array[at : at + self._count(micro_batch)]
        own = torch.from_numpy(np.require(rows, np.float32, ["C", "W"]))
        return (own.pin_memory() if device.type == "cuda" else own).to(device, non_blocking=True)

    def _forward(self, micro_batch: int, module: nn.Module) -> None:
        stage = self._stage
        inputs = self._messages.pop(Kind.FORWARD, None) or {
            x.name: self._fed(self._feed.inputs[x.name], micro_batch).view(-1, *x.sample_shape)
            for x in stage.entering
        }
        with torch.set_grad_enabled(self._mode.training and not self._recomputes):
            outputs = self._taped(micro_batch, module, inputs, self._mode)
        if self._recomputes:
            self._kept[micro_batch] = inputs
        self.taints.append(taint(outputs.values(), stage.device))
        if stage.layers.stop < len(stage.net.layers):
            self._messages[Kind.FORWARD] = outputs
        else:
            self.results += outputs.values()

    def _taped(self, micro_batch: int, module: nn.Module, inputs: Tensors, mode: Mode) -> Tensors:
        tape, targets = Tape(self._stage, inputs, self._splits), self._feed.targets
        if torch.is_grad_enabled():
            self._tapes[micro_batch] = tape
        mode = replace(mode, first_sample=micro_batch * self._samples)
        return tape.forward(
            module, mode, None if targets is None else self._fed(targets, micro_batch)
        )

    def _backward(self, micro_batch: int) -> None:
        upstream = self._messages.pop(Kind.BACKWARD, {})
        if self._feed.targets is not None:
            upstream = {LOSS: torch.full((), self._feed.weight, device=self._stage.device)}
        tape = self._tapes[micro_batch] if self._splits else self._tapes.pop(micro_batch)
        gradients = tape.backward(upstream)
        if self._stage.layers.start:
            self._messages[Kind.BACKWARD] = gradients
