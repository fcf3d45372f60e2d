"""For each ONNX operator, a function from a node to a layer's operation, operands and shapes."""

import importlib
import pkgutil


def discover() -> None:
    """Imports every module here, so a new one only has to mark its reader with `reads`."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


discover()
