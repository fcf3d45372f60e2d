"""Prints the result of any pass as text, for people to read.

`_ir/printer.py` explains how a primitive is shown.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import chain
from textwrap import indent

from bapipe_hls._fpga.compile import PassResult
from bapipe_hls._fpga.disassembler import disassemble
from bapipe_hls._fpga.encoding import encode
from bapipe_hls._fpga.isa import Place, Space, link
from bapipe_hls._fpga.layout import Layout
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.stage import StageCode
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
    result: PassResult,
    routine: str | None = None,
    layers: Container[str] | None = None,
    names: Names | None = None,
) -> str:
    """All routines, or just the one named. A network has "forward", "backward" and "predict".

    Given `layers`, it shows only their primitives, or the phases that have one of their tasks.
    """
    names = names or names_for(result)
    if isinstance(result, Network):
        parts = _network(result, routine, layers, names)
    else:
        parts = _stage(result, routine, layers, names)
    return "\n".join(f"{name}:\n{indent(text, '  ')}" for name, text in parts if text)


def _network(
    network: Network, only: str | None, wanted: Container[str] | None, names: Names
) -> Iterator[tuple[str, str]]:
    layer_names, tier = [layer.name for layer in network.graph.layers], network.tier
    routines = {
        "forward": list(zip(layer_names, network.training.layers, strict=True)),
        "backward": list(zip(layer_names, network.backward, strict=True))[::-1],
        "predict": list(zip(layer_names, network.prediction.layers, strict=True)),
    }
    shown = {
        name: [layer for layer in routines[name] if wanted is None or layer[0] in wanted]
        for name in ([only] if only else routines)
    }
    for name, layers in shown.items():
        yield name, format_layers(layers, names)
    used = buffers_of(p for layers in shown.values() for _, layer in layers for p in layer)
    yield "in DRAM", ", ".join(_named(b, tier.bf16, names) for b in used if tier.holds(b))


def _named(buffer: Buffer, bf16: Container[Buffer], names: Names) -> str:
    return f"{names[buffer]} (bf16)" if buffer in bf16 else names[buffer]


def _stage(
    result: StageCode | Program, only: str | None, wanted: Container[str] | None, names: Names
) -> Iterator[tuple[str, str]]:
    def is_wanted(phase: Phase) -> bool:
        return wanted is None or any(task.owner in wanted for task in phase.tasks)

    stage = result.layout if isinstance(result, Program) else result
    for name in [only] if only else stage.blocks:
        show = partial(_task, names)
        if isinstance(result, Program):
            show = partial(_instruction, result, name)
        texts = []
        for block in stage.blocks[name]:
            phases = filter(is_wanted, block.phases)
            if text := "\n".join(line for x in phases for line in _phase(x, names, show)):
                scan = f"scan of {block.steps} steps:\n{indent(text, '  ')}"
                texts.append(scan if block.steps > 1 else text)
        yield name, "\n".join(texts)
        if isinstance(result, Layout):
            addresses = _addresses(result, name, filter(is_wanted, stage.phases(name)), names)
            yield f"addresses in {name}", "\n".join(addresses)


def _phase(phase: Phase, names: Names, show: Callable[[Task], str]) -> Iterator[str]:
    bands = math.prod(phase.counts)
    yield f"phase of {bands} bands:" if bands > 1 else "phase:"
    for burst in phase.fetches:
        yield f"  fetch {_band(burst, names)} into {names[burst.on_chip]}"
    for task in phase.tasks:
        yield indent(show(task), "  ")
    for burst in phase.spills:
        after_halo = f"[{burst.skip}:]" * bool(burst.skip)
        yield f"  spill {names[burst.on_chip]}{after_halo} into {_band(burst, names)}"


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
    if any(task.halo):
        effects.append("add {} rows before the band and {} after".format(*task.halo))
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


def _addresses(
    layout: Layout, routine: str, phases: Iterable[Phase], names: Names
) -> Iterator[str]:
    """Of each buffer that the phases use, in order of first use."""
    used: dict[Buffer, None] = {}
    for phase in phases:
        on_chip = buffers_of(task.primitive for task in phase.tasks)
        bursts = ([x.band.buffer, x.on_chip] for x in (*phase.fetches, *phase.spills))
        used |= dict.fromkeys(chain(on_chip, *bursts))
    chip = layout.chip_map
    for buffer in used:
        place: Place | Space
        if layout.is_off_chip(buffer):
            place, address = layout.locate_off_chip(routine, buffer)
        else:  # layers read a weight's packed copy, where it has one
            is_master = buffer in chip.state and not layout.routines[routine].run
            place, address = chip.locate(routine, buffer, buffer in chip.weights and not is_master)
        yield f"{_named(buffer, layout.bf16, names)}: {buffer.size} values at {place}[{address}]"
