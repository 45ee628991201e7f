// What one kernel computes. plan.py writes it as text, and defines the terms.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "ops.h"

namespace polyshape {

// The plan, the buffers or the true sizes do not fit each other.
struct Invalid : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Require(bool holds, const char* what) {
  if (!holds) throw Invalid(what);
}

constexpr int64_t kMaxAxes = 64, kMaxSteps = 8, kMaxWindows = 8;

enum Role { kBatch, kRow, kColumn, kDepth, kWidth, kWindow, kRoles };

// What fills register 0 from `left` and `right`.
enum class Stage { kProduct, kPick, kSum, kMax, kMin, kCount };

// A number if it is 0 or more. Otherwise, entry `-1 - n` of the vector of true sizes.
using Number = int64_t;

struct Axis {
  Role role;
  Number size;
};

// How far one step along an axis of the plan moves along which axis of a buffer. -1: none.
struct Move {
  int64_t axis, step;
};

struct View {
  int64_t buffer;
  Number is_packed;
  std::vector<Number> starts;
  std::vector<Move> moves;
};

struct Instruction {
  Op op;
  bool is_wide;
  int64_t result, a, b, c;
};

// An op between an element of `right` and, unless it takes one operand, that of a view.
struct Step {
  Op op;
  int64_t view;
};

// Along one kWindow axis, a position is the sum of `steps` along the plan's axes, less `low`.
// The elements are at the multiples of `spread`.
struct Window {
  Number low;
  int64_t spread;
  std::vector<int64_t> steps;
};

struct Plan {
  std::vector<Axis> axes;
  std::vector<View> views;
  // Views, or -1. The stage fills register 0 from `left` and `right` before the program runs.
  // After it, register 0 times `values` is stored in `mixed`.
  int64_t left, right, values, mixed;
  int64_t registers;
  std::vector<Instruction> program;
  Stage stage = Stage::kProduct;
  // What a pick gives past the ends, as the bits of a float. -1: the nearest element.
  int64_t fill = -1;
  std::vector<Step> steps;
  std::vector<Window> windows;
  // Done to register 0 before the program, if `finishes`: views or -1, and the limits' bits.
  bool finishes = false;
  int64_t finish[kFinishViews], low = 0, high = 0;

  bool Multiplies() const { return left >= 0 && stage == Stage::kProduct; }
  bool Slides() const { return stage >= Stage::kSum; }
  bool Walks(int64_t view, Role role) const;
  // Whether some result depends on more than one column.
  bool NeedsWholeRows() const;
};

// An array in the workspace that a call reads, or one that it makes.
struct Taken {
  int64_t name;
  bool is_last_use;
};

struct Made {
  int64_t name;
  Type type;
  std::vector<Number> dims;
};

// One call of the kernel. Its plans number XLA's inputs, `taken`, XLA's outputs, and then `made`.
struct Call {
  bool uses_workspace = false, is_last = false;
  std::vector<Taken> taken;
  std::vector<Made> made;
  std::vector<Plan> plans;
};

// Throws Invalid unless every index in the plans is in range. The counts are of XLA's buffers.
Call ParseCall(std::string_view text, int64_t inputs, int64_t outputs);

}  // namespace polyshape
