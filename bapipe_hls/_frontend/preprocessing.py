"""Finds the fitted preprocessing of scikit-learn and Keras, which must not learn."""

import re
from collections.abc import Iterable, Mapping

import onnx

from bapipe_hls._frontend.roles import Verdict
from bapipe_hls._frontend.values import Array
from bapipe_hls._graph.weights import Role

_ESTIMATOR = Verdict(Role.TRAINED, "a weight of the scikit-learn estimator")
_NO_INTERCEPT = Verdict(Role.FROZEN, "zeros, which stand for fit_intercept=False")
_FITTED = Verdict(Role.FROZEN, "fitted preprocessing, or a constant of scikit-learn")
_KERAS_FIXED = Verdict(Role.FROZEN, "a constant of a Keras layer, such as Normalization")
# By a layer's default name; or as TensorFlow names a literal, and the reciprocal of one.
_KERAS_CONSTANT = re.compile(r"(^|/)(normalization|rescaling)(_\d+)*/|/([xy]|truediv_recip):0$")


def keras_marks(stored: Iterable[str]) -> dict[str, Verdict]:
    literals = (name for name in stored if "ReadVariableOp" not in name)
    return dict.fromkeys(filter(_KERAS_CONSTANT.search, literals), _KERAS_FIXED)


def pipeline_marks(
    nodes: Iterable[onnx.NodeProto], stored: Mapping[str, Array]
) -> dict[str, Verdict]:
    """skl2onnx follows each product of an estimator straight with its intercept, and no product of
    a transformer. Names would not do, since its `naming` option replaces them."""
    marks = dict.fromkeys(stored, _FITTED)
    weights: dict[str, str] = {}  # by the product's result
    for node in nodes:
        match node.op_type, *node.input:
            case "MatMul", _, weight:
                weights |= dict.fromkeys(node.output, weight)
                continue
            case "Add", product, intercept if product in weights:
                weight = weights[product]
            case "Gemm", _, weight, intercept:
                pass
            case _:
                continue
        if weight in stored and intercept in stored:
            marks[weight] = _ESTIMATOR
            marks[intercept] = _ESTIMATOR if stored[intercept].any() else _NO_INTERCEPT
    return marks
