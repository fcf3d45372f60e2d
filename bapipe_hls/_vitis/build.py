"""Builds a target: first every kernel, and then every board, unless a loop has missed its II."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from bapipe_hls._codegen.build_file import BoardBuild, StageBuild
from bapipe_hls._codegen.stamps import BITSTREAMS, DIGESTS, VERSION, Stamp, beside, stamp_file
from bapipe_hls._errors import RunError
from bapipe_hls._files import (
    BINARY_LIMIT,
    check_output,
    read_bytes,
    read_versioned_json,
    write_atomically,
)
from bapipe_hls._resources import Resources
from bapipe_hls._vitis.reports import Module, StageFindings, read_cosim, read_routed, total
from bapipe_hls._vitis.request import Request
from bapipe_hls._vitis.steps import (
    Step,
    board_steps,
    check_tools,
    failure,
    kernel_steps,
    lines_of,
    links,
    run_step,
)

_CSIM_PASSED = "CSim done with 0 errors"
_CLOCK_LOWERED = "automatically changed to"  # v++ has two wordings, which share this


@dataclass
class Outcome:
    stages: list[StageFindings] = field(default_factory=list)
    products: list[Path] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def build(request: Request, keep_going: bool, tell: Callable[[str], None]) -> Outcome:
    """If a tool fails, the build ends, and the outcome has that fault and all found before it."""
    check_tools(request.folder, request.steps)
    builder = _Builder(request, tell)
    check_output(builder.log(request.steps[0]))
    if links(request.target):
        for board in request.boards:
            builder.check_link(board)
    outcome = builder.outcome
    try:
        for board in request.boards:
            for stage in board.stages:
                builder.kernels(board, stage)
        if keep_going or not outcome.faults:
            for board in request.boards:
                builder.link(board)
            for step in request.last_steps:
                outcome.products += builder.run(step)
        elif links(request.target):
            outcome.notes.append("Nothing was linked. To link despite a missed II: --keep-going.")
    except RunError as error:
        outcome.faults.append(str(error))
    outcome.notes += [note for stage in outcome.stages for note in stage.notes]
    return outcome


class _Builder:
    def __init__(self, request: Request, tell: Callable[[str], None]) -> None:
        self.outcome = Outcome()
        self._request, self._tell = request, tell
        self._folder, self._target = request.folder, request.target
        self._synthesised: dict[str, Module] = {}  # by top function
        self._stamps: dict[str, Stamp] = {}  # each board's, as the build began

    def log(self, step: Step) -> Path:
        return self._folder / "logs" / self._target / f"{step.name}.log"

    def run(self, step: Step) -> list[Path]:
        self._tell(f"Running {step.command[0]} for {step.name}; its log is {self.log(step)}")
        run_step(self._folder, step, self.log(step))
        return [self._folder / step.folder / name for name in step.makes]

    def check_link(self, board: BoardBuild) -> None:
        """Checks what linking will need, so that the build fails now and not after hours."""
        if board.product == "ip":
            return
        if board.aurora_ports:
            self._request.aurora.check(board.aurora_ports, self._target, board.platform)
        self._stamps[board.name] = self._stamp(board)
        check_output(self._folder / BITSTREAMS / board.name)

    def kernels(self, board: BoardBuild, stage: StageBuild) -> None:
        if reason := stage.why_not(self._target):
            self.outcome.notes.append(f"Skipped: {reason}")
            return
        steps = kernel_steps(board, stage, self._target)
        found = StageFindings(
            stage.kernel,
            board.board,
            round(1000 / board.clock_mhz, 3),
            stage.estimate,
            stage.budget,
            stage.testbench_cycles,
        )
        made = [path for step in steps.values() for path in self.run(step)]
        self.outcome.stages.append(found)
        if self._target != "csim":
            folders = {top: self._work(step) for top, step in steps.items()}
            self._synthesised |= found.add_synthesis(stage, folders)
            # Another stage's receiver in this region has no report if that stage was skipped.
            units = filter(None, map(self._synthesised.get, board.regions[stage.kernel]))
            found.synthesised = total(unit.resources for unit in units)
            self.outcome.faults += found.faults
        own = steps[stage.kernel]
        if self._target == "csim":
            found.testbench_passed = any(_CSIM_PASSED in x for x in lines_of(self.log(own)))
        elif self._target == "cosim":
            found.testbench_passed, found.cosim_cycles = read_cosim(made[0])
        elif board.product == "ip":
            self.outcome.products += made
        if found.testbench_passed is False:
            raise failure(own, "did not report that the testbench passed", self.log(own))

    def link(self, board: BoardBuild) -> None:
        """An earlier bitstream stays until this one is whole."""
        steps = board_steps(board, self._target, self._request.aurora)
        if not steps:
            return
        made = [self.run(step) for step in steps][-1]
        if (stamp := self._stamp(board)) != self._stamps[board.name]:
            raise RunError(
                f"{board.name}: {self._folder} was generated from another plan during the build, "
                f"so {made[0]} may hold the kernels of either. Build again."
            )
        files = {path.name: read_bytes(path, "bitstream", BINARY_LIMIT) for path in made}
        if board.product == "overlay":
            files[f"{board.name}.json"] = stamp_file(beside(files[f"{board.name}.bit"], stamp))
        else:
            self._read_link(board, steps[0])
        for name, content in files.items():
            write_atomically(self._folder / BITSTREAMS / name, content)
            self.outcome.products.append(self._folder / BITSTREAMS / name)

    def _read_link(self, board: BoardBuild, step: Step) -> None:
        work = self._work(step)
        logs = (self.log(step), *sorted(work.rglob("vivado.log")))
        lowered = dict.fromkeys(x for log in logs for x in lines_of(log) if _CLOCK_LOWERED in x)
        self.outcome.notes += [f"{board.name}: {line}" for line in lowered]
        report = min(work.rglob("*kernel_util_routed.rpt"), default=None)
        try:
            routed = read_routed(report) if report else {}
        except RunError as error:  # the bitstream is good all the same
            self.outcome.notes.append(str(error))
            return
        one_unit = {
            top: Resources(*(used // count for used in routed[top]))
            for stage in board.stages
            for top, count in stage.tops.items()
            if top in routed
        }
        for found in self.outcome.stages:
            tops = board.regions.get(found.kernel)
            if tops and one_unit.keys() >= set(tops):
                found.routed = total(one_unit[top] for top in tops)

    def _work(self, step: Step) -> Path:
        assert step.work
        return self._folder / step.folder / step.work

    def _stamp(self, board: BoardBuild) -> Stamp:
        return read_versioned_json(self._folder / board.name / DIGESTS, "bitstream", VERSION)
