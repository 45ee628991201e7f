"""Checks that the parts of a manifest fit together, once each has the type that it should.

Checksums catch damage. This catches a file that was written wrongly, before native code sees it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterable, Sequence, Set

import numpy as np

from polyshape.artifact.container import Container
from polyshape.artifact.dtypes import read_dtype
from polyshape.artifact.schema import Manifest, StoredArray, StoredMethod
from polyshape.bucketing.arrays import is_key
from polyshape.inputs.fingerprint import is_plain
from polyshape.inputs.metadata import Sized, reachable
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Tree
from polyshape.ir.layout import IS_LIVE
from polyshape.ir.lookup import Lookup
from polyshape.ir.package import Package
from polyshape.ir.program import Program
from polyshape.ir.sizes import STRATEGIES
from polyshape.ir.steps import is_step
from polyshape.ir.variant import Spec, Variant
from polyshape.kernels.grouping.work import Work
from polyshape.kernels.plan import TYPES
from polyshape.lowering import backend, compat
from polyshape.lowering.dims import INT32_MAX, names
from polyshape.lowering.types import DType

_MAX_PACKED_RANK = 32  # NumPy has a limit too.


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"it is wrong about {what}")


def _names(specs: Iterable[ArraySpec]) -> frozenset[str]:
    return names(*(size for spec in specs for size in spec.shape))


def _kinds(specs: Iterable[ArraySpec], skip: int = 0) -> list[tuple[DType, int]]:
    return [(spec.dtype, len(spec.shape) - skip) for spec in specs]


def _joined_kinds(specs: Iterable[ArraySpec]) -> list[tuple[DType, int]]:
    """An array that has no rows to join has lanes."""
    return [(spec.dtype, len(spec.shape) + (not names(*spec.shape))) for spec in specs]


def _stored(info: StoredArray, file: Container) -> ArraySpec:
    dtype, shape = read_dtype(info.dtype), info.shape
    width = 4 if is_key(dtype) else dtype.itemsize
    _require(math.prod(shape) * width == file.size(info.entry), f"the size of {info.entry}")
    if is_key(dtype):
        words = compat.key_words(dtype)
        _require(shape[-len(words) :] == words, f"the keys in {info.entry}")
        shape = shape[: -len(words)]
    return ArraySpec(shape, dtype)


def check_manifest(manifest: Manifest, file: Container) -> None:
    """Raises a `ValueError` that says what does not fit."""
    if not manifest.methods:
        raise ValueError("it has no method")
    for method in manifest.methods.values():
        params = [_stored(info, file) for info in method.params]
        _check_package(method.model, params, [_stored(info, file) for info in method.constants])
        for each in method.backward:
            _check_package(each.model, params, [_stored(info, file) for info in each.constants])
        _check_backward(method)
        variables = [m.ranges.keys() | m.baked.keys() for m in method.model.modules()]
        for group in method.executables:
            for executable in group.listed:
                _require(executable.capacities.keys() in variables, "an executable's capacities")
                file.read(executable.entry)


def _check_backward(method: StoredMethod) -> None:
    stored = {(each.part.variant, each.part.results) for each in method.backward}
    needed = enumerate(variant.float_results for variant in method.model.variants)
    if stored and not stored.issuperset(needed):
        raise ValueError("each variant needs a backward program for all its results")
    for each in method.backward:
        taken = len(method.model.signature.arrays) + len(each.part.results) + each.part.selective
        if len(each.model.signature.arrays) != taken:
            raise ValueError("a backward program does not take its results' cotangents")


def _check_package(b: Package, weights: Sequence[ArraySpec], fixed: Sequence[ArraySpec]) -> None:
    dims, arguments = b.signature.dims.keys(), list(b.signature.arrays.values())
    _require([str(s) for s in weights] == [str(s) for s in b.weights], "the weights")
    _require(
        len(weights) == (0 if b.params is None else len(b.params.root.array_paths())), "params"
    )
    _require(b.call.kind == "dict" and all(isinstance(k, str) for k in b.call.keys), "the call")
    _require(list(b.signature.arrays) == b.call.array_paths(), "the arguments")
    _require(len(b.weak_matters) == len(arguments), "weak types")
    for spec in map(b.signature.arrays.__getitem__, b.signature.integers):
        is_carrier = spec.dtype == np.bool_ and spec.shape[1:] == (0,) and names(*spec.shape)
        _require(is_carrier, "the ints that are sizes")
    _require({(n,) for n in b.parameters.size_defaults} <= b.signature.integers, "the defaults")
    _require(set(b.donated) <= set(range(len(arguments))), "donation")
    _require(len(b.vouched.fills) in (0, len(arguments)), "pad values")
    used = [*b.pinned, *b.defaults, *b.vouched.dims, *(p.per for p in b.policies.values() if p.per)]
    used += [name for c in b.signature.constraints for name in c.names]
    used += names(*(size for crop in b.vouched.crops for size in crop if size is not None))
    _require(_names(arguments) == dims and set(used) <= dims, "the dimensions")
    _require(all(dim.name == name for name, dim in b.signature.dims.items()), "the dimensions")
    _require(b.policies.keys() == dims and b.coarse <= b.defaults, "the buckets")
    _require(b.variants, "the variants")
    if b.partition is not None:
        _require(all(size > 0 for size in b.partition.axes.values()), "the mesh")
        _check_shardings(b, b.partition.params, weights)
        _check_shardings(b, b.partition.arguments, arguments)
    for v in b.variants:
        _check_variant(b, v)
        _require(set(v.constants) <= set(range(len(fixed))), "the constants")
        shared = [*(fixed[i] for i in v.constants), *weights]
        _check_packed(v, shared)
        for program in itertools.chain(*v.programs.values()):
            _check_program(b, v, program, shared)


def _check_packed(v: Variant, weights: Sequence[ArraySpec]) -> None:
    _require(0 <= v.kernel_share <= 1 and (v.kernel_share or not v.packed), "the kernels")
    for position, (depth, columns, sizes, order) in v.packed.items():
        is_form = sorted(order) == list(range(len(sizes))) and math.prod(sizes) == depth * columns
        is_form = is_form and min(depth, columns, *sizes) > 0 and len(sizes) < _MAX_PACKED_RANK
        _require(0 <= position < len(weights) and is_form, "the packed weights")
        spec = weights[position]
        count = math.prod(spec.at({}))
        _require(
            spec.dtype in TYPES and count and count % (depth * columns) == 0, "the packed weights"
        )


def _check_shardings(b: Package, specs: Sequence[Spec | None], arrays: Sequence[ArraySpec]) -> None:
    _require(b.partition is not None and len(specs) == len(arrays), "the shardings")
    for spec, array in zip(specs, arrays, strict=True):
        axes = [name for names in spec or () for name in names]
        known = b.partition is not None and set(axes) <= b.partition.axes.keys()
        _require(
            known and len(set(axes)) == len(axes) and len(spec or ()) <= len(array.shape),
            "a sharding",
        )


def _check_variant(b: Package, v: Variant) -> None:
    dims, known = b.signature.dims.keys(), v.variables.keys() | v.computed.keys()
    free = v.variables.keys() - {n for n, x in v.variables.items() if x.dim in dims}
    _require(v.lookup or not free, "the variables")
    _require(all(x.step > 0 and 0 < x.low <= x.high for x in v.variables.values()), "the variables")
    _require(all(g.condition.names <= dims for g in v.guards), "the guards")
    _require(all(g.condition.names <= dims | v.computed.keys() for g in v.deferred), "the guards")
    _require(
        _names(v.outputs)
        | names(*v.computed.values(), *v.int32_sizes, *v.intermediates, *v.footprints)
        <= known
        and {*v.sized} <= v.computed.keys(),
        "the sizes",
    )
    ranks = [len(spec.shape) for spec in v.outputs]
    _require(not b.vouched.crops or [*map(len, b.vouched.crops)] == ranks, "the crops")
    _require(all(n in dims and r.strategy in STRATEGIES for n, r in v.reports.items()), "fallbacks")
    _require(v.programs.keys() & {"padded", "exact"} and all(v.programs.values()), "the programs")
    _require(all(len(p) == 1 for kind, p in v.programs.items() if kind != "padded"), "the programs")
    _require(v.rows is None or v.rows in v.variables, "the rows")
    _require(all(p.baked.keys() <= {v.rows} for p in v.programs.get("batched", ())), "the rows")
    _check_result(v, v.result)
    _check_work(v.work, known)
    if v.lookup is not None:
        _check_lookup(b, v, v.lookup, free)
    if v.shardings:
        _check_shardings(b, v.shardings, v.outputs)


def _check_work(work: Work, known: Set[str]) -> None:
    _require(0 <= work.ops < 2**63, "the work")
    for tally in (work.in_kernels, work.products, work.elements, work.workspace):
        for (lengths, shape), count in tally.items():
            _require(0 <= count < 2**63 and names(*lengths, *shape) <= known, "the work")


def _check_result(v: Variant, result: Tree) -> None:
    _require(len(result.root.array_paths()) == len(v.outputs), "the results")
    _require(all(is_plain(node.keys) for _, node in result.root.walk()), "the results' keys")
    parts = (part for _, node in result.root.walk() for part in reachable(node.value))
    used = names(*(part.size for part in parts if isinstance(part, Sized)))
    _require(used <= v.variables.keys(), "the results")


def _check_lookup(b: Package, v: Variant, lookup: Lookup, free: Collection[str]) -> None:
    dims = b.signature.dims.keys()
    _require("exact" not in v.programs and set(lookup.dims) <= dims, "a lookup")
    holes = v.main.layout.arguments[len(b.signature.arrays) :]
    listed = lookup.listed()
    for result in {filling.result for _, filling in listed}:
        _check_result(v, result)
    for point, filling in listed:
        _require(filling.values.keys() == set(free), "a lookup's variables")
        _require(
            all(0 < value <= INT32_MAX for value in filling.values.values()), "a lookup's sizes"
        )
        _require(all(guard.condition.names <= dims for guard in filling.guards), "the guards")
        _require(len(point) == len(lookup.dims), "a lookup")
        kinds = [(x.dtype, x.ndim) for x in filling.arrays]
        _require(kinds == _kinds(holes), "a lookup's arrays")
        values = dict(zip(lookup.dims, point, strict=True)) | dict(filling.values)
        for x, spec in zip(filling.arrays, holes, strict=True):
            _require(all(map(operator.le, x.shape, spec.at(values))), "a lookup's arrays")


def _check_program(b: Package, v: Variant, p: Program, shared: Sequence[ArraySpec]) -> None:
    layout, module = p.layout, p.module
    lanes = int(p in (v.program("batched"), v.program("stepping")))
    platforms, is_joined = module.platforms, p is v.program("joined")
    _require(platforms == b.platforms and set(platforms) <= set(backend.PLATFORMS), "platforms")
    _require(platforms and (layout.lanes is not None) == (lanes or is_joined), "the programs")
    known = {*v.variables, *v.sized} | {layout.lanes} - {None}
    _require(module.ranges.keys() | p.baked.keys() == known, "a program's variables")
    used = {*layout.padded, *p.grown, *names(*p.grown.values())}
    _require(used <= v.variables.keys(), "a program's variables")
    _require(_names([*layout.inputs, *layout.outputs]) <= known, "a program's sizes")
    arguments = _kinds(b.signature.arrays.values())
    if v.lookup is not None:
        arguments += _kinds(v.main.layout.arguments[len(arguments) :])
    if p is v.program("stepping"):
        _require(is_step(b.signature, v.result) and not p.baked, "the stepping program")
        arguments += _kinds([IS_LIVE])
    results = _kinds(v.outputs)
    if is_joined:
        _require(layout.padded == v.main.layout.padded and "batched" in v.programs, "the programs")
        arguments, results = (_joined_kinds(x) for x in (v.main.layout.arguments, v.outputs))
    _require(_kinds(layout.arguments, lanes) == arguments, "a program's inputs")
    _require([*map(str, layout.weights)] == [*map(str, shared)], "the weights")
    outputs = _kinds(layout.outputs, lanes)
    if v.checks:
        results.append((np.dtype(np.int32), 0))
    _require(outputs[: len(results)] == results, "a program's outputs")
    _require(len(outputs) == len(results) + len(v.computed), "a program's outputs")
    _require(set(module.kept or ()) <= set(range(len(layout.inputs))), "a program's inputs")
    count = math.prod(b.partition.axes.values()) if b.partition else 1
    _require(module.devices in (1, count), "the devices")
