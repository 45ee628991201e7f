// Matrix products, a few rows at a time.
#pragma once

#include "binding.h"
#include "scratch.h"

namespace polyshape {

constexpr int64_t kMaxRows = 48;

// The left operand: element `k` of row `i` is `rows[i][offsets[k]]`.
struct Left {
  const float* rows[kMaxRows];
  int64_t count;
  const int64_t* offsets;
  // See Block.
  const float* const* targets = nullptr;
};

// The right operand: one matrix of a view's batch.
struct Right {
  const BoundView& view;
  int64_t batch;
  // The axes that are summed over and those of the result, and their counts.
  Role down, across;
  int64_t depth, columns;
  bool is_packed;
  // How many rows are multiplied by it in all.
  int64_t uses;
};

struct Range {
  int64_t start, stop;
  int64_t size() const { return stop - start; }
};

// Writes some `columns` of the product, which start at a panel. `stride` is a multiple of kPanel.
// Meanwhile the floats `ahead` of a packed matrix are brought into the cache.
void Multiply(const Left& left, const Right& right, Range columns, float* result, int64_t stride,
              Range ahead, Panels& panels);

}  // namespace polyshape
