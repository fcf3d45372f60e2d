"""Recurrent layers and transformers whose tensors and weights lie in DRAM."""

import math
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from bapipe_hls._fpga.isa import Unit
from bapipe_hls._frontend.source.exporter import Exporter
from bapipe_hls._ir.primitive import Op
from bapipe_hls._ir.views import Home
from bapipe_hls._planner.fpga_model.design import NetworkOptions
from bapipe_hls._planner.plan import design_of
from bapipe_hls._training.data import checked_batch
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.compiling import verify_like
from support.designs import checked, forced_plan, interpreted

BATCH, SAMPLES, STEPS, FEATURES = 8, 4, 3, 36
SHAPE, TOKENS = (STEPS, 8), (32, 16)


def recurrent_plan(path, kind=nn.LSTM, band_values=512, paged=0, splits=None, **options):
    module = models.seeded(
        lambda: models.Function(
            lambda m, x: m.last(m.scan(m.first(x))[0]),
            first=nn.Linear(8, 8),
            scan=kind(8, FEATURES, batch_first=True, **options),
            last=nn.Linear(FEATURES * (1 + options.get("bidirectional", 0)), 2),
        )
    )
    model = models.export(module, SHAPE, path / "m.onnx")
    dram = {"band_values": band_values, "state_in_dram": True, "paged": paged}
    return module, forced_plan(model, BATCH, SAMPLES, loss="mse", splits=splits, **dram)


def encoder_plan(path, dropout=0.0, band_values=4096, **options):
    """A band does not take the scores of a whole sample."""
    layer = partial(nn.TransformerEncoderLayer, 16, 4, 32, dropout, batch_first=True)
    module = models.seeded(lambda: models.Function(lambda m, x: m.layer(x), layer=layer()))
    model = models.export(module, TOKENS, path / "m.onnx")
    dram = {"band_values": band_values, "state_in_dram": bool(band_values)}
    return module, forced_plan(model, BATCH, SAMPLES, loss="mse", **dram, **options)


def assert_trains(module, plan, run, shape=SHAPE):
    x, y = random_data(module, shape, BATCH, "mse")
    verify_like(design_of(plan).programs[0])
    with run(plan) as pipeline:
        found = pipeline_gradients(pipeline, plan, x, y)[1]
    assert_match(found, autograd(module, x, y, SAMPLES, "mse")[1])


def scans_of(program, routine):
    return [block for block in program.layout.blocks[routine] if block.steps == STEPS]


@pytest.mark.parametrize(
    ("kind", "band_values"),
    [(nn.LSTM, 2048), pytest.param(nn.GRU, 512, marks=pytest.mark.slow), (nn.RNN, 512)],
)
def test_all_the_samples_of_a_step_meet_each_tile(kind, band_values, tmp_path):
    module, plan = recurrent_plan(tmp_path, kind, band_values, bidirectional=True)
    assert_trains(module, plan, interpreted)
    for routine in ("forward", "backward"):
        tasks = [x for block in scans_of(design_of(plan).programs[0], routine) for x in block.tasks]
        products = [x.primitive for x in tasks if x.primitive.op is Op.PRODUCT]
        assert products
        assert all(math.prod(p.band_counts) == 1 for p in products)


def test_a_cell_takes_one_phase_in_each_direction_and_finds_its_products_on_chip(tmp_path):
    """A band could not take all that the cell reads for a whole step."""
    samples, features = 16, 136
    module = models.seeded(
        lambda: models.Function(
            lambda m, x: m.scan(x)[0], scan=nn.LSTM(8, features, batch_first=True)
        )
    )
    model = models.export(module, SHAPE, tmp_path / "m.onnx")
    dram = {"band_values": 4 * samples * features, "state_in_dram": True}
    plan = forced_plan(model, samples, samples, loss="mse", **dram)
    network, (program,) = design_of(plan).network, design_of(plan).programs
    for routine in ("forward", "backward"):
        (scan,) = scans_of(program, routine)
        (cell,) = (x for x in scan.phases if any("tanh" in y.primitive.note for y in x.tasks))
        assert cell.counts[0] > 1
        notes = [task.primitive.note.split(":")[0] for task in cell.tasks]
        assert notes.count("next state") == 2
        results = [x.primitive.out.buffer for x in scan.tasks if x.primitive.op is Op.PRODUCT]
        assert len(network.tier.pinned.intersection(results)) == 3
    verify_like(program)
    x, y = random_data(module, SHAPE, samples, "mse")
    with checked(plan) as pipeline:
        found = pipeline_gradients(pipeline, plan, x, y)[1]
    assert_match(found, autograd(module, x, y, samples, "mse")[1])


