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

}  // namespace polyshape
