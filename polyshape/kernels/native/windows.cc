// A convolution is a product whose rows are windows. They are read where they lie, through a table
// with a pointer for each tap. Taps outside the array point at a line of zeros.
#include "windows.h"

#include <algorithm>
#include <utility>

namespace polyshape {
namespace {

constexpr int64_t kOutside = INT64_MIN, kHole = kOutside + 1;

// The taps of a row whose windows are not all inside the array.
class Border {
 public:
  Border(const Binding& binding, Tile tile, int64_t i) : windows_(binding.windows) {
    const BoundView& view = binding.views[binding.plan->left];
    const int64_t row = tile.rows.start + i;
    own_ = view.along[kBatch][tile.batch] + view.along[kRow][row];
    for (size_t w = 0; w < windows_.size(); ++w) positions_[w] = windows_[w].rows[row];
  }

  // The offset of a tap, or why it has no element.
  int64_t operator[](int64_t tap) const {
    const int64_t* first = positions_;
    int64_t offset = own_;
    bool is_outside = false;
    for (const BoundWindow& window : windows_) {
      int64_t position = *first++ + window.taps[tap];
      if (window.spread > 1) {
        if (position % window.spread) return kHole;
        position /= window.spread;
      }
      is_outside |= position < 0 || position >= window.size;
      if (!is_outside) offset += position * window.stride;
    }
    return is_outside ? kOutside : offset;
  }

 private:
  const std::vector<BoundWindow>& windows_;
  int64_t own_, positions_[kMaxWindows];
};

bool CanFit(const BoundWindow& window) {
  return window.spread == 1 && window.greatest_tap - window.least_tap < window.size;
}

}  // namespace

LeftSide::LeftSide(const Binding& binding) {
  const Plan& plan = *binding.plan;
  if (!plan.Multiplies() && !plan.Slides()) return;
  const BoundView& view = binding.views[plan.left];
  const int64_t channels = binding.channels();
  taps_.resize(binding.taps);
  for (const BoundWindow& window : binding.windows) {
    for (int64_t tap = 0; CanFit(window) && tap < binding.taps; ++tap) {
      taps_[tap] += (window.taps[tap] - window.least_tap) * window.stride;
    }
  }
  if (plan.Slides()) return;
  const bool is_dense = channels >= kPanel && view.along[kDepth].StrideIn({0, channels}) == 1;
  by_taps_ = binding.HasHoles() || (is_dense && !binding.windows.empty());
  if (binding.windows.empty() || by_taps_) {
    terms_ = is_dense ? Offsets{1, {}} : view.along[kDepth];
  } else {
    std::vector<int64_t> table;
    for (int64_t tap : taps_) {
      for (int64_t c = 0; c < channels; ++c) table.push_back(tap + view.along[kDepth][c]);
    }
    terms_ = Offsets::Of(std::move(table));
  }
  const int64_t terms = by_taps_ ? channels : binding.count[kDepth];
  consecutive_.stride = 1;
  if (view.type != Type::kFloat32 || !binding.windows.empty()) consecutive_.Tabulate(terms);
  if (view.type == Type::kFloat32 && !by_taps_) terms_.Tabulate(terms);
}

LeftSide::Corners LeftSide::FindCorners(const Binding& binding, Tile tile) const {
  const BoundView& view = binding.views[binding.plan->left];
  const int64_t rows = tile.rows.size();
  Corners corners;
  view.along[kRow].Copy(tile.rows, view.along[kBatch][tile.batch], corners.offsets);
  std::fill_n(corners.is_inside, rows, true);
  corners.are_inside = true;
  for (const BoundWindow& window : binding.windows) {
    const uint64_t room =
        CanFit(window) ? window.size - (window.greatest_tap - window.least_tap) : 0;
    int64_t firsts[kMaxRows];
    window.rows.Copy(tile.rows, window.least_tap, firsts);
    for (int64_t i = 0, stride = window.stride; i < rows; ++i) {
      if (static_cast<uint64_t>(firsts[i]) < room) {
        corners.offsets[i] += firsts[i] * stride;
      } else {
        corners.is_inside[i] = corners.are_inside = false;
      }
    }
  }
  return corners;
}

// Fills `scratch.lines` and `scratch.live`. A line is some `range` of the axes of one role.
void LeftSide::FindLines(const Binding& binding, Tile tile, const Corners& corners, Role role,
                         Range range, float fill, Scratch& scratch) const {
  const BoundView& view = binding.views[binding.plan->left];
  const Offsets& along = role == kDepth ? terms_ : view.along[role];
  const int64_t rows = tile.rows.size(), taps = binding.taps, width = RoundUp(range.size(), kPanel);
  // A product reads exactly its channels, and a slide whole panels.
  const int64_t read = role == kDepth ? range.size() : width;
  const bool is_direct =
      view.type == Type::kFloat32 && (range.size() == 1 || along.StrideIn(range) == 1);
  const int64_t first = along[range.start],
                last = is_direct ? view.end - view.start - first - read : -1;
  const bool all_direct = is_direct && read == range.size();
  float* const filled = scratch.left.Reserve(width * (1 + (all_direct ? 0 : rows * taps)));
  float* spare = filled + width;
  if (!corners.are_inside) std::fill_n(filled, width, fill);
  auto line = [&](int64_t offset) -> const float* {
    if (all_direct || offset <= last) return view.floats(offset + first);
    LoadLine(view, offset, along, range, spare);
    return std::exchange(spare, spare + width);
  };

  scratch.lines.resize(rows * taps);
  scratch.live.assign(taps, 0);
  for (int64_t i = 0; i < rows; ++i) {
    const float** lines = scratch.lines.data() + i * taps;
    if (corners.is_inside[i] && all_direct) {
      const float* corner = view.floats(corners.offsets[i] + first);
      for (int64_t tap = 0; tap < taps; ++tap) lines[tap] = corner + taps_[tap];
    } else if (corners.is_inside[i]) {
      for (int64_t tap = 0; tap < taps; ++tap) lines[tap] = line(corners.offsets[i] + taps_[tap]);
    } else {
      const Border border(binding, tile, i);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t offset = border[tap];
        lines[tap] = offset <= kHole ? filled : line(offset);
        scratch.live[tap] |= offset != kHole;
      }
    }
  }
}