def test_a_scan_holds_the_weights_that_it_does_not_page_and_scans_share_the_room(tmp_path):
    module, plan = recurrent_plan(tmp_path, paged=999, bidirectional=True)
    design = design_of(plan)
    every = len(design.programs[0].layout.paging.paged)
    program = design.kernel_for(0, replace(design.stages[0], paged=every - 4)).program
    assert len(program.layout.paging.held) == 4
    assert not program.layout.paging.resident
    for block in scans_of(program, "forward"):
        fetched = {x.band.buffer for phase in block.phases for x in phase.fetches}
        assert len(fetched & set(program.layout.paging.paged)) == 2
        assert not fetched & program.layout.paging.held
    more = program.sizes["state"] - design.programs[0].sizes["state"]
    assert more == 2 * FEATURES**2  # the two directions take turns
    _, plan = recurrent_plan(tmp_path, paged=every - 4, bidirectional=True)
    assert_trains(module, plan, checked)


def test_a_band_of_heads_goes_from_the_queries_to_the_result_in_one_phase(tmp_path):
    module, plan = encoder_plan(tmp_path)
    network, (program,) = design_of(plan).network, design_of(plan).programs
    NetworkOptions.of(network).compiled(network.graph, network.recipe, SAMPLES, may_tile=False)
    (phase,) = (
        x for x in program.layout.phases("forward") if Op.EXP in {y.primitive.op for y in x.tasks}
    )
    assert sum(task.primitive.op is Op.PRODUCT for task in phase.tasks) == 2
    assert phase.counts[1] > 1
    bursts = (x for phase in program.layout.phases() for x in (*phase.fetches, *phase.spills))
    scores = SAMPLES * 4 * TOKENS[0] ** 2
    assert all(x.band.buffer.size < scores for x in bursts if x.band.buffer.home is Home.ACTIVATION)
    assert_trains(module, plan, checked, TOKENS)


def test_a_stage_that_is_cut_within_an_attention_computes_the_same_scores_again(tmp_path):
    """With dropout, whose mask the repeated pass must draw as the first did."""
    module, on_chip = encoder_plan(tmp_path, 0.3, None)
    layers = design_of(on_chip).network.graph.layers
    softmax = next(i for i, layer in enumerate(layers) if layer.op_type == "Softmax")
    _, cut = encoder_plan(tmp_path, 0.3, cuts=[softmax, softmax + 1], schedule="zb-h1")
    x, y, found = *random_data(module, TOKENS, BATCH, "mse"), []
    for plan in (on_chip, cut):
        with interpreted(plan) as pipeline:
            found.append(pipeline_gradients(pipeline, plan, x, y)[1])
    assert_match(*found)
    for program in design_of(cut).programs:
        verify_like(program)


WORDS = 2500


@pytest.fixture(scope="module")
def embedding(tmp_path_factory):
    """Its table is far larger than what a sample's three words read of it."""
    layers = (partial(nn.Embedding, WORDS, 22, padding_idx=7), partial(nn.Linear, 22, 2))
    module = models.seeded(lambda: nn.Sequential(*(make() for make in layers)))
    path = tmp_path_factory.mktemp("embedding") / "m.onnx"
    model = models.export(module, (torch.zeros(2, 3, dtype=torch.long),), path)
    dram = {"band_values": 1024, "state_in_dram": True}
    with mock.patch.object(Exporter, "padding_row", return_value=7):  # the quick exporter omits it
        return module, forced_plan(model, BATCH, SAMPLES, loss="mse", **dram)


def test_a_large_embedding_moves_only_the_rows_that_are_looked_up(embedding):
    module, plan = embedding
    (program,), random = design_of(plan).programs, torch.Generator().manual_seed(1)
    verify_like(program)
    moved = sum(map(program.dram_beats, ("forward", "backward"))) * program.shape.beat_lanes
    assert moved < WORDS * 22 // 10
    assert program.sizes["state"] < WORDS
    x = torch.randint(WORDS, (BATCH, 3), generator=random)
    x[:2] = torch.tensor([[WORDS - 1, WORDS - 1, 0], [7, 0, WORDS - 1]])
    y = torch.randn(BATCH, 3, 2, generator=random)
    expected = autograd(module, x, y, SAMPLES, "mse")[1]
    for run in (interpreted, checked):
        with run(plan) as pipeline:
            assert_match(pipeline_gradients(pipeline, plan, x, y)[1], expected)


