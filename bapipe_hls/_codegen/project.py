"""`generate`: puts together every file of a plan's project."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bapipe_hls._codegen import golden
from bapipe_hls._codegen.agent import agent_archive
from bapipe_hls._codegen.build_file import BUILD_FILE, BoardBuild, BuildFile, StageBuild
from bapipe_hls._codegen.folder import MANIFEST, write_project
from bapipe_hls._codegen.golden import Call
from bapipe_hls._codegen.listing import LISTING, listing
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._codegen.sources import Files, KernelSources, kernel_sources, render
from bapipe_hls._codegen.tables import encode_tables
from bapipe_hls._codegen.wiring import Wiring, board_scripts, stage_scripts, wire
from bapipe_hls._files import PathLike
from bapipe_hls._fpga import shape as depths
from bapipe_hls._fpga.isa import Place
from bapipe_hls._planner.fpga_model.design import FpgaDesign
from bapipe_hls._planner.plan import Plan, design_of
from bapipe_hls._planner.simulation import simulate
from bapipe_host.manifest import StageManifest


def generate(plan: Plan, directory: PathLike) -> Path:
    """Writes the HLS project, with one kernel for each stage, and returns its folder.

    It replaces an earlier project there, but never a file that was edited or that is not its own.
    """
    write_project(Path(directory), project_files(plan))
    return Path(directory)


def project_files(plan: Plan) -> Files:
    design = design_of(plan)
    design.check_allocatable()
    kernels = kernel_sources(design)
    manifest = manifest_of(design, kernels)
    boards = [stage.worker.board for stage in design.stages]
    files: Files = {}
    builds = []
    for index, calls in enumerate(golden.golden_calls(design, manifest)):
        kernel, name = kernels[index], kernels[index].name
        builds.append(stage_estimates(design, index, kernel, manifest.stages[index], calls))
        files |= kernel.files | stage_scripts(builds[-1], boards[index])
        files[f"{name}/{LISTING}"] = listing(design.kernels[index], manifest.stages[index])
        files[f"{name}/testbench.cpp"] = render(
            "testbench.cpp", name=name, calls=calls, seed=golden.SEED
        )
        if calls:
            files[f"{name}/vectors.bin"] = golden.vector_file(calls)
    wirings = wire(manifest, boards)
    for wiring in wirings:
        files |= board_scripts(wiring, builds, manifest)
    if any(wiring.processor for wiring in wirings):
        files["agent.py"] = agent_archive()
    files[BUILD_FILE] = build_file(wirings, builds)
    files["CMakeLists.txt"] = render("CMakeLists.txt", stages=builds)
    files["README.md"] = render(
        "README.md",
        manifest=manifest,
        stages=list(zip(kernels, design.stages, simulate(plan).stages, strict=True)),
        wirings=wirings,
        untested=[build.kernel for build in builds if build.testbench_cycles is None],
        spilling=[build.kernel for build in builds if build.spills],
    )
    digests = {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
    return files | {MANIFEST: replace(manifest, files=digests).to_json().encode()}


_OWN_DRAM = (Place.DRAM, Place.DRAM_STASH, Place.INBOX)
# A labelled loop whose body starts with the pragma.
_PIPELINED = re.compile(
    r"^\s*(\w+):\s*(?:for|while|do)\b[^{}]*\{\s*#pragma HLS pipeline II=1\b", re.M
)


def stage_estimates(
    design: FpgaDesign,
    index: int,
    sources: KernelSources,
    stage: StageManifest,
    calls: Sequence[Call],
) -> StageBuild:
    """What `bapipe build` sets beside the reports of AMD's tools."""
    rows = [call.first_action + i for call in calls for i in range(len(call.names))]
    modelled = _modelled_depths(design, index)
    labels = (x for text in sources.files.values() for x in _PIPELINED.findall(text.decode()))
    return StageBuild(
        kernel=stage.kernel,
        receivers=len(stage.receivers),
        receivers_beside=len(design.receivers_at(design.stages[index].worker)),
        estimate=design.kernels[index].resources,
        budget=design.stages[index].worker.budget,
        loop_depths={label: modelled.get(label) for label in sorted(labels)},
        testbench_cycles=sum(stage.actions[row].modelled_cycles for row in rows) if rows else None,
        spills=any(x.place in _OWN_DRAM for x in encode_tables(design.programs[index]).spills),
    )


def _modelled_depths(design: FpgaDesign, index: int) -> dict[str, int]:
    """By the label of the engine's loop."""
    return {
        "array_cycles": design.stages[index].shape.array_depth,
        "vector_cycles": design.kernels[index].program.features.vector_depth,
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
