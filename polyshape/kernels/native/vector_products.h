// The inner loops of products and of windows. Part of vector_code.h.
//
// Every loop over the sums is unrolled in full. Otherwise GCC keeps them in memory.
// Each sum takes its terms in order, so a result does not depend on the tile that it falls in.

constexpr int kUnrolled = 4;

template <int Rows, int Vectors>
INLINE void StoreSums(const Floats (&sums)[Rows][Vectors], float* result, int64_t stride,
                      bool accumulates) {
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      float* to = result + i * stride + j * kLanes;
      Store(to, accumulates ? Load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

template <int Rows, int Vectors>
INLINE void AddTerm(Floats (&sums)[Rows][Vectors], const float* const* left, int64_t offset,
                    const float* right, int64_t stride) {
  Floats columns[Vectors];
#pragma GCC unroll 8
  for (int j = 0; j < Vectors; ++j) {
    columns[j] = Load(right + j / kPerPanel * stride + j % kPerPanel * kLanes);
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    const Floats factor = Splat(left[i][offset]);
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) sums[i][j] += factor * columns[j];
  }
}

template <int Rows, int Panels>
void MultiplyTile(const Block& block, int64_t row, int64_t panel, uintptr_t& ahead,
                  int64_t ahead_step) {
  Floats sums[Rows][Panels * kPerPanel] = {};
  if (block.targets) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Panels; ++i) {
      Prefetch<1>(block.targets[row + i / Panels], (panel + i % Panels) * kPanel * sizeof(float));
    }
  }
  const int64_t stride = block.weights.panel_stride, depth_stride = block.weights.depth_stride;
  const float* right = static_cast<const float*>(block.weights.data) + panel * stride;
  // The usual case takes fewer instructions: terms side by side, and little to fetch for each.
  const bool is_usual = Rows >= kTileRows - 2 && Panels == kTilePanels && block.is_consecutive &&
                        depth_stride == kPanel && ahead_step * kUnrolled <= kLine;
  uintptr_t next = ahead;
  for (int64_t tap = 0, k = block.first_channel, stop = k + block.depth; stop > 0;
       ++tap, k = 0, stop -= block.channels) {
    const float* left[Rows];
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) left[i] = block.rows[(row + i) * block.taps + tap];
    const int64_t end = stop < block.channels ? stop : block.channels;
    for (; is_usual && k + kUnrolled <= end; k += kUnrolled, right += kUnrolled * kPanel) {
      Prefetch<0>(reinterpret_cast<const char*>(next), 0);
      next += kUnrolled * ahead_step;
#pragma GCC unroll 4
      for (int u = 0; u < kUnrolled; ++u) AddTerm(sums, left, k + u, right + u * kPanel, stride);
    }
    for (auto *at = block.offsets + k, *last = block.offsets + end; at != last; ++at) {
      Prefetch<0>(reinterpret_cast<const char*>(next), 0);
      next += ahead_step;
      AddTerm(sums, left, *at, right, stride);
      right += depth_stride;
    }
  }
  ahead = next;
  float* result = block.result + row * block.result_stride + panel * kPanel;
  StoreSums(sums, result, block.result_stride, block.accumulates);
}

// Chooses the tile of `rows` x `panels`.
template <int Rows, int Panels>
INLINE void MultiplyAnyTile(int64_t rows, int64_t panels, const Block& block, int64_t row,
                            int64_t panel, uintptr_t& ahead, int64_t step) {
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

void MultiplyFloats(const Block& block) {
  const int64_t tiles = (block.row_count + kTileRows - 1) / kTileRows;
  const int64_t panels = block.weights.panel_count;
  const int64_t terms = tiles * ((panels + kTilePanels - 1) / kTilePanels) * block.depth;
  const int64_t bytes = block.ahead_end - block.ahead;
  const int64_t step = bytes == 0 ? 0 : bytes < terms * kLine ? (bytes + terms - 1) / terms : kLine;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(block.ahead);
  // A thin tile is slow, so the rows are shared out evenly.
  const int64_t least = block.row_count / tiles, thin = tiles - block.row_count % tiles;
  for (int64_t panel = 0; panel < panels; panel += kTilePanels) {
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t rows = least + (tile >= thin);
      MultiplyAnyTile<kTileRows, kTilePanels>(rows, panels - panel, block, row, panel, ahead, step);
      row += rows;
    }
  }
}

