from dataclasses import replace

import pytest

from bapipe_hls._ir.primitive import Bands, Index, Op, Primitive, Scan, access, copy, whole
from bapipe_hls._ir.printer import Names, format_layers, format_primitive
from bapipe_hls._ir.views import Buffer, Home, lane_view

X, W, OUT = (lane_view((4, 4), 1, 4) for _ in range(3))
ROWS = lane_view((4,), 0, 4)


def lines(primitive):
    known = {X.buffer: "x", W.buffer: "w", OUT.buffer: "out", ROWS.buffer: "rows"}
    return [line.strip() for line in format_primitive(primitive, Names(known=known)).split("\n")]


def elementwise(op, *operands, **options):
    return Primitive(op, (4, 4), whole(OUT), operands, "note", **options)


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        (Op.MULTIPLY_ADD, (), "0"),
        (Op.MULTIPLY_ADD, (whole(X), 1.0), "x[4i + j]"),
        (Op.MULTIPLY_ADD, (whole(X), -0.5, 2.0), "x[4i + j] * -0.5 + 2"),
        (Op.MULTIPLY_ADD, (whole(X), 1.0000001), "x[4i + j] * 1.0000001"),
        (Op.MINIMUM, (whole(X), float("inf")), "x[4i + j]"),
        (Op.MINIMUM, (whole(X), 6.0), "min(x[4i + j], 6)"),
        (Op.IF_GREATER, (whole(X), 0.0, access(W, 1, 0)), "w[4j + i] if x[4i + j] > 0 else 0"),
        (Op.TANH, (access(X, Index(((0, -1),), 3), 1),), "tanh(x[-4i + j + 12])"),
    ],
)
def test_expressions(op, operands, expected):
    assert lines(elementwise(op, *operands)) == [
        "for i<4 j<4:  # note",
        f"out[4i + j] = {expected}",
    ]


def test_reductions_and_padding():
    window = access(X, Index(((0, 1), (2, 1)), -1), 1)
    pool = Primitive(Op.MULTIPLY_ADD, (4, 4, 3), whole(OUT), (window, 1.0), "pool", by_max=True)
    assert lines(pool)[1:] == ["out[4i + j] = max(x[4i + 4k + j - 4])", "where 0 <= i + k - 1 < 4"]
    operands = (access(X, 0, 2), access(W, 2, 1))
    product = Primitive(Op.PRODUCT, (4, 4, 4), whole(OUT), operands, "fc", adds_to_out=True)
    assert lines(product)[1:] == ["out[4i + j] += sum(x[4i + k] * w[4k + j])"]


def test_a_lookup_shows_the_row_that_it_chooses():
    operands = (access(W, 2, 1), access(ROWS, 0))
    lookup = Primitive(Op.LOOKUP, (4, 4, 4), whole(OUT), operands, "look up")
    assert lines(lookup) == ["for i<4 j<4:  # look up", "out[4i + j] = w[4(rows[i]) + j]"]


def test_rounds_come_first_and_single_loops_are_left_out():
    fill = elementwise(Op.MULTIPLY_ADD)
    assert lines(replace(fill, scan=Scan(1, 4), bands=Bands((0,)))) == [
        "for step i<4 band j<4:  # note",
        "out[4j + i] = 0",
    ]
    assert lines(replace(fill, extents=(1, 1))) == ["once:  # note", "out[0] = 0"]


def test_no_two_buffers_share_a_name():
    buffers = [Buffer(4), Buffer(4), Buffer(4), Buffer(4), Buffer(4, Home.FIXED)]
    names = Names(known={buffers[0]: "t1", buffers[1]: "t1"})
    assert [names[b] for b in buffers * 2] == ["t1", "t1~1", "t2", "t3", "constant1"] * 2


def test_a_layer_name_stays_on_its_line_and_empty_layers_are_left_out():
    text = format_layers([("reshape", []), ("a\nb", [copy("zero", Buffer(4), None)])])
    assert text.split("\n") == ["a\\nb:", "  for i<4:  # zero", "    t1[i] = 0"]
