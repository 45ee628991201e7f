// A register holds a whole tile, so one instruction is one long loop. A narrow register holds one
// value for each row. Nothing is copied that can be read where it lies, or from one row or panel.
#include "rows.h"

#include <algorithm>
#include <cmath>

namespace polyshape {
namespace {

// Registers of this many floats stay in the first cache together.
constexpr int64_t kRegisterFloats = 1024;

// The program, on a few rows.
class Run {
 public:
  Run(const Binding& binding, Tile whole, Scratch& scratch)
      : isa_(CurrentIsa()),
        binding_(binding),
        stride_(RoundUp(std::max<int64_t>(whole.columns.size(), 1), kPanel)),
        step_(std::clamp<int64_t>(kRegisterFloats / stride_, 1, kMaxRows)),
        // The odd line keeps the registers out of each other's cache sets.
        room_(step_ * stride_ + (std::max(stride_, step_ * kPanel) | kPanel)),
        own_(scratch.registers.Reserve(binding.plan->registers * room_)) {
    scratch.contents.resize(binding.plan->registers);
    contents_ = scratch.contents.data();
  }

  int64_t stride() const { return stride_; }
  int64_t step() const { return step_; }

  void operator()(Tile tile, float* product) {
    tile_ = tile;
    first_ = product ? product : own_;
    contents_[0] = {first_, stride_, kPanel};
    const std::vector<Instruction>& program = binding_.plan->program;
    for (const Instruction* in = program.data(), *end = in + program.size(); in != end; ++in) {
      const Instruction* next = in + 1;
      const bool is_stored = next != end && next->op == Op::kStore && next->result == in->result;
      if (in->op < Op::kCopy) {
        Other(*in);
      } else if (const Operand place = is_stored && in->is_wide ? InPlace(next->a) : Operand{};
                 place.data) {
        Apply(*in++, place);
      } else {
        Apply(*in, Whole(in->result));
      }
    }
    if (binding_.plan->values >= 0 && contents_[0].data != first_) Expand(0, true);
  }

 private:
  // Where a register's own tile is, and the room for one row, or for one panel of each row.
  Operand Whole(int64_t number) const {
    return {number == 0 ? first_ : own_ + number * room_, stride_, kPanel};
  }
  float* Small(int64_t number) const { return own_ + number * room_ + step_ * stride_; }
  static float* Writable(const Operand& x) { return const_cast<float*>(x.data); }

  // The tile in a buffer, if it is laid out as a register. Otherwise, no data.
  Operand InPlace(int64_t number) const {
    const BoundView& view = binding_.views[number];
    if (!view.HasFloatRows()) return {};
    const int64_t row_step = view.along[kRow].StrideIn(tile_.rows);
    if (tile_.columns.size() != stride_ || row_step == Offsets::kUneven) return {};
    const int64_t row = view.along[kBatch][tile_.batch] + view.along[kRow][tile_.rows.start];
    return {view.floats(row + tile_.columns.start), row_step, kPanel};
  }

  Operand Load(const Instruction& in) const {
    const BoundView& view = binding_.views[in.a];
    const Operand whole = Whole(in.result);
    float* small = Small(in.result);
    const int64_t batch = view.along[kBatch][tile_.batch];
    if (!in.is_wide) {
      LoadLine(view, batch, view.along[kRow], tile_.rows, Writable(whole));
      return whole;
    }
    if (const Operand place = InPlace(in.a); place.data) return place;
    if (view.along[kColumn].stride == 0 && tile_.columns.size() > 0) {
      LoadLine(view, batch, view.along[kRow], tile_.rows, Writable(whole));
      isa_.spread(small, whole.data, tile_.rows.size());
      return {small, kPanel, 0};
    }
    if (view.along[kRow].stride == 0) {
      LoadLine(view, batch, view.along[kColumn], tile_.columns, small);
      return {small, 0, kPanel};
    }
    LoadTile(view, kColumn, tile_, Writable(whole), stride_);
    return whole;
  }

  void Apply(Instruction in, Operand result) {
    const int arity = Arity(in.op);
    Operand operands[] = {contents_[in.a], contents_[arity > 1 ? in.b : in.a],
                          contents_[arity > 2 ? in.c : in.a]};
    if (in.op == Op::kMax || in.op == Op::kMin) {
      if (IsPlainConstant(operands[0])) std::swap(operands[0], operands[1]);
      if (IsPlainConstant(operands[1])) in.op = in.op == Op::kMax ? Op::kAtLeast : Op::kAtMost;
    }
    int64_t rows = tile_.rows.size(), panels = stride_ / kPanel;
    auto is_one_line = [&](const Operand& x) { return x.row_step == x.panel_step * panels; };
    if (!in.is_wide) {
      panels = DivideUp(rows, kPanel);
      rows = 1;
    } else if (is_one_line(result) && std::all_of(operands, operands + 3, is_one_line)) {
      panels *= rows;
      rows = 1;
    }
    isa_.apply(in.op, Writable(result), result.row_step, operands, rows, panels);
    contents_[in.result] = result;
  }

  static bool IsPlainConstant(const Operand& x) {
    const bool is_constant = x.row_step == 0 && x.panel_step == 0;
    return is_constant && (std::abs(*x.data) > 0 || (*x.data == 0 && !std::signbit(*x.data)));
  }

