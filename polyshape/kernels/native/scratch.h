// One thread's working memory.
#pragma once

#include <cstdint>
#include <vector>

#include "isa.h"

namespace polyshape {

constexpr int64_t RoundUp(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
constexpr int64_t DivideUp(int64_t n, int64_t step) { return (n + step - 1) / step; }

// Floats that start on a cache line.
class Room {
 public:
  // What it held is kept, unless it has to grow.
  float* Reserve(int64_t floats) {
    const size_t lines = DivideUp(floats, kPanel) + 1;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return lines_[0].floats;
  }

  size_t bytes() const { return lines_.size() * sizeof(Line); }

 private:
  struct alignas(64) Line {
    float floats[kPanel];
  };
  std::vector<Line> lines_;
};

// A part of a matrix as panels. The next task often needs the same part.
struct Panels {
  Room room;
  const void* view = nullptr;
  int64_t batch = 0, column = 0, depth = 0;
};

struct Scratch {
  Room product, mixed, registers;
  Panels right, values;

  // Buffers change between calls. And a thread should not keep what one large call needed.
  void Release() {
    constexpr size_t kKept = 4 << 20;
    right.view = values.view = nullptr;
    for (Room* room : {&product, &mixed, &registers, &right.room, &values.room}) {
      if (room->bytes() > kKept) *room = Room();
    }
  }
};

}  // namespace polyshape
