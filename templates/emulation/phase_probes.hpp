// Checked emulation: the time of a phase, from what its three processes took over each band.
//
// Software runs them one after another. Hardware runs the reader on one band, the engine on the one
// before and the writer on the one before that. Each such time slot lasts as long as its slowest
// process, or as long as the DRAM bank needs for the beats of both movers.
#ifndef BAPIPE_PHASE_PROBES_HPP
#define BAPIPE_PHASE_PROBES_HPP

#include "burst_probes.hpp"

namespace bapipe {
namespace probe {

enum Role { kReader, kEngine, kWriter };

struct Timeline {
  struct Slot {
    int64_t cycles = 0, beats = 0;
  };

  std::vector<Slot> slots;
  int64_t start = 0, beats_before = 0;
};

inline Timeline& timeline() {
  static thread_local Timeline current;
  return current;
}

inline void begin_phase() {
  timeline().slots.clear();
  timeline().start = self().cycle;
  timeline().beats_before = trace().total_beats;
  trace().spilled.clear();
}

inline void end_process(Role role, size_t band) {
  Timeline& phase = timeline();
  phase.slots.resize(std::max(phase.slots.size(), band + role + 1));
  Timeline::Slot& slot = phase.slots[band + role];
  slot.cycles = std::max(slot.cycles, self().cycle - phase.start);
  slot.beats += trace().total_beats - phase.beats_before;
  self().cycle = phase.start;
  phase.beats_before = trace().total_beats;
}

// The bank takes `pace` cycles over 256 beats.
inline void end_phase(int64_t pace, int depth) {
  for (const Timeline::Slot& slot : timeline().slots) {
    self().cycle += std::max(slot.cycles, (slot.beats * pace + 255) / 256);
  }
  wait(depth);
}

}  // namespace probe
}  // namespace bapipe
#endif
