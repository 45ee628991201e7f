// One thread's working memory.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>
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
  // The view, the batch, and the ends of the rows and of the columns.
  using Part = std::tuple<const void*, int64_t, std::array<int64_t, 4>>;
  Room room, zero, scale;
  Part part;
};

struct Scratch {
  Room left, product, mixed, registers;
  Panels right, values;
  std::vector<Operand> contents;
  std::vector<const float*> lines;
  std::vector<uint8_t> live;

  // Buffers change between calls. And a thread should not keep what one large call needed.
  void Release() {
    constexpr size_t kKept = 4 << 20;
    right.part = values.part = {};
    for (Room* room : {&left, &product, &mixed, &registers, &right.room, &right.zero, &right.scale,
                       &values.room}) {
      if (room->bytes() > kKept) *room = Room();
    }
    if (lines.capacity() * sizeof(float*) > kKept) lines = std::vector<const float*>();
  }
};

}  // namespace polyshape
