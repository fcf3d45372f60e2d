"""Where a design's DSP time goes, and so how far it is from useful work on every DSP."""

import math

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.stage import EACH_MICRO_BATCH, EACH_STEP
from bapipe_hls._fpga.units.engine import breakdown
from bapipe_hls._ir.primitive import Op
from bapipe_hls._planner.fpga_model.design import FpgaDesign, task_cycles

PARTS = {
    "useful": "multiply-adds that the model needs",
    "unused DSPs": "DSPs that do not do an array's multiply-adds",
    "padding": "an array's empty lanes and rows, and loading its tiles",
    "vector work": "normalisation, activations, the loss, the update and copies",
    "recomputation": "forward passes that run a second time",
    "stalls": "waiting for DRAM, for the stage's ports, and for the host to start each call",
    "imbalance": "a stage has less to do than the busiest",
    "shared waits": "time for which even the busiest stage waits, for another or for an all-reduce",
}


def dsp_shares(design: FpgaDesign) -> dict[str, float]:
    """The share of the cluster's DSP-seconds in a step that each of `PARTS` takes."""
    busiest = max(map(design.busy_seconds, range(len(design.stages))))
    limit = design.step_seconds * sum(worker.budget.dsp for worker in design.cluster.workers)
    found = dict.fromkeys(PARTS, 0.0)
    for index, (stage, program) in enumerate(zip(design.stages, design.programs, strict=True)):
        cycles = _engine_cycles(program, design.share_of(index))
        seconds = {name: count / stage.worker.hertz for name, count in cycles.items()}
        seconds["stalls"] = design.busy_seconds(index) - sum(seconds.values())
        seconds["imbalance"] = busiest - design.busy_seconds(index)
        seconds["shared waits"] = design.step_seconds - busiest
        dsps = stage.shape.rows * stage.shape.columns
        if macs_per_dsp := stage.shape.number_format.macs_per_dsp:
            dsps //= macs_per_dsp
        else:  # a float multiply-add takes several
            dsps = breakdown(stage.shape, program.features)["multipliers"].dsp
        for name, own in seconds.items():
            found[name] += own * dsps / limit
    if not found["recomputation"]:
        del found["recomputation"]
    return found | {"unused DSPs": 1 - sum(found.values())}


def _engine_cycles(program: Program, micro_batches: int) -> dict[str, float]:
    """The cycles for which the engine computes in one step, by what they are spent on."""
    cycles = dict.fromkeys(("useful", "padding", "vector work"), 0.0)
    runs = dict.fromkeys(EACH_MICRO_BATCH, micro_batches) | dict.fromkeys(EACH_STEP, 1)
    again = program.layout.routines_of(["recompute"])
    cycles["recomputation"] = runs.pop("recompute") * sum(program.cycles[name] for name in again)
    filled = _filled_lanes(program.layout.network)
    for task, turns, own in task_cycles(program, runs):
        macs: float = math.prod(task.primitive.inner_extents) * (task.primitive.op is Op.PRODUCT)
        macs *= filled.get(task.owner, 1)
        useful = turns * macs / (program.shape.rows * program.shape.columns)
        cycles["useful"] += useful
        cycles["padding" if macs else "vector work"] += own - useful
    return cycles


def _filled_lanes(network: Network) -> dict[str, float]:
    """For each layer whose input is lined up, the share of its words that is not padding."""
    found = {}
    for name, view in network.training.inputs.items():
        if view.buffer in network.training.lined_up:
            (reader,) = (x for x in network.graph.layers if name in x.inputs)
            (_, _, channels, _, _, taps), pitch = view.shape, view.strides[3]
            found[reader.name] = channels * taps / pitch
    return found
