// Turns rows into columns, with two rotators and a small memory for each lane.
#ifndef BAPIPE_TRANSPOSER_HPP
#define BAPIPE_TRANSPOSER_HPP

#include "fan_out.hpp"

namespace bapipe {

// Within each run of Size lanes, moves lane i to lane (i + by) % Size. It has a stage for each bit
// of `by` from Stride up, where a run-time index would build a multiplexer for each lane.
template <int Size, int Stride = 1, bool = (Stride < Size)>
struct Rotator {
  template <class T, int N>
  static void rotate(Row<T, N>& row, unsigned by) {
#pragma HLS inline
    const Fanned<bool, N> moves(by & Stride);
    for (int first = 0; first < N; first += Size) {
#pragma HLS unroll
      Row<T, Size> moved;
      copy_lanes<Stride>(row, first + Size - Stride, moved, 0);
      copy_lanes<Size - Stride>(row, first, moved, Stride);
      for (int i = 0; i < Size; ++i) {
#pragma HLS unroll
        const T fresh = moved[i], old = row[first + i];
        row[first + i] = moves[first + i] ? fresh : old;
      }
    }
    Rotator<Size, 2 * Stride>::rotate(row, by);
  }
};

template <int Size, int Stride>
struct Rotator<Size, Stride, false> {
  template <class T, int N>
  static void rotate(Row<T, N>&, unsigned) {}
};

// What the transposer does in a cycle.
struct Turning {
  bool enters;   // the line is stored, as row `step`
  bool leaves;   // column `step` takes the line's place
  bool takes_b;  // the line is one of B
  bool gives_b;  // the result is a line of B
  bool odd;      // pass
  int step;
  int rows;  // that entered in the pass before
};

// Its memories take squares of P by P, side by side, by rows, while they give out those of the pass
// before by columns. A needs only the first square.
//
// The lanes lie in runs of G. Element (r, c) of a square is in memory (r + c) % G of run
// (r / G + c / G) % (P / G), so a row and a column each meet every memory once. A row takes the
// places that the column has just left. So an element's address is r in an even pass, and c in an
// odd one. A line of B stays rotated by its number within each run, as the grid's groups take it.
//
// Only the top Bits of each float pass, since a quantiser looks at no others.
template <int P, int N, int G, int Bits>
class Transposer {
 public:
  using Squares = uint32_t[kIsHardware ? P : 2 * P][N];

  template <int M>
  static void run(Squares& squares, const Turning& now, Row<float, M>& values) {
#pragma HLS inline
    if (!kIsHardware) return by_addresses(squares, now, values);
    Row<uint32_t, N> line, column;
    for (int i = 0; i < N; ++i) {
#pragma HLS unroll
      line[i] = bits_of(values[i]) >> kDropped;
    }
    Rotator<G>::rotate(line, now.enters || now.gives_b ? now.step : 0);
    Rotator<P, G>::rotate(line, now.enters ? now.step : 0);
    exchange(squares, now, line, column);
    copy_if(now.leaves, column, line);

    const unsigned runs = now.leaves ? now.step / unsigned(G) : 0;
    Rotator<P, G>::rotate(line, runs == 0 ? 0 : P - runs * G);
    Row<uint32_t, P> first;
    copy_lanes<P>(line, 0, first, 0);
    Rotator<G>::rotate(first, now.leaves && !now.gives_b ? -now.step : 0);
    for (int i = 0; i < N; ++i) {
#pragma HLS unroll
      values[i] = float_of((i < P ? first[i % P] : line[i]) << kDropped);
    }
  }

 private:
  static_assert((G & (G - 1)) == 0 && P % G == 0 && N % P == 0, "whole runs, of a power of two");
  static constexpr int kDropped = 32 - Bits;
  // A quantiser makes zero of anything whose exponent is zero, so only that needs a gate.
  static constexpr uint32_t kUngated = kDropped == 0 ? 0 : 0x807fffffu >> kDropped;

  // Gives the column as it lies in the memories, with zeros for the rows that did not enter.
  static void exchange(Squares& squares, const Turning& now, const Row<uint32_t, N>& line,
                       Row<uint32_t, N>& column) {
#pragma HLS inline
    const Fanned<Small, N, 8> step(now.enters || now.leaves ? now.step : 0);
    const Fanned<bool, N> odd(now.odd), enters(now.enters);
    const Fanned<Small, P> rows(now.rows);
    const Fanned<Small, N> further_rows(now.gives_b ? now.rows : 0);
    for (int bank = 0; bank < N; ++bank) {
#pragma HLS unroll
      const unsigned own = step[bank];
      const int run = P == G ? 0 : bank % P / G - int(own / G);
      const unsigned other = (run < 0 ? run + P / G : run) * G + (bank - own) % G;
      const unsigned address = odd[bank] ? other : own;
      const bool entered = other < unsigned(bank < P ? rows[bank % P] : further_rows[bank]);
      column[bank] = squares[address][bank] & (entered ? ~0u : kUngated);
      if (enters[bank]) squares[address][bank] = line[bank];
    }
  }

  // A processor can gather, so the fast emulation rotates nothing. It has a half for each pass.
  template <int M>
  static void by_addresses(Squares& squares, const Turning& now, Row<float, M>& values) {
    for (int first = 0; now.enters && first < (now.takes_b ? N : P); first += P) {
      BAPIPE_LANES for (int i = first; i < first + P; ++i) {
        squares[now.odd * P + now.step][i] = bits_of(values[i]);
      }
    }
    for (int first = 0; now.leaves && first < (now.gives_b ? N : P); first += P) {
      Row<uint32_t, P> column;
      gather_lanes<P>(&squares[!now.odd * P], first + now.step, column);
      BAPIPE_LANES for (int i = 0; i < P; ++i) {
        values[first + i] = masked(float_of(column[i]), i, now.rows);
      }
    }
  }
};

}  // namespace bapipe
#endif
