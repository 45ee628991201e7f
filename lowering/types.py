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
