"""`ps.compare`: checks a model against per-shape `jax.jit`."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape._model import Model, method_of
from polyshape.bucketing.arrays import is_key
from polyshape.frontend.symbolic.selection import StaticSizeError
from polyshape.inputs import trees
from polyshape.inputs.signature import ArraySpec
from polyshape.ir.package import Package
from polyshape.lowering import backend, compat
from polyshape.lowering.errors import CheckError, SpecError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import Array, DType
from polyshape.runtime.method import Method

# 16 of its epsilons. With the rounding emulated, one product was off by 2, and 12 layers by 13.
# Most elements are far nearer, so their mean gets a quarter. Padding moves them all.
TF32_TOLERANCE = 2.0**-6
_DATA_DEPENDENT = (
    StaticSizeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.ConcretizationTypeError,
)


@dataclasses.dataclass(frozen=True)
class Case:
    """One call. `problem` is None if the results agree. Times are in seconds, compiles included."""

    sizes: Mapping[str, int]
    error: float
    problem: str | None
    compiles: int
    time: float
    reference_time: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `ps.compare` found. It is true if every case agrees, and it prints well."""

    cases: Sequence[Case]

    @property
    def ok(self) -> bool:
        """Whether every case agrees."""
        return not self.failures

    @property
    def failures(self) -> list[str]:
        """For each case that does not, its sizes and what differs."""
        return [f"at {format_sizes(c.sizes)}, {c.problem}" for c in self.cases if c.problem]

    @property
    def errors(self) -> list[float]:
        """The largest absolute difference in each case."""
        return [case.error for case in self.cases]

    @property
    def compiles(self) -> int:
        """The model's compiles during the comparison."""
        return sum(case.compiles for case in self.cases)

    @property
    def times(self) -> dict[str, float]:
        """The seconds that each side took, compiles included."""
        return {
            "polyshape": sum(case.time for case in self.cases),
            "jax.jit": sum(case.reference_time for case in self.cases),
        }

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [
            f"{'ok' if self.ok else 'DIFFERENT'}: {len(self.cases)} cases, {self.compiles} compiles"
        ]
        lines += [
            f"  {format_sizes(c.sizes)}: error {c.error:.1e}, {c.time:.3f} s "
            f"(jax.jit {c.reference_time:.3f} s){f'; {c.problem}' if c.problem else ''}"
            for c in self.cases
        ]
        return "\n".join(lines)


def compare(
    model: Model,
    fn: Callable[..., Any],
    sizes: Iterable[Mapping[str, int]] = (),
    *,
    inputs: Iterable[tuple[Any, ...]] = (),
    tolerance: float | None = None,
    seed: int = 0,
) -> Comparison:
    """Runs `model` and `jax.jit(fn)` on the same arguments.

    Args:
        model: An exported or loaded model. If it has weights, `fn` gets them first.
        fn: The function that it should equal.
        sizes: Sizes at which to draw arguments: normal floats, and integers from 0 to 7.
        inputs: Tuples of arguments of your own.
        tolerance: For floats, relative to each element. A small element is judged by the result's
            median magnitude, or by 1 if the result reaches that; mask values such as -1e9 do not
            count. Default: 100 epsilons of its dtype (4 for 16 bits or fewer), or 1/64, and 1/256
            on average, if a GPU rounds the model's products to TF32. Integers, shapes and dtypes
            must be equal.
        seed: For the drawn arguments.
    """
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise SpecError(f"tolerance must be a number, 0 or more; got {tolerance!r}.")
    return compared(model, fn, sizes, inputs, tolerance, seed, TF32_TOLERANCE)


def uses_tf32(method: Method) -> bool:
    """Whether its device may round the operands of a product. It does so at some shapes only."""
    placement = method.runner.placement
    if placement.platform != "cuda" or float(placement.devices[0].compute_capability) < 8:
        return False
    return any(v.main.module.lifted("cuda").allows_tf32() for v in method.package.variants)


def compared(
    model: Model,
    fn: Callable[..., Any],
    sizes: Iterable[Mapping[str, int]],
    inputs: Iterable[tuple[Any, ...]] = (),
    tolerance: float | None = None,
    seed: int = 0,
    tf32_tolerance: float = 0.0,
) -> Comparison:
    """`compare`, which by default makes no allowance for TF32."""
    # Each input is used when it is yielded: the next may reuse its arrays.
    given: Iterator[tuple[Any, Any]] = ((args, {}) for args in inputs)
    first = list(itertools.islice(given, 1))
    calls: list[tuple[Any, Any]] = []
    method = method_of(model, first[0] if first else None)
    package, placement, rng = method.package, method.runner.placement, np.random.default_rng(seed)
    placement.require_running()
    tf32 = tf32_tolerance if uses_tf32(method) else 0.0
    params = (
        []
        if package.params is None
        else [package.params.unflatten(method.weights.plain_params(keep=False))]
    )
    with backend.precision(package.x64):
        for entry in sizes:
            chosen = package.read_sizes(entry, complete=True)
            drawn = (
                spec.at(chosen)[0]
                if path in package.signature.integers
                else _draw(rng, spec, chosen)
                for path, spec in package.signature.arrays.items()
            )
            named = package.call.build(drawn, {})
            args = tuple(named.pop(name) for name in package.call.keys[: package.positional])
            calls.append((args, named))
        if not first and not calls:
            raise SpecError("There is nothing to compare.", Suggestion("give sizes= or inputs=."))

        cases = []
        for args, kwargs in itertools.chain(first, given, calls):
            bound = model.bind(*args, **kwargs)
            start = time.perf_counter()
            with placement.as_default():
                expected = _reference(fn, params, *_with_statics(package, args, kwargs))
            middle, before = time.perf_counter(), model.stats.compiles
            try:
                actual = jax.block_until_ready(model(*args, **kwargs))
            except CheckError as failed:
                actual = failed
            elapsed = time.perf_counter() - middle
            problem: str | None
            if isinstance(actual, CheckError):
                error, problem = np.inf, f"only the model raises. {actual}"
            else:
                error, problem = _difference(actual, expected, tolerance, tf32)
            cases.append(
                Case(bound, error, problem, model.stats.compiles - before, elapsed, middle - start)
            )
    return Comparison(cases)


