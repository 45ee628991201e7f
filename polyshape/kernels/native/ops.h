// The instructions of a row program, in the order of OPS in plan.py.
#pragma once

namespace polyshape {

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
  kCount,
};

// How many registers it reads.
constexpr int Arity(Op op) {
  if (op == Op::kLoad || op == Op::kConstant) return 0;
  return op == Op::kSelect ? 3 : op >= Op::kAdd ? 2 : 1;
}

}  // namespace polyshape
