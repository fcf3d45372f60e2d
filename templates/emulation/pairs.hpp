// The fast emulation's products of mantissas. It keeps two rows of a tile in the halves of one row
// of 32-bit lanes, because a processor multiplies and adds such pairs in one instruction.
#ifndef BAPIPE_PAIRS_HPP
#define BAPIPE_PAIRS_HPP

#include "../engine/lanes.hpp"

namespace bapipe {

template <class T>
int32_t paired(T even, T odd) {
  return int32_t((uint32_t(int32_t(even)) & 0xffff) | uint32_t(int32_t(odd)) << 16);
}

// Fills the first G / 2 rows of `pairs`.
template <class T, int G>
void pair_rows(const T (&cells)[G][G], T (&pairs)[G][G]) {
  for (int p = 0; p < G / 2; ++p) {
    BAPIPE_LANES for (int q = 0; q < G; ++q) pairs[p][q] =
        paired(cells[2 * p][q], cells[2 * p + 1][q]);
  }
}

template <int N>
struct Pairs {
  typedef int32_t Signed __attribute__((vector_size(4 * N), aligned(4)));
  typedef uint32_t Unsigned __attribute__((vector_size(4 * N), aligned(4)));
  typedef int16_t Halves __attribute__((vector_size(4 * N)));

  // A pair of mantissas, in every lane.
  static Signed spread(const int32_t* two) { return Signed{} + paired(two[0], two[1]); }

  // Two products always fit 32 bits, as no mantissa of A is -32768.
  static Signed dot(Signed a, Signed b) {
    const Signed low_a = Signed(Unsigned(a) << 16) >> 16, low_b = Signed(Unsigned(b) << 16) >> 16;
    return low_a * low_b + (a >> 16) * (b >> 16);
  }
};

#ifdef __SSE2__
template <>
inline Pairs<4>::Signed Pairs<4>::dot(Signed a, Signed b) {
  return Signed(__builtin_ia32_pmaddwd128(Halves(a), Halves(b)));
}
#endif

#ifdef __AVX2__
constexpr int kMostPairs = 8;
template <>
inline Pairs<8>::Signed Pairs<8>::spread(const int32_t* two) {
  typedef int64_t Wide __attribute__((vector_size(32)));
  typedef char Bytes __attribute__((vector_size(32)));
  int64_t both;
  __builtin_memcpy(&both, two, sizeof both);
  return Signed(__builtin_ia32_pshufb256(Bytes(Wide{} + both), Bytes(Signed{} + 0x05040100)));
}
template <>
inline Pairs<8>::Signed Pairs<8>::dot(Signed a, Signed b) {
  return Signed(__builtin_ia32_pmaddwd256(Halves(a), Halves(b)));
}
#else
constexpr int kMostPairs = 4;
#endif

// A sum that is wider than 32 bits is kept as its lowest 32, and as the sum of its terms' upper 16.
template <int G, class Sum>
void multiply_pairs(const Row<int32_t, G>& a, const int32_t (&pairs)[G][G], Row<Sum, G>& sums) {
  constexpr int N = smaller(G, kMostPairs);
  using Signed = typename Pairs<N>::Signed;
  using Unsigned = typename Pairs<N>::Unsigned;
  Unsigned lowest[G / N] = {};
  Signed upper[G / N] = {};
  BAPIPE_LANES for (int p = 0; p < G / 2; ++p) {
    const Signed factors = Pairs<N>::spread(&a[2 * p]);
    for (int v = 0; v < G / N; ++v) {
      Signed cells;
      __builtin_memcpy(&cells, &pairs[p][v * N], sizeof cells);
      const Signed term = Pairs<N>::dot(factors, cells);
      lowest[v] += Unsigned(term);
      upper[v] += term >> 16;
    }
  }
  constexpr bool kIsWide = sizeof(Sum) > 4;
  int32_t low[G], high[G];
  for (int v = 0; v < G / N; ++v) {
    if (kIsWide) lowest[v] -= Unsigned(upper[v]) << 16;
    __builtin_memcpy(low + v * N, &lowest[v], sizeof(Signed));
    __builtin_memcpy(high + v * N, &upper[v], sizeof(Signed));
  }
  BAPIPE_LANES for (int q = 0; q < G; ++q) sums[q] =
      kIsWide ? Sum(high[q]) * 65536 + low[q] : low[q];
}

}  // namespace bapipe
#endif
