// The types of elements and the instructions of a row program, in the order of plan.py's lists.
#pragma once

#include <cstdint>

namespace polyshape {

// Whatever its type in a buffer, an element is a float32 in a register.
enum class Type { kFloat32, kBool, kBfloat16, kFloat16, kInt8, kUint8, kInt32, kCount };

constexpr int64_t SizeOf(Type type) {
  if (type == Type::kFloat32 || type == Type::kInt32) return 4;
  return type == Type::kBfloat16 || type == Type::kFloat16 ? 2 : 1;
}

enum class Op {
  // From a view, to a view, from the bits of a float, and from one value per row to its columns.
  kLoad,
  kStore,
  kConstant,
  kSpread,
  // From the columns of a row to one value.
  kReduceSum,
  kReduceMax,
  kReduceMin,
  // Elementwise. A truth value is 0.0 or 1.0.
  kCopy,
  kNeg,
  kAbs,
  kSqrt,
  kRsqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kLogistic,
  kErf,
  kErfc,
  kIsFinite,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kEq,
  kNe,
  kLt,
  kLe,
  kSelect,
  // To the nearest value of a narrower type.
  kRoundBfloat16,
  kRoundFloat16,
  // kMax and kMin, for a second operand that is neither NaN nor -0.
  kAtLeast,
  kAtMost,
  kCount,
};

// How many registers it reads.
constexpr int Arity(Op op) {
  if (op == Op::kLoad || op == Op::kConstant) return 0;
  if (op == Op::kRoundBfloat16 || op == Op::kRoundFloat16) return 1;
  return op == Op::kSelect ? 3 : op >= Op::kAdd ? 2 : 1;
}

// What most layers do after their product, which takes one pass: the steps `add sub mul add`, each
// with one row for all; the sum with a tile; and a lower and an upper limit.
constexpr int kFinishRows = 4, kFinishViews = kFinishRows + 1;

// What a reduction starts from.
constexpr float Neutral(Op op) {
  return op == Op::kReduceSum ? 0 : op == Op::kReduceMax ? -__builtin_inff() : __builtin_inff();
}

}  // namespace polyshape
