// Cuts the work into tasks. The cuts do not depend on the number of threads.
#include "kernel.h"

#include <algorithm>

#include "rows.h"

namespace polyshape {
namespace {

constexpr int64_t kProgramColumns = 1024;
// Rows of attention scores in one task, counted in floats.
constexpr int64_t kTaskFloats = 1 << 16;
// A product's tasks have about this many multiply-adds, so that the threads end together.
constexpr int64_t kTaskWork = 600'000;
constexpr int64_t kTileRows = 6;
// A further thread is woken for each so many multiply-adds. An instruction counts as a few.
constexpr double kWorkPerThread = 400e3;
constexpr double kInstructionWork = 3;

// A task's columns. Their weights stay in the second cache while all rows pass. Once the rows are
// too many to stay there too, it pays to pass over them fewer times.
int64_t ProductColumns(const Binding& binding) {
  return binding.count[kRow] > 192 && binding.count[kDepth] <= 768 ? 192 : 64;
}

// The tasks of one binding: for each batch, for each block of columns, the blocks of rows.
struct Tasks {
  Binding binding;
  int64_t first, columns, column_blocks, row_blocks;
  // Where the terms of the second product lie in a row of scores: one after another.
  Offsets consecutive;

  Tasks(Binding bound, int64_t first_task) : binding(std::move(bound)), first(first_task) {
    const Plan& plan = *binding.plan;
    const int64_t all = std::max<int64_t>(binding.count[kColumn], 1);
    columns = plan.NeedsWholeRows() ? all
              : plan.left >= 0      ? ProductColumns(binding)
                                    : kProgramColumns;
    column_blocks = DivideUp(all, columns);
    int64_t rows = std::clamp<int64_t>(kTaskFloats / std::min(columns, all), kTileRows, kMaxRows);
    if (plan.left >= 0 && plan.values < 0) {
      const int64_t each = columns * std::max<int64_t>(binding.count[kDepth], 1);
      rows = std::clamp<int64_t>(kTaskWork / each, 2 * kTileRows, kMaxRows);
    }
    row_blocks = DivideUp(binding.count[kRow], rows / kTileRows * kTileRows);
    consecutive.stride = 1;
    if (plan.values >= 0) consecutive.Tabulate(binding.count[kColumn]);
  }

  int64_t count() const { return binding.count[kBatch] * column_blocks * row_blocks; }

