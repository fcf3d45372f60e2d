"""Pipeline-parallel training of ONNX models on generated Vitis HLS kernels.

The names here are the whole public interface. They load on first use, so that the command line
starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bapipe_hls._codegen.project import generate
    from bapipe_hls._errors import BapipeError, InputError, PlanWarning, RunError
    from bapipe_hls._from_torch import from_torch
    from bapipe_hls._frontend.model import Model, load
    from bapipe_hls._planner.plan import Plan, load_plan
    from bapipe_hls._planner.planning import plan
    from bapipe_hls._planner.simulation import simulate
    from bapipe_hls._training.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "BapipeError",
    "InputError",
    "Model",
    "Plan",
    "PlanWarning",
    "RunError",
    "Trainer",
    "from_torch",
    "generate",
    "load",
    "load_plan",
    "plan",
    "simulate",
]

_MODULES = {
    "BapipeError": "_errors",
    "InputError": "_errors",
    "Model": "_frontend.model",
    "Plan": "_planner.plan",
    "PlanWarning": "_errors",
    "RunError": "_errors",
    "Trainer": "_training.trainer",
    "from_torch": "_from_torch",
    "generate": "_codegen.project",
    "load": "_frontend.model",
    "load_plan": "_planner.plan",
    "plan": "_planner.planning",
    "simulate": "_planner.simulation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