@pytest.mark.parametrize("word", [WORDS, -WORDS - 1, math.nan])
def test_a_word_outside_such_a_table_raises_the_flag_and_moves_no_other_memory(word, embedding):
    _, plan = embedding
    network = design_of(plan).network
    x, y = torch.zeros(BATCH, 3, dtype=torch.long), torch.zeros(BATCH, 3, 2)
    batch = checked_batch(network.graph, network.criterion, x, y)
    next(iter(batch.inputs.values()))[1, 2] = word
    with checked(plan) as pipeline:
        assert pipeline.accumulate(batch, 0).non_finite_stages


def test_a_table_of_a_few_rows_beside_it_needs_no_lookup_unit(tmp_path):
    """As BERT's token types do not. A position may count from the end, but not lie outside."""
    module = models.seeded(
        lambda: models.Function(
            lambda m, words, kinds: (m.words(words) + m.kinds[kinds - 3]).tanh(),
            words=nn.Embedding(WORDS, 22),
            kinds=nn.Parameter(torch.randn(3, 22)),
        )
    )
    random = torch.Generator().manual_seed(1)
    x = tuple(torch.randint(*ends, (BATCH, 3), generator=random) for ends in ((0, WORDS), (0, 6)))
    y, model = (
        torch.randn(BATCH, 3, 22, generator=random),
        models.export(module, x, tmp_path / "m.onnx"),
    )
    plan = forced_plan(model, BATCH, SAMPLES, loss="mse", band_values=1024, state_in_dram=True)
    network, (program,) = design_of(plan).network, design_of(plan).programs
    verify_like(program)
    assert Unit.LOOKUP not in program.features.units
    with checked(plan) as pipeline:
        found = pipeline_gradients(pipeline, plan, x, y)[1]
        for kind in (6, -1, math.nan):
            batch = checked_batch(network.graph, network.criterion, x, y)
            list(batch.inputs.values())[1][1, 2] = kind
            assert pipeline.accumulate(batch, 0).non_finite_stages
    assert_match(found, autograd(module, x, y, SAMPLES, "mse")[1])


def test_a_paged_matrix_streams_through_the_phase_of_its_few_rows(tmp_path):
    """Both ways through a scan's matrices, and a dense layer's with its bias and its ReLU."""
    module = models.seeded(
        lambda: models.Function(
            lambda m, x: m.last(m.dense(m.scan(x)[0][:, -1]).relu()),
            scan=nn.RNN(8, 48, batch_first=True),
            dense=nn.Linear(48, 32),
            last=nn.Linear(32, 2),
        )
    )
    model = models.export(module, SHAPE, tmp_path / "m.onnx")
    dram = {"band_values": 1024, "state_in_dram": True, "paged": 999}
    plan = forced_plan(model, BATCH, SAMPLES, loss="mse", precision="bfp16", **dram)
    (program,) = design_of(plan).programs
    verify_like(program)
    assert program.sizes["weights"] <= 1024
    x, y = random_data(module, SHAPE, BATCH, "mse")
    with checked(plan) as kernels, interpreted(plan, exact=False) as reference:
        assert_match(*(pipeline_gradients(each, plan, x, y)[1] for each in (kernels, reference)))


def test_a_sum_within_each_sample_keeps_only_one_samples_result_on_chip(tmp_path):
    """As the gradient of the keys does, in additive attention."""
    module = models.seeded(
        lambda: models.Function(
            lambda m, x: (m.query(x).unsqueeze(2) + m.key(x).unsqueeze(1)).tanh().sum(2),
            query=nn.Linear(8, 32),
            key=nn.Linear(8, 32),
        )
    )
    model = models.export(module, (12, 8), tmp_path / "m.onnx")
    plan = forced_plan(model, BATCH, SAMPLES, loss="mse", band_values=1024)
    assert all(buffer.size < 1024 for buffer in design_of(plan).network.tier.pinned)
    assert_trains(module, plan, checked, (12, 8))
