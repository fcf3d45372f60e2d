"""A stage's gradients, optimizer moments and statistics, from the start of a step to its update."""

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import GradBucket  # as `distributed` has it, but typed

from bapipe_hls._backends.torch.copies import Ties
from bapipe_hls._backends.torch.ranks.context import RankContext
from bapipe_hls._backends.torch.stage import Stage, fill
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_host.packing import Array


def taint(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """NaN if any value is infinite or NaN, and else zero. The host does not wait for it."""
    ends = [end for x in tensors for end in torch.aminmax(x.detach())]
    return (torch.stack(ends) * 0).sum() if ends else torch.zeros((), device=device)


def suspicion(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """As `taint`, in half the time, but also NaN if a sum of finite values overflows."""
    return taint((x.detach().sum() for x in tensors), device)


def any_non_finite(tensors: Sequence[Tensor], device: torch.device) -> bool:
    return suspicion(tensors, device).item() != 0 and taint(tensors, device).item() != 0


class State:
    """Gradients keep their memory from step to step, so that a stage's peak is what was planned."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._optimizer = stage, OPTIMIZERS[stage.net.optimizer]
        name = self._optimizer.torch_name
        self._function = getattr(import_module(f"torch.optim.{name}"), name)
        self._weights: list[Tensor] = list(stage.trained.values())
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        self.moments = [list(map(torch.zeros_like, self._weights)) for _ in self._optimizer.moments]

    @property
    def gradients(self) -> list[Tensor]:
        """DDP puts views of its buckets in their place."""
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def load(self, values: Mapping[str, Array], moments: Sequence[Mapping[str, Array]]) -> None:
        self._stage.load(values)
        for number, own in enumerate(self.moments):
            if moments:
                fill(zip(self._stage.trained, own, strict=True), moments[number])
            elif own:
                torch._foreach_zero_(own)

    def clear(self) -> None:
        if self._weights:
            torch._foreach_zero_(self.gradients)
        for copy, pending in self._stage.pending.items():
            if copy in self._stage.continued:
                pending.zero_()
            else:
                pending.copy_(self._stage.fixed[copy])

    @torch.no_grad()
    def update(self, lr: float, weight_decay: float, step: int) -> list[Tensor]:
        """With torch.optim's fused kernels. Returns the tensors in which an overflow would show."""
        for copy, pending in self._stage.pending.items():
            self._stage.fixed[copy].copy_(pending)
        if not self._weights:
            return []
        tensors = self._weights, self.gradients, self.moments
        moments = self._optimizer.on_torch(self._function, *tensors, lr, weight_decay, step)
        return [*self._weights, *moments]


class Tie:
    """This stage's copies of one parameter."""

    def __init__(self, stage: Stage, name: str, group: distributed.ProcessGroup | None) -> None:
        parts = [(x, held) for c, held in stage.trained.items() for x in c.parts if x.name == name]
        self._group, self._size, self._device = group, math.prod(parts[0][0].shape), stage.device
        self._copies = [
            (held, *(torch.from_numpy(x).to(stage.device) for x in part.origins()))
            for part, held in parts
        ]

    def share(self) -> None:
        total = torch.zeros(self._size, device=self._device)
        flat = [(x.grad.view(-1), *maps) for x, *maps in self._copies if x.grad is not None]
        for gradient, places, origins in flat:
            total.index_add_(0, origins, gradient[places])
        if self._group:
            distributed.all_reduce(total, group=self._group)
        for gradient, places, origins in flat:
            gradient[places] = total[origins]


def own_ties(
    context: RankContext, stage: Stage, ties: Ties, replicates: bool, nccl: bool
) -> list[Tie]:
    """In one order on every rank. Replicas each have all of a parameter's copies."""
    found = []
    for name, holders in ties.items():
        group = context.process_group("tie", holders, nccl) if len(holders) > 1 else None
        if replicates or context.rank.number in holders:
            found.append(Tie(stage, name, group))
    return found


def spread_statistics(
    context: RankContext, stage: Stage, stages: Sequence[range], nccl: bool
) -> list[tuple[torch.Tensor, distributed.ProcessGroup]]:
    """This stage's terms of the running statistics whose BatchNorm is called in several stages,
    each with the group that must sum it. They are in one order on every rank."""
    found = []
    for copy, positions in stage.net.shared_statistics.items():
        holders = [i for i, layers in enumerate(stages) if any(x in layers for x in positions)]
        if len(holders) > 1:
            group = context.process_group("tie", holders, nccl)
            found += [(stage.pending[copy], group)] if copy in stage.pending else []
    return found


def merge_statistics(stage: Stage, group: distributed.ProcessGroup, later: int) -> None:
    """Each replica has tracked its own run of micro-batches from the same start. The result is what
    one device would have had after them all. `later` counts those that follow this replica's."""
    moved = [
        (pending - stage.fixed[copy]).view(-1) * stage.net.momenta[copy.names[0]] ** later
        for copy, pending in stage.pending.items()
    ]
    if moved:
        distributed.all_reduce(total := torch.cat(moved), group=group)
        changes = total.split_with_sizes(list(map(len, moved)))
        for (copy, pending), change in zip(stage.pending.items(), changes, strict=True):
            torch.add(stage.fixed[copy], change.view_as(pending), out=pending)


def summed(
    group: distributed.ProcessGroup, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """For DDP, which would take the mean over replicas, in one more pass over the gradients."""
    work = distributed.all_reduce(bucket.buffer(), group=group, async_op=True)
    total: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda x: x.value()[0])
    return total
