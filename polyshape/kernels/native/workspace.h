// Memory for the arrays that pass from one call of the kernel to another, and that XLA never sees.
//
// They take the room of their true sizes, and the memory is kept for the next run of a program.
// The calls of one run hand on a ticket, by which each finds the workspace.
#pragma once

#include <chrono>
#include <memory>
#include <unordered_map>

#include "binding.h"

namespace polyshape {

class Workspace {
 public:
  // A call has it to itself. Ticket 0 starts a run.
  static std::unique_ptr<Workspace> Take(int32_t ticket);
  // Returns the ticket for the next call.
  static int32_t HandOn(std::unique_ptr<Workspace> workspace);
  // Ends the run. If one ends in any other way, its memory is freed.
  static void Finish(std::unique_ptr<Workspace> workspace);
  // Frees the memory that is kept between runs.
  static void Trim();

  Buffer Find(int64_t name, Sizes sizes) const;
  Buffer Make(const Made& made, Sizes sizes);
  void Drop(int64_t name);

 private:
  using Clock = std::chrono::steady_clock;

  struct Block {
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, nullptr};
    int64_t bytes = 0;
    // When an array last took over half of it.
    Clock::time_point needed;
  };

  struct Array {
    Block block;
    Type type;
    int64_t rank, lanes;
    std::vector<int64_t> dims, lane_starts;
  };

  Block Allocate(int64_t bytes);

  std::unordered_map<int64_t, Array> arrays_;
  std::vector<Block> free_;
};

}  // namespace polyshape
