"""The other processes of a run under torchrun."""

import os
from typing import NamedTuple, Protocol

from bapipe_hls._errors import InputError
from bapipe_hls._executor.executor import Link


class Rank(NamedTuple):
    number: int = 0
    total: int = 1
    on_host: int = 0  # its number among the processes of this machine


def own_rank() -> Rank:
    """From the variables that torchrun sets."""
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
    @property
    def rank(self) -> Rank: ...

    def link(self, rank: int, tag: int) -> Link:
        """To or from that process. Both ends give the same tag, which no other link has."""

    def exchange(self, content: bytes) -> list[bytes]:
        """Every process's content, by rank."""

    def close(self) -> None: ...
