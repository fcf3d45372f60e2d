// Runs one phase's instructions on one band, one after another. Each unit has its only call site
// here, since Vitis would build a second copy for a second one.
#ifndef BAPIPE_ENGINE_HPP
#define BAPIPE_ENGINE_HPP

#include "array.hpp"
#include "bands.hpp"
#include "instruction.hpp"
#include "lookup.hpp"
#include "vector.hpp"

namespace bapipe {

// `non_finite` is sticky: only kLowersFlag lowers it.
template <class Config, int Entries, class Fetched, class Spilled, class Tensors, class State,
          class Weights, class Partials>
void run_band(const Entry (&table)[Entries], const Action& action, const Phase& phase,
              const Turn& turn, int seed, const Fetched& fetched, Spilled& spilled,
              Tensors& tensors, State& state, Weights& weights, Partials& partials,
              bool& non_finite) {
#pragma HLS inline
  int entry = phase.first_entry;
instructions:
  while (entry < phase.end_entry) {
#pragma HLS pipeline off
    Instruction in;
    entry = fetch<Config>(table, entry, action.stash, turn, in);
    if (in[kFlagUse] == kReadsFlag) in[immediate(kA)] = bits_of(non_finite ? 1.0f : 0.0f);
    const auto everything = with_bands<Config, true>(in, tensors, fetched, spilled);
    const auto operands = with_bands<Config, Config::kUsesDram>(in, tensors, fetched, spilled);
    bool met = false;
    switch (in[kUnit]) {
      case kVector:
        met = run_vector<Config>(in, seed, action.first_sample, everything, state, partials);
        break;
      case kArray:
        met = run_array<Config>(in, operands, state, weights, partials);
        break;
      case kLookup:
        if (builds<Config>(kLookup)) met = run_lookup<Config>(in, operands, state);
        break;
    }
    non_finite =
        in[kFlagUse] != kLowersFlag && (non_finite || (met && in[kFlagUse] == kRaisesFlag));
    BAPIPE_PROBE(retire(entry));
  }
}

}  // namespace bapipe
#endif
