// The MAC array: every product of every layer, forward and backward, in one loop at II=1.
//
// A cycle has three parts. The feed reads a line, may transpose it, and quantises it. The grid
// multiplies it by the tile, or loads it into the next. The drain adds a row of results to what
// earlier tiles left, or to a bias, and stores it. The feed's quantisers also refresh the packed
// weights.
//
// A memory's read port belongs to one stage of the pipeline. In block floating point that of the
// state is the drain's, so B never lies in the state. Float weights do lie there, so their feed
// has the port, and also reads the gradient for the drain.
#ifndef BAPIPE_ARRAY_HPP
#define BAPIPE_ARRAY_HPP

#include "array_control.hpp"
#include "bands.hpp"
#include "grid.hpp"
#include "transposer.hpp"

namespace bapipe {

template <class Config>
using GridOf = Grid<typename Config::Format, Config::kLanes, Config::kArrayRows,
                    Config::kArrayColumns, Config::kFabricAdders>;

// How many of a float's top bits a format uses: the sign, the exponent and, for block floating
// point, enough of the fraction to round a mantissa.
template <class Format>
constexpr int bits_used() {
  return Format::kSharesExponents ? 8 + 8 * sizeof(typename Format::Stored) : 32;
}

template <class Config>
class Feed {
 public:
  using Format = typename Config::Format;
  using Line = typename GridOf<Config>::Line;
  static constexpr int L = Config::kLanes, P = Config::kArrayRows, Q = Config::kArrayColumns;
  static constexpr int kLine = GridOf<Config>::kLine, kTransposed = GridOf<Config>::kSquares * P;
  static constexpr int G = smaller(L, Format::kGroup);
  static constexpr bool kShares = Format::kSharesExponents;

  Feed() {
#pragma HLS inline
    exponents_.fill(0);
  }

  bool met_non_finite() const { return non_finite_; }

  // Gives the row of A for this cycle, and the line of B. In a float format it also leaves the
  // gradient that is being added to in `stored`.
  template <class Memory, class State, class Weights, class Squares>
  void run(const Instruction& in, const Route& route, const ArrayCycle& now, const Memory& memory,
           const State& state, Weights& weights, Squares& squares, Row<float, kLine>& stored,
           Line& a, Line& b) {
#pragma HLS inline
    const bool from_memory = now.reads_b && !route.b_in_state && !route.packed;
    Row<float, kLine> values;
    if (needed(from_memory || now.reads_a)) {
      read_values(memory, from_memory ? now.b_address : now.a_address,
                  from_memory ? now.b_lanes : now.a_lanes, values);
    }
    if (!kShares) load_floats(in, route, now, state, values, stored, b);

    // One set of quantisers serves A's rows and, when no row needs it, B's lines.
    const bool has_b = kShares && (route.packs ? now.reads_b : now.loads && !route.packed);
    const bool enters = now.reads_b ? route.transposes_b : route.transposes_a && now.reads_a;
    const bool leaves = now.transposes_b || (route.transposes_a && now.emits);
    Transposer<P, kTransposed, G, bits_used<Format>()>::run(
        squares, {enters, leaves, now.reads_b, has_b, odd_pass_, now.step, in[kTileLines]}, values);
    odd_pass_ ^= now.ends_pass;
    if (needed(has_b || now.emits)) {
      const bool same_square = route.packs && (now.stores_b || now.step != 0);
      a.quantise(values, has_b ? kLine : depth(route, now), same_square, exponents_);
      copy_if(has_b, a.exponent, exponents_);
      non_finite_ |= (has_b || now.emits) && a.non_finite();
    }
    if (kShares) exchange_packed(route, now, weights, a, b);
  }

  // How many values of this cycle's row of A may be other than zero.
  static int depth(const Route& route, const ArrayCycle& now) {
#pragma HLS inline
    return kShares && !route.transposes_a ? now.a_lanes : P;
  }

 private:
  // Floats need no quantiser, so B has a path of its own, from the state or from `values`.
  template <class State>
  void load_floats(const Instruction& in, const Route& route, const ArrayCycle& now,
                   const State& state, const Row<float, kLine>& values, Row<float, kLine>& stored,
                   Line& b) {
#pragma HLS inline
    const bool from_state = now.reads_b && route.b_in_state;
    const bool reads_gradient = now.emits && in[kInPlace];
    if (needed(from_state || reads_gradient)) {
      read_values(state, from_state ? now.b_address : now.out_address,
                  from_state       ? now.b_lanes
                  : reads_gradient ? now.out_lanes
                                   : 0,
                  stored);
    }
    if (!needed(now.loads)) return;
    Row<float, kLine> line;
    if (needed(!from_state)) line = values;
    copy_if(from_state, stored, line);
    if (kIsHardware) Rotator<G>::rotate(line, now.step);
    b.quantise(line, kLine, false, exponents_);
  }

