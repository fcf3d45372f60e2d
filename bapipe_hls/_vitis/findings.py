"""What the tools found for a stage, beside what the model expected."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bapipe_hls._codegen.build_file import StageBuild
from bapipe_hls._errors import RunError
from bapipe_hls._resources import Resources
from bapipe_hls._vitis.reports import Loop, Module, read_module


@dataclass(frozen=True)
class LoopFinding:
    module: str
    name: str
    target_ii: int
    achieved_ii: int | None  # None if it was not pipelined
    depth: int | None
    modelled_depth: int | None

    @property
    def missed(self) -> bool:
        return self.achieved_ii is None or self.achieved_ii > self.target_ii


@dataclass
class StageFindings:
    """Resources include the receivers in its region. What the target does not give is None."""

    kernel: str
    board: int
    clock_ns: float
    estimate: Resources
    budget: Resources
    modelled_cycles: int | None  # of the testbench's calls
    synthesised: Resources | None = None
    routed: Resources | None = None
    period_ns: float | None = None
    latency_cycles: int | None = None
    loops: list[LoopFinding] = field(default_factory=list)
    testbench_passed: bool | None = None
    cosim_cycles: int | None = None

    @property
    def faults(self) -> list[str]:
        return [
            f"{self.kernel}: loop {loop.name} in {loop.module} asks for II={loop.target_ii} and "
            + (f"has II={loop.achieved_ii}." if loop.achieved_ii else "is not pipelined.")
            for loop in self.loops
            if loop.missed
        ]

    @property
    def notes(self) -> list[str]:
        """Synthesis only estimates these, so they fail nothing."""
        used = self.routed or self.synthesised
        notes = [f"{self.kernel} has {x}." for x in (used.excesses(self.budget) if used else ())]
        if self.period_ns and self.period_ns > self.clock_ns:
            notes.append(
                f"{self.kernel} has a path of {self.period_ns:g} ns, and its clock's period is "
                f"{self.clock_ns:g} ns."
            )
        return notes

    def add_synthesis(self, stage: StageBuild, folders: Mapping[str, Path]) -> dict[str, Module]:
        """`folders` has the tool's working folder for each top function. Returns their reports."""
        tops = {}
        for top in stage.tops:
            modules = _modules(folders[top], top)
            loops = [
                finding
                for name, module in modules.items()
                for loop in module.loops
                if (finding := _finding(name, loop, stage.loop_depths))
            ]
            if not loops:
                raise RunError(f"The reports in {folders[top]} show no pipelined loop in {top}.")
            self.loops += loops
            tops[top] = modules[top]
        self.period_ns = max(module.period_ns for module in tops.values())
        self.latency_cycles = tops[stage.kernel].latency
        return tops


def total(parts: Iterable[Resources]) -> Resources:
    return Resources(*map(sum, zip(*parts, strict=True)))


def _modules(folder: Path, top: str) -> dict[str, Module]:
    """A function's text report is preferred, as only that gives the II that was asked for."""
    paths = {
        path.stem.removesuffix("_csynth"): path
        for suffix in ("xml", "rpt")
        for path in sorted(folder.glob(f"**/syn/report/*_csynth.{suffix}"))
    }
    if top not in paths:
        raise RunError(f"Synthesis left no {top}_csynth.rpt in {folder}.")
    return {name: read_module(path) for name, path in sorted(paths.items())}


def _finding(module: str, loop: Loop, asking: Mapping[str, int | None]) -> LoopFinding | None:
    """None for a loop that nothing asked to be pipelined."""
    # A flattened nest joins its labels, outermost first.
    labels = [x for x in asking if loop.name == x or loop.name.endswith(f"_{x}")]
    if not labels and loop.achieved_ii is None:
        return None
    modelled = asking[max(labels, key=len)] if labels else None
    target = 1 if labels else loop.target_ii or 1
    return LoopFinding(module, loop.name, target, loop.achieved_ii, loop.depth, modelled)
