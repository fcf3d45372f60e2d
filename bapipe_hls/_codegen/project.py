"""The whole project of a plan."""

import hashlib
from dataclasses import replace
from pathlib import Path

from bapipe_hls._codegen import golden
from bapipe_hls._codegen.agent import agent_source
from bapipe_hls._codegen.build_file import BUILD_FILE
from bapipe_hls._codegen.estimates import build_file, stage_estimates
from bapipe_hls._codegen.folder import MANIFEST, write_project
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._codegen.rendering import Files, render
from bapipe_hls._codegen.scripts import board_scripts, stage_scripts
from bapipe_hls._codegen.sources import kernel_sources
from bapipe_hls._codegen.wiring import wire
from bapipe_hls._files import PathLike
from bapipe_hls._planner.plan import Plan, checked_plan
from bapipe_hls._planner.simulation import simulate


def generate(plan: Plan, directory: PathLike) -> Path:
    """Writes the HLS project, with one kernel for each stage, and returns its folder.

    It replaces an earlier project there, but never a file that was edited or that is not its own.
    """
    write_project(Path(directory), project_files(plan))
    return Path(directory)


def project_files(plan: Plan) -> Files:
    design = checked_plan(plan)._design
    design.check_allocatable()
    kernels = kernel_sources(design)
    manifest = manifest_of(design, kernels)
    boards = [stage.site.board for stage in design.stages]
    files: Files = {}
    builds = []
    for index, calls in enumerate(golden.golden_calls(design, manifest)):
        kernel, name = kernels[index], kernels[index].name
        builds.append(stage_estimates(design, index, kernel, manifest.stages[index], calls))
        files |= kernel.files | stage_scripts(builds[-1], boards[index])
        files[f"{name}/testbench.cpp"] = render(
            "testbench.cpp", name=name, calls=calls, seed=golden.SEED
        )
        if calls:
            files[f"{name}/vectors.bin"] = golden.vector_file(calls)
    wirings = wire(manifest, boards)
    for wiring in wirings:
        files |= board_scripts(wiring, builds, manifest)
    if any(wiring.processor for wiring in wirings):
        files["agent.py"] = agent_source()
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
