// Rows of values, in memory and in registers, and the bits of a float.
#ifndef BAPIPE_LANES_HPP
#define BAPIPE_LANES_HPP

#include <stdint.h>

namespace bapipe {

// One memory word, or one beat of a DRAM port.
template <int N, class T = float>
struct Word {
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
    for (int i = 0; i < N; ++i) {
#pragma HLS unroll
      lane[i] = other.lane[i];
    }
  }
  T& operator[](int i) { return lane[i]; }
  const T& operator[](int i) const { return lane[i]; }

  void fill(T value) {
#pragma HLS inline
    for (int i = 0; i < N; ++i) {
#pragma HLS unroll
      lane[i] = value;
    }
  }

  // Zeroes word `w`, in words of W lanes.
  template <int W>
  void clear(int w) {
#pragma HLS inline
    for (int i = 0; i < W; ++i) {
#pragma HLS unroll
      lane[w * W + i] = 0;
    }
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

// The largest of Count integers, by a tree that folds the upper half onto the lower.
template <int Count>
int largest(const Row<int, Count>& row) {
#pragma HLS inline
  constexpr int kHalf = (Count + 1) / 2;
  Row<int, kHalf> folded;
  for (int i = 0; i < kHalf; ++i) {
#pragma HLS unroll
    folded[i] = larger(row[i], row[i + Count - kHalf]);
  }
  return largest(folded);
}

template <>
inline int largest(const Row<int, 1>& row) {
#pragma HLS inline
  return row[0];
}

// The largest biased exponent among Count values from row[first].
template <int Count, class Values>
int largest_exponent(const Values& row, int first) {
#pragma HLS inline
  Row<int, Count> exponents;
  for (int i = 0; i < Count; ++i) {
#pragma HLS unroll
    exponents[i] = exponent_of(row[first + i]);
  }
  return largest(exponents);
}

inline uint32_t non_finite_bit(float value) {
#pragma HLS inline
  return (exponent_of(value) + 1) >> 8;
}

template <int N>
bool any(const Row<uint32_t, N>& bits) {
#pragma HLS inline
  uint32_t found = 0;
  for (int i = 0; i < N; ++i) {
#pragma HLS unroll
    found |= bits[i];
  }
  return found;
}

template <int Count, class Values>
bool any_non_finite(const Values& row) {
#pragma HLS inline
  uint32_t found = 0;
  for (int i = 0; i < Count; ++i) {
#pragma HLS unroll
    found |= non_finite_bit(row[i]);
  }
  return found;
}

}  // namespace bapipe
#endif