def _draw(rng: np.random.Generator, spec: ArraySpec, sizes: Mapping[str, int]) -> Array:
    shape, dtype = spec.at(sizes), spec.dtype
    if is_key(dtype):
        key = jax.random.key(rng.integers(2**31), impl=compat.generator_name(dtype))
        return jax.random.split(key, shape)
    values: Array
    if not jnp.issubdtype(dtype, jnp.inexact):
        values = rng.integers(0, 2 if dtype == np.bool_ else 8, shape)
    else:  # Off-centre, so that padding with zeros would shift means and maxima.
        values = rng.normal(0.5, 1, shape) + (
            1j * rng.normal(size=shape) if dtype.kind == "c" else 0
        )
    array = np.asarray(values).astype(dtype)
    return array.item() if spec.weak_type and not shape else array


def _with_statics(package: Package, args: Any, kwargs: Any) -> Any:
    """The call with all wrapped that `jax.jit` must take as static: ints that are sizes too."""
    call = package.parameters.wrap(args, kwargs)
    leaves, treedef = jax.tree.flatten(call)
    for i, (path, _) in enumerate(package.parameters.describe(call).leaves()):
        if path in package.signature.integers:
            leaves[i] = trees.Static(int(leaves[i]))
        elif path in package.signature.arrays and type(leaves[i]) in trees.SCALARS:
            leaves[i] = jnp.asarray(leaves[i])  # Traced, even in a module.
    return jax.tree.unflatten(treedef, leaves)


def _reference(fn: Callable[..., Any], params: list[Any], args: Any, kwargs: Any) -> Any:
    tree, arrays = trees.split(((*params, *args), kwargs))
    results = []

    def flat(*leaves: Array) -> list[Array]:
        inner_args, inner_kwargs = tree.unflatten(leaves)
        structure, outputs = trees.split(fn(*inner_args, **inner_kwargs))
        results.append(structure)
        return outputs

    try:
        outputs = jax.jit(flat)(*arrays)
    except _DATA_DEPENDENT:  # `jax.jit` cannot express such a size; eager JAX can.
        outputs = flat(*map(jnp.asarray, arrays))
    return results[-1].unflatten(jax.block_until_ready(outputs))


def _arrays(tree: Any) -> dict[str, Array]:
    structure, arrays = trees.split(tree)
    return {
        trees.label(("result", *path)): np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x)
        for path, x in zip(structure.root.array_paths(), arrays, strict=True)
    }


def _scales(y: Array) -> Array:
    """What each element's rounding error is relative to: its own magnitude, or a floor.

    A small element may be a difference of typical ones, so the floor is the median. It is raised
    towards 1, since the median is itself such a difference where most results cancel.
    """
    own = np.where(np.isfinite(y), abs(y), 0)
    # Mask values are large and lie far beyond all the others. They may be the majority.
    levels = np.unique(own)
    masks = levels[1:][levels[1:] >= np.maximum(1e3 * levels[:-1], 5e3)]
    others = own[own < masks.min(initial=np.inf)]
    if not others.size:
        return own
    return np.maximum(own, np.clip(1, np.median(others), others.max()))


def _is_rounding(
    errors: Array, dtype: DType, scales: Array, count: int, tolerance: float | None, tf32: float
) -> bool:
    """`errors` and `scales` are those of the elements that differ, out of `count`."""
    if not (errors.size and jnp.issubdtype(dtype, jnp.inexact)):
        return not errors.size
    info = jnp.finfo(dtype)
    default = float(info.eps) * (100 if dtype.itemsize > 2 else 4)
    if np.all(errors <= (default if tolerance is None else tolerance) * scales):
        return True
    if tolerance is not None or info.bits > 32 or np.any(errors > tf32 * scales):
        return False
    return bool((errors / scales).sum() <= count * tf32 / 4)


def _difference(
    actual: Any, expected: Any, tolerance: float | None, tf32: float = 0.0
) -> tuple[float, str | None]:
    ours, theirs = _arrays(actual), _arrays(expected)
    if ours.keys() != theirs.keys():
        return np.inf, f"the results are {list(ours)}, not {list(theirs)}"
    worst, problem = 0.0, None
    for name, b in theirs.items():
        a = ours[name]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return np.inf, f"{name} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
        same = (a == b) | ((a != a) & (b != b))
        x, y = a.astype(np.complex128), b.astype(np.complex128)
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(abs(x - y)[~same], nan=np.inf, posinf=np.inf)
        error = float(errors.max(initial=0))
        worst = max(worst, error)
        if not _is_rounding(errors, b.dtype, _scales(y)[~same], b.size, tolerance, tf32):
            problem = problem or f"{name} differs by {error:.3g}"
    return worst, problem
