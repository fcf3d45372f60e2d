"""How much longer a graph ten times larger takes to import."""

import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import bapipe_hls as bp
from bapipe_hls._frontend.importer import import_graph

WIDTH, BLOCKS = 4, 1000
node = helper.make_node


def _residual(i: int) -> list[onnx.NodeProto]:
    return [
        node("MatMul", [f"x{i}", f"w{i}"], [f"h{i}"], "all named alike"),
        node("Relu", [f"h{i}"], [f"r{i}"], "all named alike"),
        node("Add", [f"r{i}", f"x{i}"], [f"x{i + 1}"], "all named alike"),
    ]


def _shapes(i: int) -> list[onnx.NodeProto]:
    return [
        node("Shape", [f"x{i}"], [f"s{i}"]),
        node("Abs", [f"s{i}"], [f"a{i}"]),
        node("Reshape", [f"x{i}", f"a{i}"], [f"h{i}"]),
        node("MatMul", [f"h{i}", "w0"], [f"x{i + 1}"]),
    ]


def _weights(i: int) -> list[onnx.NodeProto]:
    return [
        node("Transpose", [f"t{i}" if i else "w0"], [f"t{i + 1}"]),
        node("MatMul", [f"x{i}", f"t{i + 1}"], [f"x{i + 1}"]),
    ]


CHAINS: dict[str, Callable[[int], list[onnx.NodeProto]]] = {
    "residual blocks": _residual,
    "folded shapes and one tied weight": _shapes,
    "a weight behind ever more nodes": _weights,
}


def write_chain(path: Path, kind: str, blocks: int) -> Path:
    """Its nodes are in reverse order, so that they must be sorted too."""
    random = np.random.default_rng(0)
    values = random.random((blocks, WIDTH, WIDTH), np.float32)
    graph = helper.make_graph(
        [made for i in range(blocks) for made in CHAINS[kind](i)][::-1],
        kind,
        [helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["batch", WIDTH])],
        [helper.make_tensor_value_info(f"x{blocks}", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, f"w{i}") for i, value in enumerate(values)],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def _seconds(path: Path) -> float:
    return min(timeit.repeat(lambda: import_graph(bp.load(path), {}), number=1, repeat=3))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for kind in CHAINS:
            small, large = (
                _seconds(write_chain(Path(folder, "m.onnx"), kind, blocks))
                for blocks in (BLOCKS, 10 * BLOCKS)
            )
            print(f"{kind}: {small:.2f} s, then {large:.2f} s: {large / small:.1f} times")


if __name__ == "__main__":
    main()
