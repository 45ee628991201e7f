#include "tasks.h"

#include <algorithm>
#include <cstring>

#include "rows.h"

namespace polyshape {
namespace {

constexpr int64_t kProgramColumns = 1024, kSlideColumns = 256;
// Rows of attention scores in one task, counted in floats.
constexpr int64_t kTaskFloats = 1 << 16;
// A product's tasks have about this many multiply-adds, so that the threads end together.
constexpr int64_t kTaskWork = 600'000;
// Weights of this many floats stay in the second cache.
constexpr int64_t kCachedFloats = 1 << 16;
constexpr int64_t kTileRows = 6;
// An instruction takes as long as a few multiply-adds.
constexpr double kInstructionWork = 6;

// A task's columns. Their weights stay in the second cache while all rows pass. Once the rows are
// too many to stay there too, it pays to pass over them fewer times.
int64_t ProductColumns(const Binding& binding) {
  const auto& n = binding.count;
  const bool is_token = n[kRow] <= kTokenRows && !Right::First(binding, 0).IsPlain();
  if (n[kRow] <= kMaxRows && !is_token && binding.windows.empty()) {
    return std::max<int64_t>(CurrentIsa().tile_columns, 32);  // So that the threads end together.
  }
  if (n[kRow] <= 192) return 64;
  if (n[kColumn] <= 256 && n[kDepth] * n[kColumn] <= kCachedFloats) return 256;
  return n[kDepth] <= 768 ? 192 : 64;
}

int64_t ProductRows(const Binding& binding, int64_t columns) {
  const int64_t each = columns * std::max<int64_t>(binding.count[kDepth], 1);
  // Weights that are fetched or widened anew for each task should serve many rows.
  if (each > 2 * kCachedFloats || !Right::First(binding, 0).IsPlain()) return kMaxRows;
  return std::clamp<int64_t>(kTaskWork / each, 2 * kTileRows, kMaxRows);
}

// Cuts near equal shares, at multiples of a product's tile.
int64_t FirstRow(int64_t block, int64_t blocks, int64_t rows) {
  return std::min(DivideUp(rows, kTileRows) * block / blocks * kTileRows, rows);
}

// The first view that the program stores contiguous floats in, or null.
const BoundView* FirstStored(const Binding& binding) {
  for (const Instruction& in : binding.plan->program) {
    if (in.op != Op::kStore) continue;
    const BoundView& view = binding.views[in.a];
    if (view.HasFloatRows()) return &view;
  }
  return nullptr;
}

// Row `i` of the result is the row of the right operand that the left one names. If that is packed,
// it is for a product with its transpose, so the row is a column of a panel.
void Pick(const Binding& binding, Tile tile, float* result, int64_t stride, Room& room) {
  const Plan& plan = *binding.plan;
  const BoundView& indices = binding.views[plan.left];
  const int64_t count = binding.count[kDepth];
  float* other = room.Reserve(stride);
  auto load = [&](const BoundView& view, int64_t index, float* to) {
    const int64_t row = view.along[kBatch][tile.batch] + view.along[kDepth][index];
    LoadLine(view, row, view.along[kColumn], tile.columns, to);
  };
  for (int64_t row = tile.rows.start; row < tile.rows.stop; ++row, result += stride) {
    int32_t given;
    std::memcpy(&given, indices.at(indices.along[kBatch][tile.batch] + indices.along[kRow][row]),
                4);
    const int64_t index = std::clamp<int64_t>(given, 0, count - 1), panel = index - index % kPanel;
    const BoundView& table = binding.views[plan.right];
    if (index != given && plan.fill >= 0) {
      std::fill_n(result, stride, FloatOf(plan.fill));
      continue;
    }
    if (binding.is_packed) {
      const int64_t first = table.along[kBatch][tile.batch] + panel * binding.count[kColumn];
      const Offsets down{std::min(kPanel, count - panel), {}};
      LoadLine(table, first + index - panel, down, tile.columns, result);
    } else {
      load(table, index, result);
    }
    for (const Step& step : plan.steps) {
      if (step.view >= 0) load(binding.views[step.view], index, other);
      const Operand x{result, 0, kPanel}, operands[] = {x, {other, 0, kPanel}, x};
      CurrentIsa().apply(step.op, result, 0, operands, 1, stride / kPanel);
    }
  }
}

}  // namespace

Tasks::Tasks(Binding binding) : binding_(std::move(binding)), left_(binding_) {
  const Plan& plan = *binding_.plan;
  const int64_t all = std::max<int64_t>(binding_.count[kColumn], 1);
  columns_ = plan.NeedsWholeRows() ? all
             : plan.Multiplies()   ? ProductColumns(binding_)
             : plan.Slides()       ? kSlideColumns
                                   : kProgramColumns;
  columns_ = std::min(columns_, RoundUp(all, kPanel));
  column_blocks_ = DivideUp(all, columns_);
  const int64_t rows = plan.Multiplies() && plan.values < 0
                           ? ProductRows(binding_, columns_)
                           : std::clamp<int64_t>(kTaskFloats / columns_, kTileRows, kMaxRows);
  row_blocks_ = DivideUp(binding_.count[kRow], rows / kTileRows * kTileRows);
  consecutive_.stride = 1;
  if (plan.values >= 0) consecutive_.Tabulate(binding_.count[kColumn]);
}

double Tasks::work() const {
  const Plan& plan = *binding_.plan;
  const auto& n = binding_.count;
  double each =
      kInstructionWork * (plan.program.size() + plan.finishes) + (plan.values >= 0 ? n[kWidth] : 0);
  if (plan.Multiplies() || plan.Slides()) each += n[kDepth] * (plan.Slides() ? 3.0 : 1.0);
  // With few rows, fetching the matrix takes as long as computing with several would.
  return each * n[kBatch] * (n[kRow] + (plan.Multiplies() ? 6 : 0)) * n[kColumn];
}

void Tasks::FirstProduct(Tile tile, int64_t row_block, float* result, int64_t stride,
                         Scratch& scratch) const {
  Left left = left_.Rows(binding_, tile, scratch);
  const char* targets[kMaxRows];
  if (const BoundView* stored = FirstStored(binding_); stored) {
    const int64_t first = stored->along[kBatch][tile.batch] + tile.columns.start;
    for (int64_t i = 0; i < left.count; ++i) {
      targets[i] = static_cast<char*>(stored->at(first + stored->along[kRow][tile.rows.start + i]));
    }
    left.targets = targets;
  }
  // The tasks of one block of columns fetch a share each of the next block's weights.
  const int64_t depth = binding_.count[kDepth], next = tile.columns.stop * depth;
  const int64_t share =
      std::min(columns_, binding_.count[kColumn] - tile.columns.stop) * depth / row_blocks_;
  const Range ahead{next + share * row_block, next + share * (row_block + 1)};
  Multiply(left, Right::First(binding_, tile.batch), tile.columns, result, stride, ahead,
           scratch.right);
}

void Tasks::Slide(Tile tile, float* result, int64_t stride, Scratch& scratch) const {
  const Plan& plan = *binding_.plan;
  if (tile.columns.size() == 0) return;
  const Op op = plan.stage == Stage::kSum   ? Op::kReduceSum
                : plan.stage == Stage::kMax ? Op::kReduceMax
                                            : Op::kReduceMin;
  const void* weights = nullptr;
  if (plan.right >= 0 && binding_.taps > 0) {
    weights =
        Pack(Right::First(binding_, tile.batch), {0, binding_.taps}, tile.columns, scratch.right)
            .data;
  }
  CurrentIsa().slide({op, left_.Taps(binding_, tile, Neutral(op), scratch), tile.rows.size(),
                      binding_.taps, stride / kPanel, static_cast<const float*>(weights), result,
                      stride});
}

void Tasks::SecondProduct(Tile tile, const float* scores, int64_t scores_stride,
                          Scratch& scratch) const {
  const float* rows[kMaxRows];
  const Left left{rows, tile.rows.size(), 1, binding_.count[kColumn], consecutive_};
  for (int64_t i = 0; i < left.count; ++i) rows[i] = scores + i * scores_stride;
  tile.columns = {0, binding_.count[kWidth]};
  const int64_t stride = RoundUp(tile.columns.size(), kPanel);
  float* mixed = scratch.mixed.Reserve(left.count * stride);
  Multiply(left, Right::Second(binding_, tile.batch), tile.columns, mixed, stride, {0, 0},
           scratch.values);
  StoreTile(binding_.views[binding_.plan->mixed], kWidth, tile, mixed, stride);
}

void Tasks::Run(int64_t number, Scratch& scratch) const {
  const Plan& plan = *binding_.plan;
  const int64_t row_block = number % row_blocks_, rest = number / row_blocks_;
  const int64_t column = rest % column_blocks_ * columns_, rows = binding_.count[kRow];
  const Tile tile{
      rest / column_blocks_,
      {FirstRow(row_block, row_blocks_, rows), FirstRow(row_block + 1, row_blocks_, rows)},
      {column, std::min(column + columns_, binding_.count[kColumn])}};
  if (tile.rows.size() == 0) return;
  const int64_t stride = RoundUp(std::max<int64_t>(tile.columns.size(), 1), kPanel);
  float* product = nullptr;
  if (plan.left >= 0 || plan.values >= 0) {
    product = scratch.product.Reserve(tile.rows.size() * stride);
  }
  for (Tile part = tile; plan.Multiplies() && part.rows.size() > 0;) {
    part.rows.stop = part.rows.start + left_.Stretch(binding_, part);
    FirstProduct(part, row_block, product + (part.rows.start - tile.rows.start) * stride, stride,
                 scratch);
    part.rows = {part.rows.stop, tile.rows.stop};
  }
  if (plan.Slides()) Slide(tile, product, stride, scratch);
  if (plan.stage == Stage::kPick) Pick(binding_, tile, product, stride, scratch.left);
  RunProgram(binding_, tile, product, scratch);
  if (plan.values >= 0) SecondProduct(tile, product, stride, scratch);
}

}  // namespace polyshape
