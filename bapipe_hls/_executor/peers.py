"""The processes of a run under torchrun: which one this is, and how it reaches the others."""

import os
from typing import NamedTuple, Protocol

from bapipe_hls._errors import InputError
from bapipe_hls._executor.links import Link


class Rank(NamedTuple):
    """Which process of a run this is: torchrun's RANK, WORLD_SIZE and LOCAL_RANK."""

    number: int = 0
    world_size: int = 1
    local_number: int = 0  # among the processes of this machine


def own_rank() -> Rank:
    """Reads the variables that torchrun sets. Without them, this is the only process."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return Rank()
    texts = [os.environ.get(name, "0") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if not all(map(str.isdecimal, texts)) or not int(texts[2]) <= int(texts[0]) < int(texts[1]):
        raise InputError(
            f"RANK, WORLD_SIZE and LOCAL_RANK are {', '.join(map(repr, texts))}, which is not as "
            "torchrun sets them. Unset them, or start the run with torchrun."
        )
    return Rank(*map(int, texts))


class Peers(Protocol):
    """The other processes of a run on boards in several hosts."""

    @property
    def rank(self) -> Rank: ...

    def link(self, rank: int, tag: int) -> Link:
        """A link to or from that process. Both ends give the same tag, which no other link has."""

    def exchange(self, content: bytes) -> list[bytes]:
        """Sends `content` to every process, and returns what each one sent, in order of rank."""

    def close(self) -> None: ...
