// The inner loops, which are compiled once for each instruction set. See vector_code.h.
#pragma once

#include <cstdint>

#include "ops.h"

namespace polyshape {

// The right operand of a product is stored as panels: this many columns, row after row.
// Scratch rows are a multiple of it too, so that no loop has a partial vector.
constexpr int64_t kPanel = 16;
// For up to this many rows, narrow weights are widened in registers as they are multiplied.
constexpr int64_t kTokenRows = 2;

// Floats in rows of whole panels. With a step of 0, one row or one panel stands for all.
struct Operand {
  const float* data;
  int64_t row_step, panel_step;
};

// Some panels of a right operand. An element stands for `(element - zero) * scale`.
struct Weights {
  const void* data;
  Type type;
  // How many elements away the next panel is, and the next row of a panel.
  int64_t panel_count, panel_stride, depth_stride;
  // Only for 8-bit integers, and either may be null. A row of these serves `run` rows of the
  // panels, whose first row is number `first`.
  Operand zero, scale;
  int64_t run, first;
  // Whether a scaled element is rounded to bfloat16.
  bool rounds;
};

// Some rows of a product, for some panels.
struct Block {
  // Term `c` of tap `t` of row `i` is `rows[i * taps + t][offsets[c]]`. Only a convolution has more
  // than one tap. The block has `depth` terms, from `first_channel` of tap 0 on.
  const float* const* rows;
  const int64_t* offsets;
  int64_t row_count, taps, channels, first_channel, depth;
  // Whether `offsets` are 0, 1, 2 and so on.
  bool is_consecutive;
  Weights weights;
  float* result;
  int64_t result_stride;
  // Whether to add to the result.
  bool accumulates;
  // If not null, where each row will be stored in the end. Those lines are fetched meanwhile.
  const char* const* targets;
  // Memory to bring into the cache meanwhile, for a later block.
  const char *ahead, *ahead_end;
};

// Windows whose columns do not mix. Tap `t` of row `i` has its columns at `rows[i * taps + t]`.
struct Slide {
  // A reduction.
  Op op;
  const float* const* rows;
  int64_t row_count, taps, panel_count;
  // If not null, panels with a factor for each tap.
  const float* weights;
  float* result;
  int64_t result_stride;
};

// Row `i` starts `table[i]` elements after `first` or, with no table, `i * stride` elements.
struct Rows {
  void* first;
  Type type;
  int64_t stride;
  const int64_t* table;
  // If not 0, the lines so many elements further on are prefetched, for a later copy.
  int64_t ahead;
};

// See kFinishRows. It writes exactly `count` floats of each row, which are kPanel or more.
struct Finish {
  const float* from;
  int64_t stride, rows, count;
  const float* steps[kFinishRows];
  // Of floats. `added` may be all null. `to` may be `from` only if `count` is whole panels.
  Rows added, to;
  float low, high;
};

struct Isa {
  const char* name;
  // How many columns a product takes at a time.
  int64_t tile_columns;
  // The weights are float32, unless there is one tap and at most kTokenRows rows.
  void (*multiply)(const Block& block);
  // Makes float32 panels of `depth` rows each.
  void (*widen)(float* panels, const Weights& weights, int64_t depth);
  void (*slide)(const Slide& slide);
  void (*finish)(const Finish& finish);
  // Elementwise. It takes three operands, whatever the op reads.
  void (*apply)(Op op, float* result, int64_t stride, const Operand* operands, int64_t rows,
                int64_t panels);
  // One value from the first `columns` of each row.
  void (*reduce)(Op op, float* result, const float* a, int64_t rows, int64_t columns,
                 int64_t stride);
  // Fills a panel with each value.
  void (*spread)(float* result, const float* values, int64_t count);
  // These copy exactly `count` elements of each row, to or from floats `stride` apart.
  void (*load)(float* to, int64_t stride, const Rows& from, int64_t rows, int64_t count);
  void (*store)(const Rows& to, const float* from, int64_t stride, int64_t rows, int64_t count);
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
