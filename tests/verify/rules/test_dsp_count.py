"""The expected counts use Vitis's reported costs: 2 DSPs for an adder, 3 for a multiplier, 7 for
exp, and 1 for a 16-bit product."""

import random

import pytest

from support.kernels import dsps_in, planted, violations_in

HELPERS = """
template <int N> struct Sum {
  static float of(const float* v) { return Sum<N / 2>::of(v) + Sum<N - N / 2>::of(v + N / 2); }
};
template <> struct Sum<1> { static float of(const float* v) { return *v; } };
inline float square(float v) { return v * v; }
inline float unless(bool skip, float v) { if (skip) return v; return v * v; }
inline void clear(bool& flag) { flag = false; }
template <unsigned Present> float choose(int which, float v) {
  const unsigned chosen = Present & 1u << which;
  const bool first = chosen & 1, second = chosen >> 1 & 1;
  return first ? v + v : second && v > 0.0f ? expf(v) : v;
}
struct Scaled { float v; Scaled(float x) : v(x * x) {} float twice() const { return v + v; } };
"""
BOUND = "\n#pragma HLS bind_op variable=z op={} impl={}\n"


@pytest.mark.parametrize(
    ("code", "dsps"),
    [
        ("", 0),
        ("x = x * y - x;", 5),
        ("x += y; x *= 2.5f * 3.0f;", 5),
        ("x = expf(-x) / sqrtf(y);", 7),
        ("n = a * b;", 1),
        ("const int wide = a; n = wide * int64_t(b) + (n & 255) * (step & 255);", 2),
        ("n = n * 8 + n * 17 + n * 15 + n * Lanes + Lanes * distance;", 0),
        ("n = a * 11;", 1),
        ("for (int j = 0; j < Lanes; ++j) for (int k = 0; k <= j; ++k) n += a * b;", 10),
        ("for (int j = 0; j < 8; ++j) { if (j % 2) continue; if (j == 6) break; x += y; }", 6),
        ("x = Sum<13>::of(beat.lane);", 24),
        ("x = square(x); y = square(y); x = square(2.0f);", 6),
        ("x = Scaled(x).twice();", 5),
        ("if (Lanes == 3) x *= y; else x += y;", 2),
        ("if (n == 3) x *= y; else x += y;", 5),
        ("x = unless(true, x);", 0),
        ("x = unless(n, x) ; y = unless(false, y);", 6),
        ("bool skip = true; x = unless(skip, x);", 0),
        ("bool skip = true; clear(skip); x = unless(skip, x);", 3),
        ("x = choose<0>(n, x);", 0),
        ("x = choose<1>(n, x);", 2),
        ("x = choose<2>(n, x);", 7),
        ("if (square(x) > y || true) {}", 3),
        ("switch (n) { case 0: x += y; break; default: x *= y; }", 5),
        ("switch (Lanes) { case 3: x *= y; case 4: case 5: x += y; case 6: x += y; break; }", 4),
        ("float z = x * y + x;" + BOUND.format("fadd", "fabric"), 3),
        ("float z = x * y; z += x; x *= y;" + BOUND.format("fmul", "fabric"), 5),
        ("float z[2]; z[0] = x + y; z[1] += y;" + BOUND.format("fadd", "fabric"), 0),
        ("int z = a * b;" + BOUND.format("mul", "fabric"), 0),
        ("int z = a + b;" + BOUND.format("add", "dsp"), 1),
    ],
)
def test_operators_in_a_pipeline(code, dsps):
    text = planted(helpers=HELPERS, cycle=code)
    assert violations_in(text) == []
    assert dsps_in(text) == dsps


def test_a_wide_product_takes_several_dsps():
    assert dsps_in(planted(cycle="n *= step;")) in (3, 4)


@pytest.mark.parametrize(
    ("pragma", "copies"), [("pipeline", 1), ("unroll factor=2", 2), ("unroll", 6)]
)
def test_a_loop_outside_a_pipeline(pragma, copies):
    loop = f"for (int j = 0; j < 6; ++j) {{\n#pragma HLS {pragma}\nmemory[j][0].lane[0] *= n; }}"
    assert dsps_in(planted(engine=loop)) == 3 * copies


def expression(draw, depth):
    if depth == 0:
        return draw.choice("pqr")
    a, b, c = (expression(draw, depth - 1) for _ in range(3))
    return draw.choice(
        [
            *(f"({a} {sign} {b})" for sign in ("&", "|", "^", "<", ">=", "==", "&&", "||")),
            *(f"({a} {sign} unsigned({b}))" for sign in "+-*"),
            *(f"({a} {sign} (({b} & 14) + 3))" for sign in ("/", "%", ">>")),
            *(f"{prefix}({a})" for prefix in ("~", "!", "int8_t", "uint16_t", "int", "bool")),
            f"({a} ? {b} : {c})",
        ]
    )


def test_constants_fold_as_clang_folds_them():
    """clang evaluates the expression over constexpr names, and we over a function's arguments.
    A multiplier is built wherever the two differ."""
    draw = random.Random(0)
    formulas = [expression(draw, 3) for _ in range(150)]
    constants = "constexpr int p = -77; constexpr unsigned q = 3000000001; constexpr int8_t r = 5;"
    functions = "".join(
        f"int64_t f{i}(int p, unsigned q, int8_t r) {{ int64_t v = {formula}; return v; }}\n"
        for i, formula in enumerate(formulas)
    )
    for sign, dsps in (("!=", 0), ("==", len(formulas))):
        tests = "".join(
            f"if (f{i}(p, q, r) {sign} int64_t({formula})) n = a * b;\n"
            for i, formula in enumerate(formulas)
        )
        assert dsps_in(planted(helpers=functions, cycle=constants + tests)) == dsps
