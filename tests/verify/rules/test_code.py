"""The rules for pipelines, and the part of C++ that Vitis takes."""

import pytest

from bapipe_hls._verify.rules.checks import examine
from support.kernels import KERNEL, assert_reported, dsps_in, planted, violations_in

HELPERS = """
inline void repeat(int times) { for (int k = 0; k < times; ++k) {} }
inline int share(int whole, int parts) { return whole / parts; }
template <int N> int halve(int v) { return halve<N - 1>(v) / 2; }
template <> int halve<0>(int v) { return v; }
"""


@pytest.mark.parametrize(
    "code",
    [
        "for (int j = 0; j < Lanes; ++j) for (int k = j; k > 0; k /= 3) repeat(k);",
        "for (int j = 0, k = 9; j < k; ++j, --k) { if (n == j) break; }",
        "a = share(n, Lanes) + n % distance + halve<3>(n);",
        "for (int j = 1; j < 4; ++j) a = 12 / j;",
        "x = x / y;",
        "if (Lanes > 4) repeat(n);",
    ],
)
def test_a_sound_pipeline(code):
    assert violations_in(planted(helpers=HELPERS, cycle=code)) == []


@pytest.mark.parametrize(
    ("code", "message", "on"),
    [
        ("for (int j = 0; j < n; ++j) {}", "constant bounds", "j < n"),
        ("for (int j = i; j < 8; ++j) {}", "constant bounds", "j < 8"),
        ("for (int j = 0; j < 8; ++j) j += n;", "constant bounds", "j < 8"),
        ("int m = 4; m += n; for (int j = 0; j < m; ++j) {}", "constant bounds", "j < m"),
        ("while (a) --a;", "constant bounds", "while"),
        ("do { --a; } while (a);", "constant bounds", "while"),
        ("repeat(2); repeat(n);", "constant bounds", "k < times"),
        ("memory[0][n & 1] = {};", "picks a bank", "[n & 1]"),
        ("a = i / n;", "/ needs a divider", "i / n"),
        ("a %= 3;", "% needs a divider", "a %= 3"),
        ("a = share(i, 4) + share(i, n);", "/ needs a divider", "whole / parts"),
    ],
)
def test_a_faulty_pipeline(code, message, on):
    assert_reported(planted(helpers=HELPERS, cycle=code), "pipeline", message, on)
    outside = "int i = step; int16_t a = n;" + code
    assert violations_in(planted(helpers=HELPERS, engine=outside)) == []


@pytest.mark.parametrize(
    ("code", "waits"),
    [
        ("sum += x;", True),
        ("sum = n ? x : sum * 0.5f + x;", True),
        ("kept.lane[2] = plus(x, kept.lane[2]);", True),
        ("sum = x + y;", False),
        ("sum = n ? sum : x + y;", False),
        ("x += sum; memory[i][1].lane[0] += x;", False),
    ],
)
def test_a_float_that_is_kept_from_one_iteration_to_the_next(code, waits):
    before = ("  const int distance", "  float sum = 0; Beat kept = {};\n  const int distance")
    text = planted(before, helpers="float plus(float a, float b) { return a + b; }", cycle=code)
    if waits:
        assert_reported(text, "pipeline", "feeds its own float operator", on=code)
    else:
        assert violations_in(text) == []


def test_an_unrolled_loop_needs_constant_bounds():
    text = planted(engine="for (int j = 0; j < n; ++j) {\n#pragma HLS unroll\n}")
    assert_reported(text, "pipeline", "unrolled needs constant bounds", on="j < n")


def test_a_second_call_site():
    again = "Beat beats[8]; Link spare; if (n) engine<{}>(beats, 0, n, spare);"
    for lanes in (4, 8):
        text = planted(cycle="x *= y;", top=again.format(lanes))
        assert_reported(text, "one call site", "built 2 times", on="HLS pipeline")
    assert violations_in(planted(top=again.format(4))) == []  # it has no DSPs to duplicate


@pytest.mark.parametrize(
    ("helpers", "code", "message", "on"),
    [
        ("", "int* p = new int[n];", "new needs a heap", "new int"),
        ('extern "C" void* malloc(unsigned long);', "malloc(4);", "no body", "malloc(4)"),
        ("int f(int n) { return n ? f(n - 1) : 0; }", "f(n);", "f is recursive", "f(n - 1)"),
        ("void g(); void f() { g(); } void g() { f(); }", "f();", "recursive", "void g()"),
        ("struct S { virtual void f() {} };", "S s; s.f();", "f is virtual", "s.f()"),
        ("void f() {}", "void (*p)() = f; p();", "pointers to functions", "p()"),
        ("#include <vector>", "", "vector is neither a file of the kernel", "<vector>"),
        ("", "x = x * 0.5;", "double", "0.5"),
        ("", "x = 0.5;", "double", "0.5"),
        ("template <class T> T sq(T v) { return v * v; }", "sq<double>(n);", "double", "v * v"),
        ("", "a = *(int*)&x;", "cast between pointers", "(int*)"),
        ("", "a = reinterpret_cast<int&>(x);", "cast between pointers", "reinterpret"),
        ("", "throw 1;", "exceptions", "throw"),
        ("", "[&] { x *= y; }();", "cannot follow a lambda", "[&]"),
        ("struct S { float& r; }; void f(const S&) {}", "f({x});", "f is not", "f({x})"),
    ],
)
def test_what_vitis_does_not_take(helpers, code, message, on):
    assert_reported(planted(helpers=helpers, cycle=code), "language", message, on)


def test_only_the_synthesis_branch_counts():
    code = "#if{}def __SYNTHESIS__\nnew int;\n#endif"
    assert violations_in(planted(cycle=code.format("n"))) == []
    assert_reported(planted(cycle=code.format("")), "language", "heap", on="new int")


@pytest.mark.parametrize(
    ("code", "message"), [("x = z;", "undeclared identifier 'z'"), ("int v[n];", "variable length")]
)
def test_what_does_not_compile(code, message):
    assert_reported(planted(cycle=code), "compilation", message, on=code)
    assert dsps_in(planted(cycle=code)) is None


def test_a_missing_top_function():
    assert examine({"k.cpp": KERNEL.encode()}, "k.cpp", "other").violations == [
        "compilation at k.cpp:1: other is not defined"
    ]
