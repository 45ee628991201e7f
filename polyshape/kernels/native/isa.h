// The inner loops, which are compiled once for each instruction set. See vector_code.h.
#pragma once

#include <cstdint>

#include "ops.h"

namespace polyshape {

// The right operand of a product is stored as panels: this many columns, row after row.
// Scratch rows are a multiple of it too, so that no loop has a partial vector.
constexpr int64_t kPanel = 16;

// Some rows of a product, for some panels.
struct Block {
  // Element `k` of row `i` of the left operand is `rows[i][offsets[k]]`.
  const float* const* rows;
  const int64_t* offsets;
  int64_t row_count, depth;
  const float* panels;
  // How far the next panel is, and the next row of a panel.
  int64_t panel_count, panel_stride, depth_stride;
  float* result;
  int64_t result_stride;
  // Whether to add to the result.
  bool accumulates;
  // If not null, where each row will be stored in the end. Those lines are fetched meanwhile.
  const float* const* targets;
  // Memory to bring into the cache meanwhile, for a later block.
  const char *ahead, *ahead_end;
};

// Row `i` starts `table[i]` floats after `first` or, with no table, `i * stride` floats.
struct Rows {
  float* first;
  int64_t stride;
  const int64_t* table;
  // If not 0, the lines so many floats further on are prefetched, for a later copy.
  int64_t ahead;
};

// Bit `i` of `brief` says that operand `i` is one panel, which stands for all.
struct Operands {
  const float *a, *b, *c;
  unsigned brief;
};

struct Isa {
  const char* name;
  void (*multiply)(const Block& block);
  // Elementwise, on `count` floats: a multiple of kPanel.
  void (*apply)(Op op, float* result, const Operands& operands, int64_t count);
  // One value from the first `columns` of each row.
  void (*reduce)(Op op, float* result, const float* a, int64_t rows, int64_t columns,
                 int64_t stride);
  // Fills each row with one value.
  void (*spread)(float* result, const float* values, int64_t rows, int64_t stride);
  // Copies exactly `count` floats of each row.
  void (*copy)(const Rows& to, const Rows& from, int64_t rows, int64_t count);
  // Makes a panel from kPanel columns, each of which is contiguous.
  void (*transpose)(float* panel, const float* const* columns, int64_t depth);
  // Nothing but multiply-adds in registers. It returns how many, to measure the machine's peak.
  int64_t (*spin)(int64_t rounds);
};

// The one in use: at first, the best that this processor has.
const Isa& CurrentIsa();
// Returns false if this processor or this build has no such instruction set.
bool SelectIsa(const char* name);

}  // namespace polyshape
