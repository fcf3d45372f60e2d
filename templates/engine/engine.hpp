// The engine: runs one phase's instructions on one band, one after another.
//
// This is the place to start reading. instruction.hpp fetches an instruction, and array.hpp,
// vector.hpp or lookup.hpp runs it. movers.hpp has the reader and the writer on either side of the
// engine. Each unit is a function that is not inlined, so Vitis schedules it by itself. It has its
// only call site here, since Vitis would build a copy for each one.
#ifndef BAPIPE_ENGINE_HPP
#define BAPIPE_ENGINE_HPP

#include "array.hpp"
#include "bands.hpp"
#include "instruction.hpp"
#include "lookup.hpp"
#include "vector.hpp"

#ifdef BAPIPE_SPECIALISED
#include "../emulation/array_passes.hpp"
#endif

namespace bapipe {

#ifdef BAPIPE_SPECIALISED
// The same vector unit with only one word of lanes and no functions, which is all that most
// instructions of a small network use.
template <class Config>
struct OneWord : Config {
  static constexpr int kVectorLanes = Config::kLanes, kVectorFolds = 1;
  static constexpr int kFunctionLanes = 1, kCurveTraits = 0;
  static constexpr unsigned kNarrowFunctions = 0;
  static constexpr bool kHasDropout = false, kReducesAcross = false;

  static bool serves(const Instruction& in) {
    return is_plain(in) && (in[kNarrow] || in[limit(kLane)] < Config::kLanes);
  }
};
#endif

// `non_finite` is sticky: only kLowersFlag lowers it.
template <class Config, int Rows, int Forms, int Entries, class Fetched, class Spilled,
          class Tensors, class State, class Weights, class Partials>
void run_band(const int (&table)[Rows], const Form (&forms)[Forms],
              const Entry (&dictionary)[Entries], const Action& action, const Phase& phase,
              const Turn& turn, int seed, const Fetched& fetched, Spilled& spilled,
              Tensors& tensors, State& state, Weights& weights, Partials& partials,
              bool& non_finite) {
#pragma HLS inline
  int entry = phase.first_entry;
instructions:
  while (entry < phase.end_entry) {
#pragma HLS pipeline off
    Instruction in;
    entry = fetch<Config>(table, forms, dictionary, entry, action.stash, turn, in);
    if (in[kFlagUse] == kReadsFlag) in[immediate(kA)] = bits_of(non_finite ? 1.0f : 0.0f);
    bool met_non_finite = false;
    switch (in[kUnit]) {
      case kVector:
#ifdef BAPIPE_SPECIALISED
        if (OneWord<Config>::serves(in)) {
          met_non_finite = run_vector<OneWord<Config>>(in, seed, action.first_sample, tensors,
                                                       state, partials, fetched, spilled);
          break;
        }
#endif
        met_non_finite = run_vector<Config>(in, seed, action.first_sample, tensors, state, partials,
                                            fetched, spilled);
        break;
      case kArray:
#ifdef BAPIPE_SPECIALISED
        met_non_finite =
            run_passes<Config>(in, tensors, state, weights, partials, fetched, spilled);
#else
        met_non_finite = run_array<Config>(in, tensors, state, weights, partials, fetched, spilled);
#endif
        break;
      case kLookup:
        if (builds<Config>(kLookup)) {
          met_non_finite = run_lookup<Config>(in, tensors, state, fetched, spilled);
        }
        break;
    }
    BAPIPE_PROBE(wait(Config::kCallCycles));
    non_finite = in[kFlagUse] != kLowersFlag &&
                 (non_finite || (met_non_finite && in[kFlagUse] == kRaisesFlag));
    BAPIPE_PROBE(retire(entry));
  }
}

}  // namespace bapipe
#endif
