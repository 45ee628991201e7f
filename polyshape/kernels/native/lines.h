// Copies between floats and the elements of a view, whatever their type and spacing.
#pragma once

#include "binding.h"

namespace polyshape {

constexpr int64_t kMaxRows = 48;

// A part of the work of a binding.
struct Tile {
  int64_t batch;
  Range rows, columns;
};

inline int64_t RowOffset(const BoundView& view, Tile tile, int64_t i) {
  return view.along[kBatch][tile.batch] + view.along[kRow][tile.rows.start + i];
}

// The rows of a tile whose columns are contiguous. The next tile is likely the rows that follow.
Rows RowsOf(const BoundView& view, Tile tile);

// Some positions `along` a view, counted from the element at `offset`.
void LoadLine(const BoundView& view, int64_t offset, const Offsets& along, Range range, float* to);
void StoreLine(const BoundView& view, int64_t offset, const Offsets& along, Range range,
               const float* from);

// The tile's columns are the axes `across`. Its rows of floats are `stride` apart.
void LoadTile(const BoundView& view, Role across, Tile tile, float* to, int64_t stride);
void StoreTile(const BoundView& view, Role across, Tile tile, const float* from, int64_t stride);

inline float FloatOf(uint32_t bits) {
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace polyshape
