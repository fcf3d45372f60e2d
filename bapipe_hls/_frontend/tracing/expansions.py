"""Nodes that stand for other nodes: a branch on a size, an item of a split, and scikit-learn's."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx.helper import make_node

from bapipe_hls._frontend.arrays import Array, compact
from bapipe_hls._frontend.node import Node, StaticTensor
from bapipe_hls._frontend.source.structure import name_of

Named = tuple[str, onnx.NodeProto]


class TensorFactory(NamedTuple):
    """Makes the tensors that an expansion needs. Each function returns a new tensor's name."""

    constant: Callable[[Array], str]
    result: Callable[[], str]


def chosen_branch(node: Node) -> Iterator[Named]:
    """PyTorch writes an If on a size, which is known here, around a squeeze."""
    condition = node.input(0)
    if not isinstance(condition, StaticTensor) or condition.depends_on_batch:
        node.refuse("its condition depends on the model's input, or on the batch size")
    node.check_steady(condition)
    branch = node.attribute("then_branch" if compact(condition.array).any() else "else_branch")
    if not isinstance(branch, onnx.GraphProto) or len(branch.output) != len(node.proto.output):
        node.refuse("it is not valid ONNX")
    tensors = (attribute.t for inner in branch.node for attribute in inner.attribute)
    if branch.initializer or any(x.dims and x.data_type == onnx.TensorProto.FLOAT for x in tensors):
        node.refuse("its branch stores tensors, which could not be saved")
    yield from ((name_of(inner, i), inner) for i, inner in enumerate(branch.node))
    for inner, outer in zip(branch.output, node.proto.output, strict=True):
        yield node.name, make_node("Identity", [inner.name], [outer])


def item_of_split(node: Node, split: Node, make: TensorFactory) -> Iterator[Named]:
    """The dynamo exporter writes `split` and `chunk` as SplitToSequence and SequenceAt."""
    x, lengths = split.input(0), split.setting(1)
    axis = split.axis(split.attribute("axis", 0), len(x.shape))
    size, given = x.shape[axis], lengths or [1]
    if min(given) < 1 or (len(given) > 1 and sum(given) != size):
        split.refuse(f"it cannot split {size} values into parts of {given}")
    starts = np.cumsum([0, *given[:-1]]).tolist() if len(given) > 1 else range(0, size, given[0])
    (index, *_) = node.setting(1) or [len(starts)]
    if not -len(starts) <= index < len(starts):
        node.refuse(f"the split has only {len(starts)} parts")
    start = starts[index]
    if lengths is None and not split.attribute("keepdims", 1):
        position = make.constant(np.array(start))
        yield node.name, make_node("Gather", [x.name, position], node.proto.output, axis=axis)
    else:
        settings = (start, start + given[index % len(starts) % len(given)], axis)
        inputs = [x.name, *(make.constant(np.array([value])) for value in settings)]
        yield node.name, make_node("Slice", inputs, node.proto.output)


def _scaler(node: Node, make: TensorFactory) -> Iterator[Named]:
    """scikit-learn's StandardScaler, which is fitted and not trained."""
    try:
        offset, scale = (
            np.array(node.attribute(*x), np.float32) for x in (("offset", 0), ("scale", 1))
        )
    except (TypeError, ValueError):
        node.refuse("it is not valid ONNX")
    centred = make.result()
    yield node.name, make_node("Sub", [node.input(0).name, make.constant(offset)], [centred])
    yield node.name, make_node("Mul", [centred, make.constant(scale)], node.proto.output)


def _columns(node: Node, make: TensorFactory) -> Iterator[Named]:
    """Picks the columns of a ColumnTransformer or a feature selector."""
    positions = make.constant(np.array(node.setting(1) or [], np.int64))
    yield (
        node.name,
        make_node("Gather", [node.input(0).name, positions], node.proto.output, axis=-1),
    )


def _linear_model(node: Node, make: TensorFactory) -> Iterator[Named]:
    node.refuse(
        "it keeps its weights in attributes. Convert again with "
        'black_op={"LinearClassifier", "LinearRegressor", "Normalizer"}'
    )


ML_DOMAIN = "ai.onnx.ml"
ML_OPERATORS: dict[str, Callable[[Node, TensorFactory], Iterator[Named]]] = {
    "ArrayFeatureExtractor": _columns,
    "LinearClassifier": _linear_model,
    "LinearRegressor": _linear_model,
    "Scaler": _scaler,
}
