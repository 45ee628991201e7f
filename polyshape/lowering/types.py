"""Names for JAX's objects that have no public type, or one that differs between its versions."""

from __future__ import annotations

from typing import Any, TypeAlias

# A `jax.Array`, a tracer or a NumPy array.
Array: TypeAlias = Any
# The length of an axis as JAX has it: an int, or one of its symbolic dimensions.
Extent: TypeAlias = Any
# JAX's type of an array: its shape, dtype, weak type and sharding.
Aval: TypeAlias = Any
# A NumPy dtype, or that of a PRNG key.
DType: TypeAlias = Any
# A jaxpr, with or without its constants. `compat.open_jaxpr` takes either apart.
Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
# An operand or a result of an equation: a variable, or a literal.
Var: TypeAlias = Any
# The structure of a pytree.
TreeDef: TypeAlias = Any
# What a batching rule is told of the mapped axis: its name and its size.
AxisData: TypeAlias = Any

Device: TypeAlias = Any
# A concrete or an abstract mesh. None where there is none.
Mesh: TypeAlias = Any
# Any kind of sharding. None leaves the choice to JAX.
Sharding: TypeAlias = Any

# MLIR's objects, and what a lowering rule is told of the place that it builds in.
IrModule: TypeAlias = Any
IrOp: TypeAlias = Any
IrBlock: TypeAlias = Any
IrValue: TypeAlias = Any
IrType: TypeAlias = Any
LoweringContext: TypeAlias = Any
