// A register holds a whole tile, so one instruction is one long loop. A narrow register holds one
// value for each row, and that of a brief constant one panel.
#include "rows.h"

#include <algorithm>
#include <cstring>

namespace polyshape {
namespace {

// Registers of this many floats stay in the first cache together.
constexpr int64_t kRegisterFloats = 1024;

bool IsDense(const BoundView& view, Role across, Tile tile) {
  return !view.is_bool && view.along[across].stride == 1 && tile.columns.size() > 1;
}

// The rows of a dense tile. The next tile is likely to be the rows that follow.
Rows RowsOf(const BoundView& view, Tile tile) {
  const Offsets& down = view.along[kRow];
  float* first = view.floats() + view.along[kBatch][tile.batch] + tile.columns.start;
  const auto [start, stop] = tile.rows;
  if (down.stride != Offsets::kUneven) {
    return {first + down[start], down.stride, nullptr, down[stop] - down[start]};
  }
  const bool has_next = stop < static_cast<int64_t>(down.table.size());
  return {first, 0, &down.table[start], has_next ? down[stop] - down[start] : 0};
}

int64_t RowOffset(const BoundView& view, Tile tile, int64_t i) {
  return view.along[kBatch][tile.batch] + view.along[kRow][tile.rows.start + i];
}

void LoadTile(const BoundView& view, Tile tile, float* to, int64_t stride) {
  const Offsets& across = view.along[kColumn];
  const int64_t rows = tile.rows.size(), width = tile.columns.size();
  if (IsDense(view, kColumn, tile)) {
    return CurrentIsa().copy({to, stride, nullptr, 0}, RowsOf(view, tile), rows, width);
  }
  if (!view.is_bool && across.stride == 0 && width > 1) {
    float values[kMaxRows];
    for (int64_t i = 0; i < rows; ++i) values[i] = view.floats()[RowOffset(view, tile, i)];
    return CurrentIsa().spread(to, values, rows, stride);
  }
  for (int64_t i = 0; i < rows; ++i, to += stride) {
    const int64_t row = RowOffset(view, tile, i), start = tile.columns.start;
    if (view.is_bool && across.stride == 1) {
      const uint8_t* from = view.bytes() + row + start;
      for (int64_t j = 0; j < width; ++j) to[j] = from[j] != 0;
    } else if (view.is_bool) {
      for (int64_t j = 0; j < width; ++j) to[j] = view.bytes()[row + across[start + j]] != 0;
    } else {
      for (int64_t j = 0; j < width; ++j) to[j] = view.floats()[row + across[start + j]];
    }
  }
}

}  // namespace

void StoreTile(const BoundView& view, Role role, Tile tile, float* from, int64_t stride) {
  const Offsets& across = view.along[role];
  const int64_t rows = tile.rows.size(), width = tile.columns.size();
  if (IsDense(view, role, tile)) {
    return CurrentIsa().copy(RowsOf(view, tile), {from, stride, nullptr, 0}, rows, width);
  }
  for (int64_t i = 0; i < rows; ++i, from += stride) {
    const int64_t row = RowOffset(view, tile, i), start = tile.columns.start;
    if (view.is_bool && across.stride == 1) {
      uint8_t* to = view.bytes() + row + start;
      for (int64_t j = 0; j < width; ++j) to[j] = from[j] != 0;
    } else if (view.is_bool) {
      for (int64_t j = 0; j < width; ++j) view.bytes()[row + across[start + j]] = from[j] != 0;
    } else {
      for (int64_t j = 0; j < width; ++j) view.floats()[row + across[start + j]] = from[j];
    }
  }
}

void RunProgram(const Binding& binding, Tile whole, float* product, Room& registers) {
  const Isa& isa = CurrentIsa();
  const Plan& plan = *binding.plan;
  const int64_t width = whole.columns.size();
  const int64_t stride = RoundUp(std::max<int64_t>(width, 1), kPanel);
  const int64_t step = std::clamp<int64_t>(kRegisterFloats / stride, 1, kMaxRows);
  // The extra line keeps the registers out of each other's cache sets.
  const int64_t room = step * stride + kPanel;
  float* const own = registers.Reserve(plan.registers * room);

  for (int64_t row = whole.rows.start; row < whole.rows.stop; row += step) {
    const Tile wide{whole.batch, {row, std::min(row + step, whole.rows.stop)}, whole.columns};
    const Tile narrow{wide.batch, wide.rows, {0, 1}};
    const int64_t rows = wide.rows.size();
    float* const first = product ? product + (row - whole.rows.start) * stride : own;
    auto at = [&](int64_t number) { return number == 0 ? first : own + number * room; };

    for (const Instruction& in : plan.program) {
      float* result = at(in.result);
      const int64_t count = in.is_wide ? rows * stride : RoundUp(rows, kPanel);
      const Tile tile = in.is_wide ? wide : narrow;
      switch (in.op) {
        case Op::kLoad:
          LoadTile(binding.views[in.a], tile, result, in.is_wide ? stride : 1);
          break;
        case Op::kStore:
          StoreTile(binding.views[in.a], kColumn, tile, result, in.is_wide ? stride : 1);
          break;
        case Op::kConstant: {
          const uint32_t bits = in.a;
          float value;
          std::memcpy(&value, &bits, sizeof value);
          isa.spread(result, &value, 1, in.is_brief ? kPanel : count);
          break;
        }
        case Op::kSpread:
          isa.spread(result, at(in.a), rows, stride);
          break;
        case Op::kReduceSum:
        case Op::kReduceMax:
        case Op::kReduceMin:
          isa.reduce(in.op, result, at(in.a), rows, width, stride);
          break;
        default:
          isa.apply(in.op, result, {at(in.a), at(in.b), at(in.c), in.brief_operands}, count);
      }
    }
  }
}

}  // namespace polyshape
