"""A plan's miniature: the same engines and links, which train a model of a few small layers.

It is what gets simulated where the plan's own program cannot be: one that is too large, or, in
co-simulation, one that spills. Co-simulation gives each pointer a memory of its own and joins them
only between calls, so a miniature's kernel runs one phase in each call.
"""

import re
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bapipe_hls._codegen.sources import KernelSources, render
from bapipe_hls._codegen.tables import encode_tables
from bapipe_hls._fpga.isa import Awaits, Unit
from bapipe_hls._fpga.program import Program
from bapipe_hls._fpga.shape import EngineFeatures
from bapipe_hls._frontend.importer import import_graph
from bapipe_hls._frontend.model import Model
from bapipe_hls._ir.primitive import Op
from bapipe_hls._planner.fpga_model.design import FpgaDesign, NetworkOptions
from bapipe_hls._recipe.recipe import Recipe

_SAMPLES, _SIDE, _CLASSES, _WORDS = 2, 4, 5, 7
# For the vector unit's optional functions that BatchNorm does not bring with it.
_OPERATORS = {
    Op.LOGISTIC: "Sigmoid",
    Op.TANH: "Tanh",
    Op.ERF: "Erf",
    Op.GELU: "Gelu",
    Op.DROPOUT: "Dropout",
}
# The results of these are added to the feature map, since alone they would pass little gradient.
_BESIDE = {
    Op.EXP: "Softmax",
    Op.LOG: "LogSoftmax",
    Op.TRUNCATE: "Floor",
    Op.INVERSE_ROOT: "LayerNormalization",
}


def miniature_of(design: FpgaDesign) -> FpgaDesign:
    """Each run of layers becomes a block that is as wide as the widest array."""
    firsts = (design.placement.stages_of(run)[0] for run in range(len(design.runs)))
    features = [design.programs[index].features for index in firsts]
    channels = max(max(stage.shape.rows, stage.shape.columns) for stage in design.stages)
    graph = import_graph(_Network(channels).model(features), {})
    options = NetworkOptions.of(design.network)
    if options.band_values:  # one feature map fills a band, so that it goes to DRAM
        options = options._replace(band_values=_SAMPLES * channels * _SIDE**2)
    # Each copy of the pipeline takes one micro-batch. But if replicas take turns, who talks to whom
    # depends on their shares, and so those stay.
    pipelines = set(design.placement.pipelines)
    takes_turns = any(len(replicas) != len(pipelines) for replicas in design.placement.runs)
    count = design.micro_batches if takes_turns else len(pipelines)
    recipe = Recipe(_SAMPLES * count, design.recipe.precision, design.recipe.optimizer)
    starts = [i for i, layer in enumerate(graph.layers) if layer.op_type == "Conv"]
    runs = [range(*ends) for ends in pairwise([0, *starts[1:], len(graph.layers)])]
    stages = tuple(
        replace(
            stage,
            runs=tuple(runs[run] for run in design.placement.runs_of(index)),
            share=stage.share if takes_turns else min(stage.share, 1),
            paged=min(stage.paged, 1),
            gradient_values=None,
        )
        for index, stage in enumerate(design.stages)
    )
    network = options.compiled(graph, recipe, _SAMPLES)
    return FpgaDesign(design.cluster, design.schedule, stages, network)


class _Network:
    """Builds the ONNX model, node by node. The golden vectors bring the weights' values."""

    def __init__(self, channels: int) -> None:
        self._channels, self._latest = channels, "x"
        self._nodes: list[NodeProto] = []
        self._tensors: list[TensorProto] = []

    def model(self, stages: list[EngineFeatures]) -> Model:
        for features in stages:
            self._block(features)
        self._add("GlobalAveragePool")
        self._add("Flatten")
        self._add("Gemm", self._weights(self._channels, _CLASSES), self._weights(_CLASSES))
        port = helper.make_tensor_value_info
        inputs = [port("x", TensorProto.FLOAT, ["N", self._channels, _SIDE, _SIDE])]
        if any(Unit.LOOKUP in features.units for features in stages):
            inputs.append(port("words", TensorProto.INT64, ["N"]))
        output = port(self._latest, TensorProto.FLOAT, ["N", _CLASSES])
        graph = helper.make_graph(self._nodes, "miniature", inputs, [output], self._tensors)
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
        return Model(None, "miniature", (), "", proto)

    def _block(self, features: EngineFeatures) -> None:
        width = self._channels
        self._add("Conv", self._weights(width, width, 1, 3), pads=[0, 1, 0, 1])
        self._add("BatchNormalization", *(self._weights(width, fill=x) for x in (1, 0, 0, 1)))
        self._add("Relu")
        if features.clips:
            self._add("HardSigmoid")
        for operator in (name for op, name in _OPERATORS.items() if op in features.functions):
            dropping = (np.float32(0.25), np.True_) if operator == "Dropout" else ()
            self._add(operator, *map(self._constant, dropping))
        for operator in (name for op, name in _BESIDE.items() if op in features.functions):
            before = self._latest
            is_norm = operator == "LayerNormalization"
            self._add(operator, *([self._weights(_SIDE)] if is_norm else []))
            self._add("Add", before)
        if Unit.LOOKUP in features.units:
            before, self._latest = self._latest, self._weights(_WORDS, width)
            self._add("Gather", "words")
            self._add("Unsqueeze", self._constant(np.array([2, 3], np.int64)))
            self._add("Add", before)

    def _add(self, operator: str, *others: str, pads: list[int] | None = None) -> None:
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(operator, [self._latest, *others], [name], name, pads=pads)
        )
        self._latest = name

    def _weights(self, *shape: int, fill: float = 0.5) -> str:
        return self._constant(np.full(shape, fill, np.float32))

    def _constant(self, values: np.ndarray | np.generic) -> str:
        name = f"tensor_{len(self._tensors)}"
        self._tensors.append(numpy_helper.from_array(np.asarray(values), name))
        return name


_ACTION_TABLE = re.compile(rb"^constexpr int kActionCount\b.*?^};\n", re.M | re.S)


def first_rows(program: Program, kernel: KernelSources) -> list[int]:
    """Where each action starts in a table that has a row for each phase, and the table's end."""
    routines = (program.layout.routine_for(x.name, x.run) for x in kernel.actions)
    return [0, *accumulate(len(program.layout.phases(routine)) for routine in routines)]


def phase_by_phase(program: Program, kernel: KernelSources) -> bytes:
    """The kernel's `program.hpp`, with a row in its action table for each phase of each action."""
    tables, rows = encode_tables(program), []
    for action in kernel.actions:
        whole = tables.action(action)
        for phase in range(whole.first_phase, whole.end_phase):
            awaits = whole.awaits if phase == whole.first_phase else Awaits.NOTHING
            row = whole._replace(first_phase=phase, end_phase=phase + 1, awaits=awaits)
            rows.append((action.name, row))
    before, after = _ACTION_TABLE.split(kernel.files[f"{kernel.name}/program.hpp"])
    return before + render("phase_actions.hpp", rows=rows) + after
