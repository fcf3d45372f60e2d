// What differs between synthesis and the two emulations: streams, probes and storage.
// Every other engine header is the same text in all three.
#ifndef BAPIPE_PLATFORM_HPP
#define BAPIPE_PLATFORM_HPP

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
// A mantissa is narrow, but a processor is quicker when all of its lanes have one width.
#if defined(__SYNTHESIS__)
#define BAPIPE_CHANNEL
#define BAPIPE_MANTISSA(type) type
#else
#define BAPIPE_CHANNEL static
#define BAPIPE_MANTISSA(type) int32_t
#endif

// In the fast emulation each unit is one function, so that its rows stay in registers.
#if defined(__SYNTHESIS__) || defined(BAPIPE_CHECKED)
#define BAPIPE_UNIT
#else
#define BAPIPE_UNIT __attribute__((noinline, flatten))
#endif

#if defined(BAPIPE_CHECKED)
#include "../emulation/checked.hpp"
#else
// Probes tell the checked emulation what the hardware would be doing. Here they vanish.
#define BAPIPE_PROBE(...)
#define BAPIPE_ALLOW_REUSE(memory, distance) (void)(distance)
#define BAPIPE_ACCESS(...) true
#define BAPIPE_BEAT(burst, index) burst[index]
#endif

#endif
