#include "threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <memory>
#include <new>
#include <thread>

namespace polyshape {
namespace {

// Consecutive tasks share their weights, so each thread starts on a stretch of its own.
struct alignas(64) Stretch {
  std::atomic<int64_t> next;
  int64_t stop;
};

// A worker may start after the call has returned. It then finds no task, and touches only this.
struct Shared {
  std::vector<Stretch> stretches;
  const std::function<void(int64_t, Scratch&)>* task;
  std::fenv_t environment;
  std::atomic<int64_t> done{0};
  std::atomic<bool> out_of_memory{false};
};

void Work(Shared& shared, size_t first) {
  thread_local Scratch scratch;
  int64_t done = 0;
  for (size_t i = 0; i < shared.stretches.size(); ++i) {
    Stretch& stretch = shared.stretches[(first + i) % shared.stretches.size()];
    for (int64_t number; (number = stretch.next++) < stretch.stop; ++done) {
      try {
        (*shared.task)(number, scratch);
      } catch (const std::bad_alloc&) {
        shared.out_of_memory = true;
      }
    }
  }
  scratch.Release();
  shared.done += done;
}

}  // namespace

void RunTasks(const Pool& pool, int64_t threads, int64_t count,
              const std::function<void(int64_t, Scratch&)>& task) {
  threads = std::max<int64_t>(std::min({threads, pool.threads, count}), 1);
  auto shared = std::make_shared<Shared>();
  shared->stretches = std::vector<Stretch>(threads);
  for (int64_t i = 0; i < threads; ++i) {
    shared->stretches[i].next = count * i / threads;
    shared->stretches[i].stop = count * (i + 1) / threads;
  }
  shared->task = &task;
  std::fegetenv(&shared->environment);
  for (int64_t i = 1; i < threads; ++i) {
    pool.schedule([shared, i] {
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&shared->environment);
      Work(*shared, i);
      std::fesetenv(&own);
    });
  }
  Work(*shared, 0);
  while (shared->done < count) std::this_thread::yield();
  if (shared->out_of_memory) throw std::bad_alloc();
}

}  // namespace polyshape
