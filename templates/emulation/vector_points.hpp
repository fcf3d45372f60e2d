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

// A narrow instruction has N = 1, and any other the whole unit's lanes.
template <class Config, int N, class Memory, class State, class Partials>
struct Points {
  static constexpr int L = Config::kLanes;
  const Memory memory;
  State& state;
  Partials& partials;

  template <class Control, class Operands>
  BAPIPE_UNIT void run(const Instruction& __restrict in, Control& __restrict control,
                       const Operands& __restrict of_block, Row<float, L>& __restrict gathered,
                       NonFinite<L>& __restrict non_finite) const {
    const bool by_max = Config::kReducesByMax && in[kByMax];
    const bool first_block = control.first_block(), last_block = control.last_block();
    const bool accumulates = !first_block || in[kResumes];
    Row<float, N> a, b, c;
    copy_if(true, of_block.a, a), copy_if(true, of_block.b, b), copy_if(true, of_block.c, c);
    control.skip_to_last_point(in, [&](const Point& at, const Point& next, int slot) {
      const bool exists = inside(in, at);
      if (in[reads(kA)] & kEachPoint) {
        read(in, at, kA, exists, a);
        copy_if(in[kTwin], a, b);
      }
      if (in[reads(kB)] & kEachPoint) read(in, at, kB, exists, b);
      if (in[reads(kC)] & kEachPoint) read(in, at, kC, exists, c);

      Row<float, N> other, result;
      apply_lanes(in[kFunction], a, a, b, c, other, result);
      broadcast_if(!exists, by_max ? float_of(0xff800000u) : 0.0f, result);
      if (first_block && accumulates) read(in, at, kOut, true, other);
      if (!first_block) copy_lanes<N>(lanes_of(slot), 0, other, 0);
      combine_lanes<Config>(accumulates || (exists && in[kFunction] == kMultiplyAdd),
                            accumulates && by_max, other, result);

      const unsigned address = at[kOut];
      if (!last_block) {
        float* kept = lanes_of(slot);
        copy_lanes<N>(result, 0, kept, 0);
      } else if (N > 1) {
        store(in, address, remaining(in, at, kLane, N), result, non_finite);
      } else {
        put(address % L, result[0], gathered);
        if (unsigned(next[kOut]) / L == address / L) return;
        store(in, address, L, gathered, non_finite);
        clear_if(true, gathered);
      }
    });
  }

  float* lanes_of(int slot) const { return reinterpret_cast<float*>(&partials[0][slot]); }

  void read(const Instruction& in, const Point& at, int which, bool exists,
            Row<float, N>& operand) const {
    const unsigned address = at[which];
    const bool in_band = which != kOut && in[space(which)] >= kBand;
    const auto* words = in[space(which)] == kState ? words_of(state) : words_of(memory.own);
    if (!exists) return operand.fill(0.0f);
    if (N == 1 || (which != kOut && in[reads(which)] & kOneValue)) {
      if (!in_band) return operand.fill(words[address / L].lane[address % L]);
      Row<float, L> word;
      read_band<Config>(memory.fetched, address, L, word);
      return operand.fill(word[address % L]);
    }
    read_whole(in_band, words, address, remaining(in, at, kLane, N), operand);
  }

  template <int V>
  void read_whole(bool in_band, const Word<L>* words, unsigned address, int lanes,
                  Row<float, V>& operand) const {
    if (in_band) return read_band<Config>(memory.fetched, address, lanes, operand);
    read_in_order(words + address / L, lanes, operand);
  }
  void read_whole(bool, const Word<L>*, unsigned, int, Row<float, 1>&) const {}

  template <int V>
  void store(const Instruction& in, unsigned address, int lanes, Row<float, V>& values,
             NonFinite<L>& non_finite) const {
    non_finite.watch(values, Fanned<Small, V>(clamped<V>(lanes)));
    if (Config::kClips && in[kCeiling]) clip_at(in[kCeiling], values);
    trim(lanes, in[kRectifies], values);
    write_to(in[space(kOut)] == kState, memory, state, address, lanes, values);
  }
  void store(const Instruction&, unsigned, int, Row<float, 1>&, NonFinite<L>&) const {}
};

// Takes a plain instruction from the start of a point within a block to that of the block's last.
template <class Config, class Memory, class State, class Partials, class... Rest>
void run_points(const Instruction& in, const Memory& memory, State& state, Partials& partials,
                Rest&... rest) {
  if (in[kNarrow]) {
    Points<Config, 1, Memory, State, Partials>{memory, state, partials}.run(in, rest...);
  } else {
    constexpr int V = Config::kVectorLanes;
    Points<Config, V, Memory, State, Partials>{memory, state, partials}.run(in, rest...);
  }
}

}  // namespace bapipe
#endif
