// Reads plans. They may come from a file, so nothing in them is trusted.
#include "plan.h"

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <optional>

namespace polyshape {
namespace {

constexpr int64_t kVersion = 2;
constexpr int64_t kMaxCount = 1 << 16;

class Reader {
 public:
  explicit Reader(std::string_view text) : at_(text.data()), end_(at_ + text.size()) {}

  int64_t Next(int64_t least, int64_t most) {
    int64_t value = 0;
    auto [stop, error] = std::from_chars(at_, end_, value);
    Require(error == std::errc() && least <= value && value <= most, "its plan is malformed");
    at_ = stop == end_ ? stop : stop + 1;
    return value;
  }

  Number NextNumber() { return Next(-kMaxCount, INT32_MAX); }
  template <typename Enum>
  Enum NextOf(Enum count) {
    return static_cast<Enum>(Next(0, static_cast<int>(count) - 1));
  }
  bool AtEnd() const { return at_ == end_; }

 private:
  const char *at_, *end_;
};

View ReadView(Reader& reader, size_t axes, int64_t buffers) {
  View view;
  view.buffer = reader.Next(0, buffers - 1);
  view.is_packed = reader.Next(-kMaxCount, 1);
  const int64_t rank = reader.Next(0, kMaxAxes);
  view.starts.resize(rank);
  for (Number& start : view.starts) start = reader.NextNumber();
  view.moves.resize(axes);
  for (Move& move : view.moves) move = {reader.Next(-1, rank - 1), reader.Next(0, INT32_MAX)};
  return view;
}

Instruction ReadInstruction(Reader& reader, const Plan& plan) {
  Instruction in;
  in.op = reader.NextOf(Op::kCount);
  in.is_wide = reader.Next(0, 1);
  in.result = reader.Next(0, plan.registers - 1);
  if (in.op == Op::kConstant) {
    in.a = reader.Next(0, UINT32_MAX);
  } else if (in.op == Op::kLoad || in.op == Op::kStore) {
    in.a = reader.Next(0, static_cast<int64_t>(plan.views.size()) - 1);
  } else {
    in.a = reader.Next(0, plan.registers - 1);
  }
  in.b = reader.Next(0, plan.registers - 1);
  in.c = reader.Next(0, plan.registers - 1);
  return in;
}

void ReadStage(Reader& reader, Plan& plan) {
  plan.stage = reader.NextOf(Stage::kCount);
  plan.fill = reader.Next(-1, UINT32_MAX);
  plan.steps.resize(reader.Next(0, kMaxSteps));
  for (Step& step : plan.steps) {
    step = {reader.NextOf(Op::kCount), reader.Next(-1, plan.views.size() - 1)};
    Require(step.op >= Op::kCopy && Arity(step.op) == 1 + (step.view >= 0),
            "its plan is malformed");
  }
  plan.windows.resize(reader.Next(0, kMaxWindows));
  for (Window& window : plan.windows) {
    window.low = reader.NextNumber();
    window.spread = reader.Next(1, INT32_MAX);
    for (const Axis& axis : plan.axes) {
      window.steps.push_back(reader.Next(axis.role == kDepth ? -INT32_MAX : 0, INT32_MAX));
    }
  }
  plan.finishes = reader.Next(0, plan.left >= 0);
  if (!plan.finishes) return;
  for (int64_t& view : plan.finish) view = reader.Next(-1, plan.views.size() - 1);
  plan.low = reader.Next(0, UINT32_MAX);
  plan.high = reader.Next(0, UINT32_MAX);
}

// A view is checked against its buffer along the axes that it walks, so each use must follow
// all of them. And only outputs are written.
void CheckUses(const Plan& plan, int64_t inputs) {
  auto check = [&](int64_t view, bool is_written, std::initializer_list<Role> unused) {
    Require(view >= 0, "its plan has half a product");
    Require((plan.views[view].buffer >= inputs) == is_written, "its plan writes to an input");
    for (Role role : unused) Require(!plan.Walks(view, role), "its plan misuses an axis");
  };
  auto is_window = [](const Axis& axis) { return axis.role == kWindow; };
  const size_t windows = std::count_if(plan.axes.begin(), plan.axes.end(), is_window);
  Require(windows == plan.windows.size(), "its plan misuses an axis");
  if (plan.Slides()) {
    check(plan.left, false, {kDepth, kWidth});
  } else if (plan.stage == Stage::kPick) {
    check(plan.left, false, {kColumn, kDepth, kWidth, kWindow});
  } else if (plan.left >= 0 || plan.right >= 0 || windows) {
    check(plan.left, false, {kColumn, kWidth});
  }
  if (plan.right >= 0 || !plan.steps.empty() || (plan.left >= 0 && !plan.Slides())) {
    check(plan.right, false, {kRow, kWidth, kWindow});
  }
  for (const Step& step : plan.steps) {
    if (step.view >= 0) check(step.view, false, {kRow, kWidth, kWindow});
  }
  if (plan.values >= 0 || plan.mixed >= 0) {
    check(plan.values, false, {kRow, kDepth, kWindow});
    check(plan.mixed, true, {kColumn, kDepth, kWindow});
  }
  for (int i = 0; plan.finishes && i < kFinishViews; ++i) {
    if (plan.finish[i] < 0) continue;
    check(plan.finish[i], false, {kDepth, kWidth, kWindow, i < kFinishRows ? kRow : kDepth});
  }
  for (const Instruction& in : plan.program) {
    if (in.op != Op::kLoad && in.op != Op::kStore) continue;
    check(in.a, in.op == Op::kStore, {kDepth, kWidth, kWindow, in.is_wide ? kDepth : kColumn});
  }
}

// A register may stand for a part of a buffer, so it must be read at the width that it has.
void CheckWidths(const Plan& plan) {
  std::vector<std::optional<bool>> is_wide(plan.registers);
  if (plan.left >= 0) is_wide[0] = true;
  for (const Instruction& in : plan.program) {
    const int64_t operands[] = {in.op == Op::kStore ? in.result : in.a, in.b, in.c};
    const bool changes = in.op >= Op::kSpread && in.op < Op::kCopy;
    Require(!changes || in.is_wide == (in.op == Op::kSpread), "its plan misuses a register");
    for (int i = 0; i < Arity(in.op); ++i) {
      Require(is_wide[operands[i]] == (in.is_wide != changes), "its plan misuses a register");
    }
    is_wide[in.result] = in.is_wide;
  }
  Require(plan.values < 0 || is_wide[0] == true, "its plan misuses a register");
}

Plan ReadPlan(Reader& reader, int64_t version, int64_t inputs, int64_t outputs) {
  Plan plan;
  plan.axes.resize(reader.Next(0, kMaxAxes));
  for (Axis& axis : plan.axes) {
    axis = {reader.NextOf(kRoles), reader.NextNumber()};
  }
  const int64_t views = reader.Next(0, kMaxCount);
  for (int64_t i = 0; i < views; ++i) {
    plan.views.push_back(ReadView(reader, plan.axes.size(), inputs + outputs));
  }
  for (int64_t* view : {&plan.left, &plan.right, &plan.values, &plan.mixed}) {
    *view = reader.Next(-1, views - 1);
  }
  plan.registers = reader.Next(1, kMaxCount);
  plan.program.resize(reader.Next(0, kMaxCount));
  for (Instruction& in : plan.program) in = ReadInstruction(reader, plan);
  if (version > 1) ReadStage(reader, plan);
  CheckUses(plan, inputs);
  CheckWidths(plan);
  return plan;
}

void ReadWorkspace(Reader& reader, Call& call) {
  call.is_last = reader.Next(0, 1);
  call.taken.resize(reader.Next(0, kMaxCount));
  for (Taken& taken : call.taken) taken = {reader.Next(0, INT32_MAX), reader.Next(0, 1) != 0};
  call.made.resize(reader.Next(0, kMaxCount));
  for (Made& made : call.made) {
    made = {reader.Next(0, INT32_MAX), reader.NextOf(Type::kCount), {}};
    made.dims.resize(reader.Next(0, kMaxAxes));
    for (Number& size : made.dims) size = reader.NextNumber();
  }
}

}  // namespace

bool Plan::Walks(int64_t view, Role role) const {
  for (size_t i = 0; i < axes.size(); ++i) {
    if (axes[i].role == role && views[view].moves[i].axis >= 0) return true;
  }
  return false;
}

bool Plan::NeedsWholeRows() const {
  auto is_narrow = [](const Instruction& in) { return !in.is_wide; };
  return values >= 0 || std::any_of(program.begin(), program.end(), is_narrow);
}

Call ParseCall(std::string_view text, int64_t inputs, int64_t outputs) {
  Reader reader(text);
  const int64_t version = reader.Next(1, INT32_MAX);
  Require(version <= kVersion, "its plan is for another release of polyshape");
  Call call;
  call.uses_workspace = version > 1 && reader.Next(0, 1);
  if (call.uses_workspace) ReadWorkspace(reader, call);
  inputs += call.taken.size();
  outputs += call.made.size();
  while (!reader.AtEnd()) call.plans.push_back(ReadPlan(reader, version, inputs, outputs));
  return call;
}

}  // namespace polyshape
