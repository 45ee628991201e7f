#include "panels.h"

#include <algorithm>

namespace polyshape {
namespace {

// Packs one panel. Its first element is `offset` into the view.
void PackPanel(const BoundView& view, int64_t offset, const Offsets& down, const Offsets& across,
               Range depth, Range columns, float* panel) {
  const Isa& isa = CurrentIsa();
  if (columns.size() == kPanel && across.StrideIn(columns) == 1) {
    const bool is_even = down.stride != Offsets::kUneven;
    void* first = view.at(offset + across[columns.start] + (is_even ? down[depth.start] : 0));
    const int64_t* table = is_even ? nullptr : &down.table[depth.start];
    isa.load(panel, kPanel, {first, view.type, down.stride, table, 2 * kPanel}, depth.size(),
             kPanel);
    return;
  }
  // Otherwise it is read column by column, a piece at a time.
  constexpr int64_t kPiece = 128;
  float pieces[kPanel][kPiece];
  const float* from[kPanel];
  const bool is_ready = view.type == Type::kFloat32 && down.stride == 1;
  for (int64_t k = depth.start; k < depth.stop; k += kPiece) {
    const Range piece{k, std::min(k + kPiece, depth.stop)};
    for (int64_t j = 0; j < columns.size(); ++j) {
      const int64_t column = offset + across[columns.start + j];
      from[j] = is_ready ? view.floats(column + k) : pieces[j];
      if (!is_ready) LoadLine(view, column, down, piece, pieces[j]);
    }
    std::fill(from + columns.size(), from + kPanel, from[columns.size() - 1]);
    isa.transpose(panel + (k - depth.start) * kPanel, from, piece.size());
  }
}

// The operand of a step as panels, with a row for each run that `depth` meets.
Operand PackFactor(const Right& right, const Step* step, Range depth, Range columns, Room& room) {
  const Binding& binding = right.binding;
  const BoundView& view = binding.views[step->view];
  const Offsets &down = binding.runs[step - right.steps], &across = view.along[kColumn];
  const int64_t first = depth.start / binding.run;
  const Range runs{first, down.stride ? DivideUp(depth.stop, binding.run) : first + 1};
  if (across.stride == 0) columns.stop = columns.start + 1;
  float* panels = room.Reserve(RoundUp(columns.size(), kPanel) * runs.size());
  for (int64_t j = columns.start; j < columns.stop; j += kPanel) {
    PackPanel(view, view.along[kBatch][right.batch], down, across, runs,
              {j, std::min(j + kPanel, columns.stop)}, panels + (j - columns.start) * runs.size());
  }
  return {panels, down.stride ? kPanel : 0, across.stride ? kPanel * runs.size() : 0};
}

// The first steps, which the inner loops take as they read 8-bit integers.
struct Fused {
  const Step *zero = nullptr, *scale = nullptr, *rounding = nullptr, *rest;

