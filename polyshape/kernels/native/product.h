// Matrix products, a few rows at a time.
#pragma once

#include "panels.h"

namespace polyshape {

// The left operand. Term `c` of tap `t` of row `i` is `rows[i * taps + t][offsets[c]]`.
struct Left {
  const float* const* rows;
  int64_t count, taps, channels;
  // With its table filled.
  const Offsets& offsets;
  // If not null, which taps have anything in them.
  const uint8_t* live = nullptr;
  // See Block.
  const char* const* targets = nullptr;
};

// Writes some `columns` of the product, which start at a panel. `stride` is a multiple of kPanel.
// Meanwhile the elements `ahead` of a packed matrix are brought into the cache.
void Multiply(const Left& left, const Right& right, Range columns, float* result, int64_t stride,
              Range ahead, Panels& panels);

}  // namespace polyshape
