// The P by Q multipliers, the tile of B that they hold, and the shadow tile that comes next.
#ifndef BAPIPE_TILE_HPP
#define BAPIPE_TILE_HPP

#include "formats.hpp"
#include "transposer.hpp"

namespace bapipe {

// N values in a format, with an exponent for each word of L.
template <class Format, int L, int N>
struct Quantised {
  using Stored = typename Format::Stored;
  Row<typename Format::Value, N> value;
  Row<int, N / L> exponent;

  // Gives each word its own exponent. With `same_square`, that is no less than the one that it had
  // for the line before. The words after the first `count` values are zero.
  template <class Values>
  void quantise(const Values& values, int count = N, bool same_square = false) {
#pragma HLS inline
    for (int w = 0; w < N / L; ++w) {
#pragma HLS unroll
      if (w * L >= count) {
        exponent[w] = 0;
        value.template clear<L>(w);
        continue;
      }
      const int shared = larger(same_square ? exponent[w] : 0, largest_exponent<L>(values, w * L));
      exponent[w] = shared;
      for (int i = 0; i < L; ++i) {
#pragma HLS unroll
        value[w * L + i] = Format::quantise(values[w * L + i], shared);
      }
    }
  }

  template <int Size>
  void pack(Row<Stored, Size>& words) const {
#pragma HLS inline
    for (int w = 0; w < Size / (L + 1); ++w) {
#pragma HLS unroll
      words[w * (L + 1) + L] = Stored(exponent[w]);
      for (int i = 0; i < L; ++i) {
#pragma HLS unroll
        words[w * (L + 1) + i] = Stored(value[w * L + i]);
      }
    }
  }

  template <int Size>
  void unpack(const Row<Stored, Size>& words) {
#pragma HLS inline
    for (int w = 0; w < Size / (L + 1); ++w) {
#pragma HLS unroll
      exponent[w] = words[w * (L + 1) + L] & 0xff;
      for (int i = 0; i < L; ++i) {
#pragma HLS unroll
        value[w * L + i] = words[w * (L + 1) + i];
      }
    }
  }

  // Integers hide infinity and NaN, so the exponents have to be asked.
  bool non_finite() const {
#pragma HLS inline
    bool found = false;
    for (int w = 0; w < N / L; ++w) {
#pragma HLS unroll
      found |= exponent[w] == kNonFiniteExponent;
    }
    return Format::kSharesExponents && found;
  }
};

// P by Q registers, with an exponent for each L values down a column.
template <class Format, int L, int P, int Q>
struct Cells {
  typename Format::Value value[P][Q];
  int exponent[P / L][Q];  // synthesis keeps only the eight bits that are ever set

  // An instruction loads only the rows and columns that it needs. The others must be zero.
  Cells() {
#pragma HLS inline
#pragma HLS array_partition variable=value type=complete dim=0
#pragma HLS array_partition variable=exponent type=complete dim=0
    for (int p = 0; p < P; ++p) {
#pragma HLS unroll
      for (int q = 0; q < Q; ++q) {
#pragma HLS unroll
        value[p][q] = 0;
        exponent[p / L][q] = 0;
      }
    }
  }
};

// Which cells of the tile a line of values is loaded into.
enum Loading {
  kRow,
  kColumn,
  kColumns  // from the transposer: columns step, step + P and so on, end to end
};

// The next tile is loaded into shadow registers while the present one multiplies. Within a cycle,
// multiply, then swap, then load: each then reads registers only, and no cell has a multiplexer.
template <class Format, int L, int P, int Q>
class Tile {
 public:
  static_assert(L % 2 == 0 && P % L == 0 && Q % L == 0, "the array is made of whole words");

  // Only shared exponents make B go through the transposer, which must then span Q columns.
  static constexpr int kSquares = Format::kSharesExponents ? (Q + P - 1) / P : 1;
  static constexpr int kLine = larger(kSquares * P, Q);
  using Line = Quantised<Format, L, kLine>;

  // The sums of word `w` of the columns, for a row that has `count` values.
  template <bool FabricAdders>
  void multiply(const Line& a, int count, int w, Row<float, L>& result) const {
#pragma HLS inline
    Row<float, P> blocks;
    for (int block = 0; block < P / L; ++block) {
#pragma HLS unroll
      if (block * L >= count) {
        blocks.template clear<L>(block);
        continue;
      }
      for (int i = 0; i < L; ++i) {
#pragma HLS unroll
        blocks[block * L + i] =
            Format::template dot<L, FabricAdders>(a, present_, block, w * L + i);
      }
    }
    for (int i = 0; i < L; ++i) {
#pragma HLS unroll
      result[i] = Tree<OfBlock, 0, P / L, FabricAdders>::sum(blocks, i);
    }
  }

  void swap() {
#pragma HLS inline
    for (int p = 0; p < P; ++p) {
#pragma HLS unroll
      for (int q = 0; q < Q; ++q) {
#pragma HLS unroll
        present_.value[p][q] = shadow_.value[p][q];
      }
    }
    for (int w = 0; w < P / L; ++w) {
#pragma HLS unroll
      for (int q = 0; q < Q; ++q) {
#pragma HLS unroll
        present_.exponent[w][q] = shadow_.exponent[w][q];
      }
    }
  }

  // Rotated by the step, the line becomes a bus along the diagonals. Cell (p, q) takes
  // bus[(p + q) % kLine] however it is loaded, so only its enable depends on `how`.
  void load(Loading how, int step, Line& line) {
#pragma HLS inline
    Rotator<kLine>::rotate(line.value, step);
    Row<typename Format::Value, 2 * kLine> bus;
    for (int i = 0; i < kLine; ++i) {
#pragma HLS unroll
      bus[i] = bus[i + kLine] = line.value[i];
    }
    if (how == kRow) {
      for (int p = 0; p < P; ++p) {
#pragma HLS unroll
        if (p == step) set_row(p, bus, line);
      }
    } else {
      for (int q = 0; q < Q; ++q) {
#pragma HLS unroll
        if ((how == kColumn ? q : q % P) == step) set_column(q, how == kColumns, bus, line);
      }
    }
  }

 private:
  struct OfBlock {
    template <int I>
    static float at(const Row<float, P>& blocks, int i) {
#pragma HLS inline
      return blocks[I * L + i];
    }
  };

  // A row of stored weights. The first row of a block exists if any does, and gives the exponent.
  // The test stays out of the loops over lanes: GCC 12 with AVX2 miscompiles it there.
  template <class Bus>
  void set_row(int p, const Bus& bus, const Line& line) {
#pragma HLS inline
    for (int q = 0; q < Q; ++q) {
#pragma HLS unroll
      shadow_.value[p][q] = bus[p + q];
    }
    if (p % L != 0) return;
    for (int q = 0; q < Q; ++q) {
#pragma HLS unroll
      shadow_.exponent[p / L][q] = line.exponent[q / L];
    }
  }

  template <class Bus>
  void set_column(int q, bool end_to_end, const Bus& bus, const Line& line) {
#pragma HLS inline
    for (int p = 0; p < P; ++p) {
#pragma HLS unroll
      shadow_.value[p][q] = bus[p + q];
    }
    for (int w = 0; w < P / L; ++w) {
#pragma HLS unroll
      const int first = line.exponent[w], own = line.exponent[q / P % kSquares * (P / L) + w];
      shadow_.exponent[w][q] = end_to_end ? own : first;
    }
  }

  Cells<Format, L, P, Q> present_, shadow_;
};

}  // namespace bapipe
#endif
