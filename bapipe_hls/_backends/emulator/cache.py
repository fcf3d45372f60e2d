"""Compiled libraries, kept on disk under the digest of all that they were made from.

Each ends in a seal, the digest of its name and content, which a loader ignores. Loading a damaged
library can kill the process, so one whose seal is wrong is built again.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bapipe_hls._codegen.sources import Files, digest_of
from bapipe_hls._errors import InputError

_SEAL_BYTES = hashlib.sha256().digest_size


def _seal(library: Path, content: bytes) -> bytes:
    return hashlib.sha256(library.name.encode() + content).digest()


def cached_library(sources: Files, recipe: Files, build: Callable[[Path], Path]) -> Path:
    """`build` makes it in a folder that has the sources. Any number of processes may do so at once:
    each has a folder of its own, and puts a whole file in place."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("BAPIPE_CACHE") or Path(base, "bapipe-hls")).absolute()
    library = folder / f"{digest_of(sources | recipe)}.so"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not _is_whole(library):
                for name, content in sources.items():
                    Path(scratch, name).parent.mkdir(exist_ok=True)
                    Path(scratch, name).write_bytes(content)
                built = build(Path(scratch))
                content = built.read_bytes()
                built.write_bytes(content + _seal(library, content))
                built.replace(library)
    except OSError as error:
        raise InputError(
            f"Cannot keep compiled kernels in {folder}: {error.strerror}. "
            "Set BAPIPE_CACHE to a folder that you can write to."
        ) from None
    return library


def _is_whole(library: Path) -> bool:
    with suppress(OSError):
        kept = library.read_bytes()
        return kept[-_SEAL_BYTES:] == _seal(library, kept[:-_SEAL_BYTES])
    return False
