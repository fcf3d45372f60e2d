// The fp32 vector unit: maps, reductions and moves, in one loop at II=1.
//
// In a cycle it reads one operand from the fetched band and one from the engine's own memories, so
// a point may take several. A block is one walk of the rows cursor. Reductions keep one partial
// result for each row of the block, which puts a whole block between two additions to the same
// value. With kInPlace, a reduction's first block also reads what earlier bands left in the output.
//
// With kVectorFolds = 2 it has arithmetic for half of its lanes, and a point takes a cycle more.
//
// A narrow instruction handles one value a point, at any address. Its results are gathered into a
// word, so it must finish each word of its output before it starts another.
#ifndef BAPIPE_VECTOR_HPP
#define BAPIPE_VECTOR_HPP

#include "bands.hpp"
#include "cursor.hpp"
#include "functions.hpp"

namespace bapipe {

// The operands that are read in one of the given ways, a bit each.
inline int operands_read(const Instruction& in, int ways) {
#pragma HLS inline
  int mask = 0;
  for (int i = 0; i < kOperands; ++i) {
#pragma HLS unroll
    mask |= (in[reads(i)] & ways) != 0 ? 1 << i : 0;
  }
  return mask;
}

inline int operands_in_band(const Instruction& in) {
#pragma HLS inline
  int mask = 0;
  for (int i = 0; i < kOperands; ++i) {
#pragma HLS unroll
    mask |= in[space(i)] >= kBand ? 1 << i : 0;
  }
  return mask;
}

// row[first + which] as a four-way choice. A run-time index would choose among the whole row.
template <int N>
int of_operand(const Row<int, N>& row, int first, int which) {
#pragma HLS inline
  const int a = row[first + kA], b = row[first + kB], c = row[first + kC], out = row[first + kOut];
  return which == kA ? a : which == kB ? b : which == kC ? c : out;
}

template <int V>
struct Operands {
  Row<float, V> a, b, c, previous;
};

// Reads the first of the `wanted` operands, through one of the two ports.
template <class Config, bool FromBand, class Tensors, class State, int V>
void read_operand(const Instruction& in, const Point& at, int wanted, const Tensors& tensors,
                  const State& state, Operands<V>& operands) {
#pragma HLS inline
  constexpr int L = Config::kLanes;
  const int which = wanted & 1 ? kA : wanted & 2 ? kB : wanted & 4 ? kC : kOut;
  const int how = which != kOut ? of_operand(in, kReads, which) : in[kNarrow] ? kOneValue : 0;
  const unsigned address = of_operand(at, kA, which);
  const bool exists = which == kOut ? in[kResumes] != 0 : (how & kEachBlock) || inside(in, at);
  const int lanes = !exists ? 0 : how & kOneValue ? L : remaining(in, at, kLane, V);
  Row<float, V> values;
  if (FromBand) {
    read_band<Config>(tensors.fetched, address, lanes, values);
  } else {
    read_from(of_operand(in, kSpace, which) == kState, tensors.own, state, address, lanes, values);
  }
  if (how & kOneValue) values.fill(values[address % L]);
  if (which == kA) operands.a = values;
  if (which == kB) operands.b = values;
  if (which == kC) operands.c = values;
  if (which == kOut && !FromBand) operands.previous = values;
}

template <int V, int H>
void take_fold(const Row<float, V>& whole, int fold, Row<float, H>& part) {
#pragma HLS inline
  for (int i = 0; i < H; ++i) {
#pragma HLS unroll
    const float low = whole[i], high = whole[V - H + i];
    part[i] = fold ? high : low;
  }
}

template <int V, int H>
void put_fold(const Row<float, H>& part, int fold, Row<float, V>& whole) {
#pragma HLS inline
  for (int i = 0; i < V; ++i) {
#pragma HLS unroll
    if (i / H == fold) whole[i] = part[i % H];
  }
}

// Returns whether it wrote infinity or NaN.
template <class Config, class Tensors, class State, class Partials>
BAPIPE_UNIT bool run_vector(const Instruction& in, uint32_t seed, int first_sample,
                            const Tensors& tensors, State& state, Partials& partials) {
#pragma HLS inline
  constexpr int L = Config::kLanes, V = Config::kVectorLanes, kSlot = Config::kPartialBanks * L;
  static_assert(V % L == 0, "the vector unit is made of whole words");
  constexpr int kFolds = Config::kVectorFolds;
  static_assert(kFolds == 1 || kFolds == 2, "take_fold chooses between two");
  const int reuse = Config::kReuseDistance;

  const int each_point = operands_read(in, kEachPoint);
  const int each_block = operands_read(in, kEachPoint | kEachBlock);
  const float identity = in[kByMax] ? float_of(0xff800000u) : 0.0f;
  const int in_band = operands_in_band(in), output = in[kInPlace] ? 1 << kOut : 0;
  Operands<V> operands;
  Row<float, V> result, gathered;
  result.fill(0.0f);
  operands.a.fill(float_of(in[immediate(kA)]));
  operands.b.fill(float_of(in[immediate(kB)]));
  operands.c.fill(float_of(in[immediate(kC)]));
  operands.previous.fill(0.0f);
  gathered.fill(0.0f);
  Walk walk(in);
  Point at;
  walk.locate(in, at);
  int unread = each_block | output, slot = 0, wait_left = 0, fold = 0;
  bool waiting = false, first_block = true, done = false, non_finite = false;

  BAPIPE_PROBE(begin_loop("vector"));
  BAPIPE_ALLOW_REUSE(partials, reuse);
vector_cycles:
  while (!done) {
#pragma HLS pipeline II=1
#pragma HLS dependence variable=tensors.own type=inter dependent=false
#pragma HLS dependence variable=state type=inter dependent=false
#pragma HLS dependence variable=partials type=inter direction=RAW distance=reuse dependent=true
    if (waiting) {
      waiting = wait_left-- != 1;
      BAPIPE_PROBE(tick());
      continue;
    }
    const int fetched = unread & in_band, own = unread & ~in_band;
    if (fetched) read_operand<Config, true>(in, at, fetched, tensors, state, operands);
    if (own) read_operand<Config, false>(in, at, own, tensors, state, operands);
    unread = (fetched & (fetched - 1)) | (own & (own - 1));
    if (unread == 0) {
      Row<float, V / kFolds> a, b, c, other, part;
      take_fold(operands.a, fold, a);
      take_fold(operands.b, fold, b);
      take_fold(operands.c, fold, c);
      apply_lanes(in[kFunction], a, b, c, part);
      if (in[kFunction] >= kDivide) {
        part[0] = apply_narrow<Config::kNarrowFunctions>(
            in[kFunction], a[0], b[0], c[0], seed ^ in[kSalt], first_sample + at[kB], at[kA]);
      }
      const bool exists = inside(in, at), accumulates = !first_block || in[kResumes];
      if (!exists) part.fill(identity);
      Row<float, V> carried;
      if (!first_block) {
        read_values(partials, slot * kSlot, V, carried);
      } else if (accumulates) {
        carried = operands.previous;
      } else {
        carried = operands.c;
      }
      take_fold(carried, fold, other);
      if (accumulates || (exists && in[kFunction] == kMultiplyAdd)) {
        combine_lanes<Config>(accumulates && in[kByMax], other, part);
      }
      put_fold(part, fold, result);
      fold = kFolds > 1 && !fold && !in[kNarrow];
      if (fold) {
        BAPIPE_PROBE(tick());
        continue;
      }
      const bool last_block = walk.sums.at_last();
      if (!last_block) write_values(partials, slot * kSlot, V, result);

      const unsigned address = at[kOut];
      const int lanes = in[kNarrow] ? L : remaining(in, at, kLane, V);
      ++slot;
      unread = each_point;
      if (walk.rows.advance(in)) {
        slot = 0;
        unread = each_block;
        first_block = walk.sums.advance(in);
        if (first_block) done = walk.outer.advance(in);
        waiting = !first_block && in[kIdleCycles] != 0;
        wait_left = in[kIdleCycles];
      }
      if (first_block) unread |= output;
      walk.locate(in, at);

      if (last_block) {
        if (in[kNarrow]) {
          gathered[address % L] = result[0];
        } else {
          gathered = result;
          zero_from(lanes, gathered);
        }
        if (!in[kNarrow] || done || unsigned(at[kOut]) / L != address / L) {
          non_finite |= any_non_finite<V>(gathered);
          if (in[kRectifies]) rectify(gathered);
          write_to(in[space(kOut)] == kState, tensors, state, address, lanes, gathered);
          gathered.fill(0.0f);
        }
      }
    }
    BAPIPE_PROBE(tick());
  }
  BAPIPE_PROBE(end_loop(Config::kVectorDepth));
  return non_finite;
}

}  // namespace bapipe
#endif
