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

constexpr int64_t kMaxAxes = 64;

enum Role { kBatch, kRow, kColumn, kDepth, kWidth, kRoles };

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
  bool is_packed;
  std::vector<Number> starts;
  std::vector<Move> moves;
};

struct Instruction {
  Op op;
  bool is_wide;
  int64_t result, a, b, c;
  // Found while reading: a constant that need not fill its register, and the uses of one.
  bool is_brief = false;
  unsigned brief_operands = 0;
};

struct Plan {
  std::vector<Axis> axes;
  std::vector<View> views;
  // Views, or -1. `left` times `right` is in register 0 before the program runs. After it,
  // register 0 times `values` is stored in `mixed`.
  int64_t left, right, values, mixed;
  int64_t registers;
  std::vector<Instruction> program;

  bool Walks(int64_t view, Role role) const;
  // Whether some result depends on more than one column.
  bool NeedsWholeRows() const;
};

// Throws Invalid unless every index in the plans is in range.
std::vector<Plan> ParsePlans(std::string_view text, int64_t inputs, int64_t outputs);

}  // namespace polyshape
