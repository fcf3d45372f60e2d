"""A build's findings, beside the estimates."""

from dataclasses import asdict

from bapipe_hls._cli.terminal import say, say_json, say_table, tell
from bapipe_hls._resources import Resources
from bapipe_hls._vitis.build import Outcome
from bapipe_hls._vitis.reports import StageFindings


def show_outcome(target: str, outcome: Outcome, as_json: bool) -> None:
    if as_json:
        say_json(
            {
                "ok": not outcome.faults,
                "target": target,
                "stages": [_as_json(stage) for stage in outcome.stages],
                "products": [str(path) for path in outcome.products],
                "faults": outcome.faults,
                "notes": outcome.notes,
            }
        )
    else:
        _show_tables(outcome.stages)
        for note in outcome.notes:
            say(f"Note: {note}")
        for path in outcome.products:
            say(f"Made {path}")
        say(f"The {target} build " + ("FAILED." if outcome.faults else "succeeded."))
    for fault in outcome.faults:
        tell(f"Error: {fault}")


def _as_json(stage: StageFindings) -> dict[str, object]:
    return {k: x._asdict() if isinstance(x, Resources) else x for k, x in asdict(stage).items()}


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,}"


def _show_tables(stages: list[StageFindings]) -> None:
    synthesised = [stage for stage in stages if stage.synthesised]
    loops = [
        [x.kernel, loop.name, loop.target_ii]
        + [_figure(n) for n in (loop.achieved_ii, loop.depth, loop.modelled_depth)]
        for x in synthesised
        for loop in x.loops
    ]
    timing = [[x.kernel, x.clock_ns, x.period_ns, _figure(x.latency_cycles)] for x in synthesised]
    resources = [
        [x.kernel, name, *map(_figure, figures)]
        for x in synthesised
        for name, figures in (
            ("estimated", x.estimate),
            ("synthesised", x.synthesised),
            ("routed", x.routed),
            ("budget", x.budget),
        )
        if figures
    ]
    testbenches = [
        [x.kernel, "passed" if x.testbench_passed else "FAILED"]
        + [_figure(n) for n in (x.cosim_cycles, x.modelled_cycles)]
        for x in stages
        if x.testbench_passed is not None
    ]
    for headings, rows in (
        (["Stage", "Loop", "Target II", "II", "Latency", "Modelled latency"], loops),
        (["Stage", "Clock, ns", "Slowest path, ns", "Cycles a call, if bounded"], timing),
        (["Stage", "Resources", *map(str.upper, Resources._fields)], resources),
        (["Stage", "Testbench", "Cycles in co-simulation", "Modelled cycles"], testbenches),
    ):
        if rows:
            say_table(headings, rows)
            say("")
