// A stream between emulated kernels: a FIFO of a fixed depth, where either side may have to wait.
#ifndef BAPIPE_BOUNDED_STREAM_HPP
#define BAPIPE_BOUNDED_STREAM_HPP

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

namespace bapipe {

// Ends a kernel that waits at a closed stream.
struct Closed {};

// Untyped, so that one kernel's library can make it and others use it. It rests on C's library
// alone, because C++'s threads would double the time that a kernel takes to compile.
class Fifo {
 public:
  struct State {
    int64_t written, taken, writer_waits, reader_waits;
  };

  Fifo(int word_bytes, int depth)
      : bytes_(word_bytes), depth_(depth), words_(static_cast<char*>(malloc(bytes_ * depth_))) {}
  Fifo(const Fifo&) = delete;
  ~Fifo() { free(words_); }

  void put(const void* word) {
    const Lock lock(mutex_);
    wait(state_.writer_waits, [this] { return state_.written - state_.taken < depth_; });
    memcpy(words_ + state_.written++ % depth_ * bytes_, word, bytes_);
    if (state_.reader_waits) pthread_cond_broadcast(&changed_);
  }

  void get(void* word) {
    const Lock lock(mutex_);
    wait(state_.reader_waits, [this] { return state_.written != state_.taken; });
    memcpy(word, words_ + state_.taken++ % depth_ * bytes_, bytes_);
    if (state_.writer_waits) pthread_cond_broadcast(&changed_);
  }

  void close() {
    const Lock lock(mutex_);
    closed_ = true;
    pthread_cond_broadcast(&changed_);
  }

  // A side that has been woken, and has not yet run, no longer counts as waiting.
  State state() {
    const Lock lock(mutex_);
    const int64_t held = state_.written - state_.taken;
    return {state_.written, state_.taken, state_.writer_waits && held == depth_,
            state_.reader_waits && held == 0};
  }

 private:
  struct Lock {
    explicit Lock(pthread_mutex_t& mutex) : mutex(mutex) { pthread_mutex_lock(&mutex); }
    ~Lock() { pthread_mutex_unlock(&mutex); }
    pthread_mutex_t& mutex;
  };

  template <class Ready>
  void wait(int64_t& waits, Ready ready) {
    waits = 1;
    while (!closed_ && !ready()) pthread_cond_wait(&changed_, &mutex_);
    waits = 0;
    if (closed_) throw Closed();
  }

  const int64_t bytes_, depth_;
  char* const words_;
  State state_ = {};
  bool closed_ = false;
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed_ = PTHREAD_COND_INITIALIZER;
};

template <class T>
class Stream {
 public:
  explicit Stream(void* fifo) : fifo_(static_cast<Fifo*>(fifo)) {}

  void write(const T& word) { fifo_->put(&word); }

  T read() {
    T word;
    fifo_->get(&word);
    return word;
  }

 private:
  Fifo* fifo_;
};

}  // namespace bapipe
#endif
