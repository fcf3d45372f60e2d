// The three orientations of a product, in both formats and from every memory, against three plain
// loops.
#include "engine/array.hpp"

#include <math.h>

#include <vector>

#include "check.hpp"

#ifdef BAPIPE_SPECIALISED
#include "emulation/array_passes.hpp"
#endif

using namespace bapipe;

constexpr int kPad = 32;  // every matrix has rows of kPad values
constexpr int kLeft = 0, kRight = 1024, kResult = 2048, kBias = 3072;

template <class Format, int P, int Q>
struct ArrayConfig : TestConfig<Format> {
  static constexpr int kArrayRows = P, kArrayColumns = Q;
  static constexpr bool kFabricAdders = P > Q;
};

static void set_steps(Instruction& in, int nest, int level, int length, int step,
                      std::vector<std::pair<int, int>> strides) {
  for (auto& each : strides) each.second *= step;
  set_loop(in, nest, level, (length + step - 1) / step, strides);
}

template <class Config>
static bool run(const Instruction& in, Memories& m) {
#ifdef BAPIPE_SPECIALISED
  return run_passes<Config>(in, m.tensors, m.state, m.weights, m.partials, m.fetched, m.spilled);
#else
  return run_array<Config>(in, m.tensors, m.state, m.weights, m.partials, m.fetched, m.spilled);
#endif
}

// out[i][j] is the sum over k of a(i, k) * b(k, j).
template <int kP, int kQ>
static void describe(Instruction& in, int mode, int rows, int depth, int columns) {
  in.fill(0);
  in[kArrayMode] = mode;
  in[origin(kA)] = kLeft, in[origin(kB)] = kRight, in[origin(kOut)] = kResult;
  in[limit(kLane)] = columns - 1;
  in[kPitch] = kPad;
  in[kIdleCycles] = 40;
  const bool by_columns = mode == kTransposeB;
  set_steps(in, kOuter, 0, columns, kQ, {{kB, by_columns ? kPad : 1}, {kOut, 1}, {kLane, 1}});
  if (mode == kTransposeA) {
    in[limit(kDepth)] = rows - 1;
    in[kTileLines] = smaller(kP, depth), in[kGroupRows] = larger(in[kTileLines], smaller(kP, rows));
    set_steps(in, kSums, 0, depth, 1, {{kA, kPad}, {kB, kPad}});
    set_steps(in, kRows, 0, rows, kP, {{kA, 1}, {kOut, kPad}, {kDepth, 1}});
  } else {
    in[limit(kDepth)] = depth - 1;
    in[kTileLines] = by_columns ? smaller(kQ, columns) : smaller(kP, depth), in[kGroupRows] = rows;
    set_steps(in, kSums, 0, depth, kP, {{kA, 1}, {kB, by_columns ? 1 : kPad}, {kDepth, 1}});
    set_steps(in, kRows, 0, rows, 1, {{kA, kPad}, {kOut, kPad}});
  }
}

template <class Config>
static void quantise_right(Memories& m) {
  Instruction in;
  in.fill(0);
  in[kArrayMode] = kPackWeights;
  in[origin(kB)] = in[origin(kOut)] = kRight;
  in[limit(kLane)] = kPad - 1, in[limit(kDepth)] = 3;
  in[kTileLines] = 4, in[kGroupRows] = 1, in[kPitch] = kPad;
  set_steps(in, kSums, 0, 2, 1, {});
  set_steps(in, kOuter, 0, kPad, Config::kArrayColumns, {{kB, 1}, {kOut, 1}, {kLane, 1}});
  set_steps(in, kOuter, 1, kPad, 4, {{kB, kPad}, {kOut, kPad}});
  run<Config>(in, m);
}

// Small sizes are where passes shrink to one cycle.
static int random_size() { return random_int(1, random_int(0, 2) ? kPad : 2); }

template <class Format, int P, int Q>
static void multiply(double tolerance) {
  using Config = ArrayConfig<Format, P, Q>;
  Memories& m = random_memories();
  const int rows = random_size(), depth = random_size(), columns = random_size();
  const int mode = random_int(kStraight, kTransposeA);
  Instruction in;
  describe<P, Q>(in, mode, rows, depth, columns);
  const bool in_place = random_int(0, 1), weights = random_int(0, 1);
  const bool packed = weights && Format::kSharesExponents;
  const bool biased = !in_place && Format::kSharesExponents && random_int(0, 1);
  const bool rectifies = !in_place && random_int(0, 1);
  in[kInPlace] = in_place, in[kRectifies] = rectifies;
  if (biased) in[space(kC)] = kState, in[origin(kC)] = kBias;
  if (weights) in[space(kB)] = packed ? kWeights : kState;
  if (packed) quantise_right<Config>(m);

  const auto at = [&](bool in_state, int address) {
    return in_state ? value_at(m.state, address) : value_at(m.tensors, address);
  };
  std::vector<double> expected;
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) {
      double sum = in_place ? at(in_place, kResult + i * kPad + j)
                   : biased ? at(true, kBias + j)
                            : 0;
      for (int k = 0; k < depth; ++k) {
        const int a = mode == kTransposeA ? k * kPad + i : i * kPad + k;
        const int b = mode == kTransposeB ? j * kPad + k : k * kPad + j;
        sum += double(value_at(m.tensors, kLeft + a)) * at(weights && !packed, kRight + b);
      }
      expected.push_back(rectifies && sum < 0 ? 0 : sum);
    }
  }
  CHECK(!run<Config>(in, m));
  for (int n = 0; n < rows * columns; ++n) {
    const float found = at(in_place, kResult + n / columns * kPad + n % columns);
    CHECK(fabs(found - expected[n]) < tolerance * depth);
  }
  // What this leaves in the tile must not spoil the next product.
  value_at(m.tensors, kLeft) = NAN;
  for (int i = 0; i < kPad * kPad; ++i) value_at(m.tensors, kRight + i) = INFINITY;
  CHECK(run<Config>(in, m));
  check_no_violations();
}

int main() {
  for (int trial = 0; trial < 300; ++trial) {
    multiply<Fp32, 8, 12>(2e-7);
    multiply<Bfp16, 12, 4>(4e-5);
    multiply<Bfp16, 8, 12>(4e-5);  // half a unit of 2^-15 in each of two factors
  }
}
