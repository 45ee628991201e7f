// Between vectors of floats and the narrower types of buffers. Part of vector_code.h.

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint8_t UnsignedBytes __attribute__((vector_size(kLanes)));

template <typename Vector>
INLINE Vector LoadAs(const void* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

INLINE Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }

// X86(name, x) calls an intrinsic of this width. GCC makes several instructions of the general
// forms.
#ifdef X86
INLINE Ints LoadInt8(const void* from) { return Ints(X86(cvtepi8_epi32, X86_BYTES(from))); }
INLINE Ints LoadUint8(const void* from) { return Ints(X86(cvtepu8_epi32, X86_BYTES(from))); }
INLINE Bits LoadUint16(const void* from) { return Bits(X86(cvtepu16_epi32, X86_HALVES(from))); }
INLINE Floats LoadFloat16(const void* from) { return X86(cvtph_ps, X86_HALVES(from)); }
#else
INLINE Ints LoadInt8(const void* from) {
  return __builtin_convertvector(LoadAs<Bytes>(from), Ints);
}
INLINE Ints LoadUint8(const void* from) {
  return __builtin_convertvector(LoadAs<UnsignedBytes>(from), Ints);
}
INLINE Bits LoadUint16(const void* from) {
  return __builtin_convertvector(LoadAs<Halves>(from), Bits);
}
INLINE Floats LoadFloat16(const void* from) {
  const Bits x = LoadUint16(from), size = x & 0x7fffu;
  const Bits normal = (size << 13) + (112u << 23), special = size << 13 | 0x7f800000u;
  const Bits subnormal = Bits(ToFloats(Ints(size)) * 0x1p-24f);
  return Floats((size < 0x400u ? subnormal : size < 0x7c00u ? normal : special) | (x ^ size) << 16);
}
#endif

template <Type T>
INLINE Floats Widen(const void* from) {
  if constexpr (T == Type::kFloat32) return LoadAs<Floats>(from);
  if constexpr (T == Type::kBool) return Truth(LoadUint8(from) != 0);
  if constexpr (T == Type::kBfloat16) return Floats(LoadUint16(from) << 16);
  if constexpr (T == Type::kFloat16) return LoadFloat16(from);
  if constexpr (T == Type::kInt8) return ToFloats(LoadInt8(from));
  if constexpr (T == Type::kUint8) return ToFloats(LoadUint8(from));
  if constexpr (T == Type::kInt32) return ToFloats(LoadAs<Ints>(from));
}

// Clears the last bits, with ties to even. NaN stays NaN.
template <int Dropped>
INLINE Floats Shorten(Floats x) {
  const Bits nearest = Bits(x) + ((1u << (Dropped - 1)) - 1) + (Bits(x) >> Dropped & 1u);
  return x != x ? Splat(__builtin_nanf("")) : Floats(nearest & (~0u << Dropped));
}

INLINE Floats RoundBfloat16(Floats x) { return Shorten<16>(x); }

// Floats from 0.5 to 1 are as far apart as the subnormal numbers of float16.
INLINE Floats RoundFloat16(Floats x) {
  const Floats a = Abs(x), near = a < 0x1p-14f ? a + 0.5f - 0.5f : Shorten<13>(a);
  return WithSignOf(x, near > 65504.0f ? Splat(kInfinity) : near);
}

INLINE Bits Float16Bits(Floats x) {
  const Floats a = Abs(x);
  const Bits subnormal = Bits(a + 0.5f) & 0x3ffu, shifted = Bits(a) >> 13;
  const Bits other = a < kInfinity ? shifted - (112u << 10) : shifted & 0x7fffu;
  return (a < 0x1p-14f ? subnormal : other) | (Bits(x) >> 16 & 0x8000u);
}

// The values must be ones that the type has. Those of an integer type are small.
template <Type T>
INLINE auto Narrow(Floats x) {
  const Ints whole = Ints(x + kRounder) - Ints(Splat(kRounder));
  if constexpr (T == Type::kFloat32) return x;
  if constexpr (T == Type::kBool) return __builtin_convertvector((x != 0.0f) & 1, Bytes);
  if constexpr (T == Type::kBfloat16) return __builtin_convertvector(Bits(x) >> 16, Halves);
  if constexpr (T == Type::kFloat16) return __builtin_convertvector(Float16Bits(x), Halves);
  if constexpr (T == Type::kInt8 || T == Type::kUint8) return __builtin_convertvector(whole, Bytes);
  if constexpr (T == Type::kInt32) return whole;
}

// The address may be past the end of its buffer, so it is worked out as a number.
template <int ForWriting>
INLINE void Prefetch(const void* base, int64_t bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + bytes;
  __builtin_prefetch(reinterpret_cast<const char*>(address), ForWriting, 2);
}

INLINE int64_t Offset(const Rows& rows, int64_t i) {
  return rows.table ? rows.table[i] : i * rows.stride;
}

// In both directions, the last vector of a row overlaps the one before it.
template <Type T>
void LoadRows(float* to, int64_t stride, const Rows from, int64_t rows, int64_t count) {
  for (int64_t row = 0; row < rows; ++row, to += stride) {
    const char* source = static_cast<char*>(from.first) + Offset(from, row) * SizeOf(T);
    if (count < kLanes) {
      Floats few = {};
      __builtin_memcpy(&few, source, count * SizeOf(T));
      few = Widen<T>(&few);
      __builtin_memcpy(to, &few, count * sizeof(float));
      continue;
    }
    for (int64_t next = 0; next < count; next += kLanes) {
      const int64_t i = next < count - kLanes ? next : count - kLanes;
      if (from.ahead) Prefetch<0>(source, (i + from.ahead) * SizeOf(T));
      Store(to + i, Widen<T>(source + i * SizeOf(T)));
    }
  }
}

template <Type T>
void StoreRows(const Rows to, const float* from, int64_t stride, int64_t rows, int64_t count) {
  for (int64_t row = 0; row < rows; ++row, from += stride) {
    char* target = static_cast<char*>(to.first) + Offset(to, row) * SizeOf(T);
    if (count < kLanes) {
      Floats few = {};
      __builtin_memcpy(&few, from, count * sizeof(float));
      const auto narrow = Narrow<T>(few);
      __builtin_memcpy(target, &narrow, count * SizeOf(T));
      continue;
    }
    for (int64_t next = 0; next < count; next += kLanes) {
      const int64_t i = next < count - kLanes ? next : count - kLanes;
      if (to.ahead) Prefetch<1>(target, (i + to.ahead) * SizeOf(T));
      const auto narrow = Narrow<T>(Load(from + i));
      __builtin_memcpy(target + i * SizeOf(T), &narrow, sizeof narrow);
    }
  }
}

#define FOR_EACH_TYPE(name)                                                               \
  {name<Type::kFloat32>, name<Type::kBool>,  name<Type::kBfloat16>, name<Type::kFloat16>, \
   name<Type::kInt8>,    name<Type::kUint8>, name<Type::kInt32>}

void LoadAny(float* to, int64_t stride, const Rows& from, int64_t rows, int64_t count) {
  static constexpr decltype(&LoadRows<Type::kBool>) kLoads[] = FOR_EACH_TYPE(LoadRows);
  kLoads[static_cast<int>(from.type)](to, stride, from, rows, count);
}

void StoreAny(const Rows& to, const float* from, int64_t stride, int64_t rows, int64_t count) {
  static constexpr decltype(&StoreRows<Type::kBool>) kStores[] = FOR_EACH_TYPE(StoreRows);
  kStores[static_cast<int>(to.type)](to, from, stride, rows, count);
}

#undef FOR_EACH_TYPE
