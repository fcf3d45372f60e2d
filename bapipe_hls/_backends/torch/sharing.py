"""What stages have in common: tied weights and statistics, and what replicas have found."""

import math
from collections.abc import Sequence

import torch
from torch import distributed
from torch._C._distributed_c10d import GradBucket  # as `distributed` has it, but typed

from bapipe_hls._backends.torch.copies import Ties
from bapipe_hls._backends.torch.stage import Stage
from bapipe_hls._backends.torch.world import World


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


def own_ties(world: World, stage: Stage, ties: Ties, replicates: bool, nccl: bool) -> list[Tie]:
    """In one order on every rank. Replicas each have all of a parameter's copies."""
    found = []
    for name, holders in ties.items():
        group = world.group("tie", holders, nccl) if len(holders) > 1 else None
        if replicates or world.rank.number in holders:
            found.append(Tie(stage, name, group))
    return found


def spread_statistics(
    world: World, stage: Stage, stages: Sequence[range], nccl: bool
) -> list[tuple[torch.Tensor, distributed.ProcessGroup]]:
    """This stage's terms of the running statistics whose BatchNorm is called in several stages,
    each with the group that must sum it. They are in one order on every rank."""
    found = []
    for copy, positions in stage.net.shared_statistics.items():
        holders = [i for i, layers in enumerate(stages) if any(x in layers for x in positions)]
        if len(holders) > 1:
            group = world.group("tie", holders, nccl)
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
