// A plan with its buffers and true sizes: where each element is. Binding checks all of that.
#pragma once

#include <array>

#include "isa.h"
#include "plan.h"

namespace polyshape {

// A row-major array.
struct Buffer {
  void* data;
  Type type;
  const int64_t* dims;
  int64_t rank;
  // If not null, each lane has an array of its own shape: where each starts, and the last ends.
  // `dims` then has the shapes one after another.
  const int64_t* lane_starts = nullptr;
};

// The true sizes: `count` for each lane of a ragged batch. A plain call is one lane.
struct Sizes {
  const int32_t* data;
  int64_t lanes, count;

  // A lane that nobody uses has this as its first size.
  static constexpr int32_t kIdle = INT32_MIN;
  bool IsIdle(int64_t lane) const { return count > 0 && data[lane * count] == kIdle; }
};

// The numbers of a plan, in one lane.
struct Lane {
  Sizes sizes;
  int64_t number;

  int64_t Signed(Number n) const;
  // A size, which must not be negative.
  int64_t operator()(Number n) const;
};

// Throws Invalid past a bound that no array reaches.
int64_t Times(int64_t a, int64_t b);

struct Range {
  int64_t start, stop;
  int64_t size() const { return stop - start; }
};

// The axes of one role, flattened: how many elements from the first each position lies.
struct Offsets {
  // If the positions are not evenly spaced, `stride` is kUneven.
  static constexpr int64_t kUneven = -1;
  int64_t stride = 0;
  std::vector<int64_t> table;

  // With a stride, if they start at 0 and are evenly spaced.
  static Offsets Of(std::vector<int64_t> table);
  int64_t operator[](int64_t i) const { return stride == kUneven ? table[i] : i * stride; }
  // Writes those of some positions, each plus `more`.
  void Copy(Range range, int64_t more, int64_t* to) const;
  // The stride of some positions, or kUneven.
  int64_t StrideIn(Range range) const;
  // Fills the table, for code that reads nothing else.
  void Tabulate(int64_t count);
};

struct BoundView {
  void* data;
  Type type;
  // In elements: its first, and the end of the buffer.
  int64_t start, end;
  std::array<Offsets, kWindow> along;

  void* at(int64_t offset) const {
    return static_cast<char*>(data) + (start + offset) * SizeOf(type);
  }
  bool HasFloatRows() const { return type == Type::kFloat32 && along[kColumn].stride == 1; }
  float* floats(int64_t offset) const { return static_cast<float*>(data) + start + offset; }
};

// Tap `t` of row `i` is at position `rows[i] + taps[t]`.
struct BoundWindow {
  Offsets rows;
  std::vector<int64_t> taps;
  int64_t least_tap = 0, greatest_tap = 0;
  // Element `j` of `size` is at position `j * spread`, and `j * stride` into the left view.
  int64_t size = 0, spread = 1, stride = 0;
};

// The work of a plan for one lane, or for all lanes if they differ only in their rows.
struct Binding {
  const Plan* plan;
  std::array<int64_t, kRoles> count;
  std::vector<BoundView> views;
  bool is_packed = false;
  // The depth is this many taps, each with the same channels.
  int64_t taps = 1;
  std::vector<BoundWindow> windows;
  // The views of the steps stay the same for `run` terms. For each step, where its runs start.
  int64_t run = 1;
  std::vector<Offsets> runs;

  int64_t channels() const { return taps ? count[kDepth] / taps : 0; }
  bool HasHoles() const;
};

// Throws Invalid unless every element that the plan touches is inside its buffer.
std::vector<Binding> Bind(const Plan& plan, const std::vector<Buffer>& buffers, Sizes sizes);

}  // namespace polyshape
