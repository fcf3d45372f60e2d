"""Finds or starts the ranks of a run, and chooses their devices."""

import warnings
from collections.abc import Sequence
from functools import cache

from bapipe_hls._backends.torch.ranks.context import RankContext, Ranks
from bapipe_hls._backends.torch.ranks.local import LocalRanks
from bapipe_hls._backends.torch.ranks.torchrun import TorchrunRanks
from bapipe_hls._errors import InputError
from bapipe_hls._executor.peers import own_rank

_torchrun = cache(TorchrunRanks)


def ranks_for(total: int) -> Ranks:
    started = own_rank().total
    if started == 1:
        return LocalRanks(total)
    if started != total:
        raise InputError(
            f"This run needs {total} process(es), one for each stage, but torchrun started "
            f"{started}. Change --nproc-per-node or --nnodes, or plan with --stages {started}."
        )
    return _torchrun()


def gpu_choices(
    ranks: Ranks, names: Sequence[str], wishes: Sequence[bool | None], insists: bool = False
) -> list[bool]:
    """Whether each rank uses a GPU. One with no wish does if its machine has one for each rank."""
    counts, choices = ranks.run(lambda _: RankContext.gpus, names, "count its GPUs"), []
    for name, wish, (gpus, needed) in zip(names, wishes, counts, strict=True):
        if wish and 0 < gpus < needed:
            raise InputError(
                f"The machine of {name} has {gpus} GPU(s) for {needed} processes. Plan for fewer, "
                "or spread the run over more machines with torchrun."
            )
        choices.append(wish is not False and gpus >= needed)
    if lacking := [
        x for x, wish, has in zip(names, wishes, choices, strict=True) if wish and not has
    ]:
        if insists:
            raise InputError(
                f"Torch finds no GPU for {lacking[0]}. Run this where the GPUs are, or use a "
                "cluster of cpu devices."
            )
        warnings.warn(f"Torch finds no GPU for {lacking[0]}, so it runs on the CPU.", stacklevel=2)
    return choices
