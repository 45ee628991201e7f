// Functions of a vector of floats, to a few units in the last place. Part of vector_code.h.
//
// The polynomials are minimax fits of the relative error, highest power first.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

#define INLINE inline __attribute__((always_inline))

constexpr float kInfinity = __builtin_inff();
constexpr float kSmallest = 1.17549435e-38f;
constexpr float kRounder = 12582912.0f;  // Adding it leaves an integer in the low bits.
// The logarithm of 2, as a part whose small multiples are exact, and the rest.
constexpr float kLn2High = 0.693145751953125f, kLn2Low = 1.42860682e-6f;

INLINE Floats Load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void Store(float* to, Floats x) { *reinterpret_cast<Unaligned*>(to) = x; }
INLINE Floats Splat(float x) { return x - Floats{}; }  // Adding to zero would lose a -0.
INLINE Floats Truth(Ints holds) { return holds ? Splat(1) : Splat(0); }
INLINE Floats Abs(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }
INLINE Floats WithSignOf(Floats x, Floats magnitude) {
  return Floats(Bits(magnitude) | (Bits(x) & 0x80000000u));
}

// As in XLA, a NaN on either side wins, and -0 is less than 0.
INLINE Floats Max(Floats a, Floats b) {
  const Floats larger = a > b ? a : b;
  return a != a ? a : a == b ? Floats(Bits(a) & Bits(b)) : larger;
}
INLINE Floats Min(Floats a, Floats b) { return -Max(-a, -b); }

INLINE Floats Sqrt(Floats x) {
  Floats root;
  for (int i = 0; i < kLanes; ++i) root[i] = __builtin_sqrtf(x[i]);
  return root;
}

template <int N>
INLINE Floats Polynomial(Floats x, const float (&coefficients)[N]) {
  Floats sum = Splat(coefficients[0]);
#pragma GCC unroll 16
  for (int i = 1; i < N; ++i) sum = sum * x + coefficients[i];
  return sum;
}

// For |r| up to half the logarithm of 2.
INLINE Floats SmallExpm1(Floats r) {
  constexpr float kFit[] = {1.390178269e-03f, 8.363154391e-03f, 4.166684910e-02f, 1.666657724e-01f,
                            4.999999956e-01f};
  return Polynomial(r, kFit) * (r * r) + r;
}

// exp(x) = 2^n exp(r). The power is applied in two halves, so that it overflows by itself.
INLINE Floats Exp(Floats x) {
  x = x > 89.0f ? Splat(89.0f) : x;
  x = x < -104.0f ? Splat(-104.0f) : x;
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  const Bits power = Bits(shifted) - Bits(Splat(kRounder)), half = Bits(Ints(power) >> 1);
  return (SmallExpm1(r) + 1.0f) * Floats((half + 127) << 23) * Floats((power - half + 127) << 23);
}

// The same for x <= 0, in fewer steps.
INLINE Floats ExpOfNegative(Floats x) {
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  const Floats power = Floats((Bits(shifted) + 127) << 23);
  return x < -87.33f ? Splat(0) : SmallExpm1(r) * power + power;
}

INLINE Floats Expm1(Floats x) {
  return x == 0.0f ? x : Abs(x) < 0.3465f ? SmallExpm1(x) : Exp(x) - 1.0f;
}

// log(2^n m) = n log(2) + 2 atanh((m - 1) / (m + 1)), with m near 1. Subnormal numbers count as 0.
INLINE Floats Log(Floats x) {
  constexpr float kFit[] = {1.479043409e-01f, 1.999437788e-01f, 3.333334256e-01f};
  const Ints power = Ints(Bits(x) - Bits(Splat(0.70710678f))) >> 23;
  const Floats m = Floats(Bits(x) - (Bits(power) << 23));
  const Floats n = __builtin_convertvector(power, Floats), s = (m - 1.0f) / (m + 1.0f);
  const Floats tail = Polynomial(s * s, kFit) * (s * s) * (s + s) + n * kLn2Low;
  Floats y = n * kLn2High + (tail + (s + s));
  y = x < kInfinity ? y : x;
  y = x < 0.0f ? Splat(__builtin_nanf("")) : y;
  return Abs(x) < kSmallest ? Splat(-kInfinity) : y;
}

// The quotient makes up for the rounding of 1 + x.
INLINE Floats Log1p(Floats x) {
  const Floats sum = x + 1.0f, y = Log(sum) * (x / (sum - 1.0f));
  return sum == 1.0f ? x : x == kInfinity ? x : y;
}

INLINE Floats Tanh(Floats x) {
  constexpr float kFit[] = {-6.096934071e-03f, 2.099735138e-02f, -5.385095183e-02f,
                            1.333277007e-01f, -3.333332895e-01f};
  const Floats a = Abs(x), small = Polynomial(a * a, kFit) * (a * a) * a + a;
  return WithSignOf(x, a < 0.625f ? small : 1.0f - 2.0f / (Exp(a + a) + 1.0f));
}

INLINE Floats Logistic(Floats x) { return 1.0f / (1.0f + Exp(-x)); }

// erfc(a) = t P(t - 1/2) exp(-a^2), where t = 2 / (2 + a).
INLINE Floats Erfc(Floats x) {
  constexpr float kFit[] = {
      1.168450587e-02f,  -6.749136311e-02f, 4.651035082e-02f, 9.732268238e-02f, -1.029607351e-01f,
      -1.720190993e-01f, 1.457433757e-01f,  5.589429630e-01f, 6.871609279e-01f, 5.107913572e-01f};
  const Floats t = 2.0f / (2.0f + Abs(x)),
               y = t * Polynomial(t - 0.5f, kFit) * ExpOfNegative(-x * x);
  return x < 0.0f ? 2.0f - y : y;
}

INLINE Floats Erf(Floats x) {
  constexpr float kFit[] = {7.853857666e-05f,  -8.010192509e-04f, 5.188327559e-03f,
                            -2.685381187e-02f, 1.128358515e-01f,  -3.761262582e-01f,
                            1.128379166e+00f};
  const Floats a = Abs(x);
  return WithSignOf(x, a < 1.0f ? Polynomial(a * a, kFit) * a : 1.0f - Erfc(a));
}
