// The inner loops of isa.h, in the compiler's vector types. isa.cc includes this file once for
// each instruction set, inside a namespace that defines kName, kLanes, kTileRows and kTilePanels.

constexpr int kPerPanel = kPanel / kLanes;
constexpr int kLine = 64;  // The bytes of a cache line.

// Each part uses those before it.
// clang-format off
#include "vector_math.h"
#include "vector_types.h"
#include "vector_rows.h"
#include "vector_products.h"
// clang-format on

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

constexpr Isa kIsa{kName,    kTilePanels * kPanel,
                   Multiply, WidenWeights,
                   SlideAny, FinishAny,
                   Apply,    Reduce,
                   Spread,   LoadAny,
                   StoreAny, Transpose,
                   Spin};
