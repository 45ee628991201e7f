// The inner loops of isa.h, in the compiler's vector types. isa.cc includes this file once for
// each instruction set, inside a namespace that defines kName, kLanes, kTileRows and kTilePanels.

#include "vector_math.h"

constexpr int kPerPanel = kPanel / kLanes;
constexpr int kCacheLine = 64;

// Every loop over the sums is unrolled in full. Otherwise GCC keeps them in memory.
// Each sum takes its terms in order, so a result does not depend on the tile that it falls in.
template <int Rows, int Panels>
void MultiplyTile(const Block& block, int64_t row, int64_t panel, const char*& ahead,
                  int64_t ahead_step) {
  constexpr int kVectors = Panels * kPerPanel;
  Floats sums[Rows][kVectors] = {};
  const float* left[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) left[i] = block.rows[row + i];
  if (block.targets) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Panels; ++i) {
      __builtin_prefetch(block.targets[row + i / Panels] + (panel + i % Panels) * kPanel, 1, 3);
    }
  }
  const int64_t stride = block.panel_stride, depth_stride = block.depth_stride;
  const float* right = block.panels + panel * stride;
  const int64_t* const end = block.offsets + block.depth;
  uintptr_t next = reinterpret_cast<uintptr_t>(ahead);
  for (const int64_t* offset = block.offsets; offset != end; ++offset, right += depth_stride) {
    __builtin_prefetch(reinterpret_cast<const char*>(next), 0, 2);
    next += ahead_step;
    Floats columns[kVectors];
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      columns[j] = Load(right + j / kPerPanel * stride + j % kPerPanel * kLanes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Floats factor = Splat(left[i][*offset]);
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * columns[j];
    }
  }
  ahead = reinterpret_cast<const char*>(next);
  float* result = block.result + row * block.result_stride + panel * kPanel;
  const int64_t result_stride = block.result_stride;
  const bool accumulates = block.accumulates;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      float* to = result + i * result_stride + j * kLanes;
      Store(to, accumulates ? Load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

// Chooses the tile of `rows` x `panels`.
template <int Rows, int Panels>
INLINE void MultiplyAnyTile(int64_t rows, int64_t panels, const Block& block, int64_t row,
                            int64_t panel, const char*& ahead, int64_t step) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      return MultiplyAnyTile<Rows - 1, Panels>(rows, panels, block, row, panel, ahead, step);
    }
  }
  if constexpr (Panels > 1) {
    if (panels < Panels) {
      return MultiplyAnyTile<Rows, Panels - 1>(rows, panels, block, row, panel, ahead, step);
    }
  }
  MultiplyTile<Rows, Panels>(block, row, panel, ahead, step);
}

void Multiply(const Block& block) {
  const int64_t tiles = (block.row_count + kTileRows - 1) / kTileRows;
  const int64_t steps = tiles * ((block.panel_count + kTilePanels - 1) / kTilePanels) * block.depth;
  const char* ahead = block.ahead;
  int64_t ahead_step = steps ? (block.ahead_end - ahead + steps - 1) / steps : 0;
  if (ahead_step > kCacheLine) ahead_step = kCacheLine;
  for (int64_t panel = 0; panel < block.panel_count; panel += kTilePanels) {
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t rows = (block.row_count - row) / (tiles - tile);  // A thin tile is slow.
      MultiplyAnyTile<kTileRows, kTilePanels>(rows, block.panel_count - panel, block, row, panel,
                                              ahead, ahead_step);
      row += rows;
    }
  }
}

#define ELEMENTWISE(op, expression)                             \
  case Op::op:                                                  \
    for (int64_t i = 0; i < count; i += kLanes) {               \
      const Floats x = Load(a + (i & a_mask));                  \
      [[maybe_unused]] const Floats y = Load(b + (i & b_mask)); \
      [[maybe_unused]] const Floats z = Load(c + (i & c_mask)); \
      Store(result + i, expression);                            \
    }                                                           \
    break

void Apply(Op op, float* result, const Operands& operands, int64_t count) {
  const auto [a, b, c, brief] = operands;
  const int64_t a_mask = brief & 1 ? 0 : -1, b_mask = brief & 2 ? 0 : -1,
                c_mask = brief & 4 ? 0 : -1;
  switch (op) {
    ELEMENTWISE(kCopy, x);
    ELEMENTWISE(kNeg, -x);
    ELEMENTWISE(kAbs, Abs(x));
    ELEMENTWISE(kSqrt, Sqrt(x));
    ELEMENTWISE(kRsqrt, 1.0f / Sqrt(x));
    ELEMENTWISE(kExp, Exp(x));
    ELEMENTWISE(kExpm1, Expm1(x));
    ELEMENTWISE(kLog, Log(x));
    ELEMENTWISE(kLog1p, Log1p(x));
    ELEMENTWISE(kTanh, Tanh(x));
    ELEMENTWISE(kLogistic, Logistic(x));
    ELEMENTWISE(kErf, Erf(x));
    ELEMENTWISE(kErfc, Erfc(x));
    ELEMENTWISE(kIsFinite, Truth(Abs(x) < kInfinity));
    ELEMENTWISE(kAdd, x + y);
    ELEMENTWISE(kSub, x - y);
    ELEMENTWISE(kMul, x * y);
    ELEMENTWISE(kDiv, x / y);
    ELEMENTWISE(kMax, Max(x, y));
    ELEMENTWISE(kMin, Min(x, y));
    ELEMENTWISE(kEq, Truth(x == y));
    ELEMENTWISE(kNe, Truth(x != y));
    ELEMENTWISE(kLt, Truth(x < y));
    ELEMENTWISE(kLe, Truth(x <= y));
    ELEMENTWISE(kSelect, x != 0.0f ? z : y);
    default:
      break;
  }
}

