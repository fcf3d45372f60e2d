"""Opens a plan's backend, by its name. Torch is imported only by those that need it."""

import hashlib
import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from bapipe_hls._backends.boards.agents import open_agents
from bapipe_hls._backends.boards.cards import open_cards, process_names
from bapipe_hls._backends.boards.opening import START_SECONDS, check_backend, time_limit
from bapipe_hls._backends.emulator.compiler import build_all
from bapipe_hls._backends.emulator.devices import EmulatedDevice, connected
from bapipe_hls._checks import check_choice
from bapipe_hls._codegen.folder import MANIFEST
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._codegen.sources import kernel_sources
from bapipe_hls._codegen.stamps import BITSTREAMS
from bapipe_hls._errors import InputError
from bapipe_hls._executor.backend import Backend, Options
from bapipe_hls._executor.kernel_backend import KernelBackend
from bapipe_hls._executor.peers import Peers, own_rank
from bapipe_hls._planner.plan import Plan, contents_of, design_of
from bapipe_host.manifest import Manifest

BOARD_BACKENDS = ("xrt", "pynq")  # They run the bitstreams of a built project.


def choose_backend(plan: Plan, given: str | None, bf16: bool = False) -> str:
    name = given or ("emu" if contents_of(plan).execution.cluster.has_fpgas else "torch")
    check_choice("backend", name, BACKENDS)
    if bf16 and name != "torch":
        raise InputError(f"bf16 autocast is for the torch backend, not for {name}.")
    return name


def files_of_build(build: Path | None) -> list[Path]:
    """The files that a run on boards reads from a built project."""
    return [build / MANIFEST, *build.glob(f"{BITSTREAMS}/*")] if build else []


def _check_one_process(name: str) -> None:
    if own_rank().world_size > 1:
        raise InputError(f"The {name} backend runs in one process. Start it without torchrun.")


def _open_emulation(plan: Plan, _: Options) -> Backend:
    _check_one_process("emu")
    design = design_of(plan)
    kernels = kernel_sources(design)
    manifest, libraries = manifest_of(design, kernels), build_all(kernels, checked=False)
    return KernelBackend(manifest, connected(EmulatedDevice, manifest, libraries))


def _manifest_and_timeout(plan: Plan, options: Options, name: str) -> tuple[Manifest, float]:
    design = design_of(plan)
    manifest = manifest_of(design, kernel_sources(design))
    check_backend(design, manifest, name)
    return manifest, options.timeout or time_limit(design, manifest)


def _open_pynq(plan: Plan, options: Options) -> Backend:
    _check_one_process("pynq")
    manifest, seconds = _manifest_and_timeout(plan, options, "pynq")
    with ExitStack() as held:
        devices = open_agents(manifest, design_of(plan).cluster, options.build, seconds, held)
        return KernelBackend(manifest, devices, held=held.pop_all())


def _join_peers(seconds: float, names: list[str]) -> Peers:
    try:
        from bapipe_hls._backends.torch.ranks.host_links import TorchrunPeers
    except ImportError as error:
        raise InputError(
            f"Several processes talk through torch ({error}). Install bapipe-hls[torch]."
        ) from None
    # A stuck kernel's own process can say more, so the others wait longer than it does.
    return TorchrunPeers(START_SECONDS + seconds, 2 * seconds, names)


def _open_xrt(plan: Plan, options: Options) -> Backend:
    (manifest, seconds), rank = _manifest_and_timeout(plan, options, "xrt"), own_rank()
    with ExitStack() as held:
        peers = None
        if rank.world_size > 1:
            peers = _join_peers(seconds, process_names(manifest, rank))
            held.callback(peers.close)
        places = open_cards(manifest, design_of(plan).cluster, options.build, seconds, rank, held)
        digest = hashlib.sha256(manifest.to_json().encode()).digest()
        if peers and set(peers.exchange(digest)) != {digest}:
            raise InputError(
                "The processes have different plans. Give every host the same plan, and the same "
                "version of bapipe-hls."
            )
        return KernelBackend(manifest, places, peers, held.pop_all())


def require_torch(who: str) -> None:
    if not importlib.util.find_spec("torch"):
        raise InputError(f"{who} needs torch. Install it with: pip install 'bapipe-hls[torch]'")


def _open_torch(plan: Plan, options: Options) -> Backend:
    require_torch("The torch backend")
    from bapipe_hls._backends.torch.backend import TorchBackend

    return TorchBackend(plan, options)


BACKENDS: dict[str, Callable[[Plan, Options], Backend]] = {
    "emu": _open_emulation,
    "xrt": _open_xrt,
    "pynq": _open_pynq,
    "torch": _open_torch,
}