// How narrow weights stand for floats. See Weights.
template <Type T, bool Shifts = false, bool Scales = false, bool Rounds = false>
struct Coding {
  static constexpr int64_t kBytes = SizeOf(T);

  // Calls `use(k, j, floats)` for each row `k` of some panels, and each vector `j` in it.
  template <int Panels, typename Use>
  static INLINE void Read(const Weights& weights, int64_t panel, int64_t depth, Use& use) {
    constexpr int kVectors = Panels * kPerPanel;
    const int64_t stride = weights.panel_stride * kBytes, step = weights.depth_stride * kBytes;
    const char* from = static_cast<const char*>(weights.data) + panel * stride;
    int64_t run = weights.first / weights.run;
    for (int64_t k = 0; k < depth; ++run) {
      Floats zero[kVectors] = {}, scale[kVectors] = {};
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) {
        if (Shifts) zero[j] = Factor(weights.zero, run, panel * kPerPanel + j);
        if (Scales) scale[j] = Factor(weights.scale, run, panel * kPerPanel + j);
      }
      const int64_t next = (run + 1) * weights.run - weights.first;
      for (const int64_t stop = next < depth ? next : depth; k < stop; ++k, from += step) {
        use.Start(k, from, stride);
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) {
          Floats x = Widen<T>(from + j / kPerPanel * stride + j % kPerPanel * kLanes * kBytes);
          if (Shifts) x = x - zero[j];
          if (Scales) x = x * scale[j];
          use.Take(j, Rounds ? RoundBfloat16(x) : x);
        }
      }
    }
  }

  static INLINE Floats Factor(const Operand& x, int64_t run, uint64_t j) {
    return Load(x.data + run * x.row_step + j / kPerPanel * x.panel_step + j % kPerPanel * kLanes);
  }
};

struct IntoPanel {
  float *panel, *row;

  INLINE void Start(int64_t k, const char*, int64_t) { row = panel + k * kPanel; }
  INLINE void Take(int j, Floats x) { Store(row + j * kLanes, x); }
};

template <int Rows, int Panels, int Bytes>
struct IntoSums {
  Floats sums[Rows][Panels * kPerPanel], factors[Rows];
  const float* left[Rows];
  const int64_t* offsets;

  // A token waits for memory. The panels take turns to fetch a line that they will soon need.
  INLINE void Start(uint64_t k, const char* from, int64_t stride) {
    constexpr int kLines = (Panels * kPanel * Bytes + kLine - 1) / kLine, kAhead = 1024;
#pragma GCC unroll 4
    for (int i = 0; i < kLines; ++i) Prefetch<0>(from, (k * kLines + i) % Panels * stride + kAhead);
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) factors[i] = Splat(left[i][offsets[k]]);
  }
  INLINE void Take(int j, Floats x) {
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) sums[i][j] += factors[i] * x;
  }
};

// Multiplies as many whole groups of panels as there are from `panel` on. Returns the next panel.
template <typename Code, int Rows, int Panels>
int64_t MultiplyNarrow(const Block& block, int64_t panel) {
  for (; panel + Panels <= block.weights.panel_count; panel += Panels) {
    IntoSums<Rows, Panels, Code::kBytes> into{{}, {}, {}, block.offsets + block.first_channel};
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) into.left[i] = block.rows[i];
    Code::template Read<Panels>(block.weights, panel, block.depth, into);
    StoreSums(into.sums, block.result + panel * kPanel, block.result_stride, block.accumulates);
  }
  return panel;
}

// Eight sums keep the multipliers busy.
template <typename Code, int Rows>
void MultiplyTokens(const Block& block) {
  constexpr int kPanels = 8 / (Rows * kPerPanel) < 4 ? 8 / (Rows * kPerPanel) : 4;
  MultiplyNarrow<Code, Rows, 1>(block, MultiplyNarrow<Code, Rows, kPanels>(block, 0));
}

