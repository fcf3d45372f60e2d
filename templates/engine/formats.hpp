// The array's number formats. Nothing outside the array knows them.
//
// A format is a policy struct, which a NumberFormat in bapipe_hls/_ir/number_format.py names. It
// has:
//   Value             what enters a multiplier
//   Stored            what the weight memory holds for each packed weight
//   kSharesExponents  whether it is block floating point
//   quantise          from a float, under its block's exponent, to a Value
//   dot               the dot product of one block, as a float
#ifndef BAPIPE_FORMATS_HPP
#define BAPIPE_FORMATS_HPP

#include "adder.hpp"
#include "lanes.hpp"
#include "platform.hpp"

namespace bapipe {

// Integers need no choice of adder.
template <bool, class Integer>
Integer add(Integer a, Integer b) {
#pragma HLS inline
  return a + b;
}

// The sum of Term::at<First> to Term::at<First + Count - 1>, as a balanced tree. Vitis keeps float
// sums in the order written, so a plain loop would become a chain of Count adders.
template <class Term, int First, int Count, bool FabricAdders = false>
struct Tree {
  template <class... Operands>
  static auto sum(const Operands&... operands) {
#pragma HLS inline
    using Left = Tree<Term, First, Count / 2, FabricAdders>;
    using Right = Tree<Term, First + Count / 2, Count - Count / 2, FabricAdders>;
    return add<FabricAdders>(Left::sum(operands...), Right::sum(operands...));
  }
};

template <class Term, int First, bool FabricAdders>
struct Tree<Term, First, 1, FabricAdders> {
  template <class... Operands>
  static auto sum(const Operands&... operands) {
#pragma HLS inline
    return Term::template at<First>(operands...);
  }
};

// The I-th product, from position `p` on, of the row `a` and column `q` of the tile `b`.
struct Multiplier {
  template <int I, class A, class B>
  static auto at(const A& a, const B& b, int p, int q) {
#pragma HLS inline
    return a.value[p + I] * b.value[p + I][q];
  }
};

struct Fp32 {
  using Value = float;
  using Stored = int16_t;  // this format packs no weights, so the memory stays empty
  static constexpr bool kSharesExponents = false;

  static Value quantise(float value, int) { return value; }

  // The dot product of a block of L values.
  template <int L, bool FabricAdders, class A, class B>
  static float dot(const A& a, const B& b, int block, int q) {
#pragma HLS inline
    return Tree<Multiplier, 0, L, FabricAdders>::sum(a, b, block * L, q);
  }
};

// Signed mantissas under a block's largest biased exponent e: value = mantissa * 2^(e - kBias).
template <class Mantissa>
struct BlockFloat {
  using Value = BAPIPE_MANTISSA(Mantissa);
  using Stored = Mantissa;
  static constexpr bool kSharesExponents = true;
  static constexpr int kBits = 8 * sizeof(Mantissa);
  static_assert(kBits <= 16, "two products must fit 32 bits");
  static constexpr int kBias = 127 + kBits - 2;
  static constexpr int kLargest = (1 << (kBits - 1)) - 1;

  // Rounds to nearest, halves away from zero. Subnormals become zero, as in AMD's float cores.
  static Value quantise(float value, int shared) {
#pragma HLS inline
    const uint32_t bits = bits_of(value);
    const int own = exponent_of(value);
    const int significand = own == 0 ? 0 : (bits & 0x7fffff) | 0x800000;
    const int halves = significand >> smaller(24 - kBits + shared - own, 24);
    const int magnitude = smaller((halves + 1) >> 1, kLargest);
    return Value(bits >> 31 ? -magnitude : magnitude);
  }

  // Two products always fit 32 bits, as no mantissa is -32768.
  struct Pair {
    template <int I, class A, class B>
    static int64_t at(const A& a, const B& b, int p, int q) {
#pragma HLS inline
      return Tree<Multiplier, 2 * I, 2>::sum(a, b, p, q);
    }
  };

  template <int L, bool, class A, class B>
  static float dot(const A& a, const B& b, int block, int q) {
#pragma HLS inline
    static_assert(L <= 2 << kSpareBits, "the sum must fit to_float");
    const int64_t exact = Tree<Pair, 0, L / 2>::sum(a, b, block * L, q);
    return to_float(exact, a.exponent[block] + b.exponent[block][q] - 2 * kBias);
  }

  // float(exact) * 2^power with a 32-bit converter, which is much smaller than one of 64. A sum
  // that is too long loses its lowest bits but for a sticky one, so it still rounds the same way.
  static constexpr int kSpareBits = 5;

  static float to_float(int64_t exact, int power) {
#pragma HLS inline
    const int32_t low = int32_t(exact), high = int32_t(uint64_t(exact) >> kSpareBits);
    const bool fits = high == low >> kSpareBits, sticky = low & ((1 << kSpareBits) - 1);
    return scaled(float(fits ? low : high | sticky), power + (fits ? 0 : kSpareBits));
  }

  // value * 2^power with no multiplier. Underflow gives zero and overflow infinity.
  static float scaled(float value, int power) {
#pragma HLS inline
    const uint32_t bits = bits_of(value);
    const int own = exponent_of(value);
    const int exponent = smaller(own + power, kNonFiniteExponent);
    const uint32_t kept = exponent == kNonFiniteExponent ? 0x80000000u : 0x807fffffu;
    const uint32_t result = (bits & kept) | uint32_t(exponent) << 23;
    return float_of(smaller(own, exponent) > 0 ? result : 0u);
  }
};

using Bfp16 = BlockFloat<int16_t>;

// A word of the weight memory: L mantissas, then the exponent of the L by L square that they are
// in.
template <int L, class Format>
using PackedWord = Word<L + 1, typename Format::Stored>;

// How many mantissas and exponents hold `n` weights, word after word.
constexpr int packed_size(int lanes, int n) { return n + n / lanes; }

}  // namespace bapipe
#endif
