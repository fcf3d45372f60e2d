"""The compiler's passes, in the order in which they run.

    graph -> Network -> StageCode -> Layout -> Program

Each pass is a pure function from one frozen value to the next. `printer.py` shows any of those
values, and `verifier.py` checks it. The planner runs the passes in three parts, since it tries many
cuts of one network and many engines for one stage.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from bapipe_hls._fpga.layout import Layout
from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.addresses import assign_addresses
from bapipe_hls._fpga.passes.bands import cut_into_bands
from bapipe_hls._fpga.passes.batchnorm import part_batchnorms
from bapipe_hls._fpga.passes.bf16 import choose_bf16
from bapipe_hls._fpga.passes.bursts import add_bursts
from bapipe_hls._fpga.passes.chunks import chunk_pools
from bapipe_hls._fpga.passes.drain import fuse_into_drain
from bapipe_hls._fpga.passes.forward_backward import decompose, differentiate
from bapipe_hls._fpga.passes.fusion import fuse_bands, fuse_relu
from bapipe_hls._fpga.passes.hoisting import hoist_copies
from bapipe_hls._fpga.passes.multiply_adds import merge_maps
from bapipe_hls._fpga.passes.packing import copy_for_packing
from bapipe_hls._fpga.passes.paging import page_weights
from bapipe_hls._fpga.passes.pointwise import flatten_products
from bapipe_hls._fpga.passes.recomputation import recompute_cheap_results
from bapipe_hls._fpga.passes.reductions import split_reductions
from bapipe_hls._fpga.passes.rows import band_rows
from bapipe_hls._fpga.passes.selection import select_stage
from bapipe_hls._fpga.passes.steps import keep_steps_on_chip
from bapipe_hls._fpga.passes.tables import index_tables
from bapipe_hls._fpga.passes.transfers import add_transfers
from bapipe_hls._fpga.passes.windows import fit_windows
from bapipe_hls._fpga.program import Program, lower_stage
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._fpga.stage import Run, StageCode
from bapipe_hls._fpga.tasks import Block
from bapipe_hls._fpga.units.movers import Paces
from bapipe_hls._graph.graph import Graph
from bapipe_hls._ir.views import Buffer
from bapipe_hls._recipe.recipe import Recipe

PassResult = Network | StageCode | Layout | Program

# After `decompose`, which turns each layer and the loss into primitives:
NETWORK_PASSES = (
    hoist_copies,  # lays out an attention's operands by heads as soon as they are made
    differentiate,  # adds the backward pass, by reverse mode
    merge_maps,  # does two neighbouring maps in one, where a lane can
    split_reductions,  # keeps the vector unit busy over long sums
    choose_bf16,  # marks the feature maps that DRAM holds as bf16
    part_batchnorms,  # moves a BatchNorm's sums, and its gradient's maps, to the layer before
    recompute_cheap_results,  # makes the backward pass compute some tensors again
    keep_steps_on_chip,  # keeps the products of a recurrent layer's step out of DRAM
    index_tables,  # reads a large embedding in DRAM row by row
    fit_windows,  # divides the work on a parameter that is too large to be paged whole
    band_rows,  # gives common bands to neighbouring primitives that work on rows
    flatten_products,  # lets the bands of a product without a window cross images' rows
    cut_into_bands,  # gives primitives over tensors in DRAM their loops over bands
)
# After `select_stage`, which makes a stage's routines from its runs of layers:
STAGE_PASSES = (
    chunk_pools,  # cuts the optimizer's work on state in DRAM into bands
    fuse_into_drain,  # folds a bias and a ReLU into the product before them
    fuse_relu,  # folds a ReLU into the multiply-add before it
    page_weights,  # brings parameters that lie in DRAM on chip
    fuse_bands,  # takes each band through several primitives at once
    add_transfers,  # receives and sends messages, and parks activations in DRAM
    copy_for_packing,  # brings weights from the state memory to the array's quantisers
    add_bursts,  # fetches and spills each band, so that primitives touch only the chip
)
# Then `assign_addresses` places every buffer, and `lower_stage` makes the instructions.


def each_pass(
    graph: Graph,
    recipe: Recipe,
    samples: int,
    shape: EngineShape,
    *,
    band_values: int | None = None,
    state_in_dram: bool = False,
    window_values: int | None = None,
    runs: Sequence[Run] = (),
    paged: int = 0,
    gradient_values: int | None = None,
) -> Iterator[tuple[str, PassResult]]:
    """Compiles one stage, by default of all layers, and yields each pass's name and result."""
    network = decompose(
        graph, recipe, samples, shape.lanes, band_values, state_in_dram, window_values
    )
    yield "decompose", network
    for network_pass in NETWORK_PASSES:
        yield network_pass.__name__, (network := network_pass(network))
    stage = select_stage(network, runs or [Run(range(len(graph.layers)))], paged, network.tied)
    yield "select_stage", (stage := replace(stage, gradient_values=gradient_values))
    for stage_pass in STAGE_PASSES:
        yield stage_pass.__name__, (stage := stage_pass(stage))
    yield "assign_addresses", (layout := assign_addresses(stage))
    yield "lower_stage", lower_stage(layout, shape, Paces())


def compile_network(
    graph: Graph,
    recipe: Recipe,
    samples: int,
    lanes: int,
    band_values: int | None = None,
    state_in_dram: bool = False,
    window_values: int | None = None,
    may_tile: bool = True,
) -> Network:
    """The passes that do not depend on the cut. `samples` is the size of a micro-batch."""
    network = decompose(
        graph, recipe, samples, lanes, band_values, state_in_dram, window_values, may_tile
    )
    for network_pass in NETWORK_PASSES:
        network = network_pass(network)
    return network


def compile_stage(
    network: Network,
    runs: Sequence[Run],
    paged: int,
    shared: Container[Buffer] = (),
    band_limit: float = math.inf,
    gradient_values: int | None = None,
) -> Layout:
    """The passes that depend on the cut, but not on the engine's shape."""
    stage = select_stage(network, runs, paged, shared)
    stage = replace(stage, band_limit=band_limit, gradient_values=gradient_values)
    return assign_addresses(_run_stage_passes(stage))


def compile_program(layout: Layout, shape: EngineShape, paces: Paces) -> Program:
    """The pass that depends on the engine's shape."""
    return lower_stage(layout, shape, paces)


def compile_routine(stage: StageCode, name: str) -> tuple[Block, ...]:
    """For the search's estimates: one routine's phases, of a stage from `select_layers`."""
    alone = replace(stage, blocks={**dict.fromkeys(stage.blocks, ()), name: stage.blocks[name]})
    return _run_stage_passes(alone).blocks[name]


def _run_stage_passes(stage: StageCode) -> StageCode:
    for stage_pass in STAGE_PASSES:
        stage = stage_pass(stage)
    return stage
