"""Where a project keeps its bitstreams, and the stamp of each.

A stamp holds the digests of the kernels that a bitstream was built from, so that a host can refuse
a bitstream that belongs to another plan.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from bapipe_host.manifest import StageManifest

BITSTREAMS = "bitstreams"
DIGESTS = "digests.json"  # in a board's folder: the stamp that its bitstream is to have
FORMAT, VERSION = "bapipe-bitstream", 1

Stamp = Mapping[str, Any]


def board_name(board: int) -> str:
    """Of its folder and its bitstream."""
    return f"board_{board}"


def xclbin_suffix(target: str) -> str:
    return ".hw_emu.xclbin" if target == "hw_emu" else ".xclbin"


def stamp_of(stages: Iterable[StageManifest]) -> Stamp:
    digests = {stage.kernel: stage.digest for stage in stages}
    return {"format": FORMAT, "version": VERSION, "digests": digests}


def beside(bitstream: bytes, stamp: Stamp) -> Stamp:
    """A `.bit` has no room for its stamp, so the stamp has to say which one it goes with."""
    return {**stamp, "sha256": hashlib.sha256(bitstream).hexdigest()}


def stamp_file(stamp: Stamp) -> bytes:
    return (json.dumps(stamp, indent=1) + "\n").encode()
