"""One rank's share of a plan."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from bapipe_hls._backends.torch.copies import Ties
from bapipe_hls._backends.torch.layers.call import Mode
from bapipe_hls._backends.torch.links import Links
from bapipe_hls._backends.torch.passes import Feed, Tape, Walk
from bapipe_hls._backends.torch.profiling.gauges import Clock
from bapipe_hls._backends.torch.ranks.context import RankContext
from bapipe_hls._backends.torch.spec import PlanSpec
from bapipe_hls._backends.torch.stage import Stage
from bapipe_hls._backends.torch.state import (
    State,
    any_non_finite,
    merge_statistics,
    own_ties,
    spread_statistics,
    summed,
    suspicion,
    taint,
)
from bapipe_hls._graph.weights import Weight
from bapipe_hls._ir.views import ceil_div
from bapipe_hls._schedules.actions import Action, Kind, micro_batches_of, with_transfers
from bapipe_host.packing import Array

Copies = list[tuple[Weight, Array]]
Span = tuple[str, int | None, float, float]  # its name and micro-batch, its start and its end


class Outcome(NamedTuple):
    loss: float
    forward_fault: bool
    backward_fault: bool


def _on_host(copies: Iterable[Weight], tensors: Iterable[Tensor]) -> Copies:
    return [(copy, x.detach().cpu().numpy()) for copy, x in zip(copies, tensors, strict=True)]


class Runner:
    def __init__(
        self,
        context: RankContext,
        spec: PlanSpec,
        ties: Ties,
        on_gpus: Sequence[bool],
        traces: bool,
    ) -> None:
        self._spec, self._number, self._traces = spec, context.rank.number, traces
        device, nccl, total = (
            context.device(on_gpus[self._number]),
            all(on_gpus),
            context.rank.world_size,
        )
        self._stage = Stage(spec.net, spec.stages[self._number], device)
        self._module: nn.Module = self._stage
        self._rehearse()
        self._state = State(self._stage)
        self._links = Links(context, 1 if spec.replicates else total, device, nccl)
        self._ties = own_ties(context, self._stage, ties, spec.replicates, nccl)
        cut = [] if spec.replicates else spec.stages
        self._spread = spread_statistics(context, self._stage, cut, nccl)
        self._replicas = (
            context.process_group("all", range(total), nccl) if spec.replicates else None
        )
        if self._replicas and any(x.requires_grad for x in self._stage.parameters()):
            self._module = DistributedDataParallel(
                self._stage,
                process_group=self._replicas,
                gradient_as_bucket_view=True,
                init_sync=False,  # every replica loads the same values
            )
            self._module.register_comm_hook(self._replicas, summed)
        self._clock, self._noted = Clock(device), list[tuple[str, int | None]]()

    def _rehearse(self) -> None:
        """Before any transfer can be waiting: it loads the GPU's kernels, checks the shapes that
        this stage will send, and finds the weights that get no gradient, as DDP must know."""
        stage, samples = self._stage, self._spec.samples
        inputs = {
            x.name: torch.zeros(x.shape(samples), device=stage.device) for x in stage.entering
        }
        tape = Tape(stage, inputs, splits_backward=False)
        outputs = tape.forward(stage, Mode(True, stage.net.batch_statistics), None)
        for crossing in stage.leaving:
            assert outputs[crossing.name].shape == crossing.shape(samples), crossing
        tape.backward(outputs)
        for weight in stage.parameters() if self._spec.replicates else ():
            weight.requires_grad_(weight.grad is not None)

    def close(self) -> None:
        self._links.close()

    def load(self, values: Mapping[str, Array], moments: Sequence[Mapping[str, Array]]) -> None:
        self._state.load(values, moments)

    def values(self) -> Copies:
        held = self._stage.trained | {x: self._stage.fixed[x] for x in self._stage.pending}
        return _on_host(held, held.values())

    def moments(self) -> list[Copies]:
        return [_on_host(self._stage.trained, own) for own in self._state.moments]

    def gradients(self) -> Copies:
        return _on_host(self._stage.trained, self._state.gradients)

    def accumulate(self, feed: Feed) -> Outcome:
        """LayerMeasurements its results is the only time at which the host waits for a GPU."""
        loss, forward, suspect = self.start_step(feed).tolist()
        backward = suspect != 0 and any_non_finite(self._state.gradients, self._stage.device)
        return Outcome(loss, forward != 0, backward)

    def start_step(self, feed: Feed) -> Tensor:
        stage, count = self._stage, ceil_div(feed.total, self._spec.samples)
        actions = [x for x in self._spec.actions[self._number] if x.micro_batch < count]
        own, mode = (
            micro_batches_of(actions),
            Mode(True, stage.net.batch_statistics, True, feed.seed),
        )
        if not own:  # a short batch ends before this replica, and DDP still needs it to take part
            actions = [Action(Kind.FORWARD), Action(Kind.BACKWARD), *actions]
            feed, mode = replace(feed, weight=0.0), replace(mode, tracks=False)
        self._clock, self._noted = Clock(stage.device), []
        self._note("start")
        self._state.clear()
        self._note("clear")
        walk = Walk(stage, self._links, self._spec.samples, feed, mode)
        walk.run(actions[:-1], self._module, lambda x: self._note(x.kind.value, x.micro_batch))
        forward = self._forward_taint(walk, mode) + taint(stage.pending.values(), stage.device)
        if self._replicas:
            merge_statistics(stage, self._replicas, count - 1 - own[-1] if own else 0)
        loss = torch.stack([torch.zeros_like(forward), *walk.results]).sum() * feed.weight
        results = torch.stack([loss, forward, suspicion(self._state.gradients, stage.device)])
        self._note("report")
        return results

    def _forward_taint(self, walk: Walk, mode: Mode) -> Tensor:
        return torch.stack([*walk.taints, *(fault.float() for fault in mode.faults)]).sum()

    def share_tied_gradients(self) -> None:
        for tie in self._ties:
            tie.share()

    def update(self, lr: float, weight_decay: float, step: int) -> bool:
        """Whether it overflowed."""
        for term, group in self._spread:
            distributed.all_reduce(term, group=group)
        self._note("wait")
        overflowed = any_non_finite(self._state.update(lr, weight_decay, step), self._stage.device)
        self._note("update")
        return overflowed

    def infer(self, feed: Feed) -> tuple[Array | None, bool]:
        """The outputs at the model's end, and whether anything was not finite."""
        stages = 1 if self._spec.replicates else len(self._spec.stages)
        passes = [Action(Kind.FORWARD, m) for m in range(ceil_div(feed.total, self._spec.samples))]
        walk = Walk(self._stage, self._links, self._spec.samples, feed, mode := Mode())
        if self._number < stages:
            walk.run(
                list(with_transfers(passes, self._number, stages)), self._stage, lambda _: None
            )
        outputs = torch.cat(walk.results).cpu().numpy() if walk.results else None
        return outputs, self._forward_taint(walk, mode).item() != 0

    def _note(self, name: str, micro_batch: int | None = None) -> None:
        if self._traces:
            self._clock.mark()
            self._noted.append((name, micro_batch))

    def spans(self) -> list[Span]:
        """Of the latest step."""
        seconds = self._clock.seconds()
        return [(*x, a, b) for x, (a, b) in zip(self._noted[1:], pairwise(seconds), strict=True)]
