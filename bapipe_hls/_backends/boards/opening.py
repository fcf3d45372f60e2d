"""What opening any kind of board involves: its checks, its time-out and the wording of errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bapipe_hls._errors import InputError
from bapipe_hls._executor.stage_threads import stage_name
from bapipe_hls._planner.fpga_model.design import FpgaDesign
from bapipe_host.manifest import Manifest, StageManifest
from bapipe_host.stage import DeviceError
from bapipe_host.xrt_api import emulation_mode

START_SECONDS = 120.0  # on top of the time-out, for programming boards
_LEAST_SECONDS, _MARGIN = 10.0, 20.0
_SLOWEST_LINK_BYTES_PER_SECOND = 1e6
_SIMULATOR_SLOWDOWN = 1e6  # Vitis's hw_emu runs some hundreds of cycles in a second
_BACKENDS = {"vitis": "xrt", "vivado": "pynq"}


def time_limit(design: FpgaDesign, manifest: Manifest) -> float:
    """The seconds that one action may take. Over stream links it may wait for most of a step."""
    actions = [
        (action, stage.worker.hertz)
        for stage, own in zip(design.stages, manifest.stages, strict=True)
        for action in own.actions
    ]
    modelled = design.step_seconds + max(x.modelled_cycles / hertz for x, hertz in actions)
    largest = 4 * max(x.values_in + x.values_out for x, _ in actions)
    margin = _MARGIN * (_SIMULATOR_SLOWDOWN if emulation_mode() == "hw_emu" else 1)
    return _LEAST_SECONDS + margin * modelled + largest / _SLOWEST_LINK_BYTES_PER_SECOND


def hardware_backend(design: FpgaDesign, manifest: Manifest) -> str:
    """The name of the backend that can drive the plan's boards."""
    design.check_allocatable()
    names = {_BACKENDS[stage.worker.board.flow] for stage in design.stages}
    shares = len({stage.board for stage in manifest.stages}) < len(manifest.stages)
    streams = any(stage.receivers for stage in manifest.stages)
    if len(names) > 1 or (names == {"pynq"} and (shares or streams)):
        raise InputError(
            f"No backend drives this plan for {design.cluster}. xrt runs Alveo cards; pynq runs "
            "Zynq and Kria boards, with one stage on each. Use --backend emu, or plan again."
        )
    return names.pop()


def check_backend(design: FpgaDesign, manifest: Manifest, name: str) -> None:
    if (needed := hardware_backend(design, manifest)) != name:
        raise InputError(f"This plan is for {design.cluster}, which needs --backend {needed}.")


@contextmanager
def opening(stages: Sequence[StageManifest]) -> Iterator[None]:
    """Turns a device's error into an InputError that names the stages, since what goes wrong
    before a run has started is for the user to mend."""
    try:
        yield
    except DeviceError as error:
        raise InputError(f"{', '.join(map(stage_name, stages))}: {error}") from None
