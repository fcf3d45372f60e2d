"""The commands that build a target. Paths are relative to the project's folder."""

import shlex
import shutil
from dataclasses import dataclass, field

from bapipe_hls._codegen.build_file import BoardBuild, StageBuild, hls_project
from bapipe_hls._codegen.stamps import BITSTREAMS, DIGESTS, xclbin_suffix
from bapipe_hls._vitis.aurora import AuroraBuild

TARGETS = ("csim", "csynth", "cosim", "hw_emu", "hw")


@dataclass(frozen=True)
class Step:
    name: str  # of its log
    folder: str  # where it runs
    command: list[str]
    makes: list[str] = field(default_factory=list)  # files, from its folder
    work: str | None = None  # the folder, from its folder, in which it leaves reports
    environment: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        return f"(cd {self.folder} && {shlex.join([*settings, *self.command])})"


def links(target: str) -> bool:
    return target in ("hw_emu", "hw")


def kernel_steps(board: BoardBuild, stage: StageBuild, target: str) -> dict[str, Step]:
    """By top function."""
    if stage.why_not(target):
        return {}
    tops = [stage.kernel] if target == "csim" else stage.tops
    step = _compile if links(target) and board.product == "xclbin" else _run_hls
    return {top: step(board, stage.kernel, top, target) for top in tops}


def _run_hls(board: BoardBuild, stage: str, top: str, target: str) -> Step:
    # vitis_hls is gone from 2025.1, and vitis-run is not there before 2023.1.
    tool = (
        ["vitis_hls", "-f"]
        if shutil.which("vitis_hls")
        else ["vitis-run", "--mode", "hls", "--tcl"]
    )
    project, makes = hls_project(stage, top), []
    if target == "hw":
        target, makes = "export", [f"{top}.{'xo' if board.flow == 'vitis' else 'zip'}"]
    elif top != stage:
        target = "csynth"
    elif target == "cosim":
        makes = [f"{project}/solution/sim/report/{top}_cosim.rpt"]
    return Step(top, stage, [*tool, f"run_{project}.tcl"], makes, project, {"BAPIPE_STEPS": target})


def _vpp(mode: str, board: BoardBuild, target: str, work: str, output: str) -> list[str]:
    return [
        *("v++", mode, "--target", target, "--platform", str(board.platform)),
        *("--save-temps", "--temp_dir", work, "--output", output),
    ]


def _compile(board: BoardBuild, stage: str, top: str, target: str) -> Step:
    work, output = f"{target}/{top}", f"{target}/{top}.xo"
    command = [
        *_vpp("--compile", board, target, work, output),
        *("--kernel", top, "--hls.clock", f"{board.clock_mhz * 10**6}:{top}", f"{top}.cpp"),
    ]
    return Step(top, stage, command, [output], work)


def board_steps(board: BoardBuild, target: str, aurora: AuroraBuild) -> list[Step]:
    """What the last one makes goes into `BITSTREAMS`."""
    if not links(target) or board.product == "ip":
        return []
    name = board.name
    if board.product == "overlay":
        command = ["vivado", "-mode", "batch", "-source", "block_design.tcl"]
        return [Step(name, name, command, [f"{name}.bit", f"{name}.hwh"])]
    work, linked = f"{target}/link", f"{target}/linked.xclbin"
    link = [*_vpp("--link", board, target, work, linked), "--config", "link.cfg"]
    if board.aurora_ports:
        link += ["--config", "qsfp.cfg"] if target == "hw" else aurora.emulation_options()
    link += [f"../{x.kernel}/{target}/{top}.xo" for x in board.stages for top in x.tops]
    link += [str(aurora.kernel(port, target)) for port in board.aurora_ports]
    labelled = f"{target}/{name}{xclbin_suffix(target)}"
    label = [
        *("xclbinutil", "--force", "--input", linked, "--output", labelled),
        *("--add-section", f"USER_METADATA:RAW:{DIGESTS}"),
    ]
    return [
        Step(name, name, link, [linked], work),
        Step(f"{name}_digests", name, label, [labelled]),
    ]


def emulator_step(platform: str, cards: int) -> Step:
    """XRT learns from this file what cards it is to emulate."""
    command = ["emconfigutil", "--platform", platform, "--nd", str(cards), "--od", BITSTREAMS]
    return Step("emconfig", ".", command, [f"{BITSTREAMS}/emconfig.json"])
