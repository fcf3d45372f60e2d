"""Prints the result of any pass as text, for people to read.

`_ir/printer.py` explains how a primitive is shown.
"""

import math
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import chain
from textwrap import indent

from bapipe_hls._fpga.compile import PassResult
from bapipe_hls._fpga.isa import Place, Space, disassemble, encode, link
from bapipe_hls._fpga.layout import Layout
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.routines import LAYER_ROUTINES, StageCode
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.tasks import Burst, Phase, Task
from bapipe_hls._ir.primitive import buffers_of
from bapipe_hls._ir.printer import Names, format_layers, format_primitive, one_line
from bapipe_hls._ir.views import Buffer


def names_for(result: PassResult) -> Names:
    """Parameters, inputs and targets get their own names. Share it to keep the others' numbers."""
    stage = result.layout if isinstance(result, Program) else result
    network = stage if isinstance(stage, Network) else stage.network
    inputs = chain(network.training.inputs.items(), network.prediction.inputs.items())
    known = {view.buffer: name for name, view in inputs}
    known |= {network.targets.buffer: "targets", network.target_weights.buffer: "target_weights"}
    return Names(network.store, known)


def format_result(
    result: PassResult, routine: str | None = None, names: Names | None = None
) -> str:
    """All routines, or just the one named. A network has "forward", "backward" and "predict"."""
    names = names or names_for(result)
    if isinstance(result, Network):
        parts = _network(result, routine, names)
    elif isinstance(result, Program):
        parts = _stage(result.layout, routine, names, result)
    else:
        parts = _stage(result, routine, names, None)
    return "\n".join(f"{name}:\n{indent(text, '  ')}" for name, text in parts if text)


def _network(network: Network, only: str | None, names: Names) -> Iterator[tuple[str, str]]:
    layer_names, tier = [layer.name for layer in network.graph.layers], network.tier
    routines = {
        "forward": list(zip(layer_names, network.training.layers, strict=True)),
        "backward": list(zip(layer_names, network.backward, strict=True))[::-1],
        "predict": list(zip(layer_names, network.prediction.layers, strict=True)),
    }
    shown = {name: routines[name] for name in ([only] if only else routines)}
    for name, layers in shown.items():
        yield name, format_layers(layers, names)
    used = buffers_of(p for layers in shown.values() for _, layer in layers for p in layer)
    yield "in DRAM", ", ".join(_named(b, tier.bf16, names) for b in used if tier.holds(b))


def _named(buffer: Buffer, bf16: Container[Buffer], names: Names) -> str:
    return f"{names[buffer]} (bf16)" if buffer in bf16 else names[buffer]


def _stage(
    stage: StageCode, only: str | None, names: Names, program: Program | None
) -> Iterator[tuple[str, str]]:
    for name in [only] if only else stage.blocks:
        lines = []
        show = partial(_instruction, program, name) if program else partial(_task, names)
        for block in stage.blocks[name]:
            text = "\n".join(x for phase in block.phases for x in _phase(phase, names, show))
            lines.append(
                f"scan of {block.steps} steps:\n{indent(text, '  ')}" if block.steps > 1 else text
            )
        yield name, "\n".join(lines)
        if isinstance(stage, Layout) and not program:
            yield f"addresses in {name}", "\n".join(_addresses(stage, name, names))


def _phase(phase: Phase, names: Names, show: Callable[[Task], str]) -> Iterator[str]:
    bands = math.prod(phase.counts)
    yield f"phase of {bands} bands:" if bands > 1 else "phase:"
    for burst in phase.fetches:
        yield f"  fetch {_band(burst, names)} into {names[burst.on_chip]}"
    for task in phase.tasks:
        yield indent(show(task), "  ")
    for burst in phase.spills:
        yield f"  spill {names[burst.on_chip]} into {_band(burst, names)}"


def _band(burst: Burst, names: Names) -> str:
    band = burst.band
    steps = " and ".join(str(step) for step in band.advances if step)
    text = f"{names[band.buffer]}[{band.start}:{band.end}]"
    return f"{text} (moving by {steps})" if steps else text


def _instruction(program: Program, routine: str, task: Task) -> str:
    linked = link(program.instructions[task], partial(program.chip.locate, routine))
    return f"# {task.primitive.note} ({one_line(task.owner)})\n{disassemble(encode(linked))}"


def _task(names: Names, task: Task) -> str:
    loops, rest = format_primitive(task.primitive, names).split("\n", 1)
    effects = []
    if task.rectifies:
        effects.append("apply ReLU")
    if task.stores_bf16:
        effects.append("round to bf16")
    if task.echo:
        effects.append(f"store in {names[task.echo]} too")
    if task.sent_as:
        effects.append(f"send as {names[task.sent_as]}")
    text = f"{loops} ({one_line(task.owner)})\n{rest}"
    return f"{text}\n    then {', '.join(effects)}" if effects else text


def _addresses(layout: Layout, routine: str, names: Names) -> Iterator[str]:
    """Of each buffer that the routine uses, in order of first use."""
    used: dict[Buffer, None] = {}
    for phase in layout.phases(routine):
        on_chip = buffers_of(task.primitive for task in phase.tasks)
        bursts = ([x.band.buffer, x.on_chip] for x in (*phase.fetches, *phase.spills))
        used |= dict.fromkeys(chain(on_chip, *bursts))
    chip = layout.chip_map
    for buffer in used:
        place: Place | Space
        if layout.is_off_chip(buffer):
            place, address = layout.locate_far(routine, buffer)
        else:  # layers read a weight's packed copy, where it has one
            is_master = buffer in chip.state and routine not in LAYER_ROUTINES
            place, address = chip.locate(routine, buffer, buffer in chip.weights and not is_master)
        yield f"{_named(buffer, layout.bf16, names)}: {buffer.size} values at {place}[{address}]"
