"""A plan, for people to read."""

from dataclasses import asdict

from bapipe_hls._cli.terminal import say, say_json, say_table, tell
from bapipe_hls._cluster.units import format_size
from bapipe_hls._planner.arrangement import Arrangement
from bapipe_hls._planner.design import Design
from bapipe_hls._planner.plan import Plan
from bapipe_hls._planner.runners_up import ONE_STAGE
from bapipe_hls._planner.simulation import Simulation, simulate
from bapipe_hls._text import milliseconds, rate


def show_warnings(plan: Plan) -> None:
    for warning in plan.warnings:
        tell(f"Warning: {warning}")


def show_plan(plan: Plan, as_json: bool = False) -> None:
    show_warnings(plan)
    result, chosen = simulate(plan), plan._arrangement
    if as_json:
        stages = [{k: v for k, v in asdict(x).items() if v is not None} for x in result.stages]
        more = {"stages": stages, "source": "modelled", "warnings": plan.warnings}
        say_json(asdict(result) | more | {"runners_up": [x._asdict() for x in plan._runners_up]})
        return
    say(
        f"{plan._model._name} on {chosen.cluster}: {chosen.recipe.precision}, "
        f"{chosen.recipe.optimizer}, {plan.schedule}, batch {plan.batch} as {plan.micro_batches} x "
        f"{chosen.samples}\n"
    )
    _show_stages(chosen, result)
    say(
        f"\nModelled, not measured: the table, {milliseconds(result.step_seconds)} a step, "
        f"{rate(result.samples_per_second)} samples/s. The times rest on {result.basis}.\n"
        f"The bottleneck is {result.bottleneck}, at {milliseconds(result.bottleneck_seconds)} a "
        f"micro-batch. The bubble is {result.bubble:.0%} of the step."
    )
    if plan._runners_up:
        _show_runners_up(plan)


def _show_stages(chosen: Arrangement, result: Simulation) -> None:
    rows = []
    for index, (stage, figures) in enumerate(zip(chosen.stages, result.stages, strict=True)):
        seconds = (f"{1e3 * x:,.3f}" for x in (figures.forward_seconds, figures.backward_seconds))
        if isinstance(chosen, Design):
            used = zip(chosen.kernels[index].resources, stage.site.budget, strict=True)
            resources = [
                f"{stage.shape.rows}x{stage.shape.columns}",
                *(f"{a}/{b}" for a, b in used),
            ]
        else:
            sizes = figures.peak_memory_bytes, stage.site.device.memory.bytes
            resources = [" of ".join(map(format_size, sizes))]
        rows.append([index, stage.site, *seconds, figures.in_flight, *resources])
    headings = (
        ["Array", "DSP", "LUT", "BRAM18", "URAM"] if isinstance(chosen, Design) else ["Memory"]
    )
    say_table(["Stage", "Device", "Fwd ms", "Bwd ms", "Held", *headings], rows)
    say("")
    for index, figures in enumerate(result.stages):
        names = figures.layers
        shown = names if len(names) <= 8 else (*names[:3], f"({len(names) - 6} more)", *names[-3:])
        if chosen.stages[index].share:
            shown = (f"the whole model, for {figures.micro_batches} micro-batch(es)",)
        say(f"Stage {index}: {', '.join(shown)}")
        if figures.recomputes:
            say("  It keeps only its inputs, and recomputes the rest.")
        if figures.dram_bytes:
            paged = 1 - (figures.weights_on_chip or 0)
            weights = f", and pages {paged:.0%} of its weights in from there" * (paged > 0)
            say(f"  It uses {format_size(figures.dram_bytes)} of DRAM{weights}.")


def _show_runners_up(plan: Plan) -> None:
    chosen = plan._arrangement
    had_pipelines = any(x.name not in ("dp", ONE_STAGE) for x in plan._runners_up)
    if had_pipelines and len(chosen.stages) == 1:
        say("One stage is faster than any pipeline that was found.")
    elif had_pipelines and chosen.stages[0].share:
        say("Data parallelism is faster than any pipeline that was found.")
    say("")
    say_table(
        ["Runner-up", "Stages", "Micro-batches", "Step", "Why it lost"],
        (
            [
                x.name,
                x.stages or "",
                x.micro_batches or "",
                milliseconds(x.step_seconds) if x.step_seconds else "",
                x.reason,
            ]
            for x in plan._runners_up
        ),
    )
