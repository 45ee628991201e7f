// Reads plans. They may come from a file, so nothing in them is trusted.
#include "plan.h"

#include <algorithm>
#include <charconv>
#include <initializer_list>

namespace polyshape {
namespace {

constexpr int64_t kVersion = 1;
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
  bool AtEnd() const { return at_ == end_; }

 private:
  const char *at_, *end_;
};

View ReadView(Reader& reader, size_t axes, int64_t buffers) {
  View view;
  view.buffer = reader.Next(0, buffers - 1);
  view.is_packed = reader.Next(0, 1);
  const int64_t rank = reader.Next(0, kMaxAxes);
  view.starts.resize(rank);
  for (Number& start : view.starts) start = reader.NextNumber();
  view.moves.resize(axes);
  for (Move& move : view.moves) move = {reader.Next(-1, rank - 1), reader.Next(0, INT32_MAX)};
  return view;
}

Instruction ReadInstruction(Reader& reader, const Plan& plan) {
  Instruction in;
  in.op = static_cast<Op>(reader.Next(0, static_cast<int>(Op::kCount) - 1));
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

// A view is checked against its buffer along the axes that it walks, so each use must follow
// all of them. And only outputs are written.
void CheckUses(const Plan& plan, int64_t inputs) {
  auto check = [&](int64_t view, bool is_written, std::initializer_list<Role> unused) {
    Require(view >= 0, "its plan has half a product");
    Require((plan.views[view].buffer >= inputs) == is_written, "its plan writes to an input");
    for (Role role : unused) Require(!plan.Walks(view, role), "its plan misuses an axis");
  };
  if (plan.left >= 0 || plan.right >= 0) {
    check(plan.left, false, {kColumn, kWidth});
    check(plan.right, false, {kRow, kWidth});
  }
  if (plan.values >= 0 || plan.mixed >= 0) {
    check(plan.values, false, {kRow, kDepth});
    check(plan.mixed, true, {kColumn, kDepth});
  }
  for (const Instruction& in : plan.program) {
    if (in.op != Op::kLoad && in.op != Op::kStore) continue;
    check(in.a, in.op == Op::kStore, {kDepth, kWidth, in.is_wide ? kDepth : kColumn});
  }
}

// Calls `visit(instruction, i, constant)` wherever operand `i` is a constant.
template <typename Visit>
void ForEachUseOfAConstant(Plan& plan, Visit visit) {
  std::vector<Instruction*> held(plan.registers);
  for (Instruction& in : plan.program) {
    const int64_t operands[] = {in.op == Op::kStore ? in.result : in.a, in.b, in.c};
    for (int i = 0; i < Arity(in.op); ++i) {
      if (held[operands[i]]) visit(in, i, *held[operands[i]]);
    }
    if (in.op != Op::kStore) held[in.result] = in.op == Op::kConstant ? &in : nullptr;
  }
}

// A constant is brief if only elementwise ops read it, and they write elsewhere.
void FindBriefConstants(Plan& plan) {
  for (Instruction& in : plan.program) in.is_brief = in.op == Op::kConstant && in.result != 0;
  ForEachUseOfAConstant(plan, [](Instruction& in, int, Instruction& constant) {
    if (in.op < Op::kCopy || in.result == constant.result) constant.is_brief = false;
  });
  ForEachUseOfAConstant(plan, [](Instruction& in, int i, Instruction& constant) {
    if (constant.is_brief) in.brief_operands |= 1u << i;
  });
}

Plan ReadPlan(Reader& reader, int64_t inputs, int64_t outputs) {
  Plan plan;
  plan.axes.resize(reader.Next(0, kMaxAxes));
  for (Axis& axis : plan.axes) {
    axis = {static_cast<Role>(reader.Next(0, kRoles - 1)), reader.NextNumber()};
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
  CheckUses(plan, inputs);
  FindBriefConstants(plan);
  return plan;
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

std::vector<Plan> ParsePlans(std::string_view text, int64_t inputs, int64_t outputs) {
  Reader reader(text);
  Require(reader.Next(0, INT32_MAX) == kVersion, "its plan is for another release of polyshape");
  std::vector<Plan> plans;
  while (!reader.AtEnd()) plans.push_back(ReadPlan(reader, inputs, outputs));
  return plans;
}

}  // namespace polyshape