  // Stores the quantised line as packed weights, or loads B from them, or else takes it as B.
  template <class Weights>
  void exchange_packed(const Route& route, const ArrayCycle& now, Weights& weights, const Line& a,
                       Line& b) {
#pragma HLS inline
    const bool unpacks = now.loads && route.packed;
    if (needed(unpacks)) {
      Row<typename Format::Stored, packed_size(L, kLine)> words;
      read_words(weights, unsigned(now.b_address) / L, unpacks ? words_for<L>(now.b_lanes) : 0,
                 words);
      b.unpack(words);
      non_finite_ |= b.non_finite();
    }
    if (needed(now.loads)) {
      copy_if(!route.packed, a.value, b.value);
      copy_if(!route.packed, a.exponent, b.exponent);
    }
    // A stage with no weights has one row of registers in their place, which is never written.
    constexpr bool kHasWeights = sizeof(weights[0]) > sizeof(weights[0][0]);
    if (kHasWeights && route.packs && now.stores_b) {
      Row<typename Format::Stored, packed_size(L, Q)> words;
      a.pack(words);
      write_words(weights, unsigned(now.packed_address) / L, words_for<L>(now.b_lanes), words);
    }
  }

  Row<Small, kLine / L> exponents_;  // of the line of B before
  bool odd_pass_ = false;
  bool non_finite_ = false;
};

// Reads `count` values from the state, or else from a slot of the partial sums. Each lane has one
// multiplexer and one mask for both.
template <int L, int Pieces, int Depth, int Banks, class Partials, int N>
void read_state_or_slot(bool in_state, const Word<L> (&state)[Pieces][Depth][Banks],
                        unsigned address, const Partials& partials, unsigned slot, int count,
                        Row<float, N>& values) {
#pragma HLS inline
#ifdef BAPIPE_FAST
  read_in_order(in_state ? words_of(state) + address / L : partials[0][slot], count, values);
#else
  float offered[Banks + 1][L];
#pragma HLS array_partition variable=offered type=complete dim=0
  if (needed(in_state)) read_banks<0>(state, address / L, in_state ? count : 0, offered);
  for (int w = 0; w < N / L; ++w) {
#pragma HLS unroll
    if (!needed(w * L < count)) {
      values.template clear<L>(w);
      continue;
    }
    if (needed(!in_state)) read_bank(partials, slot, w, !in_state && w * L < count, offered[Banks]);
    const Fanned<Small, L> source(in_state ? (address / L + w) % Banks : Banks);
    const Fanned<Small, L> kept(clamped<L>(count - w * L));
    BAPIPE_LANES for (int i = 0; i < L; ++i) {
#pragma HLS unroll
      values[w * L + i] = masked(offered[source[i]][i], i, kept[i]);
    }
  }
#endif
}

// What a row of results is added to: the gradient, the bias, or the sums of earlier tiles.
template <class Config, int N, class State, class Partials>
void read_earlier(const Instruction& in, const ArrayCycle& now, const State& state,
                  const Partials& partials, const Row<float, N>& stored,
                  Row<float, Config::kArrayColumns>& earlier) {
#pragma HLS inline
  const bool in_place = in[kInPlace], has_partials = !in_place && !now.first_tile;
  const int lanes = now.emits ? now.out_lanes : 0;
  if (Config::Format::kSharesExponents) {
    const bool starts_from_zero = !in_place && now.first_tile && in[space(kC)] != kState;
    read_state_or_slot(!has_partials, state, in_place ? now.out_address : now.bias_address,
                       partials, now.slot, starts_from_zero ? 0 : lanes, earlier);
  } else {
    if (needed(!in_place)) read_slot(partials, now.slot, has_partials ? lanes : 0, earlier);
    copy_if(in_place, stored, earlier);
  }
}

// Keeps the first `count` values, unless it `rectifies` and they are negative. One gate does both.
// Minus infinity and NaN stay, so that they are noticed. The word starts at column `first`.
template <int N, int Q>
void keep_results(int count, const Fanned<bool, Q>& rectifies, int first, Row<float, N>& values) {
#pragma HLS inline
  if (!kIsHardware) {  // As integers, the finite negative floats lie below minus infinity.
    const int32_t least = int32_t(rectifies[first] ? 0xff800000u : 0x80000000u);
    BAPIPE_LANES for (int i = 0; i < N; ++i) {
      const int32_t bits = bits_of(values[i]);
      values[i] = masked(float_of(bits < least ? 0 : bits), i, count);
    }
    return;
  }
  const Fanned<Small, N> kept(clamped<N>(count));
  BAPIPE_LANES for (int i = 0; i < N; ++i) {
#pragma HLS unroll
    const uint32_t bits = bits_of(values[i]);
    const bool is_negative = bits >> 31 & !non_finite_bit(values[i]);
    const bool is_cut = rectifies[first + i] & is_negative, is_kept = (i < kept[i]) & !is_cut;
    values[i] = float_of(bits & (is_kept ? ~0u : 0u));
  }
}

// Adds the grid's row of results to what came before it, and stores it.
template <class Config, class Line, int N, class Memory, class State, class Partials>
void drain(const Instruction& in, const ArrayCycle& now, const GridOf<Config>& grid, const Line& a,
           int depth, const Row<float, N>& stored, const Memory& memory, State& state,
           Partials& partials, NonFinite<Config::kLanes>& non_finite) {
#pragma HLS inline
  constexpr int L = Config::kLanes, Q = Config::kArrayColumns;
  const int lanes = now.emits ? now.out_lanes : 0;
  Row<float, Q> result;
  read_earlier<Config>(in, now, state, partials, stored, result);
  const Fanned<bool, Q> rectifies(in[kRectifies] && now.last_tile);
  for (int w = 0; w < Q / L; ++w) {
#pragma HLS unroll
    if (!needed(w * L < lanes)) break;
    Row<float, L> sums;
    grid.sum(a, depth, w, result, sums);
    keep_results(lanes - w * L, rectifies, w * L, sums);
    non_finite.watch(sums);
    copy_lanes<L>(sums, 0, result, w * L);
  }
  if (in[kInPlace] || now.last_tile) {
    write_to(in[kInPlace], memory, state, now.out_address, lanes, result);
  } else {
    write_slot(partials, now.slot, lanes, result);
  }
}

inline Loading loading_of(const Instruction& in, const Route& route) {
#pragma HLS inline
  return route.transposes_b ? kColumns : in[kArrayMode] == kTransposeB ? kColumn : kRow;
}

// Returns whether it met infinity or NaN.
template <class Config, class Tensors, class State, class Weights, class Partials, class Fetched,
          class Spilled>
BAPIPE_UNIT bool run_array(const Instruction& in, Tensors& tensors, State& state, Weights& weights,
                           Partials& partials, const Fetched& fetched, Spilled& spilled) {
#pragma HLS inline off
  constexpr int P = Config::kArrayRows;
  const int reuse = Config::kArrayReuse;
  const int in_place_reuse = Config::kInPlaceReuse;
  const auto memory = with_bands<Config, Config::kUsesDram>(in, tensors, fetched, spilled);
  uint32_t squares[kIsHardware ? P : 2 * P][Feed<Config>::kTransposed];
#pragma HLS array_partition variable=squares type=complete dim=2
#pragma HLS bind_storage variable=squares type=ram_s2p impl=lutram

  const Route route(in, Config::Format::kSharesExponents);
  const Loading loading = loading_of(in, route);
  ArrayControl<Config> control(in, route);
  Feed<Config> feed;
  NonFinite<Config::kLanes> non_finite;

  BAPIPE_PROBE(begin_loop("array"));
  BAPIPE_ALLOW_REUSE(partials, reuse);
  BAPIPE_ALLOW_REUSE(state, in_place_reuse);
array_cycles:
  while (!control.done()) {
#pragma HLS pipeline II=1
#pragma HLS dependence variable=tensors type=inter direction=RAW dependent=false
#pragma HLS dependence variable=weights type=inter direction=RAW dependent=false
#pragma HLS dependence variable=weights type=intra dependent=false
#pragma HLS dependence variable=partials type=inter direction=RAW distance=reuse dependent=true
#pragma HLS dependence variable=state type=inter direction=RAW distance=in_place_reuse dependent=true
    const ArrayCycle now = control.next(in);
    Row<float, Feed<Config>::kLine> stored;
    typename GridOf<Config>::Line a, b;
    feed.run(in, route, now, memory, state, weights, squares, stored, a, b);

    const int depth = now.emits ? feed.depth(route, now) : 0;
    GridOf<Config> grid;
    if (needed(now.emits || now.swaps || now.loads)) {
      grid.run({depth, now.out_lanes, now.swaps, now.loads, loading, now.step, in[kTileLines]}, a,
               b);
    }
    if (needed(now.emits)) {
      drain<Config>(in, now, grid, a, depth, stored, memory, state, partials, non_finite);
    }
    BAPIPE_PROBE(tick());
  }
  BAPIPE_PROBE(end_loop(Config::kArrayDepth));
  return feed.met_non_finite() || non_finite.any();
}

}  // namespace bapipe
#endif
