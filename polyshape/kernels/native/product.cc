#include "product.h"

#include <algorithm>

namespace polyshape {
namespace {

// This many terms are summed in registers, and then added to the result.
constexpr int64_t kRun = 384;
// A matrix that is not packed yet is packed this many rows at a time.
constexpr int64_t kPackedDepth = 6 * kRun;

// For so few rows, reading a matrix where it lies is quicker than packing it.
constexpr int64_t kFewRows = 12;

// Packs one panel, filled up by repeating the last column. `data` is the first element.
void PackPanel(float* data, const Offsets& down, const Offsets& across, Range depth, Range columns,
               float* panel) {
  const Isa& isa = CurrentIsa();
  bool is_contiguous = columns.size() == kPanel;
  for (int64_t j = columns.start + 1; is_contiguous && j < columns.stop; ++j) {
    is_contiguous = across[j] == across[j - 1] + 1;
  }
  if (is_contiguous) {
    const bool is_even = down.stride != Offsets::kUneven;
    float* first = data + across[columns.start] + (is_even ? down[depth.start] : 0);
    const Rows from{first, down.stride, is_even ? nullptr : &down.table[depth.start], 2 * kPanel};
    isa.copy({panel, kPanel, nullptr, 0}, from, depth.size(), kPanel);
  } else if (down.stride == 1) {
    const float* from[kPanel];
    for (int64_t j = 0; j < kPanel; ++j) {
      from[j] = data + depth.start + across[std::min(columns.start + j, columns.stop - 1)];
    }
    isa.transpose(panel, from, depth.size());
  } else {
    int64_t offsets[kPanel];
    for (int64_t j = 0; j < kPanel; ++j) {
      offsets[j] = across[std::min(columns.start + j, columns.stop - 1)];
    }
    for (int64_t k = depth.start; k < depth.stop; ++k, panel += kPanel) {
      const float* row = data + down[k];
      for (int64_t j = 0; j < kPanel; ++j) panel[j] = row[offsets[j]];
    }
  }
}

float* FirstElement(const Right& right) {
  return right.view.floats() + right.view.along[kBatch][right.batch];
}

// The panels of a part of a matrix. Of a packed one, only its last, partial panel comes here.
const float* Pack(const Right& right, Range depth, Range columns, Panels& panels) {
  float* room = panels.room.Reserve(RoundUp(columns.size(), kPanel) * depth.size());
  const int64_t batch = right.view.along[kBatch][right.batch];
  if (panels.view == &right.view && panels.batch == batch && panels.column == columns.start &&
      panels.depth == depth.start) {
    return room;
  }
  float* data = FirstElement(right);
  if (right.is_packed) {
    PackPanel(data + columns.start * right.depth, {columns.size(), {}}, {1, {}}, depth,
              {0, columns.size()}, room);
  } else {
    for (int64_t start = columns.start; start < columns.stop; start += kPanel) {
      PackPanel(data, right.view.along[right.down], right.view.along[right.across], depth,
                {start, std::min(start + kPanel, columns.stop)},
                room + (start - columns.start) * depth.size());
    }
  }
  panels.view = &right.view;
  panels.batch = batch;
  panels.column = columns.start;
  panels.depth = depth.start;
  return room;
}

// `block.panels` starts at `depth.start`.
void MultiplyInRuns(Block block, Range depth) {
  const int64_t* offsets = block.offsets;
  const char* ahead = block.ahead;
  const int64_t share = (block.ahead_end - ahead) / DivideUp(depth.size(), kRun);
  for (int64_t k = depth.start; k < depth.stop; k += kRun, ahead += share) {
    block.offsets = offsets + k;
    block.depth = std::min(kRun, depth.stop - k);
    block.accumulates = k > 0;
    block.ahead = ahead;
    block.ahead_end = ahead + share;
    CurrentIsa().multiply(block);
    block.panels += block.depth * block.depth_stride;
    block.targets = nullptr;
  }
}

}  // namespace

void Multiply(const Left& left, const Right& right, Range columns, float* result, int64_t stride,
              Range ahead, Panels& panels) {
  if (right.depth == 0 || columns.size() == 0) {
    std::fill_n(result, left.count * stride, 0.0f);
    return;
  }
  Block block{};
  block.rows = left.rows;
  block.row_count = left.count;
  block.offsets = left.offsets;
  block.targets = left.targets;
  block.result = result;
  block.result_stride = stride;
  block.ahead = block.ahead_end = reinterpret_cast<const char*>(result);
  block.depth_stride = kPanel;
  const Offsets &down = right.view.along[right.down], &across = right.view.along[right.across];
  const bool has_dense_rows = across.stride == 1 && down.stride != Offsets::kUneven;
  if (right.is_packed || (has_dense_rows && right.uses <= kFewRows)) {
    const float* data = FirstElement(right);
    Block whole = block;
    whole.panel_count = columns.size() / kPanel;
    if (right.is_packed) {
      whole.panels = data + columns.start * right.depth;
      whole.panel_stride = kPanel * right.depth;
      whole.ahead = reinterpret_cast<const char*>(data + ahead.start);
      whole.ahead_end = reinterpret_cast<const char*>(data + ahead.stop);
    } else {
      whole.panels = data + columns.start;
      whole.panel_stride = kPanel;
      whole.depth_stride = down.stride;
    }
    MultiplyInRuns(whole, {0, right.depth});
    columns.start += whole.panel_count * kPanel;
    block.result += whole.panel_count * kPanel;
    block.targets = nullptr;
  }
  for (int64_t k = 0; k < right.depth && columns.size() > 0; k += kPackedDepth) {
    const Range depth{k, std::min(k + kPackedDepth, right.depth)};
    block.panels = Pack(right, depth, columns, panels);
    block.panel_count = DivideUp(columns.size(), kPanel);
    block.panel_stride = kPanel * depth.size();
    MultiplyInRuns(block, depth);
  }
}

}  // namespace polyshape
