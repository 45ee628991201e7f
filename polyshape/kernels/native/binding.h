// A plan with its buffers and true sizes: where each element is. Binding checks all of that.
#pragma once

#include <array>

#include "isa.h"
#include "plan.h"

namespace polyshape {

// A row-major array of float32, or of one byte per truth value.
struct Buffer {
  void* data;
  bool is_bool;
  const int64_t* dims;
  int64_t rank;
};

// The true sizes: `count` for each lane of a ragged batch. A plain call is one lane.
struct Sizes {
  const int32_t* data;
  int64_t lanes, count;

  // A lane that nobody uses has this as its first size.
  static constexpr int32_t kIdle = INT32_MIN;
  bool IsIdle(int64_t lane) const { return count > 0 && data[lane * count] == kIdle; }
};

// The axes of one role, flattened: how many elements from the first each position lies.
struct Offsets {
  // If the positions are not evenly spaced, `stride` is kUneven.
  static constexpr int64_t kUneven = -1;
  int64_t stride = 0;
  std::vector<int64_t> table;

  int64_t operator[](int64_t i) const { return stride == kUneven ? table[i] : i * stride; }
  // Fills the table, for code that reads nothing else.
  void Tabulate(int64_t count);
};

struct BoundView {
  void* data;
  bool is_bool;
  int64_t start;
  std::array<Offsets, kRoles> along;

  float* floats() const { return static_cast<float*>(data) + start; }
  uint8_t* bytes() const { return static_cast<uint8_t*>(data) + start; }
};

// The work of a plan for one lane, or for all lanes if they differ only in their rows.
struct Binding {
  const Plan* plan;
  std::array<int64_t, kRoles> count;
  std::vector<BoundView> views;
};

// Throws Invalid unless every element that the plan touches is inside its buffer.
std::vector<Binding> Bind(const Plan& plan, const std::vector<Buffer>& buffers, Sizes sizes);

}  // namespace polyshape
