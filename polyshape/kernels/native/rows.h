// Row programs: elementwise ops and reductions along rows, a few rows at a time.
#pragma once

#include "lines.h"
#include "scratch.h"

namespace polyshape {

// Runs the plan's program. `product`, if given, is register 0, with rows of whole panels.
void RunProgram(const Binding& binding, Tile tile, float* product, Scratch& scratch);

}  // namespace polyshape