  // Copies a register into its own tile.
  const Operand& Expand(int64_t number, bool is_wide) {
    Apply({Op::kCopy, is_wide, number, number, 0, 0}, Whole(number));
    return contents_[number];
  }

  // A register with all its columns.
  const Operand& Read(int64_t number, bool is_wide) {
    return contents_[number].panel_step ? contents_[number] : Expand(number, is_wide);
  }

  void Other(const Instruction& in) {
    const int64_t rows = tile_.rows.size();
    float* small = Small(in.result);
    if (in.op == Op::kLoad) {
      contents_[in.result] = Load(in);
    } else if (in.op == Op::kStore) {
      const BoundView& view = binding_.views[in.a];
      const Operand& x = Read(in.result, in.is_wide);
      if (in.is_wide) return StoreTile(view, kColumn, tile_, x.data, x.row_step);
      StoreLine(view, view.along[kBatch][tile_.batch], view.along[kRow], tile_.rows, x.data);
    } else if (in.op == Op::kConstant) {
      const float value = FloatOf(in.a);
      isa_.spread(small, &value, 1);
      contents_[in.result] = {small, 0, 0};
    } else if (in.op == Op::kSpread) {
      isa_.spread(small, Read(in.a, false).data, rows);
      contents_[in.result] = {small, kPanel, 0};
    } else {
      const Operand x = Read(in.a, true), result = Whole(in.result);
      isa_.reduce(in.op, Writable(result), x.data, rows, tile_.columns.size(), x.row_step);
      contents_[in.result] = result;
    }
  }

  const Isa& isa_;
  const Binding& binding_;
  const int64_t stride_, step_, room_;
  float* const own_;
  Operand* contents_;
  float* first_ = nullptr;
  Tile tile_{};
};

// The steps are those of the tile's first row. Returns whether it has also stored the result, and
// so has done all that the program would.
bool FinishAlike(const Binding& binding, Tile tile, float* product, Room& room) {
  const Plan& plan = *binding.plan;
  const int64_t width = tile.columns.size(), stride = RoundUp(width, kPanel),
                rows = tile.rows.size();
  const Instruction* only = plan.program.size() == 1 ? &plan.program[0] : nullptr;
  const bool stores = only && only->op == Op::kStore && plan.values < 0 && width >= kPanel &&
                      binding.views[only->a].HasFloatRows();
  Finish finish{
      product,           stride, rows, stores ? width : stride, {}, {}, {}, FloatOf(plan.low),
      FloatOf(plan.high)};
  finish.to = stores ? RowsOf(binding.views[only->a], tile)
                     : Rows{product, Type::kFloat32, stride, nullptr, 0};
  float* spare = room.Reserve((kFinishRows + rows) * stride);
  auto is_ready = [&](const BoundView& view) {
    return finish.count == width && view.HasFloatRows();
  };
  constexpr float kNeutral[] = {-0.0f, 0.0f, 1.0f, -0.0f};
  for (int i = 0; i < kFinishRows; ++i, spare += stride) {
    finish.steps[i] = spare;
    if (plan.finish[i] < 0) {
      std::fill_n(spare, stride, kNeutral[i]);
    } else if (const BoundView& view = binding.views[plan.finish[i]]; is_ready(view)) {
      finish.steps[i] = view.floats(RowOffset(view, tile, 0) + tile.columns.start);
    } else {
      LoadLine(view, RowOffset(view, tile, 0), view.along[kColumn], tile.columns, spare);
    }
  }
  if (plan.finish[kFinishRows] >= 0) {
    const BoundView& view = binding.views[plan.finish[kFinishRows]];
    finish.added =
        is_ready(view) ? RowsOf(view, tile) : Rows{spare, Type::kFloat32, stride, nullptr, 0};
    if (!is_ready(view)) LoadTile(view, kColumn, tile, spare, stride);
  }
  CurrentIsa().finish(finish);
  return stores;
}

// Where the rows are lanes, a step may differ between them after all.
bool RunFinish(const Binding& binding, Tile tile, float* product, Room& room) {
  const int64_t* steps = binding.plan->finish;
  auto differs = [&](int64_t view) {
    return view >= 0 && binding.views[view].along[kRow].stride != 0;
  };
  if (std::none_of(steps, steps + kFinishRows, differs))
    return FinishAlike(binding, tile, product, room);
  bool is_stored = false;
  for (int64_t row = tile.rows.start; row < tile.rows.stop; ++row) {
    is_stored = FinishAlike(binding, {tile.batch, {row, row + 1}, tile.columns}, product, room);
    product += RoundUp(tile.columns.size(), kPanel);
  }
  return is_stored;
}

}  // namespace

void RunProgram(const Binding& binding, Tile whole, float* product, Scratch& scratch) {
  const bool finishes = binding.plan->finishes && whole.columns.size() > 0;
  if (finishes && RunFinish(binding, whole, product, scratch.registers)) return;
  Run run(binding, whole, scratch);
  for (int64_t row = whole.rows.start; row < whole.rows.stop; row += run.step()) {
    const Range rows{row, std::min(row + run.step(), whole.rows.stop)};
    run({whole.batch, rows, whole.columns},
        product ? product + (row - whole.rows.start) * run.stride() : nullptr);
  }
}

}  // namespace polyshape
