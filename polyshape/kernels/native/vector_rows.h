// The inner loops of row programs. Part of vector_code.h.

#define ELEMENTWISE(op, expression)                                                        \
  case Op::op:                                                                             \
    for (int64_t row = 0; row < rows; ++row, result += stride) {                           \
      const float *p = a.data + row * a.row_step, *q = b.data + row * b.row_step;          \
      const float* r = c.data + row * c.row_step;                                          \
      for (float *to = result, *end = to + panels * kPanel; to != end; to += kPanel) {     \
        _Pragma("GCC unroll 4") for (int i = 0; i < kPanel; i += kLanes) {                 \
          [[maybe_unused]] const Floats x = Load(p + i), y = Load(q + i), z = Load(r + i); \
          Store(to + i, expression);                                                       \
        }                                                                                  \
        p += a.panel_step, q += b.panel_step, r += c.panel_step;                           \
      }                                                                                    \
    }                                                                                      \
    break

void Apply(Op op, float* result, int64_t stride, const Operand* operands, int64_t rows,
           int64_t panels) {
  const Operand a = operands[0], b = operands[1], c = operands[2];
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
    ELEMENTWISE(kRoundBfloat16, RoundBfloat16(x));
    ELEMENTWISE(kRoundFloat16, RoundFloat16(x));
    ELEMENTWISE(kAtLeast, x <= y ? y : x);
    ELEMENTWISE(kAtMost, y < x ? y : x);
    default:
      break;
  }
}

#undef ELEMENTWISE

template <bool Adds>
void FinishRows(const Finish f) {
  // A product plus -0 is the product. So the compiler cannot fuse it with the sum that follows.
  const volatile float opaque = -0.0f;
  const Floats nothing = Splat(opaque), low = Splat(f.low), high = Splat(f.high);
  for (int64_t next = 0; next < f.count; next += kPanel) {
    const int64_t first = next < f.count - kPanel ? next : f.count - kPanel;
    Floats steps[kFinishRows][kPerPanel];
#pragma GCC unroll 16
    for (int i = 0; i < kFinishRows * kPerPanel; ++i) {
      steps[i / kPerPanel][i % kPerPanel] =
          Load(f.steps[i / kPerPanel] + first + i % kPerPanel * kLanes);
    }
    for (int64_t row = 0; row < f.rows; ++row) {
      const float* from = f.from + row * f.stride + first;
      const float* added =
          Adds ? static_cast<float*>(f.added.first) + Offset(f.added, row) + first : from;
      float* to = static_cast<float*>(f.to.first) + Offset(f.to, row) + first;
#pragma GCC unroll 4
      for (int j = 0; j < kPerPanel; ++j) {
        Floats x = Load(from + j * kLanes) + steps[0][j] - steps[1][j];
        x = x * steps[2][j] + nothing + steps[3][j];
        if (Adds) x = x + Load(added + j * kLanes);
        x = x <= low ? low : x;
        Store(to + j * kLanes, high < x ? high : x);
      }
    }
  }
}

void FinishAny(const Finish& f) { f.added.first ? FinishRows<true>(f) : FinishRows<false>(f); }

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
void ReduceRows(float* result, const float* a, int64_t rows, int64_t columns, int64_t stride) {
  constexpr int64_t kRun = 64 * kLanes;  // Summing run by run keeps a long row's rounding small.
  const Floats neutral = Splat(Neutral(Reduction));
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
  if (op == Op::kReduceSum) ReduceRows<Op::kReduceSum>(result, a, rows, columns, stride);
  if (op == Op::kReduceMax) ReduceRows<Op::kReduceMax>(result, a, rows, columns, stride);
  if (op == Op::kReduceMin) ReduceRows<Op::kReduceMin>(result, a, rows, columns, stride);
}

void Spread(float* result, const float* values, int64_t count) {
  for (int64_t row = 0; row < count; ++row, result += kPanel) {
    const Floats value = Splat(values[row]);
    for (int i = 0; i < kPanel; i += kLanes) Store(result + i, value);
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
