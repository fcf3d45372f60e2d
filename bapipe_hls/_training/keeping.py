"""The old form of two of `FitOptions`, until the boards' tests have moved to the new one."""

from pathlib import Path
from typing import NamedTuple


class Saving(NamedTuple):
    folder: Path
    every: int
