// The arithmetic of the vector unit: what every lane has, and what exists once.
#ifndef BAPIPE_FUNCTIONS_HPP
#define BAPIPE_FUNCTIONS_HPP

#include <math.h>

#include "adder.hpp"
#include "instruction.hpp"

namespace bapipe {

// The first half of a lane: its multiplier and its comparator.
template <int V>
void apply_lanes(int function, const Row<float, V>& a, const Row<float, V>& b,
                 const Row<float, V>& c, Row<float, V>& result) {
#pragma HLS inline
  for (int i = 0; i < V; ++i) {
#pragma HLS unroll
    const float x = a[i], y = b[i], z = c[i];
    if (function <= kSquare) {
      result[i] = x * (function == kSquare ? x : y);
    } else if (function == kMaximum) {
      result[i] = x > y ? x : y;
    } else if (function == kMinimum) {
      result[i] = x > y ? y : x;
    } else if (function == kIfGreater) {
      result[i] = x > y ? z : 0.0f;
    } else {
      result[i] = x == y ? z : 0.0f;
    }
  }
}

// The second half of a lane: its adder, which takes in c or a reduction's result so far.
// No instruction needs both.
template <class Config, int V>
void combine_lanes(bool by_max, const Row<float, V>& other, Row<float, V>& result) {
#pragma HLS inline
  for (int i = 0; i < V; ++i) {
#pragma HLS unroll
    const float earlier = other[i], later = result[i];
    result[i] = by_max ? (later > earlier ? later : earlier)
                       : add<Config::kFabricLaneAdders>(earlier, later);
  }
}

template <int V>
void rectify(Row<float, V>& values) {
#pragma HLS inline
  for (int i = 0; i < V; ++i) {
#pragma HLS unroll
    values[i] = float_of(bits_of(values[i]) >> 31 ? 0 : bits_of(values[i]));
  }
}

// MurmurHash3's 32-bit finaliser.
inline uint32_t mix_bits(uint32_t x) {
#pragma HLS inline
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Uniform in [0, 1), in steps of 2^-23.
inline float uniform(uint32_t key, uint32_t sample, uint32_t element) {
#pragma HLS inline
  const uint32_t bits = mix_bits(mix_bits(key + sample) ^ element);
  return float_of(0x3f800000u | bits >> 9) - 1.0f;
}

// Below this, 1 - exp(-2x) has lost too many digits, and tanh comes from its series.
constexpr float kTanhSeriesBelow = 0.125f;

inline float tanh_series(float x) {
#pragma HLS inline
  const float square = x * x;
  return x * (1.0f + square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315))));
}

// Only the functions in the bit mask Present are built. All share one exp and one divider.
template <unsigned Present>
float apply_narrow(int function, float a, float b, float c, uint32_t key, uint32_t sample,
                   uint32_t element) {
#pragma HLS inline
  const unsigned chosen = Present & 1u << function;
  const bool is_logistic = chosen >> kLogistic & 1, is_tanh = chosen >> kTanh & 1;
  const bool is_sigmoid = is_logistic || is_tanh;
  const float magnitude = fabsf(a);
  if (is_tanh && magnitude < kTanhSeriesBelow) return tanh_series(a);

  float power = 0.0f;
  if (is_sigmoid || (chosen >> kExp & 1))
    power = expf(is_tanh ? -(magnitude + magnitude) : is_logistic ? -magnitude : a);
  if (is_sigmoid || (chosen >> kDivide & 1)) {
    const float rising = is_tanh ? 1.0f - power : 1.0f, falling = is_tanh ? -rising : power;
    return (!is_sigmoid ? a : a < 0.0f ? falling : rising) / (is_sigmoid ? 1.0f + power : b);
  }
  if (chosen >> kLog & 1) return logf(a);
  if (chosen >> kSqrt & 1) return sqrtf(a);
  if (chosen >> kTruncate & 1) return truncf(a);
  if (chosen >> kDropout & 1) return uniform(key, sample, element) >= a ? c : 0.0f;
  return power;
}

}  // namespace bapipe
#endif
