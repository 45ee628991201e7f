#include "binding.h"

#include <algorithm>
#include <numeric>

namespace polyshape {
namespace {

// The offsets of `count` positions, each followed by those of a further axis.
std::vector<int64_t> Refined(const Offsets& offsets, int64_t count, int64_t size, int64_t stride) {
  std::vector<int64_t> table(Times(count, size));
  for (int64_t i = 0; i < count; ++i) {
    int64_t* to = table.data() + i * size;
    for (int64_t j = 0, offset = offsets[i]; j < size; ++j, offset += stride) to[j] = offset;
  }
  return table;
}

// Adds an axis, inside those that the `count` positions have so far.
void Append(Offsets& offsets, int64_t count, int64_t size, int64_t stride) {
  if (size == 1) return;
  if (count <= 1 || size == 0 || offsets.stride == size * stride) {
    offsets = {stride, {}};
  } else {
    offsets = {Offsets::kUneven, Refined(offsets, count, size, stride)};
  }
}

bool HasLanes(const View& view, const Buffer& buffer) {
  return buffer.rank == static_cast<int64_t>(view.starts.size()) + 1;
}

// Also gives `windows`, if it is the left view, their strides.
BoundView BindView(const Plan& plan, const View& view, const Buffer& buffer, Lane lane,
                   BoundWindow* windows) {
  const int64_t rank = view.starts.size();
  const bool has_lanes = HasLanes(view, buffer) && !buffer.lane_starts;
  Require(has_lanes ? buffer.dims[0] == lane.sizes.lanes : buffer.rank == rank,
          "an operand has the wrong rank");
  const int64_t* dims = buffer.dims + (buffer.lane_starts ? lane.number * rank : has_lanes);
  BoundView bound{buffer.data, buffer.type, 0, 0, {}};
  for (size_t i = 0; i < plan.axes.size(); ++i) {
    if (view.moves[i].axis >= 0 && lane(plan.axes[i].size) == 0) return bound;  // It is not read.
  }

  int64_t strides[kMaxAxes];
  int64_t elements = 1;
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    int64_t last = lane(view.starts[axis]);
    for (size_t i = 0; i < plan.axes.size(); ++i) {
      if (view.moves[i].axis == axis)
        last += Times(view.moves[i].step, lane(plan.axes[i].size) - 1);
    }
    Require(last < dims[axis], "a true size is past the end of its buffer");
    strides[axis] = elements;
    bound.start += lane(view.starts[axis]) * elements;
    elements *= dims[axis];
  }
  if (buffer.lane_starts) {
    bound.start += buffer.lane_starts[lane.number];
    bound.end = buffer.lane_starts[lane.sizes.lanes];
  } else {
    bound.start += has_lanes * lane.number * elements;
    bound.end = has_lanes ? lane.sizes.lanes * elements : elements;
  }

  std::array<int64_t, kRoles> count;
  count.fill(1);
  for (size_t i = 0; i < plan.axes.size(); ++i) {
    const auto [role, number] = plan.axes[i];
    const int64_t size = lane(number);
    const Move move = view.moves[i];
    const int64_t stride = move.axis < 0 || size == 1 ? 0 : move.step * strides[move.axis];
    if (role != kWindow) {
      Append(bound.along[role], count[role], size, stride);
      count[role] *= size;
    } else if (windows) {
      windows++->stride = stride;
    }
  }
  return bound;
}

// The taps are the axes of the depth that come before the left view's first.
void BindWindows(Binding& binding, Lane lane) {
  const Plan& plan = *binding.plan;
  std::vector<size_t> tap_axes;
  for (size_t i = 0; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != kDepth) continue;
    if (plan.views[plan.left].moves[i].axis >= 0) break;
    tap_axes.push_back(i);
    binding.taps *= lane(plan.axes[i].size);
  }
  for (const Axis& axis : plan.axes) {
    if (axis.role != kWindow) continue;
    const Window& window = plan.windows[binding.windows.size()];
    BoundWindow bound;
    bound.size = lane(axis.size);
    bound.spread = window.spread;
    bound.taps = {-lane.Signed(window.low)};
    int64_t rows = 1;
    for (size_t i = 0; i < plan.axes.size(); ++i) {
      const int64_t size = lane(plan.axes[i].size);
      Times(std::abs(window.steps[i]), size);
      if (plan.axes[i].role != kRow) continue;
      Append(bound.rows, rows, size, window.steps[i]);
      rows *= size;
    }
    for (size_t i : tap_axes) {
      const int64_t count = bound.taps.size();
      bound.taps = Refined({Offsets::kUneven, std::move(bound.taps)}, count,
                           lane(plan.axes[i].size), window.steps[i]);
    }
    if (!bound.taps.empty()) {
      bound.least_tap = *std::min_element(bound.taps.begin(), bound.taps.end());
      bound.greatest_tap = *std::max_element(bound.taps.begin(), bound.taps.end());
    }
    binding.windows.push_back(std::move(bound));
  }
}

