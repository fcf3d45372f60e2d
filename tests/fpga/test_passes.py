"""Every pass leaves valid IR, changes nothing that it is given, and can be printed."""

from functools import cache
from itertools import pairwise

import pytest

from bapipe_hls._fpga.compile import compile_network, compile_program, compile_stage
from bapipe_hls._fpga.isa import Place
from bapipe_hls._fpga.printer import format_result
from bapipe_hls._fpga.stage import PassSchedule, Run
from bapipe_hls._fpga.units.movers import Paces
from bapipe_hls._frontend.importer import import_graph
from fpga.test_bands import SHAPE, network
from support import models, sequences
from support.compiling import verified_passes

MODELS = {
    "cnn": (lambda: network(dropout=0.3), SHAPE, "mse"),
    "lstm": (lambda: sequences.Gnmt(16), sequences.copying_task(2)[0], "cross-entropy"),
    "attention": (
        lambda: sequences.Transformer(layers=1, dropout=0.1),
        sequences.recalling_task(2)[0],
        "cross-entropy",
    ),
}
STREAMED = Run(range(1, 8), upstream=Place.PREVIOUS_STAGE, downstream=Place.NEXT_STAGE)
# The bottom of a V, in a replica that takes turns with another.
TURN = [
    Run(range(1, 4), PassSchedule(3, False, True), Place.PREVIOUS_STAGE, Place.INBOX, 1, True),
    Run(range(4, 8), PassSchedule(2, False, True), Place.INBOX, Place.PREVIOUS_STAGE, 2, True),
]
OPTIONS = {
    "on chip": {"passes": PassSchedule(3), "optimizer": "adam"},
    "recomputing": {"passes": PassSchedule(2, recomputes=True), "layers": range(2, 9)},
    "dram": {"band_values": 1500, "precision": "bfp16", "runs": [STREAMED]},
    "two runs": {"runs": TURN},
    "two runs in dram": {"band_values": 1500, "state_in_dram": True, "runs": TURN},
    "paging": {
        "band_values": 1500,
        "state_in_dram": True,
        "paged": 4,
        "precision": "bfp16",
        "optimizer": "momentum",
        "passes": PassSchedule(2, splits_backward=True),
    },
    "all paged": {
        "band_values": 1200,
        "state_in_dram": True,
        "paged": 99,
        "passes": PassSchedule(2, recomputes=True),
    },
}


@pytest.fixture(scope="module")
def graph_of(tmp_path_factory):
    @cache
    def imported(name):
        make, example, _ = MODELS[name]
        path = tmp_path_factory.mktemp(name) / "m.onnx"
        return import_graph(models.export(models.seeded(make), example, path), {})

    return imported


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", MODELS)
def test_every_pass_leaves_valid_ir(name, options, graph_of):
    results = verified_passes(graph_of(name), loss=MODELS[name][2], **OPTIONS[options])
    assert results["lower_stage"].instructions


def test_each_pass_changes_something_and_leaves_its_input_as_it_was(graph_of):
    texts = {}

    def keep_text(name, result):
        texts[name] = format_result(result)

    options = OPTIONS["paging"] | {"window_values": 256}
    results = verified_passes(graph_of("cnn"), keep_text, loss="mse", **options)
    idle = {name for before, name in pairwise(texts) if texts[name] == texts[before]}
    # These are for layers that this model lacks, and have tests of their own.
    assert idle == {
        "hoist_copies",
        "keep_steps_on_chip",
        "index_tables",
        "band_rows",
        "flatten_products",
        "merge_maps",
    }
    assert {name: format_result(result) for name, result in results.items()} == texts


def test_the_planner_runs_the_same_passes(graph_of):
    program = verified_passes(graph_of("cnn"), loss="mse", **OPTIONS["paging"])["lower_stage"]
    stage = program.layout
    whole = compile_network(stage.network.graph, stage.network.recipe, 2, 4, 1500, True)
    layout = compile_stage(whole, stage.runs, 4)
    assert format_result(compile_program(layout, program.shape, Paces())) == format_result(program)