#undef ELEMENTWISE

template <Op Reduction>
INLINE Floats Combine(Floats a, Floats b) {
  return Reduction == Op::kReduceSum ? a + b : Reduction == Op::kReduceMax ? Max(a, b) : Min(a, b);
}

// Combines the lanes of a vector into its first.
template <Op Reduction, int Half = kLanes / 2>
INLINE float CombineLanes(Floats x) {
  Floats swapped;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) swapped[i] = x[i ^ Half];
  x = Combine<Reduction>(x, swapped);
  if constexpr (Half > 1) return CombineLanes<Reduction, Half / 2>(x);
  return x[0];
}

template <Op Reduction>
void ReduceRows(float* result, const float* a, int64_t rows, int64_t columns, int64_t stride,
                float neutral_value) {
  constexpr int64_t kRun = 64 * kLanes;  // Summing run by run keeps a long row's rounding small.
  const Floats neutral = Splat(neutral_value);
  const int64_t whole = columns / kLanes * kLanes;
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  const Ints is_real = lanes < static_cast<int32_t>(columns - whole);
  for (int64_t row = 0; row < rows; ++row, a += stride) {
    Floats total = whole < columns ? (is_real ? Load(a + whole) : neutral) : neutral;
    for (int64_t start = 0; start < whole; start += kRun) {
      Floats run = Load(a + start);
      for (int64_t i = start + kLanes; i < whole && i < start + kRun; i += kLanes) {
        run = Combine<Reduction>(run, Load(a + i));
      }
      total = Combine<Reduction>(total, run);
    }
    result[row] = CombineLanes<Reduction>(total);
  }
}

void Reduce(Op op, float* result, const float* a, int64_t rows, int64_t columns, int64_t stride) {
  if (op == Op::kReduceSum) ReduceRows<Op::kReduceSum>(result, a, rows, columns, stride, 0);
  if (op == Op::kReduceMax) {
    ReduceRows<Op::kReduceMax>(result, a, rows, columns, stride, -kInfinity);
  }
  if (op == Op::kReduceMin) ReduceRows<Op::kReduceMin>(result, a, rows, columns, stride, kInfinity);
}

void Spread(float* result, const float* values, int64_t rows, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, result += stride) {
    const Floats value = Splat(values[row]);
    for (int64_t i = 0; i < stride; i += kLanes) Store(result + i, value);
  }
}

// The address may be past the end of its buffer, so it is worked out as a number.
template <int ForWriting>
INLINE void Prefetch(const float* base, int64_t ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + ahead * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const char*>(address), ForWriting, 2);
}

void Copy(const Rows& targets, const Rows& sources, int64_t rows, int64_t count) {
  const Rows to = targets, from = sources;
  for (int64_t row = 0; row < rows; ++row) {
    float* target = to.first + (to.table ? to.table[row] : row * to.stride);
    const float* source = from.first + (from.table ? from.table[row] : row * from.stride);
    if (count < kLanes) {
      std::memcpy(target, source, count * sizeof(float));
      continue;
    }
    for (int64_t next = 0; next < count; next += kLanes) {
      const int64_t i = next < count - kLanes ? next : count - kLanes;
      if (to.ahead) Prefetch<1>(target + i, to.ahead);
      if (from.ahead) Prefetch<0>(source + i, from.ahead);
      Store(target + i, Load(source + i));
    }
  }
}

void Transpose(float* panel, const float* const* columns, int64_t depth) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4) {
#pragma GCC unroll 4
    for (int j = 0; j < kPanel; j += 4) {
      const Four a = *reinterpret_cast<const Four*>(columns[j] + k);
      const Four b = *reinterpret_cast<const Four*>(columns[j + 1] + k);
      const Four c = *reinterpret_cast<const Four*>(columns[j + 2] + k);
      const Four d = *reinterpret_cast<const Four*>(columns[j + 3] + k);
      const Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
      const Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
      Four* to = reinterpret_cast<Four*>(panel + k * kPanel + j);
      to[0] = Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
      to[kPanel / 4] = Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
      to[kPanel / 2] = Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
      to[kPanel / 4 * 3] = Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
    }
  }
  for (; k < depth; ++k) {
    for (int j = 0; j < kPanel; ++j) panel[k * kPanel + j] = columns[j][k];
  }
}

int64_t Spin(int64_t rounds) {
  constexpr int kChains = 12;
  volatile float seed = 0.5f;
  const Floats factor = Splat(seed);
  Floats chains[kChains];
#pragma GCC unroll 12
  for (int i = 0; i < kChains; ++i) chains[i] = Splat(seed + i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + factor;
  }
#pragma GCC unroll 12
  for (int i = 0; i < kChains; ++i) seed = CombineLanes<Op::kReduceSum>(chains[i]);
  return rounds * kChains * kLanes;
}

constexpr Isa kIsa{kName, Multiply, Apply, Reduce, Spread, Copy, Transpose, Spin};