void BindSteps(Binding& binding, Lane lane) {
  const Plan& plan = *binding.plan;
  for (size_t i = plan.axes.size(); i-- > 0;) {
    if (plan.axes[i].role != kDepth) continue;
    auto walks = [&](Step step) {
      return step.view >= 0 && plan.views[step.view].moves[i].axis >= 0;
    };
    if (std::any_of(plan.steps.begin(), plan.steps.end(), walks)) break;
    binding.run *= std::max<int64_t>(lane(plan.axes[i].size), 1);
  }
  for (const Step& step : plan.steps) {
    std::vector<int64_t> starts;
    for (int64_t k = 0; step.view >= 0 && k < binding.count[kDepth]; k += binding.run) {
      starts.push_back(binding.views[step.view].along[kDepth][k]);
    }
    binding.runs.push_back(Offsets::Of(std::move(starts)));
  }
}

// A packed matrix is read as one block of memory, wherever the view would lead.
void CheckPacked(const Binding& binding) {
  const BoundView& right = binding.views[binding.plan->right];
  const int64_t size = binding.count[kDepth] * binding.count[kColumn];
  if (size == 0 || binding.count[kBatch] == 0) return;
  const int64_t last = right.start + right.along[kBatch][binding.count[kBatch] - 1];
  Require(last + size <= right.end, "a packed operand is not a whole matrix");
}

Binding BindLane(const Plan& plan, const std::vector<Buffer>& buffers, Lane lane) {
  Binding binding;
  binding.plan = &plan;
  binding.count.fill(1);
  int64_t all = 1;
  for (const Axis& axis : plan.axes) {
    if (axis.role == kWindow) continue;
    all = Times(all, std::max<int64_t>(lane(axis.size), 1));
    binding.count[axis.role] *= lane(axis.size);
  }
  if (!plan.windows.empty() || plan.Slides()) BindWindows(binding, lane);
  binding.views.reserve(plan.views.size());
  for (const View& view : plan.views) {
    const bool is_left = static_cast<int64_t>(binding.views.size()) == plan.left;
    binding.views.push_back(BindView(plan, view, buffers[view.buffer], lane,
                                     is_left ? binding.windows.data() : nullptr));
  }
  if (!plan.steps.empty() && plan.stage != Stage::kPick) BindSteps(binding, lane);
  if (plan.stage == Stage::kPick) {
    Require(binding.views[plan.left].type == Type::kInt32, "an index is not int32");
    Require(binding.count[kDepth] > 0, "there is nothing to pick from");
  }
  binding.is_packed = plan.right >= 0 && lane(plan.views[plan.right].is_packed);
  if (binding.is_packed) CheckPacked(binding);
  return binding;
}

// The right operand and the views of its steps.
bool IsWeight(const Plan& plan, int64_t view) {
  auto is_its = [&](Step step) { return step.view == view; };
  return view == plan.right || std::any_of(plan.steps.begin(), plan.steps.end(), is_its);
}

// Whether the lanes are more rows of one product: then each panel of weights is read once for all.
bool LanesAreRows(const Plan& plan, const std::vector<Binding>& lanes) {
  if (plan.left < 0 || plan.values >= 0 || !plan.windows.empty() || plan.Slides()) return false;
  for (size_t v = 0; v < plan.views.size(); ++v) {
    const BoundView& first = lanes[0].views[v];
    auto is_alike = [&](const Binding& lane) {
      const BoundView& view = lane.views[v];
      for (Role role : {kBatch, kColumn, kDepth}) {
        const Offsets &a = view.along[role], &b = first.along[role];
        if (a.stride != b.stride || a.table != b.table) return false;
        if (lane.count[role] != lanes[0].count[role]) return false;
      }
      return !IsWeight(plan, v) || view.start == first.start;
    };
    if (!std::all_of(lanes.begin(), lanes.end(), is_alike)) return false;
  }
  return true;
}