const float* const* LeftSide::Taps(const Binding& binding, Tile tile, float fill,
                                   Scratch& scratch) const {
  FindLines(binding, tile, FindCorners(binding, tile), kColumn, tile.columns, fill, scratch);
  return scratch.lines.data();
}

// Windows inside the array are read in place, unless others with them have to be gathered.
int64_t LeftSide::Stretch(const Binding& binding, Tile tile) const {
  const int64_t rows = tile.rows.size();
  if (by_taps_ || binding.windows.empty()) return rows;
  const Corners corners = FindCorners(binding, tile);
  const bool* is_inside = corners.is_inside;
  if (4 * std::count(is_inside, is_inside + rows, true) < 3 * rows) return rows;
  return std::find(is_inside, is_inside + rows, !is_inside[0]) - is_inside;
}

Left LeftSide::Rows(const Binding& binding, Tile tile, Scratch& scratch) const {
  const BoundView& view = binding.views[binding.plan->left];
  const int64_t rows = tile.rows.size(), depth = binding.count[kDepth],
                channels = binding.channels();
  const Corners corners = FindCorners(binding, tile);
  if (by_taps_ && depth > 0) {
    FindLines(binding, tile, corners, kDepth, {0, channels}, 0, scratch);
    const uint8_t* live = binding.HasHoles() ? scratch.live.data() : nullptr;
    return {scratch.lines.data(), rows, binding.taps, channels, consecutive_, live};
  }
  scratch.lines.resize(rows);
  if (view.type == Type::kFloat32 && corners.are_inside) {
    for (int64_t i = 0; i < rows; ++i) scratch.lines[i] = view.floats(corners.offsets[i]);
    return {scratch.lines.data(), rows, 1, depth, terms_};
  }
  // The odd line keeps the rows out of each other's cache sets.
  const int64_t stride = RoundUp(depth, kPanel) | kPanel;
  float* to = scratch.left.Reserve(rows * stride);
  for (int64_t i = 0; i < rows; ++i, to += stride) {
    scratch.lines[i] = to;
    if (corners.is_inside[i]) {
      LoadLine(view, corners.offsets[i], terms_, {0, depth}, to);
      continue;
    }
    const Border border(binding, tile, i);
    std::fill_n(to, depth, 0.0f);
    for (int64_t tap = 0; tap < binding.taps; ++tap) {
      if (const int64_t offset = border[tap]; offset > kHole) {
        LoadLine(view, offset, view.along[kDepth], {0, channels}, to + tap * channels);
      }
    }
  }
  return {scratch.lines.data(), rows, 1, depth, consecutive_};
}

}  // namespace polyshape
