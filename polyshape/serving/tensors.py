"""A model's arguments and results as named tensors, for the server and the command line."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from polyshape.bucketing.arrays import is_key
from polyshape.inputs import fields, integers
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Path, label
from polyshape.ir.package import Package
from polyshape.ir.variant import Variant
from polyshape.lowering import compat
from polyshape.lowering.dims import Size
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array, DType

# NumPy lets no other thread run while it reads a list, so it gets this many items at a time.
_RUN = 2**14
# What JSON may hold for the elements of each kind of dtype.
_INTEGERS = list[int | Annotated[float, msgspec.Meta(multiple_of=1)]]
_FLOATS = list[int | float | Literal["NaN", "Infinity", "-Infinity"]]
_ELEMENTS = {"b": list[bool], "i": _INTEGERS, "u": _INTEGERS}


@dataclasses.dataclass(frozen=True)
class SizeSpec(ArraySpec):
    """An int that is the size `size`. It travels as an int32 scalar."""

    size: Size = 0


def _by_name(paths: Sequence[Path], specs: Sequence[ArraySpec]) -> dict[str, ArraySpec]:
    found: dict[str, ArraySpec] = {}
    for path, spec in zip(paths, specs, strict=True):
        name = label(path) or "output"
        while name in found:
            name += "_"
        found[name] = spec
    return found


def inputs(package: Package) -> dict[str, ArraySpec]:
    signature = package.signature
    specs = [
        SizeSpec((), np.dtype(np.int32), size=spec.shape[0]) if path in signature.integers else spec
        for path, spec in signature.arrays.items()
    ]
    return _by_name(list(signature.arrays), specs)


def outputs(variant: Variant) -> dict[str, ArraySpec]:
    paths = [path for path, node in variant.result.root.leaves() if node.kind == "array"]
    return _by_name(paths, variant.outputs)


def as_numbers(spec: ArraySpec) -> ArraySpec:
    """PRNG keys travel as their words."""
    if not is_key(spec.dtype):
        return spec
    shape = (*spec.shape, *compat.key_words(spec.dtype))
    return dataclasses.replace(spec, shape=shape, dtype=np.dtype(np.uint32))


def from_json(data: object, dtype: DType, name: str) -> Array:
    """Nested lists as an array. No value is wrapped, truncated or read as another kind."""
    if type(data) is list and len(data) > _RUN:
        runs = [from_json(data[i : i + _RUN], dtype, name) for i in range(0, len(data), _RUN)]
        if len({run.shape[1:] for run in runs}) > 1:
            raise ShapeError(f"The data of {name!r} is not rectangular.")
        return np.concatenate(runs)
    try:
        values = np.array(data, object)
    except ValueError:
        raise ShapeError(f"The data of {name!r} is not rectangular.") from None
    flat, kind = values.reshape(-1).tolist(), _ELEMENTS.get(dtype.kind, _FLOATS)
    try:
        msgspec.convert(flat, kind)
    except fields.INVALID as error:
        place = re.search(r"`\$\[(\d+)\]`$", str(error))
        value = flat[int(place[1])] if place else getattr(error, "object", None)
        if kind is _FLOATS and value is None:  # What some encoders make of all three.
            raise ShapeError(
                f"The data of {name!r} holds null; it must be an array of {dtype}.",
                Suggestion('write "NaN", "Infinity" or "-Infinity", or send binary data.'),
            ) from None
        problem = "is not rectangular" if type(value) is list else f"holds {repr(value)[:40]}"
        raise ShapeError(
            f"The data of {name!r} {problem}; it must be an array of {dtype}."
        ) from None
    try:
        wide = values.astype(dtype if dtype.kind in "biu" else np.float64)
    except OverflowError as error:
        raise ShapeError(f"The data of {name!r} does not fit in {dtype}: {error}.") from None
    return narrowed(wide, dtype, name)


def narrowed(x: Array, dtype: DType, name: str) -> Array:
    """`x` in another dtype of its kind. Floats may be rounded, but nothing may overflow."""
    if x.dtype == dtype:
        return x
    with np.errstate(all="ignore"):
        result = x.astype(dtype)
    inexact = jnp.issubdtype(dtype, jnp.inexact)
    lost = np.isfinite(x) & ~np.isfinite(result) if inexact else result != x
    if lost.any():
        raise ShapeError(f"The input {name!r} holds {x[lost][0]}, which does not fit in {dtype}.")
    return result


def check_names(given: Sequence[str], known: Collection[str], what: str, required: bool) -> None:
    problems = [f"unknown {what} {name[:80]!r}" for name in given[:64] if name not in known]
    if required:
        problems += [f"missing {what} {name!r}" for name in known if name not in given]
    if len(set(given)) < len(given) or len(given) > len(known):
        problems.append(f"more than one {what} of a name")
    if problems:
        raise ShapeError(
            f"The request has {'; '.join(problems[:8])}.",
            Suggestion(f"the model's {what}s are {', '.join(map(repr, known))}."),
        )


def arguments(specs: Mapping[str, ArraySpec], given: Mapping[str, Array]) -> list[Array]:
    """Named NumPy arrays as a call's arrays. As under `jax.jit`, 64 bits stand for 32."""
    check_names(list(given), specs, "input", True)
    arrays = []
    for name, spec in specs.items():
        x, wanted = given[name], as_numbers(spec).dtype
        if x.dtype.kind == wanted.kind and x.dtype.itemsize in (
            wanted.itemsize,
            2 * wanted.itemsize,
        ):
            x = narrowed(x, wanted, name) if wanted.itemsize >= 4 or not x.dtype.isnative else x
        if x.dtype != wanted:
            raise ShapeError(f"The input {name!r} must have dtype {wanted}; it has {x.dtype}.")
        if isinstance(spec, SizeSpec):
            x = integers.carrier(x, name)
        elif is_key(spec.dtype):
            words = compat.key_words(spec.dtype)
            if x.shape[-len(words) :] != words:
                raise ShapeError(f"The keys {name!r} must have a shape that ends in {words}.")
            x = jax.random.wrap_key_data(x, impl=compat.generator_name(spec.dtype))
        arrays.append(x.item() if spec.weak_type and not x.shape else x)
    return arrays


def results(variant: Variant, arrays: Sequence[Array]) -> dict[str, Array]:
    return {
        name: np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x)
        for name, x in zip(outputs(variant), arrays, strict=True)
    }
