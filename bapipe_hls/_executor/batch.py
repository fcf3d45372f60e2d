"""A batch of samples, its micro-batches, and the seed of its dropout masks."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from bapipe_hls._errors import InputError
from bapipe_host.packing import Array


@dataclass(frozen=True)
class Batch:
    """Checked float32 arrays. Class labels are floats too, which is exact up to 2**24."""

    inputs: Mapping[str, Array]
    targets: Array

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, samples: slice | Array) -> "Batch":
        return Batch({name: x[samples] for name, x in self.inputs.items()}, self.targets[samples])


def micro_batches_in(total: int, samples: int, needs_pairs: bool = False) -> list[slice]:
    """Cuts `total` samples into micro-batches of `samples` each. The last may be short.

    If BatchNorm `needs_pairs`, a lone last sample is joined by the one before it: 17 samples go as
    15 and 2, not as 16 and 1.
    """
    starts = list(range(0, total, samples))
    if needs_pairs and total - starts[-1] == 1:
        if total == 1 or samples <= 2:
            raise InputError(
                f"A batch of {total} leaves one sample alone in a micro-batch of {samples}, where "
                "BatchNorm would see one value a channel. Add or leave out a sample, or plan with "
                "larger micro-batches or --batchnorm frozen."
            )
        starts[-1] -= 1
    return [slice(*ends) for ends in pairwise([*starts, total])]


def dropout_seed(seed: int, step: int) -> int:
    """The kernel's signed 32-bit `seed` argument for one step."""
    digest = hashlib.sha256(f"{seed} {step}".encode()).digest()
    return int.from_bytes(digest[:4], "little", signed=True)
