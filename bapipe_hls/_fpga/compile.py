"""The compiler's entry points."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bapipe_hls._fpga.layout import Layout
from bapipe_hls._fpga.network import Network, buffers_of, build_network
from bapipe_hls._fpga.passes.messages import Streams
from bapipe_hls._fpga.passes.paging import Pager
from bapipe_hls._fpga.passes.routines import Passes, Section
from bapipe_hls._fpga.passes.staging import Stager
from bapipe_hls._fpga.passes.state import State
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._fpga.tasks import Block
from bapipe_hls._fpga.units.movers import Paces

compile_network = build_network


class CompiledLayers(NamedTuple):
    blocks: Mapping[str, Sequence[Block]]
    state: State
    pager: Pager


def compile_layers(
    network: Network, sections: Mapping[str, Sequence[Section]], pages: bool
) -> CompiledLayers:
    """For the search's estimates: the passes of one micro-batch, without messages or addresses."""
    used = [buffers_of(p for _, part in own for p in part) for own in sections.values()]
    state = State(network, used[0])
    stager, blocks = Stager(network, state, len(state.members) * pages), {}
    for index, (name, own) in enumerate(sections.items()):
        later = {buffer for buffers in used[index + 1 :] for buffer in buffers}
        blocks[name] = stager.blocks(stager.layers(own, later), later, {})
    return CompiledLayers(blocks, state, stager.pager)


def compile_stage(
    network: Network, layers: range, passes: Passes, streams: Streams, paged: int
) -> Layout:
    return Layout(network, layers, passes, streams, paged)


def compile_program(layout: Layout, shape: EngineShape, paces: Paces) -> Program:
    return Program(layout, shape, paces)
