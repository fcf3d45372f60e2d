// Replays golden vectors through a kernel. It serves CMake, C simulation and co-simulation alike.
#ifndef BAPIPE_TESTBENCH_HPP
#define BAPIPE_TESTBENCH_HPP

#include <math.h>
#include <stdio.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "../engine/instruction.hpp"
#include "../engine/links.hpp"

namespace bapipe {

struct Call {
  const char* name;
  int first_action, action_count;
  size_t values_in;
  std::vector<size_t> tensors_out;  // the length of each
  Awaits awaits;
  size_t values_streamed;
  int inbox;
  Place out_place;
};

// A stream that can hold a whole message, since a testbench runs one kernel at a time.
template <class T>
struct MessageStream {
#ifdef BAPIPE_VITIS
  explicit MessageStream(size_t) {}
#else
  explicit MessageStream(size_t words) : fifo(sizeof(T), words + 1), stream(&fifo) {}
  Fifo fifo;
#endif
  Stream<T> stream;
};

constexpr int kNoVectors = 77;  // the status with which test tools mark a skipped test

// Hardware flushes subnormals and has its own exp and log, so results may differ in the last bits.
// A tensor may be off by this share of its norm, plus a hundredth of that of its whole message.
constexpr double kTolerance = 1e-3;

inline double norm(const float* values, size_t count, const float* minus = nullptr) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += pow(double(values[i]) - (minus ? minus[i] : 0), 2);
  return sqrt(sum);
}

inline bool matches(const Call& call, const float* found, const std::vector<float>& expected) {
  const double floor = 0.01 * norm(expected.data(), expected.size());
  bool ok = true;
  size_t start = 0;
  for (const size_t length : call.tensors_out) {
    const double error = norm(found + start, length, &expected[start]);
    const double allowed = kTolerance * (norm(&expected[start], length) + floor);
    if (!(error <= allowed)) {
      printf("  values %zu to %zu are off by %g, where %g is allowed\n", start, start + length - 1,
             error, allowed);
      ok = false;
    }
    start += length;
  }
  return ok;
}

inline bool read_floats(FILE* file, void* values, size_t count) {
  return count == 0 || fread(values, sizeof(float), count, file) == count;
}

// Takes a call's messages through the receiver and the kernel, and leaves the result in `out`.
template <int N, class Kernel, class Receiver>
void run_call(const Call& call, Kernel kernel, Receiver receiver, int seed,
              const std::vector<Word<N>>& streamed, const Word<N>* in, Word<N>* spill,
              size_t beats_out, Word<N>* out) {
  MessageStream<Word<kLinkLanes>> arriving(streamed.size()), to_next(beats_out),
      to_previous(beats_out);
  MessageStream<int> gradients(1), activations(1);
  for (const Word<N>& beat : streamed) put_beat(arriving.stream, 0, beat);
  if (call.awaits != kNothing) {
    Signal& arrived = call.awaits == kGradients ? gradients.stream : activations.stream;
    receiver(arriving.stream, arrived, spill, call.inbox, streamed.size(), 0, 1);
  }
  kernel(in, out, spill, call.first_action, call.action_count, seed, to_next.stream,
         gradients.stream, to_previous.stream, activations.stream);
  for (size_t i = 0; i < beats_out && call.out_place != kHost; ++i) {
    const auto word = (call.out_place == kNextStage ? to_next : to_previous).stream.read();
    std::copy_n(word.lane, N, out[i].lane);
  }
}

// Returns the exit status. Co-simulation copies whole buffers, so they are `port_depth` beats long.
template <class Beat, class Kernel, class Receiver>
int replay(const char* path, Kernel kernel, Receiver receiver, int port_depth, int dram_beats,
           int seed, const std::vector<Call>& calls) {
  constexpr size_t kBeat = sizeof(Beat) / sizeof(float);
  if (calls.empty()) {
    printf("This model is too large for golden vectors. Check it with `bapipe verify`.\n");
    return kNoVectors;
  }
  FILE* file = fopen(path, "rb");
  if (!file) {
    printf("Cannot open %s. Pass the path of this stage's vectors.bin.\n", path);
    return 2;
  }
  std::vector<Beat> in(port_depth), spill(dram_beats + 1);
  int failures = 0;
  for (const Call& call : calls) {
    const auto& sizes = call.tensors_out;
    std::vector<float> expected(std::accumulate(sizes.begin(), sizes.end(), size_t(0)));
    const size_t beats_out = expected.size() / kBeat;
    std::vector<Beat> streamed(call.values_streamed / kBeat), out(port_depth + beats_out);
    if (!read_floats(file, streamed.data(), call.values_streamed) ||
        !read_floats(file, in.data(), call.values_in) ||
        !read_floats(file, expected.data(), expected.size())) {
      printf("%s is cut short.\n", path);
      ++failures;
      break;
    }
    run_call(call, kernel, receiver, seed, streamed, in.data(), spill.data(), beats_out,
             out.data());
    const bool ok = matches(call, reinterpret_cast<const float*>(out.data()), expected);
    printf("%s: %s\n", call.name, ok ? "ok" : "FAILED");
    failures += !ok;
  }
  fclose(file);
#ifdef BAPIPE_CHECKED
  const std::string violations = probe::violations().take();
  printf("%s", violations.c_str());
  failures += !violations.empty();
#endif
  return failures ? 1 : 0;
}

}  // namespace bapipe
#endif
