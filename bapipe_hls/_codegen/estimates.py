"""What the model expects of synthesis, as `build.json` keeps it."""

import re
from collections.abc import Sequence

from bapipe_hls._codegen.build_file import BoardBuild, BuildFile, StageBuild
from bapipe_hls._codegen.golden import Call
from bapipe_hls._codegen.sources import KernelSources
from bapipe_hls._codegen.tables import Tables
from bapipe_hls._codegen.wiring import Wiring
from bapipe_hls._fpga import shape as depths
from bapipe_hls._planner.design import Design
from bapipe_host.manifest import StageManifest

_OWN_DRAM = ("kDram", "kDramStash", "kInbox")
# A labelled loop whose body starts with the pragma.
_PIPELINED = re.compile(
    r"^\s*(\w+):\s*(?:for|while|do)\b[^{}]*\{\s*#pragma HLS pipeline II=1\b", re.M
)


def stage_estimates(
    design: Design, index: int, sources: KernelSources, stage: StageManifest, calls: Sequence[Call]
) -> StageBuild:
    rows = [call.first_action + i for call in calls for i in range(len(call.names))]
    modelled = _modelled_depths(design, index)
    labels = (x for text in sources.files.values() for x in _PIPELINED.findall(text.decode()))
    return StageBuild(
        kernel=stage.kernel,
        receivers=len(stage.receivers),
        receivers_beside=len(design.receivers_at(design.stages[index].site)),
        estimate=design.kernels[index].resources,
        budget=design.stages[index].site.budget,
        loop_depths={label: modelled.get(label) for label in sorted(labels)},
        testbench_cycles=sum(stage.actions[row].modelled_cycles for row in rows) if rows else None,
        spills=any(x.place in _OWN_DRAM for x in Tables(design.programs[index]).spills),
    )


def _modelled_depths(design: Design, index: int) -> dict[str, int]:
    """By the label of the engine's loop."""
    return {
        "array_cycles": design.stages[index].shape.array_depth,
        "vector_cycles": design.kernels[index].program.extras.vector_depth,
        "lookup_cycles": depths.LOOKUP_DEPTH,
        "fetch_fields": depths.FETCH_DEPTH,
        "read_beats": depths.MOVER_DEPTH,
        "write_beats": depths.MOVER_DEPTH,
    }


def build_file(wirings: Sequence[Wiring], stages: Sequence[StageBuild]) -> bytes:
    boards = [
        BoardBuild(
            board=wiring.index,
            device=wiring.board.name,
            flow=wiring.board.flow,
            product=wiring.product,
            platform=wiring.board.platform,
            clock_mhz=wiring.board.clock.mhz,
            aurora_ports=wiring.ports,
            obstacle=wiring.obstacle,
            stages=[stage for stage in stages if stage.kernel in wiring.kernels],
        )
        for wiring in wirings
    ]
    return (BuildFile(boards=boards).model_dump_json(indent=1) + "\n").encode()
