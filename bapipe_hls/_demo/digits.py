"""The demo's data and model."""

import gzip
import math
from importlib import resources
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bapipe_hls._executor.batch import Batch

INPUT = "image"
CREDIT = "UCI optical digits (Alpaydin and Kaynak, 1998; CC BY 4.0)"
_HELD_OUT = 360


def digits() -> tuple[Batch, Batch]:
    """The training images, and a random fifth that is held out."""
    text = gzip.decompress((resources.files(__package__) / "digits.csv.gz").read_bytes()).decode()
    rows = np.loadtxt(text.splitlines(), np.float32, delimiter=",")
    everything = Batch({INPUT: rows[:, :-1].reshape(-1, 1, 8, 8) / 16}, rows[:, -1])
    order = np.random.RandomState(0).permutation(len(rows))
    return everything[order[_HELD_OUT:]], everything[order[:_HELD_OUT]]


def untrained_cnn(seed: int) -> onnx.ModelProto:
    """Three convolutions and a linear layer. It is written in ONNX, so that it needs no torch."""
    random = np.random.RandomState(seed)
    nodes: list[onnx.NodeProto] = []
    initializers = []

    def add(op_type: str, name: str, weights: tuple[int, ...] = (), **attributes: Any) -> None:
        inputs = [nodes[-1].output[0] if nodes else INPUT]
        if weights:
            deviation = math.sqrt(2 / math.prod(weights[1:]))
            values = {"weight": random.normal(0, deviation, weights), "bias": np.zeros(weights[0])}
            for kind, value in values.items():
                inputs.append(f"{name}.{kind}")
                initializers.append(numpy_helper.from_array(value.astype(np.float32), inputs[-1]))
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))

    add("Conv", "conv1", (16, 1, 3, 3), pads=[1] * 4)
    add("Relu", "relu1")
    add("Conv", "conv2", (16, 16, 3, 3), pads=[1] * 4)
    add("Relu", "relu2")
    add("MaxPool", "pool", kernel_shape=[2, 2], strides=[2, 2])
    add("Conv", "conv3", (32, 16, 3, 3))
    add("Relu", "relu3")
    add("Flatten", "flatten")
    add("Gemm", "scores", (10, 32 * 2 * 2), transB=1)
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ["batch", 1, 8, 8])],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["batch", 10])],
        initializers,
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
