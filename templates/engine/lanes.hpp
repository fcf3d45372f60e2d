// Rows of values, in memory and in registers, and the bits of a float.
#ifndef BAPIPE_LANES_HPP
#define BAPIPE_LANES_HPP

#include "platform.hpp"

namespace bapipe {

// One memory word, or one beat of a DRAM port.
template <int N, class T = float>
struct BAPIPE_ALIGNED(N&(N - 1) ? sizeof(T) : N * sizeof(T)) Word {
  T lane[N];
};

// N registers, all usable in the same cycle. Vitis cannot partition what is copied as a block or
// chosen through a pointer, so rows are copied lane by lane and are never nested.
template <class T, int N>
struct Row {
  T lane[N];

  Row() {
#pragma HLS inline
#pragma HLS array_partition variable=lane type=complete dim=0
  }
  Row(const Row&) = delete;
  void operator=(const Row& other) {
#pragma HLS inline
    copy_lanes<N>(other.lane, 0, lane, 0);
  }
  T& operator[](int i) { return lane[i]; }
  const T& operator[](int i) const { return lane[i]; }

  void fill(T value) {
#pragma HLS inline
    BAPIPE_LANES for (int i = 0; i < N; ++i) {
#pragma HLS unroll
      lane[i] = value;
    }
  }

  // Zeroes word `w`, in words of W lanes.
  template <int W>
  void clear(int w) {
#pragma HLS inline
    const T zeros[W] = {};
    copy_lanes<W>(zeros, 0, lane, w * W);
  }
};

constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }

// A union is the one cast between float and integer bits that Vitis synthesises.
union FloatBits {
  float value;
  uint32_t bits;
};

inline uint32_t bits_of(float value) {
#pragma HLS inline
  FloatBits both;
  both.value = value;
  return both.bits;
}

inline float float_of(uint32_t bits) {
#pragma HLS inline
  FloatBits both;
  both.bits = bits;
  return both.value;
}

// The lowest Bits bits, as a signed number.
template <int Bits>
int32_t signed_bits(uint32_t bits) {
#pragma HLS inline
  return int32_t(bits << (32 - Bits)) >> (32 - Bits);
}

// Zero, unless lane `i` is among the first `count`.
template <class T>
T masked(T value, int i, int count) {
#pragma HLS inline
  return i < count ? value : T(0);
}

inline float masked(float value, int i, int count) {
#pragma HLS inline
  return float_of(bits_of(value) & (i < count ? ~0u : 0u));
}

constexpr int kNonFiniteExponent = 255;

inline int exponent_of(float value) {
#pragma HLS inline
  return (bits_of(value) >> 23) & 0xff;
}

// The largest of N integers, by a tree that folds the upper half onto the lower.
template <int N>
Small largest(const Row<Small, N>& row) {
#pragma HLS inline
  constexpr int kHalf = (N + 1) / 2;
  Row<Small, kHalf> folded;
  BAPIPE_LANES for (int i = 0; i < kHalf; ++i) {
#pragma HLS unroll
    const Small low = row[i], high = row[i + N - kHalf];
    folded[i] = low > high ? low : high;
  }
  return largest(folded);
}

template <>
inline Small largest(const Row<Small, 1>& row) {
#pragma HLS inline
  return row[0];
}

// The largest biased exponent among N values from row[first].
template <int N, class Values>
Small largest_exponent(const Values& row, int first) {
#pragma HLS inline
  if (!kIsHardware) {  // A compiler makes a reduction of vectors from a loop, but not from a tree.
    uint32_t most = 0;
    BAPIPE_LANES for (int i = 0; i < N; ++i) {
      const uint32_t own = exponent_of(row[first + i]);
      most = most > own ? most : own;
    }
    return most;
  }
  Row<Small, N> exponents;
  BAPIPE_LANES for (int i = 0; i < N; ++i) {
#pragma HLS unroll
    exponents[i] = exponent_of(row[first + i]);
  }
  return largest(exponents);
}

inline Small non_finite_bit(float value) {
#pragma HLS inline
  return exponent_of(value) == kNonFiniteExponent;
}

// A count of N for every lane, which needs no registers.
template <int N>
struct Every {
  constexpr int operator[](int) const { return N; }
};

// Whether infinity or NaN has passed, in any of L lanes. Nothing joins the lanes until it is asked.
template <int L>
class NonFinite {
 public:
  NonFinite() {
#pragma HLS inline
    seen_.fill(0);
  }

  // Looks at the first `counts[i]` lanes, where each lane has a copy of that count.
  template <int N, class Counts = Every<N>>
  void watch(const Row<float, N>& row, const Counts& counts = Counts()) {
#pragma HLS inline
    BAPIPE_LANES for (int i = 0; i < L; ++i) {
#pragma HLS unroll
      Small found = 0;
      for (int first = 0; first < N; first += L) {
#pragma HLS unroll
        found |= non_finite_bit(row[first + i]) & (first + i < counts[first + i]);
      }
      seen_[i] |= found;
    }
  }

  bool any() const {
#pragma HLS inline
    Small found = 0;
    for (int i = 0; i < L; ++i) {
#pragma HLS unroll
      found |= seen_[i];
    }
    return found;
  }

 private:
  Row<Small, L> seen_;
};

}  // namespace bapipe
#endif
