#include "product.h"

#include <algorithm>
#include <utility>

namespace polyshape {
namespace {

// Up to this many terms are summed in registers, and then added to the result.
constexpr int64_t kRun = 384;
// A matrix that is not packed yet is packed up to this many rows at a time.
constexpr int64_t kPackedDepth = 6 * kRun;

// For so few rows, reading a matrix where it lies is quicker than packing it.
constexpr int64_t kFewRows = 12;

// One product, as it goes through its columns.
class Product {
 public:
  Product(const Left& left, const Right& right, Panels& panels)
      : left_(left), right_(right), panels_(panels) {}

  // Spreads the prefetch of some elements of the matrix over the work on so many columns.
  void FetchMeanwhile(Range ahead, int64_t columns) {
    ahead_ = static_cast<const char*>(right_.view.at(right_.offset() + ahead.start));
    ahead_rate_ = 1.0 * ahead.size() * SizeOf(right_.view.type) / (columns * right_.depth());
  }

  // With `packed_depth` of 0, the matrix is read in place.
  void operator()(Range columns, float* result, int64_t stride, const char* const* targets,
                  int64_t packed_depth) {
    Block block{};
    block.row_count = left_.count;
    block.offsets = left_.offsets.table.data();
    block.is_consecutive = left_.offsets.stride == 1;
    block.taps = left_.taps;
    block.channels = left_.channels;
    block.result = result;
    block.result_stride = stride;
    block.targets = targets;
    Weights weights{};
    Range held{0, 0};
    for (int64_t k = 0, stop; k < right_.depth(); k = stop) {
      stop = EndOfRun(k);
      const int64_t tap = left_.taps == 1 ? 0 : k / left_.channels;
      if (left_.live && !left_.live[tap]) continue;
      if (stop > held.stop) {
        held = {k, packed_depth ? stop : right_.depth()};
        while (held.stop < right_.depth() && EndOfRun(held.stop) - k <= packed_depth) {
          held.stop = EndOfRun(held.stop);
        }
        weights = (packed_depth ? Pack : InPlace)(right_, held, columns, panels_);
      }
      const int64_t skipped = (k - held.start) * weights.depth_stride * SizeOf(weights.type);
      block.weights = weights;
      block.weights.data = static_cast<const char*>(weights.data) + skipped;
      block.weights.first += k - held.start;
      block.rows = left_.rows + tap;
      block.first_channel = k - tap * left_.channels;
      block.depth = stop - k;
      block.ahead = ahead_;
      block.ahead_end = ahead_ += static_cast<int64_t>(ahead_rate_ * (stop - k) * columns.size());
      CurrentIsa().multiply(block);
      block.accumulates = true;
      block.targets = nullptr;
    }
    for (int64_t i = 0; !block.accumulates && i < left_.count; ++i) {
      std::fill_n(result + i * stride, RoundUp(columns.size(), kPanel), 0.0f);
    }
  }

 private:
  // Where taps are left out, each ends a run.
  int64_t EndOfRun(int64_t k) const {
    return std::min(k + kRun, left_.live ? RoundUp(k + 1, left_.channels) : right_.depth());
  }

  const Left& left_;
  const Right& right_;
  Panels& panels_;
  const char* ahead_ = reinterpret_cast<const char*>(this);
  double ahead_rate_ = 0;
};

}  // namespace

void Multiply(const Left& left, const Right& right, Range columns, float* result, int64_t stride,
              Range ahead, Panels& panels) {
  if (right.depth() == 0 || columns.size() == 0) {
    std::fill_n(result, left.count * stride, 0.0f);
    return;
  }
  Product product(left, right, panels);
  if (right.is_packed) product.FetchMeanwhile(ahead, columns.size());
  const int64_t uses = right.binding.count[kRow];
  const bool suits_place = right.IsPlain() ? right.is_packed || uses <= kFewRows
                                           : left.count <= kTokenRows && left.taps == 1;
  const char* const* targets = left.targets;
  Range rest = columns;
  if (suits_place && right.IsReadable() && columns.size() >= kPanel) {
    rest.start += columns.size() / kPanel * kPanel;
    product({columns.start, rest.start}, result, stride, std::exchange(targets, nullptr), 0);
  }
  // Widened weights that no other task will use go no further than the first cache.
  const bool is_used_once = !right.IsPlain() && uses == left.count;
  const int64_t step = is_used_once ? CurrentIsa().tile_columns : rest.size();
  for (int64_t start = rest.start; start < rest.stop; start += step) {
    product({start, std::min(start + step, rest.stop)}, result + (start - columns.start), stride,
            std::exchange(targets, nullptr), is_used_once ? kRun : kPackedDepth);
  }
}

}  // namespace polyshape
