// The vector unit's cycles a whole point at a time, for the fast emulation at -O3.
//
// Between its first and its last point, a block does the same for each. A processor has no ports to
// wait for, so it reads all of a point's operands at once. The lanes are the hardware's.
#ifndef BAPIPE_VECTOR_POINTS_HPP
#define BAPIPE_VECTOR_POINTS_HPP

#include "../engine/bands.hpp"
#include "../engine/functions.hpp"
#include "../engine/vector_control.hpp"

namespace bapipe {

// Whether it needs only what every lane has.
inline bool is_plain(const Instruction& in) {
  return in[kUnary] == kIdentity && in[kFunction] < kDivide && !in[kAcross];
}

template <class Config, int Which, class Memory, class State, int V>
void read_for_point(const Instruction& in, const Point& at, bool exists, bool one_value,
                    const Memory& memory, const State& state, Row<float, V>& operand) {
  constexpr int L = Config::kLanes;
  const int lanes = !exists ? 0 : one_value ? L : remaining(in, at, kLane, V);
  if (in[space(Which)] >= kBand && Which != kOut) {
    read_band<Config>(memory.fetched, at[Which], lanes, operand);
    if (one_value) broadcast(operand[unsigned(at[Which]) % L], operand);
    return;
  }
  const Word<L>* const words = in[space(Which)] == kState ? words_of(state) : words_of(memory.own);
  const unsigned address = at[Which];
  if (one_value) return broadcast(exists ? words[address / L].lane[address % L] : 0.0f, operand);
  read_in_order(words + address / L, lanes, operand);
}

template <class Config, class Control, class Operands, class Memory, class State, class Partials>
BAPIPE_UNIT void run_points(const Instruction& __restrict in, Control& __restrict control,
                            const Operands& __restrict of_block,
                            Row<float, Config::kLanes>& __restrict gathered, const Memory memory,
                            State& state, Partials& partials,
                            NonFinite<Config::kLanes>& __restrict non_finite) {
  constexpr int L = Config::kLanes, V = Config::kVectorLanes;
  const bool narrow = in[kNarrow], by_max = Config::kReducesByMax && in[kByMax];
  const bool first_block = control.first_block(), last_block = control.last_block();
  const bool accumulates = !first_block || in[kResumes];
  Row<float, V> a, b, c;
  a = of_block.a, b = of_block.b, c = of_block.c;
  control.skip_to_last_point(in, [&](const Point& at, const Point& next, int slot) {
    const bool exists = inside(in, at);
    const int of_a = in[reads(kA)], of_b = in[reads(kB)], of_c = in[reads(kC)];
    if (of_a & kEachPoint) {
      read_for_point<Config, kA>(in, at, exists, of_a & kOneValue, memory, state, a);
      copy_if(in[kTwin], a, b);
    }
    if (of_b & kEachPoint) {
      read_for_point<Config, kB>(in, at, exists, of_b & kOneValue, memory, state, b);
    }
    if (of_c & kEachPoint) {
      read_for_point<Config, kC>(in, at, exists, of_c & kOneValue, memory, state, c);
    }

    Row<float, V> other, result;
    apply_lanes(in[kFunction], a, a, b, c, other, result);
    broadcast_if(!exists, by_max ? float_of(0xff800000u) : 0.0f, result);
    if (!first_block) {
      read_slot(partials, slot, V, other);
    } else if (accumulates) {
      read_for_point<Config, kOut>(in, at, true, narrow, memory, state, other);
    }
    combine_lanes<Config>(accumulates || (exists && in[kFunction] == kMultiplyAdd),
                          accumulates && by_max, other, result);
    if (!last_block) return write_slot(partials, slot, V, result);

    const unsigned address = at[kOut];
    if (narrow) {
      put(address % L, result[0], gathered);
      if (unsigned(next[kOut]) / L == address / L) return;
      copy_if(true, gathered, result);
      clear_if(true, gathered);
    }
    const int lanes = narrow ? L : remaining(in, at, kLane, V);
    non_finite.watch(result, Fanned<Small, V>(clamped<V>(lanes)));
    if (Config::kClips && in[kCeiling]) clip_at(in[kCeiling], result);
    trim(lanes, in[kRectifies], result);
    write_to(in[space(kOut)] == kState, memory, state, address, lanes, result);
  });
}

}  // namespace bapipe
#endif