  explicit Fused(const Right& right) : rest(right.steps) {
    auto take = [&](Op op) { return rest != right.steps_end && rest->op == op ? rest++ : nullptr; };
    if (right.view.type != Type::kInt8 && right.view.type != Type::kUint8) return;
    zero = take(Op::kSub);
    scale = take(Op::kMul);
    if (scale) rounding = take(Op::kRoundBfloat16);
  }
};

bool LiesInPanels(const Right& right) {
  const Type type = right.view.type;
  const bool has_dense_rows = right.view.along[right.across].stride == 1 &&
                              right.view.along[right.down].stride != Offsets::kUneven;
  return type != Type::kBool && type != Type::kInt32 && (right.is_packed || has_dense_rows);
}

// Takes the steps from `step` on, in float32 panels.
void TakeSteps(const Right& right, const Step* step, Range depth, Range columns, float* panels,
               Room& room) {
  const int64_t run = right.binding.run;
  for (; step != right.steps_end && columns.size() > 0; ++step) {
    const Operand factor =
        step->view < 0 ? Operand{panels, 0, 0} : PackFactor(right, step, depth, columns, room);
    for (int64_t j = 0; j * kPanel < columns.size(); ++j) {
      for (int64_t k = depth.start; k < depth.stop;) {
        const bool is_even = run == 1 || factor.row_step == 0;
        const int64_t stop = is_even ? depth.stop : std::min(RoundUp(k + 1, run), depth.stop);
        float* rows = panels + (j * depth.size() + k - depth.start) * kPanel;
        const float* other =
            factor.data + j * factor.panel_step + (k / run - depth.start / run) * factor.row_step;
        const Operand x{rows, 0, kPanel},
            operands[] = {x, {other, 0, is_even ? factor.row_step : 0}, x};
        CurrentIsa().apply(step->op, rows, 0, operands, 1, stop - k);
        k = stop;
      }
    }
  }
}

}  // namespace

Right Right::First(const Binding& binding, int64_t batch) {
  const Plan& plan = *binding.plan;
  const Step* steps = plan.steps.data();
  return {binding, binding.views[plan.right], batch, kDepth,
          kColumn, binding.is_packed,         steps, steps + plan.steps.size()};
}

Right Right::Second(const Binding& binding, int64_t batch) {
  return {binding, binding.views[binding.plan->values], batch, kColumn, kWidth, false, nullptr,
          nullptr};
}

bool Right::IsReadable() const { return LiesInPanels(*this) && Fused(*this).rest == steps_end; }

Weights InPlace(const Right& right, Range depth, Range columns, Panels& panels) {
  Weights weights{};
  weights.type = right.view.type;
  weights.panel_count = columns.size() / kPanel;
  weights.panel_stride = right.is_packed ? kPanel * right.depth() : kPanel;
  weights.depth_stride = right.is_packed ? kPanel : right.view.along[right.down].stride;
  weights.data = right.view.at(right.offset() + columns.start / kPanel * weights.panel_stride +
                               depth.start * weights.depth_stride);
  const Fused fused(right);
  if (fused.zero) weights.zero = PackFactor(right, fused.zero, depth, columns, panels.zero);
  if (fused.scale) weights.scale = PackFactor(right, fused.scale, depth, columns, panels.scale);
  weights.rounds = fused.rounding;
  weights.run = fused.zero || fused.scale ? right.binding.run : right.depth();
  weights.first = depth.start % weights.run;
  return weights;
}

Weights Pack(const Right& right, Range depth, Range columns, Panels& panels) {
  float* const room = panels.room.Reserve(RoundUp(columns.size(), kPanel) * depth.size());
  const Weights packed{room,
                       Type::kFloat32,
                       DivideUp(columns.size(), kPanel),
                       kPanel * depth.size(),
                       kPanel,
                       {},
                       {},
                       1,
                       0,
                       false};
  const Panels::Part part{
      &right.view, right.batch, {depth.start, depth.stop, columns.start, columns.stop}};
  if (panels.part == part) return packed;
  panels.part = {};

  Range rest = columns;
  if (right.view.type != Type::kFloat32 && LiesInPanels(right) && columns.size() >= kPanel) {
    rest.start += columns.size() / kPanel * kPanel;
    const Range whole{columns.start, rest.start};
    CurrentIsa().widen(room, InPlace(right, depth, whole, panels), depth.size());
    TakeSteps(right, Fused(right).rest, depth, whole, room, panels.scale);
  }
  for (int64_t start = rest.start; start < rest.stop; start += kPanel) {
    const Range panel{start, std::min(start + kPanel, rest.stop)};
    float* to = room + (start - columns.start) * depth.size();
    if (right.is_packed) {
      PackPanel(right.view, right.offset() + start * right.depth(), {panel.size(), {}}, {1, {}},
                depth, {0, panel.size()}, to);
    } else {
      PackPanel(right.view, right.offset(), right.view.along[right.down],
                right.view.along[right.across], depth, panel, to);
    }
    TakeSteps(right, right.steps, depth, panel, to, panels.scale);
  }
  panels.part = part;
  return packed;
}

}  // namespace polyshape