  double work() const {
    const Plan& plan = *binding.plan;
    const auto& n = binding.count;
    const double each = kInstructionWork * plan.program.size() + (plan.left >= 0 ? n[kDepth] : 0) +
                        (plan.values >= 0 ? n[kWidth] : 0);
    // With few rows, fetching the matrix takes as long as computing with several would.
    return each * n[kBatch] * (n[kRow] + (plan.left >= 0 ? 6 : 0)) * n[kColumn];
  }
};

// Cuts near equal shares, at multiples of a product's tile.
int64_t FirstRow(int64_t block, int64_t blocks, int64_t rows) {
  return std::min(DivideUp(rows, kTileRows) * block / blocks * kTileRows, rows);
}

// The first view that the program stores contiguous floats in, or null.
const BoundView* FirstStored(const Binding& binding) {
  for (const Instruction& in : binding.plan->program) {
    if (in.op != Op::kStore) continue;
    const BoundView& view = binding.views[in.a];
    if (!view.is_bool && view.along[kColumn].stride == 1) return &view;
  }
  return nullptr;
}

void FirstProduct(const Tasks& tasks, Tile tile, int64_t row_block, float* result, int64_t stride,
                  Scratch& scratch) {
  const Binding& binding = tasks.binding;
  const Plan& plan = *binding.plan;
  const BoundView& view = binding.views[plan.left];
  Left left;
  left.count = tile.rows.size();
  left.offsets = view.along[kDepth].table.data();
  for (int64_t i = 0; i < left.count; ++i) {
    left.rows[i] =
        view.floats() + view.along[kBatch][tile.batch] + view.along[kRow][tile.rows.start + i];
  }
  const float* targets[kMaxRows];
  if (const BoundView* stored = FirstStored(binding); stored) {
    for (int64_t i = 0; i < left.count; ++i) {
      targets[i] = stored->floats() + stored->along[kBatch][tile.batch] +
                   stored->along[kRow][tile.rows.start + i] + tile.columns.start;
    }
    left.targets = targets;
  }
  const int64_t depth = binding.count[kDepth], columns = binding.count[kColumn];
  const Right right{
      binding.views[plan.right],        tile.batch,         kDepth, kColumn, depth, columns,
      plan.views[plan.right].is_packed, binding.count[kRow]};
  // The tasks of one block of columns fetch a share each of the next block's weights.
  const int64_t next = tile.columns.stop * depth;
  const int64_t share =
      std::min(tasks.columns, columns - tile.columns.stop) * depth / tasks.row_blocks;
  const Range ahead{next + share * row_block, next + share * (row_block + 1)};
  Multiply(left, right, tile.columns, result, stride, ahead, scratch.right);
}

void SecondProduct(const Tasks& tasks, Tile tile, const float* scores, int64_t scores_stride,
                   Scratch& scratch) {
  const Binding& binding = tasks.binding;
  const Plan& plan = *binding.plan;
  Left left;
  left.count = tile.rows.size();
  left.offsets = tasks.consecutive.table.data();
  for (int64_t i = 0; i < left.count; ++i) left.rows[i] = scores + i * scores_stride;
  const int64_t width = binding.count[kWidth], stride = RoundUp(width, kPanel);
  const Right right{binding.views[plan.values], tile.batch, kColumn, kWidth,
                    binding.count[kColumn],     width,      false,   binding.count[kRow]};
  float* mixed = scratch.mixed.Reserve(left.count * stride);
  tile.columns = {0, width};
  Multiply(left, right, tile.columns, mixed, stride, {0, 0}, scratch.values);
  StoreTile(binding.views[plan.mixed], kWidth, tile, mixed, stride);
}

void RunTask(const Tasks& tasks, int64_t number, Scratch& scratch) {
  const Binding& binding = tasks.binding;
  const Plan& plan = *binding.plan;
  const int64_t row_block = number % tasks.row_blocks, rest = number / tasks.row_blocks;
  const int64_t column = rest % tasks.column_blocks * tasks.columns, rows = binding.count[kRow];
  const Tile tile{rest / tasks.column_blocks,
                  {FirstRow(row_block, tasks.row_blocks, rows),
                   FirstRow(row_block + 1, tasks.row_blocks, rows)},
                  {column, std::min(column + tasks.columns, binding.count[kColumn])}};
  if (tile.rows.size() == 0) return;
  const int64_t stride = RoundUp(std::max<int64_t>(tile.columns.size(), 1), kPanel);
  float* product = nullptr;
  if (plan.left >= 0 || plan.values >= 0) {
    product = scratch.product.Reserve(tile.rows.size() * stride);
  }
  if (plan.left >= 0) FirstProduct(tasks, tile, row_block, product, stride, scratch);
  RunProgram(binding, tile, product, scratch.registers);
  if (plan.values >= 0) SecondProduct(tasks, tile, product, stride, scratch);
}

}  // namespace

void RunKernel(std::string_view text, const std::vector<Buffer>& buffers, int64_t inputs,
               Sizes sizes, const Pool& pool) {
  const std::vector<Plan> plans = ParsePlans(text, inputs, buffers.size() - inputs);
  std::vector<Tasks> all;
  int64_t count = 0;
  double work = 0;
  for (const Plan& plan : plans) {
    for (Binding& binding : Bind(plan, buffers, sizes)) {
      const Tasks& tasks = all.emplace_back(std::move(binding), count);
      count += tasks.count();
      work += tasks.work();
    }
  }
  const int64_t threads = std::min<double>(work / kWorkPerThread, pool.threads);
  RunTasks(pool, threads, count, [&](int64_t number, Scratch& scratch) {
    auto is_before = [](int64_t n, const Tasks& tasks) { return n < tasks.first; };
    const Tasks& tasks = *(std::upper_bound(all.begin(), all.end(), number, is_before) - 1);
    RunTask(tasks, number - tasks.first, scratch);
  });
}

}  // namespace polyshape
