#include "lines.h"

#include <algorithm>
#include <cstring>

namespace polyshape {
namespace {

// Scattered elements are brought together as they are, this many at a time, and then converted.
constexpr int64_t kGathered = 256;

template <int Bytes, bool Stores>
void Scatter(char* first, const Offsets& along, Range range, char* together) {
  auto move = [&](int64_t i, int64_t offset) {
    char *apart = first + offset * Bytes, *near = together + (i - range.start) * Bytes;
    std::memcpy(Stores ? apart : near, Stores ? near : apart, Bytes);
  };
  const int64_t stride = along.stride, *table = along.table.data();
  if (stride == Offsets::kUneven) {
    for (int64_t i = range.start; i < range.stop; ++i) move(i, table[i]);
  } else {
    for (int64_t i = range.start; i < range.stop; ++i) move(i, i * stride);
  }
}

template <bool Stores>
void Scatter(const BoundView& view, int64_t offset, const Offsets& along, Range range, void* near) {
  const int64_t bytes = SizeOf(view.type);
  const auto scatter = bytes == 4   ? Scatter<4, Stores>
                       : bytes == 2 ? Scatter<2, Stores>
                                    : Scatter<1, Stores>;
  scatter(static_cast<char*>(view.at(offset)), along, range, static_cast<char*>(near));
}

Rows OneRow(void* first, Type type) { return {first, type, 0, nullptr, 0}; }

}  // namespace

Rows RowsOf(const BoundView& view, Tile tile) {
  const Offsets& down = view.along[kRow];
  const int64_t first = view.along[kBatch][tile.batch] + tile.columns.start;
  const auto [start, stop] = tile.rows;
  if (down.stride != Offsets::kUneven) {
    return {view.at(first + down[start]), view.type, down.stride, nullptr,
            down[stop] - down[start]};
  }
  const bool has_next = stop < static_cast<int64_t>(down.table.size());
  return {view.at(first), view.type, 0, &down.table[start],
          has_next ? down[stop] - down[start] : 0};
}

void LoadLine(const BoundView& view, int64_t offset, const Offsets& along, Range range, float* to) {
  const Isa& isa = CurrentIsa();
  if (range.size() == 0) return;
  if (along.stride == 1) {
    return isa.load(to, 0, OneRow(view.at(offset + range.start), view.type), 1, range.size());
  }
  if (view.type == Type::kFloat32) return Scatter<false>(view, offset, along, range, to);
  int32_t together[kGathered];
  for (int64_t i = range.start; i < range.stop; i += kGathered, to += kGathered) {
    const Range part{i, std::min(i + kGathered, range.stop)};
    Scatter<false>(view, offset, along, part, together);
    isa.load(to, 0, OneRow(together, view.type), 1, part.size());
  }
}

void StoreLine(const BoundView& view, int64_t offset, const Offsets& along, Range range,
               const float* from) {
  int32_t together[kGathered];
  for (int64_t i = range.start; i < range.stop; i += kGathered, from += kGathered) {
    const Range part{i, std::min(i + kGathered, range.stop)};
    CurrentIsa().store(OneRow(together, view.type), from, 0, 1, part.size());
    Scatter<true>(view, offset, along, part, together);
  }
}

void LoadTile(const BoundView& view, Role across, Tile tile, float* to, int64_t stride) {
  if (view.along[across].stride == 1 && tile.columns.size() > 1) {
    return CurrentIsa().load(to, stride, RowsOf(view, tile), tile.rows.size(), tile.columns.size());
  }
  for (int64_t i = 0; i < tile.rows.size(); ++i) {
    LoadLine(view, RowOffset(view, tile, i), view.along[across], tile.columns, to + i * stride);
  }
}

void StoreTile(const BoundView& view, Role across, Tile tile, const float* from, int64_t stride) {
  const int64_t rows = tile.rows.size();
  if (view.along[across].stride == 1 && tile.columns.size() > 1) {
    return CurrentIsa().store(RowsOf(view, tile), from, stride, rows, tile.columns.size());
  }
  for (int64_t i = 0; i < rows; ++i) {
    StoreLine(view, RowOffset(view, tile, i), view.along[across], tile.columns, from + i * stride);
  }
}

}  // namespace polyshape
