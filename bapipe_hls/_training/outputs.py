"""Checks all that a run will write, before its first step."""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

from bapipe_hls._codegen.folder import MANIFEST
from bapipe_hls._codegen.stamps import BITSTREAMS
from bapipe_hls._errors import InputError
from bapipe_hls._files import check_output, is_special
from bapipe_hls._training.checkpoint import checkpoint_file
from bapipe_hls._training.folder_lock import lock_file


def files_of_build(build: Path | None) -> list[Path]:
    """What a run on boards reads there."""
    return [build / MANIFEST, *build.glob(f"{BITSTREAMS}/*")] if build else []


def check_outputs(
    output: Path | None, trace: Path | None, folder: Path | None, inputs: Sequence[Path | None]
) -> None:
    named = [("-o", output), ("--trace", trace)]
    if folder:
        named += [("--checkpoint", x(folder)) for x in (checkpoint_file, lock_file)]
    for _, path in named:
        check_output(path, *inputs)
    files = [(option, x.resolve()) for option, x in named if x and not is_special(x)]
    for (option, path), (other_option, other) in permutations(files, 2):
        if other.is_relative_to(path):
            raise InputError(f"{option} and {other_option} both need {path}. Give each its own.")
