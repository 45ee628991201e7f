// Shares tasks between the calling thread and those of a pool.
#pragma once

#include <cstdint>
#include <functional>

#include "scratch.h"

namespace polyshape {

struct Pool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// Runs `task(0)` to `task(count - 1)` on up to `threads` threads, with the caller's rounding mode.
// The caller takes tasks too, so it never waits for a worker that has not started.
void RunTasks(const Pool& pool, int64_t threads, int64_t count,
              const std::function<void(int64_t, Scratch&)>& task);

}  // namespace polyshape
