// What the C++ tests share: an assertion, seeded numbers, and a small engine's memories.
#ifndef BAPIPE_TEST_CHECK_HPP
#define BAPIPE_TEST_CHECK_HPP

#include <stdio.h>
#include <stdlib.h>

#include <random>

#include "engine/bands.hpp"
#include "engine/formats.hpp"
#include "engine/instruction.hpp"
#include "engine/memory.hpp"

#define CHECK(...) \
  do {                                                                                    \
    if (!(__VA_ARGS__)) {                                              \
      printf("%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__);                  \
      exit(1);                                                                            \
    }                                                                                     \
  } while (false)

inline std::mt19937& generator() {
  static std::mt19937 seeded(2012);
  return seeded;
}

inline int random_int(int low, int high) {
  return std::uniform_int_distribution<int>(low, high)(generator());
}

inline float random_float() { return std::uniform_real_distribution<float>(-1, 1)(generator()); }

template <class NumberFormat>
struct TestConfig {
  using Format = NumberFormat;
  static constexpr int kLanes = 4, kArrayRows = 8, kArrayColumns = 12, kVectorLanes = 8;
  static constexpr int kPartialBanks = 4, kVectorFolds = 1;
  static constexpr bool kFabricLaneAdders = false, kFabricAdders = false;
  static constexpr bool kUsesBf16 = true;
  static constexpr unsigned kNarrowFunctions = ~0u;
  static constexpr int kReuseDistance = 16, kInPlaceDistance = 40;
  static constexpr int kArrayDepth = 30, kVectorDepth = 30, kLookupDepth = 10;
};

struct Memories {
  bapipe::Word<4> tensors[256][4], state[256][4], partials[64][4];
  bapipe::PackedWord<4, bapipe::Bfp16> weights[256][4];
  bapipe::BandWord<4> fetched[64][8], spilled[64][8];
};

inline float& value_at(bapipe::Word<4> (&memory)[256][4], int address) {
  return memory[address / 16][address / 4 % 4].lane[address % 4];
}

// The one set of memories, with random values in `tensors` and `state`.
inline Memories& random_memories() {
  static Memories m;
  BAPIPE_PROBE(watch("tensors", m.tensors));
  BAPIPE_PROBE(watch("state", m.state));
  BAPIPE_PROBE(watch("partials", m.partials));
  BAPIPE_PROBE(watch("weights", m.weights));
  BAPIPE_PROBE(begin_loop("test"));
  for (int address = 0; address < 4096; address += 4) {
    bapipe::Row<float, 4> word;
    for (auto* memory : {&m.tensors, &m.state}) {
      for (int i = 0; i < 4; ++i) word[i] = random_float();
      bapipe::write_values(*memory, address, 4, word);
    }
    BAPIPE_PROBE(tick());
  }
  return m;
}

template <class Config>
auto tensors_of(const bapipe::Instruction& in, Memories& m) {
  return bapipe::with_bands<Config, true>(in, m.tensors, m.fetched, m.spilled);
}

inline void check_no_violations() {
#ifdef BAPIPE_CHECKED
  const std::string found = bapipe::probe::violations().take();
  printf("%s", found.c_str());
  CHECK(found.empty());
#endif
}

#endif
