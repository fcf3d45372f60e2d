"""A file that asks for too much is refused by the limit that it passes, in little memory."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import bapipe_hls as bp
from bapipe_hls._frontend.importer import import_graph
from bapipe_hls._frontend.inspection import inspect
from bapipe_hls._frontend.source import preparation as source
from bapipe_hls._frontend.tracing import layers
from support.graphs import ints, node, normal, small_mlp, write_graph

ONE, BIG = np.ones((1, 1), np.float32), ints(30000, 30000)


def made(op_type, *arrays, then=(), **attributes):
    """The input meets what a node, and `then` some others, make of stored tensors."""
    tensors = {f"t{i}": array for i, array in enumerate(arrays)}
    nodes = [node(op_type, list(tensors), ["c0"], **attributes)]
    for i, (kind, count) in enumerate(then):
        axis = {"axis": i % 2} if kind == "Concat" else {}
        nodes.append(node(kind, [f"c{i}"] * count, [f"c{i + 1}"], **axis))
    nodes.append(node("Mul", ["x", f"c{len(then)}"], ["y"]))
    return lambda path: write_graph(path, nodes, [1, 1], tensors)


def layer(op_type, shape, *arrays, **attributes):
    names = ["" if array is None else f"t{i}" for i, array in enumerate(arrays)]
    nodes = [node("Mul", ["x", "weight"], ["h"]), node(op_type, ["h", *names], ["y"], **attributes)]
    tensors = {name: array for name, array in zip(names, arrays, strict=True) if name}
    return lambda path: write_graph(path, nodes, shape, tensors | {"weight": ONE})


def edited(edit):
    def write(path):
        proto = onnx.load(small_mlp(path))
        edit(proto.graph, path.parent)
        path.write_bytes(proto.SerializeToString())
        return path

    return write


def sparse(path, size):
    path.touch()
    os.truncate(path, size)
    return path


def put_aside(tensor, dims, **place):
    tensor.ClearField("raw_data")
    tensor.dims[:], tensor.data_location = dims, TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def declared(*dims):
    def edit(graph, _):
        graph.initializer[0].dims[:] = dims

    return edited(edit)


def aside(dims, size, count=1, **place):
    def edit(graph, folder):
        name = sparse(folder / f"{size}.bin", size).name
        for tensor in graph.initializer[:count]:
            put_aside(tensor, dims, **{"location": name, **place})

    return edited(edit)


def many_fills(path):
    nodes = [node("ConstantOfShape", ["shape"], [f"c{i}"]) for i in range(9)]
    nodes.append(node("Sum", ["x", *(f"c{i}" for i in range(9))], ["y"]))
    return write_graph(path, nodes, [1, 1], {"shape": ints(10000, 10000)})


def many_nodes(graph, _):
    graph.MergeFromString(onnx.GraphProto(node=graph.node[:1]).SerializeToString() * 200_000)


FILLED, BYTES, STEPS = "limit is 268,435,456", "bytes, and the limit", "steps, and the limit"
VALUES, PLACES = "values, and the limit is 1,073,741,824", "places, and the limit"
CASES = {
    "ConstantOfShape": (made("ConstantOfShape", BIG), FILLED),
    "many of them": (many_fills, FILLED),
    "Expand": (made("Expand", ONE, BIG), FILLED),
    "Tile": (made("Tile", ONE, BIG), BYTES),
    "Range": (made("Range", np.array(0), np.array(9 * 10**8), np.array(1)), BYTES),
    "a broadcast": (made("Add", normal(30000, 1), normal(1, 30000)), BYTES),
    "Gather": (made("Gather", normal(1, 30000), np.zeros(30000, np.int64)), BYTES),
    "Pad": (made("Pad", ONE, ints(0, 0, *BIG)), BYTES),
    "NonZero": (made("Expand", ONE, ints(*[4] * 12), then=[("NonZero", 1)]), BYTES),
    "doubling": (made("Abs", ONE, then=[("Concat", 2)] * 40), BYTES),
    "a slow product": (made("Expand", ONE, ints(9000, 9000), then=[("MatMul", 2)]), STEPS),
    "a slow function": (made("Expand", ONE, ints(9000, 9000), then=[("Erf", 1)]), STEPS),
    "an activation": (layer("Expand", [1, 1], ints(2**20, 2**20, 1, 1)), VALUES),
    "an input": (layer("Relu", [1, 3, 30000, 30000]), VALUES),
    "an LSTM": (layer("LSTM", [10**8, 1, 1], normal(1, 4, 1), normal(1, 4, 1)), "an axis of"),
    "Resize": (layer("Resize", [1, 2], None, None, ints(1, 2**22), mode="cubic"), PLACES),
    "a reflection": (layer("Pad", [1, 3], ints(0, 0, 0, 10**7), mode="reflect"), PLACES),
    "nodes": (edited(many_nodes), "200,003 nodes, and the limit"),
    "huge dims": (declared(2**20, 2**20), VALUES),
    "lying dims": (declared(*BIG), "'w1' is damaged"),
    "a short side file": (aside(BIG, 8, length=36 * 10**8), "bytes too soon"),
    "a long side file": (aside([6, 5], 2**36), "bytes to a tensor of 120"),
    "a shared side file": (aside([2**14, 2**14], 2**30, count=3), "side files again"),
    "an endless side file": (aside([6, 5], 0, location="/dev/zero"), "not a regular file"),
    "a huge file": (lambda path: sparse(path, 2**36), "the limit is 2,147,483,648"),
    "an endless file": (lambda _: "/dev/zero", "a pipe or a device"),
}
CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from bapipe_hls._cli.main import main
for path in sys.argv[1:]:
    sys.argv = ["bapipe", "plan", path, "--cluster", "u250", "--batch", "4", "--loss", "mse"]
    with contextlib.redirect_stderr(io.StringIO()) as told:
        try:
            main()
        except SystemExit as end:
            print(json.dumps([end.code, told.getvalue()]))
"""


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    paths = [write(folder / f"{i}.onnx") for i, (write, _) in enumerate(CASES.values())]
    lines = subprocess.check_output(
        [sys.executable, "-c", CAPPED, *paths],
        cwd=folder,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves address space
        timeout=300,
    ).splitlines()
    return dict(zip(CASES, map(json.loads, lines), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_under_a_cap_of_two_gigabytes(name, endings):
    status, message = endings[name]
    assert CASES[name][1] in message
    assert status == 2


def test_layers_are_counted(mlp_file, monkeypatch):
    monkeypatch.setattr(layers, "MAX_LAYERS", 3)
    assert len(import_graph(bp.load(mlp_file), {}).layers) == 3
    monkeypatch.setattr(layers, "MAX_LAYERS", 2)
    with pytest.raises(bp.InputError, match="layer 3, and the limit is 2"):
        import_graph(bp.load(mlp_file), {})


def test_merged_tensors_are_counted(tmp_path, monkeypatch):
    nodes = [node("BatchNormalization", ["x", "one", "zero", "zero", "one"], ["y"])]
    tensors = {"one": np.ones(6, np.float32), "zero": np.zeros(6, np.float32)}
    monkeypatch.setattr(source, "MAX_COPIED_VALUES", 11)
    with pytest.raises(bp.InputError, match="stand for 12 values"):
        import_graph(bp.load(write_graph(tmp_path / "m.onnx", nodes, [1, 6], tensors)), {})


@pytest.mark.slow
def test_an_honest_model_of_more_than_two_gigabytes_is_read(tmp_path):
    width, size = 14000, 4 * 14000**2
    nodes = [node("Gemm", [x, f"w{x}"], [y], transB=1) for x, y in ("xa", "ab", "by")]
    path = write_graph(tmp_path / "m.onnx", nodes, [1, width], {f"w{x}": ONE for x in "xab"})
    proto, side = onnx.load(path), sparse(tmp_path / "m.data", 3 * size)
    for i, tensor in enumerate(proto.graph.initializer):
        put_aside(tensor, [width, width], location=side.name, offset=i * size, length=size)
    path.write_bytes(proto.SerializeToString())
    assert inspect(bp.load(path), {}, (), ()).parameters == 3 * width**2
