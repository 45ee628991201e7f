// Row programs: elementwise ops and reductions along rows, a few rows at a time.
#pragma once

#include "product.h"

namespace polyshape {

// A part of the work of a binding.
struct Tile {
  int64_t batch;
  Range rows, columns;
};

// Runs the plan's program. `product`, if given, is register 0, with rows of whole panels.
void RunProgram(const Binding& binding, Tile tile, float* product, Room& registers);

// Stores rows of whole panels in a view, whose columns are the axes `across`.
void StoreTile(const BoundView& view, Role across, Tile tile, float* from, int64_t stride);

}  // namespace polyshape
