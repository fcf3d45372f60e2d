// What differs between synthesis and the two emulations: streams, probes, storage, and whether
// unused work is skipped. Only the array's products and converters have another form elsewhere.
#ifndef BAPIPE_PLATFORM_HPP
#define BAPIPE_PLATFORM_HPP

#include <stdint.h>

#if defined(__SYNTHESIS__) || defined(BAPIPE_VITIS)
#include <hls_stream.h>
namespace bapipe {
template <class T>
using Stream = hls::stream<T>;
}
#else
#include "../emulation/bounded_stream.hpp"
#endif

// A dataflow region's channels must be locals, and may be larger than a thread's stack in software.
// Vitis makes bursts only of words that are aligned to their size, which software's buffers are
// not.
// It bypasses a function that returns its own argument, unless that is preserved.
#if defined(__SYNTHESIS__)
#define BAPIPE_CHANNEL
#define BAPIPE_ALIGNED(bytes) alignas(bytes)
#define BAPIPE_PRESERVED __attribute__((hls_preserve))
#else
#define BAPIPE_CHANNEL static
#define BAPIPE_ALIGNED(bytes)
#define BAPIPE_PRESERVED
#endif

// Vitis's simulations and the checked emulation compute exactly what the hardware does. The fast
// emulation takes short cuts that suit a processor, and `bapipe verify` holds it to the same bits.
// With BAPIPE_SPECIALISED, it also does a unit's cycles in a quicker order: see ../emulation.
#if !defined(__SYNTHESIS__) && !defined(BAPIPE_VITIS) && !defined(BAPIPE_CHECKED)
#define BAPIPE_FAST
#endif

namespace bapipe {
#ifndef BAPIPE_FAST
constexpr bool kIsHardware = true;
template <class Integer>
using Narrow = Integer;
using Exact = int64_t;  // a sum of products
#else
// All lanes have one width.
constexpr bool kIsHardware = false;
template <class Integer>
using Narrow = int32_t;
using Exact = double;  // which holds 53 bits, and which a processor converts in vectors
#endif

// Whether a signal's registered copies are separate values. They are all equal, and a compiler can
// vectorise a loop over lanes only if it knows that. So a checked build for a long run has one too.
#if defined(BAPIPE_FAST) || defined(BAPIPE_ONE_COPY)
constexpr bool kCopiesSignals = false;
#else
constexpr bool kCopiesSignals = true;
#endif

// In those two builds each unit is one function, so that its rows stay in registers. A sanitizer
// takes minutes to compile such a function.
#if (defined(BAPIPE_FAST) || defined(BAPIPE_ONE_COPY)) && !defined(__SANITIZE_ADDRESS__)
#define BAPIPE_UNIT __attribute__((noinline, flatten))
#else
#define BAPIPE_UNIT
#endif

// Guards work whose result a cycle may not use. Hardware does that work anyway: a row that was
// assigned only under a condition would be carried round the loop, and cost the II.
constexpr bool needed(bool is_used) { return kIsHardware || is_used; }

// Copies N lanes between arrays or rows. A processor is slow to load a whole vector that memcpy has
// just stored in halves, so the fast emulation copies whole vectors.
template <int N, class From, class To>
void copy_lanes(const From& from, int first, To& to, int at) {
#pragma HLS inline
#if defined(BAPIPE_FAST) && defined(__GNUC__)
  constexpr int kStep = N % 8 == 0 && sizeof(to[0]) == 4 ? 8 : N % 4 == 0 ? 4 : 1;
  typedef decltype(+to[0]) Lane;
  if (kStep > 1 && sizeof(from[0]) == sizeof(Lane) && sizeof(to[0]) == sizeof(Lane)) {
    typedef Lane Vector __attribute__((vector_size(sizeof(Lane) * kStep), aligned(4)));
    for (int i = 0; i < N; i += kStep) {
      *reinterpret_cast<Vector*>(&to[at + i]) = *reinterpret_cast<const Vector*>(&from[first + i]);
    }
    return;
  }
#endif
  for (int i = 0; i < N; ++i) {
#pragma HLS unroll
    to[at + i] = from[first + i];
  }
}

// Copies a column of N rows. It too stores whole vectors, and only the fast emulation needs it.
template <int N, int Width, class To>
void gather_lanes(const uint32_t (*rows)[Width], int column, To& to) {
  int i = 0;
#if defined(BAPIPE_FAST) && defined(__GNUC__)
  typedef uint32_t Vector __attribute__((vector_size(32), aligned(4)));
  for (; i + 8 <= N; i += 8) {
    const auto at = [&](int row) { return rows[i + row][column]; };
    *reinterpret_cast<Vector*>(&to[i]) =
        Vector{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  }
#endif
  for (; i < N; ++i) to[i] = rows[i][column];
}

using Small = Narrow<uint8_t>;  // a count of lanes, a choice or an exponent
}  // namespace bapipe

// Stands before a loop over lanes. GCC vectorises one well only if it has not unrolled it first.
#if !defined(BAPIPE_FAST) || defined(__clang__) || __GNUC__ < 8
#define BAPIPE_LANES
#else
#define BAPIPE_LANES _Pragma("GCC unroll 4")
#endif

// Probes tell the checked emulation what the hardware would be doing. Elsewhere they vanish.
#if defined(BAPIPE_CHECKED)
#include "../emulation/checked.hpp"
#else
#define BAPIPE_PROBE(...)
#define BAPIPE_ALLOW_REUSE(memory, distance) (void)(distance)
#define BAPIPE_ACCESS(...) true
#define BAPIPE_BEAT(burst, index) burst[index]
#endif

#endif
