"""A stage's messages to and from its neighbours. Each is one flat float32 tensor."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, distributed

from bapipe_hls._backends.torch.ranks.context import RankContext
from bapipe_hls._backends.torch.spec import Crossing
from bapipe_hls._backends.torch.stage import Tensors
from bapipe_hls._executor.task_thread import TaskThread
from bapipe_hls._schedules.actions import Kind
from bapipe_hls._schedules.validator import Edge, edge_of, group_of

_IMAGE_AXES = 5  # samples, images, channels, rows and columns


def edge_groups(
    context: RankContext, stages: int, wire: torch.device
) -> dict[Edge, distributed.ProcessGroup]:
    """NCCL connects at a group's first transfer and blocks until the other end does, so all ranks
    make those here, in one order."""
    groups, own, probe = {}, context.rank.number, torch.zeros(1, device=wire)
    for edge in (ends for pair in pairwise(range(stages)) for ends in (pair, pair[::-1])):
        groups[edge] = context.process_group(group_of(edge), edge, nccl=wire.type == "cuda")
        if own == edge[0]:
            distributed.send(probe, edge[1], groups[edge])
        elif own == edge[1]:
            distributed.recv(probe, edge[0], groups[edge])
        probe.item()
    return groups


def _finish(works: list[distributed.Work]) -> None:
    works.pop().wait()


class Links:
    """On NCCL no call here makes the host wait: a wait only orders the GPU's streams."""

    def __init__(self, context: RankContext, stages: int, device: torch.device, nccl: bool) -> None:
        self._stage, self._device = context.rank.number, device
        self._wire = device if nccl else torch.device("cpu")
        self._groups = edge_groups(context, stages, self._wire)
        self._posted: dict[Kind, tuple[distributed.Work | None, Tensor]] = {}
        self._last_sent: dict[Kind, distributed.Work] = {}
        # Gloo says that a send has ended only to a thread that waits for it.
        self._lanes: dict[Kind, TaskThread] = defaultdict(partial(TaskThread, "sending"))
        # The stage's own thread lets go of each message, as torch's profiler sees no other.
        self._leaving: list[tuple[Future[None], distributed.Work, Tensor]] = []

    def send(self, kind: Kind, contents: Sequence[Crossing], tensors: Tensors) -> None:
        if not contents:
            return
        flat, edge = [self._flat(tensors[x.name]) for x in contents], edge_of(self._stage, kind)
        message = (torch.cat(flat) if len(flat) > 1 else flat[0].contiguous()).to(self._wire)
        work = distributed.isend(message, edge[1], self._groups[edge])
        assert work
        if self._wire.type == "cuda":  # the allocator keeps the message until its stream is done
            self._last_sent[kind] = work
        else:
            sent = self._lanes[kind].submit(partial(_finish, [work]))
            self._leaving.append((sent, work, message))
        self._drop_sent()

    def _drop_sent(self) -> None:
        self._leaving = [x for x in self._leaving if not x[0].done() or x[0].exception()]

    def post(self, kind: Kind, contents: Sequence[Crossing], samples: int) -> None:
        size, edge = sum(math.prod(x.shape(samples)) for x in contents), edge_of(self._stage, kind)
        message = torch.empty(size, device=self._wire)
        work = distributed.irecv(message, edge[0], self._groups[edge]) if size else None
        self._posted[kind] = work, message

    def receive(self, kind: Kind, contents: Sequence[Crossing], samples: int) -> Tensors:
        work, message = self._posted.pop(kind)
        if work is None:
            return {}
        work.wait()
        self._drop_sent()
        pieces = message.to(self._device).split_with_sizes(
            [math.prod(x.shape(samples)) for x in contents]
        )
        pairs = zip(contents, pieces, strict=True)
        return {x.name: self._shaped(piece, x.shape(samples)) for x, piece in pairs}

    def _channels_last(self, axes: int) -> bool:
        """Images travel in the order that a CPU's convolutions leave them in."""
        return axes == _IMAGE_AXES and self._wire.type == "cpu"

    def _flat(self, x: Tensor) -> Tensor:
        return (x.movedim(2, -1) if self._channels_last(x.ndim) else x).reshape(-1)

    def _shaped(self, flat: Tensor, shape: Sequence[int]) -> Tensor:
        if self._channels_last(len(shape)):
            return flat.view(*shape[:2], *shape[3:], shape[2]).movedim(-1, 2)
        return flat.view(*shape)

    def flush(self) -> None:
        while self._last_sent:
            self._last_sent.popitem()[1].wait()
        while self._leaving:
            self._leaving.pop(0)[0].result()

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