template <typename Code>
void WidenPanels(float* panels, const Weights& weights, int64_t depth) {
  for (int64_t panel = 0; panel < weights.panel_count; ++panel) {
    IntoPanel into{panels + panel * depth * kPanel, nullptr};
    Code::template Read<1>(weights, panel, depth, into);
  }
}

struct Codec {
  void (*widen)(float*, const Weights&, int64_t);
  void (*multiply[kTokenRows])(const Block&);
};

template <typename Code>
constexpr Codec kCodec{WidenPanels<Code>, {MultiplyTokens<Code, 1>, MultiplyTokens<Code, 2>}};

template <Type T>
const Codec& IntegerCodec(const Weights& weights) {
  const bool shifts = weights.zero.data, rounds = weights.rounds;
  if (!weights.scale.data) return shifts ? kCodec<Coding<T, true>> : kCodec<Coding<T>>;
  if (shifts) return rounds ? kCodec<Coding<T, true, true, true>> : kCodec<Coding<T, true, true>>;
  return rounds ? kCodec<Coding<T, false, true, true>> : kCodec<Coding<T, false, true>>;
}

const Codec& CodecOf(const Weights& weights) {
  if (weights.type == Type::kInt8) return IntegerCodec<Type::kInt8>(weights);
  if (weights.type == Type::kUint8) return IntegerCodec<Type::kUint8>(weights);
  if (weights.type == Type::kFloat16) return kCodec<Coding<Type::kFloat16>>;
  return kCodec<Coding<Type::kBfloat16>>;
}

void Multiply(const Block& block) {
  if (block.weights.type == Type::kFloat32) return MultiplyFloats(block);
  CodecOf(block.weights).multiply[block.row_count - 1](block);
}

void WidenWeights(float* panels, const Weights& weights, int64_t depth) {
  CodecOf(weights).widen(panels, weights, depth);
}

template <Op Reduction, bool IsWeighted, int Rows>
INLINE void SlideTile(const Slide& slide, int64_t row, int64_t panel) {
  Floats totals[Rows][kPerPanel];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * kPerPanel; ++i) {
    totals[i / kPerPanel][i % kPerPanel] = Splat(Neutral(Reduction));
  }
  const int64_t taps = slide.taps;
  const float* const* rows = slide.rows + row * taps;
  for (int64_t tap = 0; tap < taps; ++tap) {
#pragma GCC unroll 16
    for (int n = 0; n < Rows * kPerPanel; ++n) {
      const int i = n / kPerPanel, j = n % kPerPanel;
      const Floats x = Load(rows[i * taps + tap] + panel * kPanel + j * kLanes);
      if constexpr (IsWeighted) {
        totals[i][j] += x * Load(slide.weights + (panel * taps + tap) * kPanel + j * kLanes);
      } else {
        totals[i][j] = Combine<Reduction>(totals[i][j], x);
      }
    }
  }
  float* result = slide.result + row * slide.result_stride + panel * kPanel;
  StoreSums(totals, result, slide.result_stride, false);
}

template <Op Reduction, bool IsWeighted = false>
void SlideRows(const Slide slide) {
  constexpr int kRows = kPerPanel < 4 ? 4 : 2;
  int64_t row = 0;
  for (; row + kRows <= slide.row_count; row += kRows) {
    for (int64_t panel = 0; panel < slide.panel_count; ++panel) {
      SlideTile<Reduction, IsWeighted, kRows>(slide, row, panel);
    }
  }
  for (; row < slide.row_count; ++row) {
    for (int64_t panel = 0; panel < slide.panel_count; ++panel) {
      SlideTile<Reduction, IsWeighted, 1>(slide, row, panel);
    }
  }
}

void SlideAny(const Slide& slide) {
  if (slide.op == Op::kReduceMax) return SlideRows<Op::kReduceMax>(slide);
  if (slide.op == Op::kReduceMin) return SlideRows<Op::kReduceMin>(slide);
  slide.weights ? SlideRows<Op::kReduceSum, true>(slide) : SlideRows<Op::kReduceSum>(slide);
}
