"""The backends by name. Each imports what it needs when it opens."""

import importlib.util
from collections.abc import Callable

from bapipe_hls._checks import check_choice
from bapipe_hls._errors import InputError
from bapipe_hls._executor.backend import Backend, Options
from bapipe_hls._planner.plan import Plan
from bapipe_hls._training.kernel_backends import KERNEL_BACKENDS


def require_torch(who: str) -> None:
    if not importlib.util.find_spec("torch"):
        raise InputError(f"{who} needs torch. Install it with: pip install 'bapipe-hls[torch]'")


def _open_torch(plan: Plan, options: Options) -> Backend:
    require_torch("The torch backend")
    from bapipe_hls._backends.torch.backend import TorchBackend

    return TorchBackend(plan, options)


BACKENDS: dict[str, Callable[[Plan, Options], Backend]] = {**KERNEL_BACKENDS, "torch": _open_torch}


def backend_name(plan: Plan, given: str | None, bf16: bool = False) -> str:
    name = given or ("emu" if plan._arrangement.cluster.has_fpgas else "torch")
    check_choice("backend", name, BACKENDS)
    if bf16 and name != "torch":
        raise InputError(f"bf16 autocast is for the torch backend, not for {name}.")
    return name
