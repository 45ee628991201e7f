// Compiles the inner loops for each instruction set, and chooses one at run time.
//
// Every header is included before any target is switched on, so no shared inline function gets
// instructions that the processor may lack.
#include "isa.h"

#include <atomic>
#include <cstring>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define POLYSHAPE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  POLYSHAPE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET POLYSHAPE_PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) \
  POLYSHAPE_PRAGMA(GCC push_options) POLYSHAPE_PRAGMA(GCC target(features))
#define END_TARGET POLYSHAPE_PRAGMA(GCC pop_options)
#endif

namespace polyshape {
namespace {

// Each has kLanes floats in a vector. A product's tile of kTileRows x kTilePanels fills most of
// its registers.
#ifdef __x86_64__
BEGIN_TARGET("avx512f,avx512dq,avx512vl,avx512bw,avx2,fma,f16c,prfchw")
namespace avx512 {
constexpr char kName[] = "avx512";
constexpr int kLanes = 16, kTileRows = 6, kTilePanels = 4;
// The masked forms, as GCC 12 warns of the undefined value that the plain ones start from.
#define X86(name, x) _mm512_maskz_##name(0xffff, x)
#define X86_BYTES(from) LoadAs<__m128i>(from)
#define X86_HALVES(from) LoadAs<__m256i>(from)
#include "vector_code.h"
#undef X86
#undef X86_BYTES
#undef X86_HALVES
}  // namespace avx512
END_TARGET

BEGIN_TARGET("avx2,fma,f16c")  // No processor has the first two without the third.
namespace avx2 {
constexpr char kName[] = "avx2";
constexpr int kLanes = 8, kTileRows = 6, kTilePanels = 1;
#define X86(name, x) _mm256_##name(x)
#define X86_BYTES(from) _mm_loadl_epi64(static_cast<const __m128i*>(from))
#define X86_HALVES(from) LoadAs<__m128i>(from)
#include "vector_code.h"
#undef X86
#undef X86_BYTES
#undef X86_HALVES
}  // namespace avx2
END_TARGET
#endif

#ifdef __aarch64__
namespace neon {
constexpr char kName[] = "neon";
constexpr int kLanes = 4, kTileRows = 5, kTilePanels = 1;
#include "vector_code.h"
}  // namespace neon
#endif

namespace portable {
constexpr char kName[] = "portable";
constexpr int kLanes = 4, kTileRows = 2, kTilePanels = 1;
#include "vector_code.h"
}  // namespace portable

// The best comes first.
std::vector<const Isa*> Supported() {
  std::vector<const Isa*> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      found.push_back(&avx512::kIsa);
    }
    found.push_back(&avx2::kIsa);
  }
#endif
#ifdef __aarch64__
  found.push_back(&neon::kIsa);
#endif
  found.push_back(&portable::kIsa);
  return found;
}

std::atomic<const Isa*>& Current() {
  static std::atomic<const Isa*> current{Supported().front()};
  return current;
}

}  // namespace

const Isa& CurrentIsa() { return *Current().load(); }

bool SelectIsa(const char* name) {
  for (const Isa* isa : Supported()) {
    if (std::strcmp(isa->name, name) == 0) {
      Current().store(isa);
      return true;
    }
  }
  return false;
}

}  // namespace polyshape
