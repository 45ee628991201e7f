// The right operand of a product, as the panels that the inner loops read.
#pragma once

#include "lines.h"
#include "scratch.h"

namespace polyshape {

// One matrix of a view's batch.
struct Right {
  const Binding& binding;
  const BoundView& view;
  int64_t batch;
  // The axes that are summed over, and those of the result.
  Role down, across;
  bool is_packed;
  // What is done to each element. They belong to the first product alone.
  const Step *steps, *steps_end;

  static Right First(const Binding& binding, int64_t batch);
  static Right Second(const Binding& binding, int64_t batch);

  int64_t depth() const { return binding.count[down]; }
  int64_t columns() const { return binding.count[across]; }
  int64_t offset() const { return view.along[kBatch][batch]; }
  bool IsPlain() const { return view.type == Type::kFloat32 && steps == steps_end; }
  // Whether the inner loops can read its whole panels where they lie, and take all its steps.
  bool IsReadable() const;
};

// The whole panels among some `columns`, from row `depth.start` on, where they lie.
Weights InPlace(const Right& right, Range depth, Range columns, Panels& panels);

// A part of the matrix as float32 panels. The last is filled up by repeating the last column.
Weights Pack(const Right& right, Range depth, Range columns, Panels& panels);

}  // namespace polyshape
