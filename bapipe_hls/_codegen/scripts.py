"""The scripts and configurations that AMD's tools read."""

from bapipe_hls._cluster.board import Board
from bapipe_hls._codegen.build_file import StageBuild, aurora_kernel, hls_project
from bapipe_hls._codegen.rendering import Files, render
from bapipe_hls._codegen.stamps import DIGESTS, stamp_file, stamp_of
from bapipe_hls._codegen.wiring import Wiring
from bapipe_host.manifest import Manifest


def stage_scripts(stage: StageBuild, board: Board) -> Files:
    """One for each top function. The stage's own runs the testbench, which calls them all."""
    files = {}
    for top in stage.tops:
        project = hls_project(stage.kernel, top)
        files[f"{stage.kernel}/run_{project}.tcl"] = render(
            "run_hls.tcl",
            top=top,
            others=[other for other in stage.tops if other != top],
            project=project,
            board=board,
            simulations=[
                x for x in ("csim", "cosim") if top == stage.kernel and not stage.why_not(x)
            ],
            refusal=top == stage.kernel and stage.why_not("cosim"),
        )
    return files


def board_scripts(wiring: Wiring, stages: list[StageBuild], manifest: Manifest) -> Files:
    if wiring.product == "ip" or wiring.obstacle:
        return {}
    context = {
        "wiring": wiring,
        "board": wiring.board,
        "cores": {port: aurora_kernel(port) for port in wiring.ports},
        "projects": [
            f"{stage.kernel}/{hls_project(stage.kernel, top)}"
            for stage in stages
            for top in stage.tops
            if top in wiring.kernels
        ],
    }
    names = ["block_design.tcl"] if wiring.product == "overlay" else ["link.cfg"]
    names += ["qsfp.cfg"] * bool(wiring.cables)
    files = {name: render(name, **context) for name in names}
    files[DIGESTS] = stamp_file(stamp_of(x for x in manifest.stages if x.board == wiring.index))
    return {f"{wiring.name}/{name}": content for name, content in files.items()}
