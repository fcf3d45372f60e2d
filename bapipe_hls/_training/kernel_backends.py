"""Opens the backends that run a plan's generated kernels."""

import hashlib
from contextlib import ExitStack

from bapipe_hls._backends.boards.agents import open_agents
from bapipe_hls._backends.boards.cards import open_cards, process_names
from bapipe_hls._backends.boards.opening import START_SECONDS, check_backend, time_limit
from bapipe_hls._backends.emulator.compiler import build_all
from bapipe_hls._backends.emulator.devices import EmulatedDevice, connected
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._codegen.sources import kernel_sources
from bapipe_hls._errors import InputError
from bapipe_hls._executor.backend import Backend, Options
from bapipe_hls._executor.peers import Peers, own_rank
from bapipe_hls._executor.pipeline import Pipeline
from bapipe_hls._planner.plan import Plan
from bapipe_host.manifest import Manifest


def _check_alone(name: str) -> None:
    if own_rank().total > 1:
        raise InputError(f"The {name} backend runs in one process. Start it without torchrun.")


def _open_emulation(plan: Plan, _: Options) -> Backend:
    _check_alone("emu")
    kernels = kernel_sources(plan._design)
    manifest, libraries = manifest_of(plan._design, kernels), build_all(kernels, checked=False)
    return Pipeline(manifest, connected(EmulatedDevice, manifest, libraries))


def _manifest_and_limit(plan: Plan, options: Options, name: str) -> tuple[Manifest, float]:
    manifest = manifest_of(plan._design, kernel_sources(plan._design))
    check_backend(plan._design, manifest, name)
    return manifest, options.timeout or time_limit(plan._design, manifest)


def _open_pynq(plan: Plan, options: Options) -> Backend:
    _check_alone("pynq")
    manifest, seconds = _manifest_and_limit(plan, options, "pynq")
    with ExitStack() as held:
        devices = open_agents(manifest, plan._design.cluster, options.build, seconds, held)
        return Pipeline(manifest, devices, held=held.pop_all())


def _join(seconds: float, names: list[str]) -> Peers:
    try:
        from bapipe_hls._backends.torch.ranks.host_links import TorchrunPeers
    except ImportError as error:
        raise InputError(
            f"Several processes talk through torch ({error}). Install bapipe-hls[torch]."
        ) from None
    # A stuck kernel's own process can say more, so the others wait longer than it does.
    return TorchrunPeers(START_SECONDS + seconds, 2 * seconds, names)


def _open_xrt(plan: Plan, options: Options) -> Backend:
    (manifest, seconds), rank = _manifest_and_limit(plan, options, "xrt"), own_rank()
    with ExitStack() as held:
        if peers := _join(seconds, process_names(manifest, rank)) if rank.total > 1 else None:
            held.callback(peers.close)
        places = open_cards(manifest, plan._design.cluster, options.build, seconds, rank, held)
        digest = hashlib.sha256(manifest.to_json().encode()).digest()
        if peers and set(peers.exchange(digest)) != {digest}:
            raise InputError(
                "The processes have different plans. Give every host the same plan, and the same "
                "version of bapipe-hls."
            )
        return Pipeline(manifest, places, peers, held.pop_all())


KERNEL_BACKENDS = {"emu": _open_emulation, "xrt": _open_xrt, "pynq": _open_pynq}
