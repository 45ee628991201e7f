// The one kernel: a product, a window or a pick, a row program, and a second product, each of them
// optional.
#pragma once

#include "binding.h"
#include "threads.h"

namespace polyshape {

// Runs plans that do not depend on each other. The buffers are the inputs, then the outputs.
// Throws Invalid before anything is written, or std::bad_alloc.
void RunKernel(std::string_view plans, std::vector<Buffer> buffers, int64_t inputs, Sizes sizes,
               const Pool& pool);

}  // namespace polyshape