Binding Joined(const std::vector<Binding>& lanes) {
  Binding all = lanes[0];
  all.count[kRow] = 0;
  for (const Binding& lane : lanes) all.count[kRow] += lane.count[kRow];
  for (size_t v = 0; v < all.views.size(); ++v) {
    if (IsWeight(*all.plan, v)) continue;
    std::vector<int64_t> table;
    table.reserve(all.count[kRow]);
    for (const Binding& lane : lanes) {
      const BoundView& view = lane.views[v];
      for (int64_t row = 0; row < lane.count[kRow]; ++row) {
        table.push_back(view.start - all.views[v].start + view.along[kRow][row]);
      }
    }
    all.views[v].along[kRow] = Offsets::Of(std::move(table));
  }
  return all;
}

// In a transposed convolution most taps fall between the elements. This brings together the rows
// for which the same ones do, so that a task can leave them out.
void SortByHoles(Binding& binding) {
  std::vector<int64_t> phases(binding.count[kRow]), order(phases.size());
  for (const BoundWindow& window : binding.windows) {
    for (size_t i = 0; i < phases.size(); ++i) {
      phases[i] = Times(phases[i], window.spread) + window.rows[i] % window.spread;
    }
  }
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return phases[a] < phases[b]; });
  auto reorder = [&](Offsets& rows) {
    if (rows.stride == 0) return;
    std::vector<int64_t> table(order.size());
    for (size_t i = 0; i < order.size(); ++i) table[i] = rows[order[i]];
    rows = {Offsets::kUneven, std::move(table)};
  };
  for (BoundWindow& window : binding.windows) reorder(window.rows);
  for (BoundView& view : binding.views) reorder(view.along[kRow]);
}

}  // namespace

int64_t Times(int64_t a, int64_t b) {
  int64_t product;
  Require(!__builtin_mul_overflow(a, b, &product) && product < (int64_t{1} << 48),
          "its sizes are too large");
  return product;
}

int64_t Lane::Signed(Number n) const {
  if (n >= 0) return n;
  Require(-1 - n < sizes.count, "a true size is missing");
  return sizes.data[number * sizes.count - 1 - n];
}

int64_t Lane::operator()(Number n) const {
  const int64_t size = Signed(n);
  Require(size >= 0, "a true size is negative");
  return size;
}

Offsets Offsets::Of(std::vector<int64_t> table) {
  if (table.empty()) return {};
  Offsets offsets{kUneven, std::move(table)};
  const int64_t stride = offsets.StrideIn({0, static_cast<int64_t>(offsets.table.size())});
  return offsets[0] == 0 && stride != kUneven ? Offsets{stride, {}} : offsets;
}

void Offsets::Copy(Range range, int64_t more, int64_t* __restrict to) const {
  if (stride == kUneven) {
    for (int64_t i = range.start; i < range.stop; ++i) *to++ = table[i] + more;
  } else {
    for (int64_t i = range.start, step = stride; i < range.stop; ++i) *to++ = i * step + more;
  }
}

int64_t Offsets::StrideIn(Range range) const {
  if (stride != kUneven) return stride;
  const int64_t first = range.size() > 1 ? table[range.start + 1] - table[range.start] : 0;
  for (int64_t i = range.start + 2; i < range.stop; ++i) {
    if (table[i] - table[i - 1] != first) return kUneven;
  }
  return std::max(first, kUneven);
}

void Offsets::Tabulate(int64_t count) {
  if (stride != kUneven) table = Refined({}, 1, count, stride);
}

bool Binding::HasHoles() const {
  return std::any_of(windows.begin(), windows.end(), [](auto& each) { return each.spread > 1; });
}

std::vector<Binding> Bind(const Plan& plan, const std::vector<Buffer>& buffers, Sizes sizes) {
  std::vector<Binding> lanes;
  lanes.reserve(std::min<int64_t>(sizes.lanes, 1024));
  for (int64_t number = 0; number < sizes.lanes; ++number) {
    if (sizes.IsIdle(number)) continue;
    Binding lane = BindLane(plan, buffers, {sizes, number});
    if (lane.count[kBatch] > 0 && lane.count[kRow] > 0) lanes.push_back(std::move(lane));
  }
  if (lanes.size() > 1 && LanesAreRows(plan, lanes)) lanes = {Joined(lanes)};
  for (Binding& lane : lanes) {
    if (lane.HasHoles()) SortByHoles(lane);
  }
  return lanes;
}

}  // namespace polyshape
