// The MAC array: every product of every layer, forward and backward, in one loop at II=1.
// Its quantisers also refresh the packed weights from their fp32 masters.
//
// Work whose result a cycle does not use is put under a condition, and then leaves its rows
// undefined. Hardware does that work anyway, at no cost. The condition lets the emulation skip it.
#ifndef BAPIPE_ARRAY_HPP
#define BAPIPE_ARRAY_HPP

#include "array_control.hpp"
#include "memory.hpp"
#include "tile.hpp"
#include "transposer.hpp"

namespace bapipe {

// Returns whether it met infinity or NaN.
template <class Config, class Tensors, class State, class Weights, class Partials>
BAPIPE_UNIT bool run_array(const Instruction& in, Tensors& tensors, State& state, Weights& weights,
                           Partials& partials) {
#pragma HLS inline
  using Format = typename Config::Format;
  constexpr int L = Config::kLanes, P = Config::kArrayRows, Q = Config::kArrayColumns;
  constexpr int kWide = larger(P, Q), kSlot = Config::kPartialBanks * L;
  constexpr bool kShares = Format::kSharesExponents;
  const int reuse = Config::kReuseDistance;
  const int in_place_reuse = Config::kInPlaceDistance;

  const Route route(in, kShares);
  const Loading loading = route.transposes_b              ? kColumns
                          : in[kArrayMode] == kTransposeB ? kColumn
                                                          : kRow;
  const bool in_place = in[kInPlace];
  ArrayControl<P, Q> control(in, route);
  using Multipliers = Tile<Format, L, P, Q>;
  Multipliers tile;
  Transposer<P, Multipliers::kSquares> transposer;
  Row<int, Multipliers::kLine / L> exponents;  // of the line before
  exponents.fill(0);
  Row<uint32_t, L> non_finite_lanes;
  non_finite_lanes.fill(0);
  bool non_finite = false;

  BAPIPE_PROBE(begin_loop("array"));
  BAPIPE_ALLOW_REUSE(partials, reuse);
  BAPIPE_ALLOW_REUSE(state, in_place_reuse);
array_cycles:
  while (!control.done()) {
#pragma HLS pipeline II=1
#pragma HLS dependence variable=tensors.own type=inter dependent=false
#pragma HLS dependence variable=weights type=inter dependent=false
#pragma HLS dependence variable=partials type=inter direction=RAW distance=reuse dependent=true
#pragma HLS dependence variable=state type=inter direction=RAW distance=in_place_reuse dependent=true
    const ArrayCycle now = control.next(in);
    const bool from_state = now.reads_b && route.b_in_state;
    const bool from_tensors = now.reads_b && !route.b_in_state && !route.packed;
    const bool loads = route.transposes_b ? now.transposes_b : now.reads_b && !route.packs;

    // The state memory's one read port serves fp32 weights, and the gradient being added to.
    Row<float, Multipliers::kLine> values, stored, operand;
    if (from_state || (now.emits && in_place)) {
      read_values(state, from_state ? now.b_address : now.out_address,
                  from_state ? now.b_lanes : now.out_lanes, stored);
    }
    if (kShares && from_state) {
      values = stored;
    } else if (from_tensors || now.reads_a) {
      read_values(tensors, from_tensors ? now.b_address : now.a_address,
                  from_tensors ? now.b_lanes : now.a_lanes, values);
    }
    if (!kShares && loads && from_state) operand = stored;
    if (!kShares && loads && !from_state) operand = values;

    if (now.reads_b ? route.transposes_b : route.transposes_a && now.reads_a) {
      transposer.enter(now.step, now.reads_b ? Multipliers::kSquares : 1, values);
    }
    if (now.transposes_b || (route.transposes_a && now.emits)) {
      transposer.leave(now.step, now.transposes_b ? Multipliers::kSquares : 1, in[kTileLines],
                       values);
    }
    if (now.ends_pass) transposer.swap();

    // One set of quantisers serves A's rows and, when no row needs it, B's columns.
    const int depth = kShares && !route.transposes_a ? now.a_lanes : P;
    const bool has_b = kShares && (route.packs ? now.reads_b : loads && !route.packed);
    typename Multipliers::Line line;
    if (has_b || now.emits) {
      line.exponent = exponents;
      const bool same_square = route.packs && (now.stores_b || now.step != 0);
      line.quantise(values, has_b ? Multipliers::kLine : depth, same_square);
      exponents = line.exponent;
      non_finite |= line.non_finite();
    }
    if (route.packs && now.stores_b) {
      Row<typename Format::Stored, packed_size(L, Q)> words;
      line.pack(words);
      write_words(weights, unsigned(now.packed_address) / L, words_for<L>(now.b_lanes), words);
    }

    if (now.emits) {
      Row<float, Q> result;
      if (in_place) {
        for (int q = 0; q < Q; ++q) {
#pragma HLS unroll
          result[q] = stored[q];
        }
      } else {
        read_values(partials, now.slot * kSlot, now.first_tile ? 0 : now.out_lanes, result);
      }
      for (int w = 0; w < Q / L; ++w) {
#pragma HLS unroll
        if (w * L >= now.out_lanes) continue;
        Row<float, L> sums;
        tile.template multiply<Config::kFabricAdders>(line, depth, w, sums);
        for (int i = 0; i < L; ++i) {
#pragma HLS unroll
          const float sum = add<Config::kFabricAdders>(sums[i], result[w * L + i]);
          result[w * L + i] = masked(sum, i, now.out_lanes - w * L);
          non_finite_lanes[i] |= non_finite_bit(result[w * L + i]);
        }
      }
      if (in_place) {
        write_values(state, now.out_address, now.out_lanes, result);
      } else if (now.last_tile) {
        write_values(tensors, now.out_address, now.out_lanes, result);
      } else {
        write_values(partials, now.slot * kSlot, now.out_lanes, result);
      }
    }

    if (now.swaps) tile.swap();
    if (loads) {
      if (route.packed) {
        Row<typename Format::Stored, packed_size(L, kWide)> words;
        read_words(weights, unsigned(now.b_address) / L, words_for<L>(now.b_lanes), words);
        line.unpack(words);
        non_finite |= line.non_finite();
      } else if (!kShares) {
        line.quantise(operand);  // which in this format is only wires
      }
      tile.load(loading, now.step, line);
    }
    BAPIPE_PROBE(tick());
  }
  BAPIPE_PROBE(end_loop(Config::kArrayDepth));
  return non_finite || any(non_finite_lanes);
}

}  // namespace bapipe
#endif
