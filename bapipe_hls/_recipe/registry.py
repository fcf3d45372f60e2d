"""The losses and optimizers by name. Each is a file, and `cross_entropy.py` is `cross-entropy`.

A file is imported only when it is used, so that `--help` can list the names and still start
quickly.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from bapipe_hls._recipe.losses import Loss
    from bapipe_hls._recipe.optimizers import Optimizer

T = TypeVar("T")


class _Folder(Mapping[str, T]):
    """For each module in the folder, what it defines under the name `attribute`."""

    def __init__(self, folder: str, attribute: str) -> None:
        modules = pkgutil.iter_modules([str(Path(__file__).with_name(folder))])
        self._paths = {x.name.replace("_", "-"): f".{folder}.{x.name}" for x in modules}
        self._attribute = attribute
        self._loaded: dict[str, T] = {}

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            module = import_module(self._paths[name], __package__)
            self._loaded[name] = getattr(module, self._attribute)
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


LOSSES: Mapping[str, type["Loss"]] = _Folder("losses", "LOSS")
OPTIMIZERS: Mapping[str, "Optimizer"] = _Folder("optimizers", "OPTIMIZER")
