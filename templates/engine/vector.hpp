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
//
// With kAcross, a narrow reduction reads a word a point, and keeps a partial result in each lane.
// It ends with log2(L) more blocks, each of which combines neighbouring lanes.
#ifndef BAPIPE_VECTOR_HPP
#define BAPIPE_VECTOR_HPP

#include "bands.hpp"
#include "function_lanes.hpp"
#include "functions.hpp"
#include "vector_control.hpp"

#ifdef BAPIPE_SPECIALISED
#include "../emulation/vector_points.hpp"
#endif

namespace bapipe {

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

// What one of the two ports has read in this cycle.
template <int V>
struct Port {
  Row<float, V> values;
  float one;
  Small of_words = 0, of_one = 0;  // a bit for each operand that takes `values`, or `one`
};

// Reads the first of the `wanted` operands, if there is one.
template <class Config, bool FromBand, class Memory, class State, int V>
void read_operand(const Instruction& in, const Point& at, Small wanted, const Memory& memory,
                  const State& state, Port<V>& port) {
#pragma HLS inline
  constexpr int L = Config::kLanes;
  port.one = 0.0f;
  if (!needed(wanted)) return;
  const int which = wanted & 1 ? kA : wanted & 2 ? kB : wanted & 4 ? kC : kOut;
  const int how = which != kOut ? of_operand(in, kReads, which) : in[kNarrow] ? kOneValue : 0;
  const unsigned address = of_operand(at, kA, which);
  const bool exists = which == kOut ? in[kResumes] != 0 : (how & kEachBlock) || inside(in, at);
  const int lanes = !wanted || !exists ? 0 : how & kOneValue ? L : remaining(in, at, kLane, V);
  if (FromBand) {
    read_band<Config>(memory.fetched, address, lanes, port.values);
  } else {
    const bool in_state = of_operand(in, kSpace, which) == kState;
    read_from(in_state, memory.own, state, address, lanes, port.values);
  }
  port.one = port.values[address % L];
  const Small of_a = in[kTwin] ? 1 << kA | 1 << kB : 1 << kA;
  const Small takers = wanted & 1 ? of_a : wanted & 2 ? 1 << kB : wanted & 4 ? 1 << kC : wanted;
  port.of_one = how & kOneValue ? takers : 0;
  port.of_words = how & kOneValue ? 0 : takers;
}

// A lane chooses among three values. The third is the same for all lanes.
template <int Which, int V>
void take_operand(const Instruction& in, const Port<V>& band, const Port<V>& own,
                  Row<float, V>& operand) {
#pragma HLS inline
  const bool is_read = in[reads(Which)] != 0 || (Which == kB && in[kTwin]);
  const bool is_set = kIsHardware && !is_read;  // the fast emulation sets it only once
  const float one = band.of_one >> Which & 1 ? band.one : own.one;
  copy_if(band.of_words >> Which & 1, band.values, operand);
  copy_if(own.of_words >> Which & 1, own.values, operand);
  broadcast_if(is_set | ((band.of_one | own.of_one) >> Which & 1),
               is_set ? float_of(in[immediate(Which)]) : one, operand);
}

// The half of `whole` that a folded unit works on in this cycle.
template <int V, int H>
void take_fold(const Row<float, V>& whole, bool fold, Row<float, H>& part) {
#pragma HLS inline
  Row<float, H> high;
  copy_lanes<H>(whole, 0, part, 0);
  copy_lanes<H>(whole, V - H, high, 0);
  if (H < V) copy_if(fold, high, part);
}

template <int V, int H>
void put_fold(const Row<float, H>& part, bool fold, Row<float, V>& whole) {
#pragma HLS inline
  if (H < V) copy_if(!fold, part, whole);
  copy_lanes<H>(part, 0, whole, V - H);
}

// Returns whether it wrote infinity or NaN.
template <class Config, class Tensors, class State, class Partials, class Fetched, class Spilled>
BAPIPE_UNIT bool run_vector(const Instruction& in, uint32_t seed, int first_sample,
                            Tensors& tensors, State& state, Partials& partials,
                            const Fetched& fetched, Spilled& spilled) {
#pragma HLS inline off
  constexpr int L = Config::kLanes, V = Config::kVectorLanes;
  static_assert(V % L == 0, "the vector unit is made of whole words");
  constexpr int kFolds = Config::kVectorFolds;
  static_assert(kFolds == 1 || kFolds == 2, "take_fold chooses between two");
  const int reuse = Config::kVectorReuse;
  // This unit moves messages, so it always has ports on the bands.
  const auto memory = with_bands<Config, true>(in, tensors, fetched, spilled);

  const bool narrow = in[kNarrow], across = Config::kReducesAcross && in[kAcross];
  const bool by_max = Config::kReducesByMax && in[kByMax];
  const bool is_unary = FunctionLanes<Config>::kExist && in[kUnary] != kIdentity;
  const float identity = by_max ? float_of(0xff800000u) : 0.0f;
  const int32_t ceiling = in[kCeiling] ? in[kCeiling] : 0x7fffffff;
  Operands<V> operands;
  operands.a.fill(kIsHardware ? 0.0f : float_of(in[immediate(kA)]));
  operands.b.fill(kIsHardware ? 0.0f : float_of(in[immediate(kB)]));
  operands.c.fill(kIsHardware ? 0.0f : float_of(in[immediate(kC)]));
  operands.previous.fill(0.0f);
  Row<float, V> result;
  result.fill(0.0f);
  Row<float, L> gathered;
  gathered.fill(0.0f);
  NonFinite<L> non_finite;
  FunctionLanes<Config> function_lanes(in, seed, first_sample);
  VectorControl<Config, FunctionLanes<Config>::kTurns> control(in);
  Point at;
  control.locate(in, at);

  BAPIPE_PROBE(begin_loop("vector"));
  BAPIPE_ALLOW_REUSE(partials, reuse);
vector_cycles:
  while (!control.done()) {
#pragma HLS pipeline II=1
#pragma HLS dependence variable=tensors type=inter direction=RAW dependent=false
#pragma HLS dependence variable=state type=inter direction=RAW dependent=false
#pragma HLS dependence variable=partials type=inter direction=RAW distance=reuse dependent=true
    Port<V> band, own;
    read_operand<Config, true>(in, at, control.unread_in_band(), memory, state, band);
    read_operand<Config, false>(in, at, control.unread_in_memory(), memory, state, own);
    take_operand<kA>(in, band, own, operands.a);
    take_operand<kB>(in, band, own, operands.b);
    take_operand<kC>(in, band, own, operands.c);
    copy_if(own.of_words >> kOut & 1, own.values, operands.previous);
    if (own.of_one >> kOut & 1) operands.previous[0] = own.one;
    if (FunctionLanes<Config>::kExist && needed(is_unary && control.has_slice())) {
      function_lanes.turn(in, at, control.slice(), operands.a);
    }

    if (needed(control.computes())) {
      const bool fold = control.second_fold(), first_block = control.first_block();
      Row<float, V / kFolds> a, factor, b, c, quick, other, part;
      const Fanned<bool, 4, 1> folds(fold);
      take_fold(operands.a, folds[0], a);
      take_fold(operands.b, folds[1], b);
      take_fold(operands.c, folds[2], c);
      factor = a;
      if (FunctionLanes<Config>::kExist) copy_if(is_unary, function_lanes.results(), factor);
      apply_lanes(in[kFunction], a, factor, b, c, quick, part);
      if (Config::kNarrowFunctions && in[kFunction] >= kDivide) {
        part[0] =
            apply_narrow<Config::kNarrowFunctions>(in[kFunction], operands.a[0], operands.b[0]);
      }
      const bool exists = inside(in, at), accumulates = !first_block || in[kResumes];
      if (Config::kReducesAcross) {
        const int count = across ? remaining(in, at, kLane, L) - (fold ? V / kFolds : 0) : V;
        fill_from(exists ? count : 0, identity, part);
      } else {
        broadcast_if(!exists, identity, part);
      }
      Row<float, V> carried;
      if (needed(!first_block)) {
        read_slot(partials, control.slot(), control.computes() && !first_block ? V : 0, carried);
      }
      copy_if(first_block && accumulates, operands.previous, carried);
      if (needed(accumulates)) take_fold(carried, folds[3], other);
      copy_if(!accumulates, quick, other);
      if (Config::kReducesAcross) pair_up_if<L>(control.pairs(), carried, other, part);
      combine_lanes<Config>(accumulates || (exists && in[kFunction] == kMultiplyAdd),
                            accumulates && by_max, other, part);
      put_fold(part, fold, result);
    }
    if (control.ends_point() && !control.last_block())
      write_slot(partials, control.slot(), V, result);

    const bool finishes = control.ends_point() && control.last_block();
    const unsigned address = at[kOut];
    const int lanes = narrow ? L : remaining(in, at, kLane, V);
    const bool moves = control.ends_point();
    control.advance(in);
    if (needed(moves)) control.locate(in, at);

    const bool writes =
        finishes && (!narrow || control.done() || unsigned(at[kOut]) / L != address / L);
    put(finishes && narrow ? address % L : L, result[0], gathered);
    if (needed(writes)) {
      Row<float, V> out;
      out = result;
      copy_if(narrow, gathered, out);
      clear_if(writes, gathered);
      non_finite.watch(out, Fanned<Small, V>(clamped<V>(writes ? lanes : 0)));
      if (Config::kClips && needed(in[kCeiling])) clip_at(ceiling, out);
      trim(lanes, in[kRectifies], out);
      if (writes) write_to(in[space(kOut)] == kState, memory, state, address, lanes, out);
    }
#ifdef BAPIPE_SPECIALISED
    if (moves && control.is_within_block() && is_plain(in)) {
      run_points<Config>(in, memory, state, partials, control, operands, gathered, non_finite);
      control.locate(in, at);
    }
#endif
    BAPIPE_PROBE(tick());
  }
  BAPIPE_PROBE(end_loop(Config::kVectorDepth));
  return non_finite.any();
}

}  // namespace bapipe
#endif
