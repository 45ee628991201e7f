#include "binding.h"

#include <algorithm>

namespace polyshape {
namespace {

int64_t Times(int64_t a, int64_t b) {
  int64_t product;
  Require(!__builtin_mul_overflow(a, b, &product) && product < (int64_t{1} << 48),
          "its sizes are too large");
  return product;
}

struct Lane {
  Sizes sizes;
  int64_t number;

  int64_t operator()(Number n) const {
    if (n >= 0) return n;
    Require(-1 - n < sizes.count, "a true size is missing");
    const int64_t size = sizes.data[number * sizes.count - 1 - n];
    Require(size >= 0, "a true size is negative");
    return size;
  }
};

// Adds an axis, inside those that the `count` positions have so far.
void Append(Offsets& offsets, int64_t count, int64_t size, int64_t stride) {
  if (size == 1) return;
  if (count <= 1 || size == 0 || offsets.stride == size * stride) {
    offsets = {stride, {}};
    return;
  }
  std::vector<int64_t> table(Times(count, size));
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < size; ++j) table[i * size + j] = offsets[i] + j * stride;
  }
  offsets = {Offsets::kUneven, std::move(table)};
}

bool HasLanes(const View& view, const Buffer& buffer) {
  return buffer.rank == static_cast<int64_t>(view.starts.size()) + 1;
}

BoundView BindView(const Plan& plan, const View& view, const Buffer& buffer, Lane lane) {
  const int64_t rank = view.starts.size();
  const bool has_lanes = HasLanes(view, buffer);
  Require(has_lanes ? buffer.dims[0] == lane.sizes.lanes : buffer.rank == rank,
          "an operand has the wrong rank");
  const int64_t* dims = buffer.dims + has_lanes;
  BoundView bound{buffer.data, buffer.is_bool, 0, {}};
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
  if (has_lanes) bound.start += lane.number * elements;

  std::array<int64_t, kRoles> count;
  count.fill(1);
  for (size_t i = 0; i < plan.axes.size(); ++i) {
    const auto [role, number] = plan.axes[i];
    const int64_t size = lane(number);
    const Move move = view.moves[i];
    const int64_t stride = move.axis < 0 || size == 1 ? 0 : move.step * strides[move.axis];
    Append(bound.along[role], count[role], size, stride);
    count[role] *= size;
  }
  return bound;
}

// A packed matrix takes the room of the plain one, so it is in bounds if that is dense.
void CheckPacked(const BoundView& right, int64_t depth, int64_t columns) {
  auto is = [](const Offsets& offsets, int64_t count, int64_t stride) {
    return count == 1 || offsets.stride == stride;
  };
  const Offsets &down = right.along[kDepth], &across = right.along[kColumn];
  Require((is(down, depth, columns) && is(across, columns, 1)) ||
              (is(down, depth, 1) && is(across, columns, depth)),
          "a packed operand is not a whole matrix");
}

Binding BindLane(const Plan& plan, const std::vector<Buffer>& buffers, Lane lane) {
  Binding binding{&plan, {}, {}};
  binding.count.fill(1);
  int64_t all = 1;
  for (const Axis& axis : plan.axes) {
    all = Times(all, std::max<int64_t>(lane(axis.size), 1));
    binding.count[axis.role] *= lane(axis.size);
  }
  binding.views.reserve(plan.views.size());
  for (const View& view : plan.views) {
    binding.views.push_back(BindView(plan, view, buffers[view.buffer], lane));
  }
  for (int64_t view : {plan.left, plan.right, plan.values, plan.mixed}) {
    Require(view < 0 || !binding.views[view].is_bool, "a product needs float32");
  }
  if (plan.left >= 0) {
    if (plan.views[plan.right].is_packed) {
      CheckPacked(binding.views[plan.right], binding.count[kDepth], binding.count[kColumn]);
    }
  }
  return binding;
}

// Whether the lanes are more rows of one product: then each panel of weights is read once for all.
bool LanesAreRows(const Plan& plan, const std::vector<Buffer>& buffers) {
  if (plan.left < 0 || plan.values >= 0) return false;
  const View& right = plan.views[plan.right];
  auto varies = [](Number n) { return n < 0; };
  auto is_shared = [&](const Axis& axis) { return axis.role == kRow || !varies(axis.size); };
  return !HasLanes(right, buffers[right.buffer]) &&
         std::all_of(plan.axes.begin(), plan.axes.end(), is_shared);
}

bool IsEmpty(const Binding& binding) {
  return binding.count[kBatch] == 0 || binding.count[kRow] == 0;
}

Binding Joined(const std::vector<Binding>& lanes) {
  Binding all = lanes[0];
  all.count[kRow] = 0;
  for (const Binding& lane : lanes) all.count[kRow] += lane.count[kRow];
  for (size_t v = 0; v < all.views.size(); ++v) {
    if (static_cast<int64_t>(v) == all.plan->right) continue;
    std::vector<int64_t> table;
    table.reserve(all.count[kRow]);
    for (const Binding& lane : lanes) {
      const BoundView& view = lane.views[v];
      for (int64_t row = 0; row < lane.count[kRow]; ++row) {
        table.push_back(view.start + view.along[kRow][row]);
      }
    }
    all.views[v].start = 0;
    all.views[v].along[kRow] = {Offsets::kUneven, std::move(table)};
  }
  return all;
}

}  // namespace

void Offsets::Tabulate(int64_t count) {
  if (stride == kUneven) return;
  table.resize(count);
  for (int64_t i = 0; i < count; ++i) table[i] = i * stride;
}

std::vector<Binding> Bind(const Plan& plan, const std::vector<Buffer>& buffers, Sizes sizes) {
  std::vector<Binding> lanes;
  lanes.reserve(std::min<int64_t>(sizes.lanes, 1024));
  for (int64_t number = 0; number < sizes.lanes; ++number) {
    if (sizes.IsIdle(number)) continue;
    Binding lane = BindLane(plan, buffers, {sizes, number});
    if (!IsEmpty(lane)) lanes.push_back(std::move(lane));
  }
  auto same_matrix = [&](const Binding& lane) {
    return lane.views[plan.right].start == lanes[0].views[plan.right].start;
  };
  if (lanes.size() > 1 && LanesAreRows(plan, buffers) &&
      std::all_of(lanes.begin(), lanes.end(), same_matrix)) {
    lanes = {Joined(lanes)};
  }
  if (plan.left >= 0) {
    for (Binding& lane : lanes) lane.views[plan.left].along[kDepth].Tabulate(lane.count[kDepth]);
  }
  return lanes;
}

}  // namespace polyshape
