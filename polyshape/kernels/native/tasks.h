// Cuts the work of a binding into tasks. The cuts do not depend on the number of threads.
#pragma once

#include "windows.h"

namespace polyshape {

class Tasks {
 public:
  explicit Tasks(Binding binding);

  int64_t count() const { return binding_.count[kBatch] * column_blocks_ * row_blocks_; }
  // How long they take in all, in multiply-adds.
  double work() const;
  void Run(int64_t number, Scratch& scratch) const;

 private:
  void FirstProduct(Tile tile, int64_t row_block, float* result, int64_t stride,
                    Scratch& scratch) const;
  void Slide(Tile tile, float* result, int64_t stride, Scratch& scratch) const;
  void SecondProduct(Tile tile, const float* scores, int64_t stride, Scratch& scratch) const;

  Binding binding_;
  LeftSide left_;
  // For each batch, for each block of `columns_`, the blocks of rows.
  int64_t columns_, column_blocks_, row_blocks_;
  // Where the terms of the second product lie in a row of scores: one after another.
  Offsets consecutive_;
};

}  // namespace polyshape
