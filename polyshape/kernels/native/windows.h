// The left operand of a first stage, for one tile: rows of a view, or windows over it.
#pragma once

#include "product.h"

namespace polyshape {

class LeftSide {
 public:
  explicit LeftSide(const Binding& binding);

  // How many of the tile's first rows a product should take together.
  int64_t Stretch(const Binding& binding, Tile tile) const;
  // For a product.
  Left Rows(const Binding& binding, Tile tile, Scratch& scratch) const;
  // For a depthwise convolution or a pooling: the tile's columns at each tap of each row, in whole
  // panels. A tap outside the array has `fill`.
  const float* const* Taps(const Binding& binding, Tile tile, float fill, Scratch& scratch) const;

 private:
  // Where a row's windows are: the offset of its first tap, if all are inside the array.
  struct Corners {
    int64_t offsets[kMaxRows];
    bool is_inside[kMaxRows], are_inside;
  };

  Corners FindCorners(const Binding& binding, Tile tile) const;
  void FindLines(const Binding& binding, Tile tile, const Corners& corners, Role role, Range range,
                 float fill, Scratch& scratch) const;

  // For windows inside the array, from the corner: each tap, and each term.
  std::vector<int64_t> taps_;
  Offsets terms_;
  // 0, 1, 2 and so on, for terms that were gathered.
  Offsets consecutive_;
  // Whether the product takes the taps one by one, rather than the window as one row.
  bool by_taps_ = false;
};

}  // namespace polyshape
